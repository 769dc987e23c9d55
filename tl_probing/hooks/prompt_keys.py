"""Keys for random draws that depend on a prompt, but not on its batch."""

import hashlib
from collections import Counter
from weakref import WeakKeyDictionary

from tl_probing.lens.positions.selection import TokenLayout

_keys_by_prompts: WeakKeyDictionary[TokenLayout, list[tuple[int, int]]] = WeakKeyDictionary()


def compute_key(value: object) -> int:
    """Hash the `repr` of `value` to a 64-bit integer that is equal in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest())


def get_prompt_keys(prompts: TokenLayout) -> list[tuple[int, int]]:
    """Return for each prompt a hash of its token ids, and the number of identical prompts before it.

    Prompts whose ids the pass does not have count as identical, so their index identifies them.
    """
    if prompts not in _keys_by_prompts:
        ids = getattr(prompts, "ids", None) or [text.ids for text in prompts.tokenized_texts or ()]
        counts: Counter[int] = Counter()
        keys = []
        for prompt_ids in ids or [()] * len(prompts.lengths):
            key = compute_key(list(map(int, prompt_ids)))
            keys.append((key, counts[key]))
            counts[key] += 1
        _keys_by_prompts[prompts] = keys
    return _keys_by_prompts[prompts]
