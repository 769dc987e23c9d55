"""`Chat`: a validated list of messages, with options for the chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tl_probing.data.columns import normalize_name

type Messages = Sequence[Mapping[str, Any]]

_STANDARD_ROLES = ("system", "user", "assistant", "tool")


class Chat:
    """Messages, with options for the tokenizer's `apply_chat_template`. Without options, a plain list is equivalent.

    By default a chat that does not end with the assistant ends with the generation prompt.

    Args:
        messages: Mappings with a "role" and a "content".
        **options: Passed to `apply_chat_template`, including the variables that the model's template defines, such as
            `tools`. `add_generation_prompt` (bool) appends the tokens that start the assistant's reply.
            `continue_final_message` (bool) omits the tokens that end the last message. `date` (`datetime.date`) is
            the current date for a template that inserts one, by default 26 July 2024.

    Raises:
        ValueError: If a message lacks its role or its content, or the content is not text.
    """

    def __init__(self, messages: Messages, **options: Any) -> None:
        if not is_message_list(messages):
            raise ValueError('A chat is a list of messages such as {"role": "user", "content": "Hello"}.')
        self.messages = [_parse_message(message, index) for index, message in enumerate(messages)]
        self.options = options

    @property
    def has_explicit_ending(self) -> bool:
        """Whether the options specify how the chat ends."""
        return bool(self.options.keys() & {"add_generation_prompt", "continue_final_message"})

    @property
    def has_prefill(self) -> bool:
        """Whether the last message is the assistant's, and a next token would by default continue it."""
        last_message = self.messages[-1]
        return (
            last_message["role"] == "assistant" and not last_message.get("tool_calls") and not self.has_explicit_ending
        )

    def __str__(self) -> str:
        return "\n".join(f"{message['role']}: {message['content']}" for message in self.messages)

    def __repr__(self) -> str:
        return f"Chat({self.messages!r}{''.join(f', {name}={value!r}' for name, value in self.options.items())})"


def is_message_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray) and len(value) > 0 and isinstance(value[0], Mapping)


def _parse_message(message: Any, index: int) -> dict[str, Any]:
    # Arrow fills absent fields with None, which a template would treat as present.
    items = message.items() if isinstance(message, Mapping) else ()
    fields = {name: value for name, value in items if value is not None}
    if not isinstance(fields.get("role"), str) or not fields.keys() & {"content", "tool_calls"}:
        field_names = ", ".join(map(str, fields)) or "neither"
        raise ValueError(f"Message {index} needs a 'role' and a 'content', but has {field_names}.")
    content = fields.get("content", "")
    if is_message_list(content) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"The content of message {index} must be text, not {type(content).__name__}.")
    # Many templates would render "User" verbatim, a role that the model was not trained on.
    role = normalize_name(fields["role"])
    return fields | {"role": role if role in _STANDARD_ROLES else fields["role"], "content": content}
