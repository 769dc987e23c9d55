"""A tiny random-weight BERT with a WordPiece tokenizer, and its predictions from plain Hugging Face."""

import string
from collections import Counter

import torch

import tl_probing as tlp
from tests.support.architectures import build_bridge, build_reference

SPECIAL_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}


def build_tiny_bert(directory):
    """Return a bridge and the Hugging Face model that it copies. Rare words are split into letters."""
    from tokenizers import BertWordPieceTokenizer
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    words = [word for word, _ in Counter(tlp.read_example().rows["text"].str.lower()).most_common(400)]
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase]
    vocabulary = dict.fromkeys([*SPECIAL_TOKENS.values(), *letters, *words])
    BertWordPieceTokenizer({token: index for index, token in enumerate(vocabulary)}).save(str(directory / "bert.json"))
    PreTrainedTokenizerFast(tokenizer_file=str(directory / "bert.json"), **SPECIAL_TOKENS).save_pretrained(directory)
    reference = build_reference("BERT", len(vocabulary))
    return build_bridge(reference, AutoTokenizer.from_pretrained(directory)), reference


@torch.no_grad()
def run_reference(reference, ids, layer=0, edit=None, positions=()):
    """Return one prompt's logits and the output of `layer`, which `edit` changes at `positions`."""
    outputs = []

    def edit_output(module, inputs, output):
        output = output.clone()
        if edit is not None:
            output[0, positions] = edit(output[0, positions])
        outputs.append(output[0])
        return output

    with reference.bert.encoder.layer[layer].register_forward_hook(edit_output):
        return reference(torch.tensor([ids])).logits[0], outputs[0]


def replace_token(ids, position, token_id):
    return [*ids[:position], token_id, *ids[position + 1 :]]
