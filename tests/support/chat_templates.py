"""Tiny byte-level and SentencePiece tokenizers, and chat templates in the styles of pretrained models."""

import json

from tl_probing import read_example

_CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ CONTENT }}<|stop|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TEMPLATES = {
    "chatml": _CHATML.replace("CONTENT", "m.content"),
    "bos, trimmed": "{{ bos_token }}" + _CHATML.replace("CONTENT", "m.content | trim"),
    "default system prompt": "{% if messages[0].role != 'system' %}<|start|>system\nBees fly.<|stop|>\n{% endif %}"
    + _CHATML.replace("CONTENT", "m.content"),
    "system in the first turn": (
        "{% set system = messages[0].role == 'system' %}{{ bos_token }}"
        "{% for m in messages[1 if system else 0:] %}{% if m.role == 'user' %}"
        "{% set opening = '<<' + messages[0].content + '>>\n\n' if system and loop.first else '' %}"
        "[I] {{ (opening + m.content).strip() }} [/I]{% elif m.role == 'assistant' %} {{ m.content.strip() }} <|stop|>"
        "{% endif %}{% endfor %}"
    ),
}
SPECIAL = ["<|end|>", "<|start|>", "<|stop|>"]
STYLES = ["byte-level", "sentencepiece"]


def train_chat_tokenizer(style, directory):
    """Train a byte-level BPE that trims spaces from its offsets, or a SentencePiece BPE with byte fallback."""
    from tokenizers import ByteLevelBPETokenizer, SentencePieceBPETokenizer, Tokenizer, decoders
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    texts = read_example().texts + ["我喜"] * 50
    tokenizer = ByteLevelBPETokenizer(trim_offsets=True) if style == "byte-level" else SentencePieceBPETokenizer()
    tokenizer.train_from_iterator(texts, vocab_size=600, special_tokens=SPECIAL, show_progress=False)
    config = json.loads(tokenizer.to_str())
    if style == "sentencepiece":
        vocabulary = config["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        config["model"] |= {"byte_fallback": True, "unk_token": None}
        config["normalizer"] = None
        config["pre_tokenizer"]["prepend_scheme"] = "first"
    backend = Tokenizer.from_str(json.dumps(config))
    if style == "sentencepiece":
        steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
    special_tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token"), SPECIAL[0])
    PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens).save_pretrained(directory)
    return AutoTokenizer.from_pretrained(directory)


def make_chat(*contents, system=None):
    """Return messages that alternate between the user and the assistant."""
    roles = ["user", "assistant"] * len(contents)
    system_messages = [] if system is None else [{"role": "system", "content": system}]
    return system_messages + [
        {"role": role, "content": content} for role, content in zip(roles, contents, strict=False)
    ]
