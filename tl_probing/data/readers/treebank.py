"""`read_conllu`: CoNLL-U and CoNLL-U Plus treebanks."""

from collections.abc import Iterator
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Literal

import conllu
from conllu.exceptions import ParseException
from conllu.parser import DEFAULT_FIELDS, parse_comment_line, parse_dict_value

from tl_probing.data.arguments import require_choice
from tl_probing.data.columns import normalize_text
from tl_probing.data.examples import Examples, build_word_rows
from tl_probing.data.readers.text_file import open_text
from tl_probing.data.readers.word_spans import locate_words
from tl_probing.data.texts import as_text

# Labels keep the file's spelling. By default, the library parses these columns into numbers and dicts.
_LITERAL_PARSERS = dict.fromkeys(("xpos", "feats", "head", "deps", "misc"), lambda cells, index: cells[index])


def read_conllu(
    path: str | PathLike[str], label: str = "upos", group: Literal["sentence", "document"] = "sentence"
) -> Examples:
    """Read one row for each labeled word of a treebank. The model reads each sentence's original text.

    Args:
        path: A CoNLL-U file, or a CoNLL-U Plus file with `# global.columns`.
        label: A column (`upos`, `deprel`, ...) or a feature (`Number`, `Tense`, ...). Words without a value for it
            get no row, and neither do empty nodes and words that are only whitespace.
        group: What a split never divides: a sentence, or the sentences under one `# newdoc`.

    Returns:
        Examples with word rows, which include the column sent_id if the file has sentence ids.

    Raises:
        ValueError: If the file is malformed or too large, or no word has a value for `label`.
    """
    require_choice("group", group, ("sentence", "document"))
    try:
        return _read_examples(Path(path), label, group)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_examples(path: Path, label: str, group: str) -> Examples:
    texts, sentence_ids, rows = [], [], []
    label_key = normalize_text(label)
    document = -1
    unlabeled_count = 0
    for example, (line_number, sentence) in enumerate(_parse_sentences(path)):
        document += any(key.startswith("newdoc") for key in sentence.metadata)
        text, words = locate_words(sentence, f"line {line_number}")
        texts.append(as_text(text, f"the sentence at line {line_number}"))
        sentence_ids.append(sentence.metadata.get("sent_id"))
        group_index = example if group == "sentence" else document
        for token, start, end in words:
            if (value := _get_label(token, label_key)) is None:
                unlabeled_count += 1
            else:
                rows.append((example, token["form"].strip(), value, group_index, start, end))
    if not texts:
        raise ValueError("the file has no sentences.")
    if group == "document" and document < 0:
        raise ValueError("the file has no '# newdoc' lines, so it cannot be grouped by document.")
    if not rows:
        raise ValueError(f"no word has a value for {label!r}. {_describe_labels(path)}")
    table = build_word_rows(rows)
    if any(sentence_ids):
        table["sent_id"] = [sentence_ids[example] for example in table["example"]]
    source = {"file": path.name, "label": label, "split_by": group, "unlabelled_words": unlabeled_count}
    return Examples(texts, table, source)


def _parse_sentences(path: Path) -> Iterator[tuple[int, conllu.TokenList]]:
    """Yield the number of each sentence's first line, which `conllu.parse_incr` does not give, and the sentence."""
    columns = list(DEFAULT_FIELDS)
    lines: list[str] = []
    numbered_lines = enumerate(map(str.strip, open_text(path)), start=1)
    for is_blank, numbered_block in groupby(numbered_lines, key=lambda pair: not pair[1]):
        if is_blank:
            continue
        block = dict(numbered_block)
        for line_number, line in block.items():
            if not line.startswith("#"):
                _require_column_count(line, line_number, len(columns))
            elif "global.columns" in line:
                columns = _parse_global_columns(line, line_number) or columns
        lines += block.values()
        # Comments that are followed by a blank line belong to the next sentence.
        if not all(line.startswith("#") for line in block.values()):
            yield min(block), _parse_sentence(lines, columns, min(block))
            lines = []


def _parse_global_columns(line: str, line_number: int) -> list[str]:
    columns = (dict(parse_comment_line(line)).get("global.columns") or "").lower().split()
    if columns and not {"id", "form"} <= set(columns):
        raise ValueError(f"line {line_number}: global.columns must include ID and FORM, got {columns}.")
    return columns


def _require_column_count(line: str, line_number: int, expected_count: int) -> None:
    if (column_count := line.count("\t") + 1) != expected_count:
        hint = (
            " It does not start with a word index either. Another format, such as CoNLL-2003, must be converted to "
            "CoNLL-U, or its words and labels passed to Examples.from_words."
        )
        raise ValueError(
            f"line {line_number}: expected {expected_count} tab-separated CoNLL-U columns, got {column_count}."
            f"{'' if line[0].isdigit() else hint}"
        )


def _parse_sentence(lines: list[str], columns: list[str], line_number: int) -> conllu.TokenList:
    try:
        sentence = conllu.parse_token_and_metadata("\n".join(lines), columns, field_parsers=_LITERAL_PARSERS)
    except ParseException as error:
        raise ValueError(f"sentence at line {line_number}: {error}") from None
    word_ids = [token["id"] for token in sentence if not isinstance(token["id"], tuple)]
    if word_ids != list(range(1, len(word_ids) + 1)):
        raise ValueError(
            f"sentence at line {line_number}: its words are not numbered 1, 2, 3, ... "
            "Is there a blank line inside a sentence, or none between two?"
        )
    return sentence


def _parse_features(token: conllu.Token) -> dict[str, str]:
    features = parse_dict_value(token.get("misc", "").strip()) or {}
    features |= parse_dict_value(token.get("feats", "").strip()) or {}
    return {name: value for name, value in features.items() if value}


def _get_label(token: conllu.Token, label_key: str) -> str | None:
    if label_key in token:
        value = str(token[label_key]).strip()
        return None if value in ("_", "") else value
    return next((value for name, value in _parse_features(token).items() if name.casefold() == label_key), None)


def _describe_labels(path: Path) -> str:
    columns: dict[str, object] = {}
    features: set[str] = set()
    for _, sentence in _parse_sentences(path):
        for token in sentence:
            columns |= token
            features.update(_parse_features(token))
    return f"The columns are {', '.join(columns)}, and the features are {', '.join(sorted(features)) or 'none'}."
