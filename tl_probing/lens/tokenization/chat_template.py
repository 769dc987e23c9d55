"""Rendering chats with the tokenizer's template, and finding each message's span in the text.

The template is not parsed and the content is not searched for. The chat is rendered again with a marker in place of
each message's content. If the template changes a content, each message is replaced separately, and its span is where
the two texts differ.
"""

import datetime
import operator
import re
import reprlib
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateError

from tl_probing.data.chats import Chat
from tl_probing.lens.positions.tokenized_text import CharacterSpan, Message
from tl_probing.lens.positions.tokenizer_calls import call_tokenizer
from tl_probing.lens.tokenization.common_prefix import count_common_prefix

_MARKER = "Marker5d1c9e07b3"
# The date that the Llama 3 templates write when they cannot read the clock.
_DEFAULT_DATE = datetime.date(2024, 7, 26)


def render_chat(tokenizer: Any, chat: Chat, example: int | None, continuing: bool = False) -> tuple[str, list[Message]]:
    """Return the chat's text and its messages' spans. `continuing` leaves a last assistant message open."""
    if not tokenizer.chat_template:
        raise ValueError("This model's tokenizer has no chat template. Set its chat_template, or pass strings.")
    ends_with_assistant = chat.messages[-1]["role"] == "assistant"
    ending_options = {
        "add_generation_prompt": not ends_with_assistant,
        "continue_final_message": chat.has_prefill and continuing,
    }
    options = _fix_template_date(tokenizer, chat.options if chat.has_explicit_ending else ending_options | chat.options)
    description = f"the chat {reprlib.repr(str(chat))}" if example is None else f"example {example}"

    def render(messages: list[dict[str, Any]]) -> str:
        try:
            return tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise ValueError(f"The chat template rejects {description}: {error}") from error

    text = render(chat.messages)
    marker = _MARKER
    while marker in text:
        marker += "x"
    # One rendering for each message would take quadratic time in a long chat.
    spans = _find_verbatim_spans(chat, text, render, marker)
    messages = []
    for index, message in enumerate(chat.messages):
        content: CharacterSpan | None = spans.get(index, CharacterSpan(0, 0, range(0)))
        if message["content"] and index not in spans:
            marked_message = message | {"content": marker}
            marked_text = render([*chat.messages[:index], marked_message, *chat.messages[index + 1 :]])
            if marker not in marked_text:
                raise ValueError(
                    f"The chat template omits message {index} of {description}, whose role is "
                    f"{message['role']!r}, so the model would never read it. Change its role, or remove it."
                )
            content = _find_content_span(message["content"], text, marked_text.split(marker))
        messages.append(Message(message["role"], content))
    return text, messages


def find_end_of_turn_token(tokenizer: Any) -> list[int]:
    """Return the special token that ends an assistant message, in a list that is empty if there is none."""
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARKER}]
    closing_text = tokenizer.apply_chat_template(messages, tokenize=False).partition(_MARKER)[2]
    added_tokens = tokenizer.added_tokens_decoder
    ids = call_tokenizer(tokenizer, closing_text, add_special_tokens=False)["input_ids"]
    return [token for token in ids if token in added_tokens and added_tokens[token].special][:1]


def _fix_template_date(tokenizer: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` with a template whose `strftime_now` formats a fixed date instead of the current one."""
    template = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
    if "strftime_now" not in template:
        return options
    date = options.get("date", _DEFAULT_DATE)
    if not isinstance(date, datetime.date):
        raise TypeError(f"date must be a datetime.date, got {date!r}.")
    # transformers passes no functions to a template, so a macro shadows the global one.
    directives = sorted(set(re.findall(r"%-?[a-zA-Z]", template)))
    filters = "".join(f" | replace({directive!r}, {date.strftime(directive)!r})" for directive in directives)
    macro = "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
    return options | {"chat_template": macro + template}


def _find_verbatim_spans(
    chat: Chat, text: str, render: Callable[[list[dict[str, Any]]], str], marker: str
) -> dict[int, CharacterSpan]:
    """Return each non-empty message's span by index if the template writes each once, at most trimmed; else {}."""
    contents = {index: message["content"] for index, message in enumerate(chat.messages) if message["content"]}
    marked_messages = [
        message | {"content": f"{marker}{index}."} if index in contents else message
        for index, message in enumerate(chat.messages)
    ]
    try:
        before, *pieces = re.split(rf"{marker}(\d+)\.", render(marked_messages))
    except ValueError:
        return {}
    indices, separators = list(map(int, pieces[::2])), pieces[1::2]
    if sorted(indices) != list(contents):
        return {}
    untrimmed = [contents[index] for index in indices]
    for written in (untrimmed, [content.strip() for content in untrimmed]):
        if all(written) and text == before + "".join(map(operator.add, written, separators, strict=True)):
            spans, start = {}, len(before)
            for index, content, separator in zip(indices, written, separators, strict=True):
                spans[index] = _make_span(contents[index], text, start, start + len(content))
                start += len(content) + len(separator)
            return spans
    return {}


def _find_content_span(content: str, text: str, context: list[str]) -> CharacterSpan | None:
    if len(context) != 2:
        return None
    before, after = context
    start, end = len(before), len(text) - len(after)
    if not (text.startswith(before) and text.endswith(after, start)):
        # The template text around this message depends on its content.
        start = count_common_prefix(before, text)
        end = len(text) - count_common_prefix(reversed(after), reversed(text[start:]))
        if content.strip() and text.count(content.strip(), start, end) == 1:
            start = text.index(content.strip(), start)
            end = start + len(content.strip())
        elif "".join(text[start:end].split()) not in "".join(content.split()):
            return None
    return _make_span(content, text, start, end)


def _make_span(content: str, text: str, start: int, end: int) -> CharacterSpan:
    trimmed_count = content.rfind(text[start:end])
    if trimmed_count < 0:
        return CharacterSpan(start, end, None)
    return CharacterSpan(start, end, range(start - trimmed_count, start - trimmed_count + len(content)))
