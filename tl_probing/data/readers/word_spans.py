"""Locating the words of a CoNLL-U sentence in its text."""

from unicodedata import normalize

import conllu
from conllu.parser import parse_dict_value

# A word, and its start and end character offsets.
type WordSpan = tuple[conllu.Token, int, int]
# A token as the text spells it, and the words that it stands for: "du", with "de" and "le".
type SurfaceToken = tuple[conllu.Token, list[conllu.Token]]


def locate_words(sentence: conllu.TokenList, location: str) -> tuple[str, list[WordSpan]]:
    """Return the sentence's text and the span of each word that is not whitespace. `location` is for errors."""
    surface_tokens = _group_surface_tokens(sentence)
    text = sentence.metadata.get("text") or _rebuild_text(surface_tokens)
    spans: list[WordSpan] = []
    end = 0
    for token, words in surface_tokens:
        if token["form"].isspace():
            continue
        span = _match_form(token["form"], text, end)
        if span is None:
            raise ValueError(f"{location}: the word {token['form']!r} is not next in the sentence's text {text!r}.")
        start, end = span
        joined_forms = "".join(word["form"] for word in words)
        if len(joined_forms) == end - start and joined_forms.lower() == text[start:end].lower():
            for word in words:
                spans.append((word, start, start + len(word["form"])))
                start += len(word["form"])
        else:
            spans.extend((word, start, end) for word in words)
    if text[end:].strip():
        raise ValueError(f"{location}: the sentence's words end before {text[end:][:80]!r}. Is the file truncated?")
    return text, spans


def _group_surface_tokens(sentence: conllu.TokenList) -> list[SurfaceToken]:
    surface_tokens: list[SurfaceToken] = []
    range_end = 0
    for token in sentence:
        if isinstance(token["id"], tuple):
            _, delimiter, last_id = token["id"]
            if delimiter == "-":
                surface_tokens.append((token, []))
                range_end = last_id
        elif token["id"] <= range_end:
            surface_tokens[-1][1].append(token)
        else:
            surface_tokens.append((token, [token]))
    return surface_tokens


def _rebuild_text(surface_tokens: list[SurfaceToken]) -> str:
    pieces = []
    for token, words in surface_tokens:
        attributes = (parse_dict_value(entry.get("misc", "").strip()) or {} for entry in (token, *words[-1:]))
        has_space = not any(misc.get("SpaceAfter") == "No" for misc in attributes)
        pieces.append((token["form"].strip() or token["form"]) + " " * has_space)
    return "".join(pieces).rstrip()


def _match_form(form: str, text: str, offset: int) -> tuple[int, int] | None:
    """Return the span of `form` if it is next in `text`, in any Unicode form and with any kind of whitespace."""
    start = None
    for piece in form.split():
        while text[offset : offset + 1].isspace():
            offset += 1
        spellings = (piece, normalize("NFC", piece), normalize("NFD", piece))
        if (match := next((spelling for spelling in spellings if text.startswith(spelling, offset)), None)) is None:
            return None
        start = offset if start is None else start
        offset += len(match)
    return None if start is None else (start, offset)
