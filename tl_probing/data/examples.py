"""`Examples`: texts, and a table of the rows to extract from them."""

import re
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from tl_probing.data.arguments import as_row_indices, require_ordered
from tl_probing.data.chats import Chat
from tl_probing.data.columns import INPUT_PREFIX, LOCATION_COLUMNS, ROLE_COLUMNS, normalize_text, resolve_roles
from tl_probing.data.labeled_tokens import LabeledTokens, is_per_token
from tl_probing.data.labels import as_array, require_no_missing
from tl_probing.data.texts import find_word_marks, parse_text_column, require_texts

Unit = Literal["text", "word", "token"]

# Punctuation and English clitics are separate words, as in Universal Dependencies.
_WORD_PATTERN = r"\w+(?=n['\u2019]t\b)|n['\u2019]t\b|(?<=\w)['\u2019](?:s|m|d|re|ve|ll)\b|[\w{marks}]+|\S[{marks}]*"


@dataclass(frozen=True, eq=False)
class Examples:
    """A dataset: texts, and a table with one row for each text or each word.

    Args:
        texts: Strings or chats.
        rows: The columns example (an index into `texts`), text, label and group. Word rows also have start and
            end, the word's character offsets in its text.
        source: The file and columns that the labels and groups came from, for provenance.
        tokens: Set by `from_tokens`: the ids that the model reads instead of `texts`, and their labels.
    """

    texts: list[Any]
    rows: pd.DataFrame
    source: dict[str, Any] = field(default_factory=dict)
    tokens: LabeledTokens | None = None

    @classmethod
    def from_texts(cls, texts: Sequence[Any], labels: Any = None, groups: Any = None) -> Examples:
        """Create one row for each string or chat.

        Args:
            texts: Strings or chats, in an ordered sequence.
            labels: One label for each text, in the same order; or a dict of them, which gives a column for each key.
            groups: One group for each text, in the same order. A split never divides a group.

        Returns:
            Examples with text rows.

        Raises:
            TypeError: If an argument is a set.
            ValueError: If a value is missing, the lengths differ, or two Series have different indices.
        """
        _require_same_index(texts=texts, labels=labels, groups=groups)
        texts = require_texts(texts)
        return cls(texts, build_text_rows(texts, labels, groups), {"group": None if groups is None else "given"})

    @classmethod
    def from_tokens(
        cls, tokens: Any, labels: Any = None, groups: Any = None, *, attention_mask: Any = None
    ) -> Examples:
        """Create examples from token ids, which need no tokenizer.

        Args:
            tokens: A `[batch, pos]` tensor or array, or lists of ids of any lengths.
            labels: One label for each sequence or, in the shape of `tokens`, for each token; or a dict of them, which
                gives a column for each key. An unlabeled token has None, NaN, or -100 if no other label is below -1.
            groups: One group for each sequence. A split never divides a group.
            attention_mask: Which entries of `tokens` are not padding.

        Returns:
            Examples with a row for each sequence. With per-token labels, they are extracted at every labeled token.

        Raises:
            ValueError: If `tokens` are not integers, or `labels` or `groups` do not match their shape.
        """
        columns = _as_label_columns(labels)
        token_labels = {name: columns.pop(name) for name in list(columns) if is_per_token(columns[name])}
        labeled = LabeledTokens.from_ids(tokens, attention_mask).add_labels(token_labels)
        texts = [" ".join(map(str, ids[mask].tolist())) for ids, mask in zip(labeled.ids, labeled.layout, strict=True)]
        source = {"group": None if groups is None else "given"} | ({"token_labels": True} if token_labels else {})
        return cls(texts, build_text_rows(texts, columns or None, groups), source, labeled)

    @classmethod
    def from_words(cls, sentences: Sequence[Sequence[str]], labels: Sequence[Sequence[Any]] | None = None) -> Examples:
        """Create one row for each word. The model reads each sentence's words joined by spaces.

        Args:
            sentences: A list of words for each sentence. Each sentence is a group.
            labels: A list of labels for each sentence, one for each word.

        Returns:
            Examples with word rows.

        Raises:
            TypeError: If a sentence is a string, or an argument is a set.
            ValueError: If the lengths differ, or two Series have different indices.
        """
        _require_same_index(sentences=sentences, labels=labels)
        require_ordered("sentences", sentences)
        require_ordered("labels", labels)
        if any(isinstance(words, str | Set) for words in sentences):
            raise TypeError("sentences must hold a list of words for each sentence, not a string or a set.")
        texts = require_texts([" ".join(words) for words in sentences])
        labels = [[None] * len(words) for words in sentences] if labels is None else labels
        if len(labels) != len(sentences):
            raise ValueError(f"There are {len(sentences)} sentences but {len(labels)} lists of labels.")
        rows = []
        for example, (words, word_labels) in enumerate(zip(sentences, labels, strict=True)):
            if len(words) != len(word_labels):
                raise ValueError(f"Sentence {example} has {len(words)} words but {len(word_labels)} labels.")
            start = 0
            for word, label in zip(words, word_labels, strict=True):
                rows.append((example, word, label, example, start, start + len(word)))
                start += len(word) + 1
        return cls(texts, build_word_rows(rows))

    @classmethod
    def split_into_words(cls, texts: Sequence[str]) -> Examples:
        """Create one unlabeled row for each word of plain text.

        Args:
            texts: Strings, which are split at spaces and punctuation. Each is a group.

        Returns:
            Examples with word rows.

        Raises:
            ValueError: If a text is empty or a chat.
        """
        texts = require_texts(texts)
        if any(isinstance(text, Chat) for text in texts):
            raise ValueError("Words are read from strings, not from chats.")
        pattern = re.compile(_WORD_PATTERN.format(marks=find_word_marks(texts)), re.I)
        rows = [
            (example, word.group(), None, example, *word.span())
            for example, text in enumerate(texts)
            for word in pattern.finditer(text)
        ]
        return cls(texts, build_word_rows(rows))

    @classmethod
    def from_frame(
        cls, frame: pd.DataFrame, text: str = "text", label: str | None = "label", group: str | None = None
    ) -> Examples:
        """Create one row for each row of a DataFrame.

        Args:
            frame: The table. Its index is ignored.
            text: The column of strings or chats. A chat is a list of messages, or that list as JSON.
            label: The column of labels, or None for unlabeled rows.
            group: The column of groups, which a split never divides. Defaults to the column "group" if there is
                one, and otherwise each text is a group.

        Returns:
            Examples with text rows and the other columns of `frame`. A column whose name `rows` reserves, such as
            position, gets the prefix `input_`.

        Raises:
            ValueError: If a column or a value is missing.
        """
        roles = resolve_roles(frame.columns, text, label, group)
        frame = frame.reset_index(drop=True)
        texts = parse_text_column(frame[roles["text"]].tolist())
        columns = {role: _format_texts(texts) if name == roles["text"] else frame[name] for role, name in roles.items()}
        rows = build_text_rows(texts, columns.get("label"), columns.get("group"))
        duplicates = [name for role, name in roles.items() if role in ("text", normalize_text(name))]
        other_columns = frame.drop(columns=duplicates).rename(columns=lambda name: _rename_reserved(name, frame))
        if group is None and "group" in roles:
            group = "group"
        return cls(texts, rows.join(other_columns), {"label": label, "group": group})

    @property
    def unit(self) -> Unit:
        """What each row represents: "word" or "text"."""
        return "word" if "start" in self.rows else "text"

    @property
    def token_labels(self) -> dict[Hashable, np.ndarray]:
        """The `[example, pos]` values of each per-token label, by column name."""
        return {} if self.tokens is None else self.tokens.labels

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: slice | Sequence[int] | np.ndarray | pd.Series) -> Examples:
        """Select texts, with their rows, by a slice, a list of indices or a mask with one entry for each text."""
        if isinstance(index, int | np.integer):
            raise TypeError(f"Index Examples with a slice or a list, got {index}. One text is in `.texts[{index}]`.")
        selected = as_row_indices("The index of Examples", index, len(self))
        order = pd.DataFrame({"example": selected, "new_example": np.arange(len(selected))})
        pairs = order.merge(pd.DataFrame({"example": self.rows["example"].to_numpy()}).reset_index(), on="example")
        pairs = pairs.sort_values(["new_example", "index"])
        rows = self.rows.iloc[pairs["index"]].assign(example=pairs["new_example"].to_numpy())
        tokens = None if self.tokens is None else self.tokens.take(selected)
        return Examples([self.texts[example] for example in selected], rows.reset_index(drop=True), self.source, tokens)

    def __repr__(self) -> str:
        return f"Examples({len(self):,} texts, {len(self.rows):,} {self.unit} rows)"


