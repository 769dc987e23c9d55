"""Selectors: positions specified by text, their indexing and set operations, and their serialization."""

import operator
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from tl_probing.artifacts.kinds import get_uncached_attributes, register_class
from tl_probing.lens.positions.tokenized_text import CharacterSpan, Message, TokenizedText

type TokenGroups = list[list[int]]
_SET_OPERATORS = {"|": operator.or_, "&": operator.and_, "-": operator.sub}
_CLASS_BY_TAG: dict[str, type[Selector]] = {}


class Selector(ABC):
    """Tokens selected by an example's text. A selector is accepted wherever `pos` is, and never selects BOS.

    `a[-1]` and `a[:3]` index its tokens. `a | b`, `a & b` and `a - b` combine selectors as sets.

    A subclass implements `find_tokens`. With a tag, as in `class Digits(Selector, tag="digits")`, probes and monitors
    save it and apply it to new texts. Its attributes must then be JSON values, slices or selectors, and be named
    like its constructor's parameters. Import the module that defines it before loading a file that uses its tag.
    """

    _tag: ClassVar[str | None] = None
    # Saved key -> attribute. None saves every attribute under its name.
    _saved_keys: ClassVar[dict[str, str] | None] = None
    # Otherwise Python would iterate through `__getitem__` indefinitely.
    __iter__ = None

    def __init_subclass__(cls, tag: str | None = None, keys: dict[str, str] | None = None) -> None:
        super().__init_subclass__()
        cls._tag = tag
        cls._saved_keys = keys
        if tag is not None:
            register_class(_CLASS_BY_TAG, tag, cls, "selector tag")

    @abstractmethod
    def find_tokens(self, text: TokenizedText) -> list[int]:
        """Find this selector's tokens in one example.

        Args:
            text: The example's token ids, its text, and each token's character span.

        Returns:
            Indices into `text.ids`.
        """

    def _find_token_groups(self, text: TokenizedText) -> TokenGroups:
        """Return the tokens of each message or occurrence."""
        return [self.positions(text)]

    @property
    def covers_reply(self) -> bool:
        """Whether generated tokens are selected too. False unless a subclass overrides it."""
        return False

    @property
    def is_one_token(self) -> bool:
        """Whether no example has more than one selected token. False unless a subclass overrides it."""
        return False

    def positions(self, text: TokenizedText) -> list[int]:
        """Return the result of `find_tokens`, sorted, cached and without BOS.

        Args:
            text: One tokenized example.

        Returns:
            Indices into `text.ids`.

        Raises:
            ValueError: If an index is outside the example.
        """
        if id(self) not in text.selection_cache:
            positions = sorted(set(map(as_index, self.find_tokens(text))))
            if positions and not (positions[0] >= 0 and positions[-1] < len(text.ids)):
                raise ValueError(f"find_tokens must return indices from 0 to {len(text.ids) - 1}, got {positions}.")
            positions = [position for position in positions if position >= text.has_bos]
            # The entry references the selector, so that its id cannot be reused.
            text.selection_cache[id(self)] = (self, positions)
        _, positions = text.selection_cache[id(self)]
        return positions

    def each(self, index: int | slice) -> Selector:
        """Index the tokens of each message or occurrence separately, as in `Role("user").each(-1)`.

        Args:
            index: An index or a slice.

        Returns:
            The narrowed selector.
        """
        return Indexed(self, as_index(index), per_group=True)

    def shift(self, by: int) -> Selector:
        """Select the tokens `by` positions later. `shift(-1)` gives the positions that predict these tokens.

        Args:
            by: The offset, in tokens.

        Returns:
            The shifted selector.
        """
        return Shifted(self, operator.index(by))

    def __getitem__(self, index: int | slice) -> Selector:
        return Indexed(self, as_index(index), per_group=False)

    def __or__(self, other: Selector) -> Selector:
        return self._combine("|", other)

    def __and__(self, other: Selector) -> Selector:
        return self._combine("&", other)

    def __sub__(self, other: Selector) -> Selector:
        return self._combine("-", other)

    def _combine(self, symbol: str, other: Any) -> Selector:
        return Combined(self, symbol, other) if isinstance(other, Selector) else NotImplemented

    def __repr__(self) -> str:
        attributes = [(name, value) for name, value in get_uncached_attributes(self).items() if value is not None]
        arguments = (f"{name}={value!r}" if index else repr(value) for index, (name, value) in enumerate(attributes))
        return f"{type(self).__name__}({', '.join(arguments)})"


class GroupedSelector(Selector):
    """A selector whose tokens fall into messages or occurrences."""

    @abstractmethod
    def _find_token_groups(self, text: TokenizedText) -> TokenGroups: ...

    def find_tokens(self, text: TokenizedText) -> list[int]:
        return [*group for group in self._find_token_groups(text)]


