"""Treebanks in any script, on both kinds of tokenizer."""

import pytest
import torch

import tl_probing as tlp
from tests.support import tiny_models
from tests.support.chat_templates import STYLES

pytestmark = pytest.mark.model

SITE = "blocks.1.hook_resid_post"
# Each sentence as its words; a "+" joins two with no space between.
SENTENCES = ["我+喜+欢猫+。", "كتب الولد+.", "नमस्ते दुनिया", "ฉัน+รัก+แมว", "👩\u200d💻 cafe\u0301+!", "The can+not fly+."]


@pytest.fixture(scope="module")
def treebank(tmp_path_factory):
    blocks = []
    for sentence in SENTENCES:
        words = sentence.replace("+", "+ ").split(" ")
        spacing = ["SpaceAfter=No" if word.endswith("+") else "_" for word in words]
        rows = enumerate(zip(words, spacing, strict=True), start=1)
        blocks.append(
            "".join(f"{index}\t{word.rstrip('+')}\t_\tX\t_\t_\t0\t_\t_\t{misc}\n" for index, (word, misc) in rows)
        )
    path = tmp_path_factory.mktemp("treebank") / "scripts.conllu"
    path.write_text("\n".join(blocks), encoding="utf-8")
    return tlp.read_conllu(path)


def compute_byte_ends(model, ids):
    """Return each token's end offset in bytes, computed from the vocabulary strings."""
    pieces = model.tokenizer.convert_ids_to_tokens(ids[1:])
    if not pieces[0].startswith("\u2581"):
        return torch.tensor([0, *map(len, pieces)]).cumsum(0)
    sizes = [1 if piece.startswith("<0x") else len(piece.replace("\u2581", " ").encode()) for piece in pieces]
    return torch.tensor([-1, *sizes]).cumsum(0).clamp(min=0)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("pool", ["first", "last"])
def test_word_is_extracted_at_the_token_with_its_first_or_last_byte(make_styled_model, treebank, style, pool):
    model = make_styled_model(style)
    acts = tlp.extract(model, treebank, SITE, pool=pool)
    assert acts.texts == [sentence.replace("+", "") for sentence in SENTENCES]
    assert acts.rows["text"].tolist() == " ".join(SENTENCES).replace("+", " ").split(" ")
    for example, rows in acts.rows.groupby("example"):
        text, words = acts.texts[example], treebank.rows.loc[rows.index]
        ids = [0, *model.tokenizer.encode(text, add_special_tokens=False)]
        bytes_read = [
            len(text[:end].encode()) if pool == "last" else len(text[:start].encode()) + 1
            for start, end in zip(words["start"], words["end"], strict=True)
        ]
        expected = torch.searchsorted(compute_byte_ends(model, ids), torch.tensor(bytes_read))
        assert rows["position"].tolist() == expected.tolist()
        activations = tiny_models.get_cached_activation(model, torch.tensor([ids]), SITE)
        torch.testing.assert_close(acts[SITE][rows.index.tolist()], activations[expected], atol=1e-4, rtol=1e-4)
    if pool == "last":
        assert acts.rows["position"][0] == acts.rows["position"][1], "one token should cover these two words"