def build_text_rows(texts: list[Any], labels: Any = None, groups: Any = None) -> pd.DataFrame:
    """Build `Examples.rows` with one row for each text. `labels` and `groups` are matched to `texts` by position."""
    indices = np.arange(len(texts))
    columns: dict[Hashable, Any] = {"example": indices, "text": _format_texts(texts), "label": None, "group": indices}
    for name, values in _as_label_columns(labels).items():
        _require_same_index(labels=values, groups=groups)
        require_ordered("labels", values)
        if is_per_token(values):
            raise ValueError(
                f"There are {len(texts)} texts, but the labels have a shape with a sequence for each. Per-token labels "
                "require token ids, such as those of tlp.tokenize; for a label per word, use Examples.from_words."
            )
        columns[name] = _as_text_column(values, len(texts), "label" if name == "label" else f"{name!r} label")
    if groups is not None:
        require_ordered("groups", groups)
        columns["group"] = _as_text_column(groups, len(texts), "group")
    return pd.DataFrame(columns)


def build_word_rows(rows: list[Any]) -> pd.DataFrame:
    """Build `Examples.rows` from tuples of example, text, label, group, start and end."""
    return pd.DataFrame(rows, columns=["example", "text", "label", "group", "start", "end"])


def _as_label_columns(labels: Any) -> dict[Hashable, Any]:
    """Convert the `labels` argument to its values by column name."""
    if not isinstance(labels, Mapping | pd.DataFrame):
        return {} if labels is None else {"label": labels}
    columns = dict(labels.items())
    if not columns:
        raise ValueError("labels must have at least one key.")
    if reserved := [name for name in columns if name != "label" and name in (*ROLE_COLUMNS, *LOCATION_COLUMNS)]:
        raise ValueError(f"labels has the key {reserved[0]!r}, which is a reserved column of the rows. Rename it.")
    return columns