@dataclass(frozen=True, eq=False)
class Indexed(GroupedSelector, tag="Narrowed", keys={"of": "parent", "index": "index", "apart": "per_group"}):
    parent: Selector
    index: int | slice
    per_group: bool

    def _find_token_groups(self, text: TokenizedText) -> TokenGroups:
        if text.has_pending_reply and self.covers_reply and not self.per_group:
            return []
        groups = self.parent._find_token_groups(text) if self.per_group else [self.parent.positions(text)]
        return [select_items(group, self.index) for group in groups]

    @property
    def covers_reply(self) -> bool:
        # Each generated token is the last one when it is run, as for pos=-1.
        return self.index == -1 and self.parent.covers_reply

    @property
    def is_one_token(self) -> bool:
        return self.parent.is_one_token or (isinstance(self.index, int) and not self.per_group)

    def __repr__(self) -> str:
        return f"{self.parent!r}.each({self.index})" if self.per_group else f"{self.parent!r}[{self.index}]"


@dataclass(frozen=True, eq=False)
class Shifted(GroupedSelector, tag="Shifted", keys={"of": "parent", "by": "offset"}):
    parent: Selector
    offset: int

    def _find_token_groups(self, text: TokenizedText) -> TokenGroups:
        valid_positions = range(text.has_bos, len(text.ids))
        shifted = ([position + self.offset for position in group] for group in self.parent._find_token_groups(text))
        return [[position for position in group if position in valid_positions] for group in shifted]

    @property
    def covers_reply(self) -> bool:
        return self.parent.covers_reply

    @property
    def is_one_token(self) -> bool:
        return self.parent.is_one_token

    def __repr__(self) -> str:
        return f"{self.parent!r}.shift({self.offset})"


@dataclass(frozen=True, eq=False)
class Combined(GroupedSelector, tag="Combined", keys={"left": "left", "symbol": "symbol", "right": "right"}):
    left: Selector
    symbol: str
    right: Selector

    def _find_token_groups(self, text: TokenizedText) -> TokenGroups:
        selected = _SET_OPERATORS[self.symbol](set(self.left.positions(text)), set(self.right.positions(text)))
        groups = self.left._find_token_groups(text)
        if self.symbol == "|":
            groups = groups + self.right._find_token_groups(text)
        return [[position for position in group if position in selected] for group in groups]

    @property
    def covers_reply(self) -> bool:
        return _SET_OPERATORS[self.symbol](self.left.covers_reply, self.right.covers_reply) > 0

    def __repr__(self) -> str:
        return f"({self.left!r} {self.symbol} {self.right!r})"


def as_index(index: Any) -> Any:
    """Convert an integer or a slice to one that holds Python integers."""
    if isinstance(index, slice):
        bounds = (index.start, index.stop, index.step)
        return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
    if isinstance(index, bool) or not hasattr(index, "__index__"):
        raise TypeError(f"Expected an index or a slice, got {index!r}.")
    return operator.index(index)


def select_items(items: list[Any], index: int | slice | None) -> list[Any]:
    """Return all items, or those at `index`. An index past the end selects none."""
    if isinstance(index, int):
        return items[index : index + 1 or None]
    return items if index is None else items[index]


def serialize_selector(pos: Selector | slice) -> Any:
    """Return a selector or a slice in JSON form, or None if it contains a selector that has no tag."""
    if isinstance(pos, slice):
        return [pos.start, pos.stop, pos.step]
    if pos._tag is None:
        return None
    record = {"selector": pos._tag}
    for key, attribute in (pos._saved_keys or {name: name for name in get_uncached_attributes(pos)}).items():
        value = getattr(pos, attribute)
        if isinstance(value, Selector | slice):
            if (value := serialize_selector(value)) is None:
                return None
        elif not isinstance(value, str | int | float | None):
            value = {"value": value}
        record[key] = value
    return record


def deserialize_position(record: Any) -> Any:
    """Return the position that `serialize_selector` encoded."""
    if not isinstance(record, dict):
        return slice(*record) if isinstance(record, list) else record
    if "selector" not in record:
        return record["value"]
    if record["selector"] not in _CLASS_BY_TAG:
        raise ValueError(f"Unknown selector tag {record['selector']!r}: import the module that defines it first.")
    selector_class = _CLASS_BY_TAG[record["selector"]]
    saved = {key: deserialize_position(value) for key, value in record.items() if key != "selector"}
    keys = selector_class._saved_keys or {key: key for key in saved}
    if saved.keys() != keys.keys():
        raise ValueError(f"A saved {record['selector']} selector must have the keys {list(keys)}, got {list(saved)}.")
    return selector_class(**{keys[key]: value for key, value in saved.items()})


class TextSelector(GroupedSelector):
    """Selects characters, and with them every token that overlaps one."""

    @abstractmethod
    def _find_spans(self, text: TokenizedText) -> list[CharacterSpan]: ...

    def _find_token_groups(self, text: TokenizedText) -> TokenGroups:
        return [text.find_overlapping_tokens(span.start, span.end) for span in self._find_spans(text)]

    def __post_init__(self) -> None:
        attributes = vars(self)
        for name in attributes.keys() & {"turn", "index", "occurrence", "start", "end"}:
            attributes[name] = None if attributes[name] is None else as_index(attributes[name])
        for name in attributes.keys() & {"name", "text"}:
            if not isinstance(attributes[name], str) or not attributes[name]:
                raise TypeError(f"{type(self).__name__} takes a non-empty string, got {attributes[name]!r}.")
        if not isinstance(attributes.get("within"), TextSelector | None):
            raise TypeError(f"within must be a Role, Turn, Span or Substring, got {attributes['within']!r}.")


