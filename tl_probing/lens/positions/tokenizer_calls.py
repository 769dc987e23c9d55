"""Calling a tokenizer that several threads share."""

import threading
from typing import Any

# Each call writes its truncation and padding settings into a fast tokenizer, where a concurrent call would read them.
tokenizer_lock = threading.RLock()


def call_tokenizer(tokenizer: Any, texts: str | list[str], **options: Any) -> Any:
    with tokenizer_lock:
        return tokenizer(texts, **options)
