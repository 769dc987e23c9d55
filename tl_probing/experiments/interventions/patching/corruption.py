"""The hooks that corrupt one side of a patching sweep, such as noise on the subject's embeddings."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.data.arguments import as_integer
from tl_probing.hooks.adapter import EditHook
from tl_probing.hooks.add_noise import AddNoise
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.editing import editing
from tl_probing.hooks.token_hook import TokenIndex
from tl_probing.lens.models.interface import Model
from tl_probing.lens.tokenization.tokens import Tokens

# As in Meng et al. (2022).
DEFAULT_NOISE_DRAW_COUNT = 10


class Corruption:
    """Hooks that stay attached during a sweep, and act only while `is_enabled` is set.

    The runner then records the corrupted pass once, and starts each patch from its own layer and token.

    Attributes:
        hooks: The user's hooks.
        draw_count: The number of noise draws, or 1 if no hook adds noise.
        is_target: Whether the corrupted run is the one that receives the patches.
        draw: The index of the current draw.
        is_enabled: Whether the current pass is on the corrupt side.
    """

    def __init__(self, hooks: Sequence[EditHook], n_noise: int | None, seed: int, *, is_target: bool) -> None:
        if any(hook.gate is not None for hook in hooks):
            raise TypeError("corruption cannot contain a ConditionalEdit, whose flags would depend on each patch.")
        has_noise = any(isinstance(hook.edit, AddNoise) for hook in hooks)
        if n_noise is not None and not has_noise:
            raise ValueError(f"n_noise={n_noise} applies to tlp.AddNoise hooks in corruption, but there are none.")
        self.hooks = hooks
        self.draw_count = as_integer("n_noise", DEFAULT_NOISE_DRAW_COUNT if n_noise is None else n_noise, minimum=1)
        self.draw_count = self.draw_count if has_noise else 1
        self.is_target = is_target
        self.draw = 0
        self.is_enabled = False
        self._seed = seed

    def attach(self, model: Model) -> AbstractContextManager[Any]:
        hooks = [hook.replace(edit=_SwitchedEdit(self, hook.edit)) for hook in self.hooks]
        return editing(model, [(hook.site, hook) for hook in hooks])

    def reseed(self, edit: Any) -> Any:
        """Return `edit` as it acts in the current draw."""
        if not isinstance(edit, AddNoise):
            return edit
        reseeded = copy.copy(edit)
        reseeded.seed += self._seed * self.draw_count + self.draw
        return reseeded

    def find_first_positions(self, tokens: Tokens) -> Int[np.ndarray, " example"]:
        """Return each example's first corrupted position, or its length if it has none."""
        positions = tokens.lengths.copy()
        for hook in self.hooks:
            np.minimum.at(positions, *hook.select_edited_tokens(tokens))
        return positions

    def describe_draw(self, tokens: Tokens) -> list[Any]:
        """Return the data that determines the current draw, for a store's signature."""
        return [
            (hook.site, hook.select_edited_tokens(tokens), self.reseed(hook.edit), hook.heads, hook.dims)
            for hook in self.hooks
        ]


class _SwitchedEdit(Edit):
    """The current draw of `edit` while `corruption` is enabled, and otherwise the identity."""

    def __init__(self, corruption: Corruption, edit: Any) -> None:
        self._corruption = corruption
        self._edit = edit

    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        return x

    def for_place(self, place: TokenIndex) -> Edit:
        return self._corruption.reseed(self._edit).for_place(place) if self._corruption.is_enabled else self