@dataclass(frozen=True, eq=False, repr=False)
class Role(TextSelector, tag="Role", keys={"name": "name", "turn": "turn"}):
    """Select the content of one role's messages, without the template's tokens.

    `Role("assistant", turn=-1)[-1]` is the last token of the last assistant message. In generation, that message is
    the reply being generated.

    Args:
        name: The role, such as "user".
        turn: An index or a slice among that role's messages. By default, all of them.
    """

    name: str
    turn: int | slice | None = None

    def _find_spans(self, text: TokenizedText) -> list[CharacterSpan]:
        messages = [message for message in _get_messages(text) if message.role == self.name]
        if self.name == "assistant" and text.has_pending_reply:
            messages.append(Message(self.name, CharacterSpan(0, 0, range(0))))
        return _get_contents(select_items(messages, self.turn))

    @property
    def covers_reply(self) -> bool:
        return self.name == "assistant" and (self.turn == -1 or _is_unbounded(self.turn))


@dataclass(frozen=True, eq=False, repr=False)
class Turn(TextSelector, tag="Turn", keys={"index": "index"}):
    """Select the content of `messages[index]`. A system prompt that the template adds by itself is not counted.

    Args:
        index: An index or a slice.
    """

    index: int | slice

    def _find_spans(self, text: TokenizedText) -> list[CharacterSpan]:
        return _get_contents(select_items(_get_messages(text), self.index))

    @property
    def covers_reply(self) -> bool:
        return _is_unbounded(self.index)


@dataclass(frozen=True, eq=False, repr=False)
class Span(TextSelector, tag="Span", keys={"start": "start", "end": "end", "within": "within"}):
    """Select the tokens that overlap the characters `text[start:end]`.

    Args:
        start: The index of the first character.
        end: The index after the last character. By default, the end of the text.
        within: Count characters within each message or occurrence that this selector finds. A chat requires it.
    """

    start: int
    end: int | None = None
    within: TextSelector | None = None

    def _find_spans(self, text: TokenizedText) -> list[CharacterSpan]:
        if self.within is None and text.messages is not None:
            raise ValueError("a Span in a chat requires within, as in Span(0, 5, within=Turn(-1)).")
        spans = []
        for start, end, untrimmed in _get_search_spans(text, self.within):
            if untrimmed is None:
                raise ValueError("the chat template rewrites this message, so its characters cannot be counted.")
            if max(abs(self.start), abs(self.end or 0)) > len(untrimmed):
                raise ValueError(f"its text has only {len(untrimmed)} characters.")
            characters = untrimmed[self.start : self.end]
            spans.append(CharacterSpan(max(start, characters.start), min(end, characters.stop), characters))
        return spans


@dataclass(frozen=True, eq=False, repr=False)
class Substring(TextSelector, tag="Substring", keys={"text": "text", "occurrence": "occurrence", "within": "within"}):
    """Select the tokens that overlap a substring. In a chat only the messages are searched, not the template's text.

    Args:
        text: The substring, matched exactly.
        occurrence: An index or a slice among its occurrences. By default, all of them.
        within: Search only what this selector finds.
    """

    text: str
    occurrence: int | slice | None = None
    within: TextSelector | None = None

    def _find_spans(self, text: TokenizedText) -> list[CharacterSpan]:
        pattern = re.compile(re.escape(self.text))
        searched = _get_search_spans(text, self.within)
        matches = [match.span() for span in searched for match in pattern.finditer(text.text, span.start, span.end)]
        return [CharacterSpan(start, end, range(start, end)) for start, end in select_items(matches, self.occurrence)]


def _get_messages(text: TokenizedText) -> list[Message]:
    if text.messages is None:
        raise ValueError(
            "it is not a chat. Pass a list of messages or, where the model takes tokens, "
            "the tensor from tlp.tokenize(model, chats)."
        )
    return text.messages


def _get_contents(messages: list[Message]) -> list[CharacterSpan]:
    for role, content in messages:
        if content is None:
            raise ValueError(f"the chat template repeats or rearranges its {role} message, so it has no single span.")
    return [content for _, content in messages if content is not None]


def _get_search_spans(text: TokenizedText, within: TextSelector | None) -> list[CharacterSpan]:
    if within is not None:
        return within._find_spans(text)
    if text.messages is not None:
        return _get_contents(text.messages)
    return [CharacterSpan(0, len(text.text), range(len(text.text)))]


def _is_unbounded(index: int | slice | None) -> bool:
    return index is None or (isinstance(index, slice) and index.stop is None)