def _as_text_column(argument: Any, text_count: int, name: str) -> np.ndarray:
    values = as_array(argument)
    if values.shape != (text_count,):
        raise ValueError(f"There are {text_count} texts, but the {name}s have shape {values.shape}.")
    require_no_missing(values, name)
    if len(empty := np.flatnonzero(pd.Series(values).isin([""]))):
        raise ValueError(f"The {name} is missing (empty) in {len(empty)} row(s), first in row {empty[0]}.")
    return values


def _format_texts(texts: list[Any]) -> pd.Series:
    return pd.Series([text if isinstance(text, str) else str(text) for text in texts])


def _rename_reserved(name: Any, frame: pd.DataFrame) -> Any:
    if name in (*ROLE_COLUMNS, *LOCATION_COLUMNS):
        while name in frame.columns:
            name = INPUT_PREFIX + name
    return name


def _require_same_index(**arguments: Any) -> None:
    """Reject Series with different indices, because matching them by index and by position give different pairs."""
    series = {name: values for name, values in arguments.items() if isinstance(values, pd.Series)}
    first_name = next(iter(series), "")
    for name, values in series.items():
        if len(values) == len(series[first_name]) and not values.index.equals(series[first_name].index):
            raise ValueError(
                f"{first_name} and {name} are Series with different indices. Pass {name}.loc[{first_name}.index] "
                f"to match them by index, or {name}.to_numpy() to match them by position."
            )
