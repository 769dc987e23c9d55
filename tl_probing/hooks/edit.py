"""The base class of edits, which map activations to activations, and its `at`, which creates a hook."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.artifacts.model_identity import require_same_model
from tl_probing.artifacts.provenance import Provenance
from tl_probing.artifacts.saveable import Saveable
from tl_probing.data.activation_tensor import ActivationTensor, attach_provenance, get_provenance
from tl_probing.hooks.adapter import EditHook
from tl_probing.hooks.dimensions import Dims
from tl_probing.hooks.direction import Direction, DirectionLike
from tl_probing.hooks.token_hook import During, Hook, TokenIndex
from tl_probing.lens.positions.selection import Position
from tl_probing.lens.runner.gating import Gate
from tl_probing.numerics.rows import as_tensor


class Edit(Saveable, ABC):
    """A function from activations to activations. A subclass implements one method, `apply`.

    Attributes:
        width: The size of the vectors that this edit takes, or None for any.
        provenance: What it was fitted on. A hook rejects any other model.
    """

    width: int | None = None
    provenance: Provenance = {}  # noqa: RUF012

    @abstractmethod
    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        """Edit each row independently of the others.

        This edit's tensors and `nn.Module` attributes are on the device and in the dtype of `x`. Modules are in
        evaluation mode.

        Args:
            x: A private `[row, d]` copy of the activations, in at least float32.

        Returns:
            The edited rows, in the shape of `x`.
        """

    def for_place(self, place: TokenIndex) -> Edit:
        """Specialize the edit for the tokens that a hook is about to edit. Override this if it varies by token.

        Args:
            place: The example and the position of each row that `apply` will receive.

        Returns:
            The edit for those rows. By default, this edit.
        """
        return self

    @property
    def varies_by_token(self) -> bool:
        """Whether two tokens with equal activations can be edited differently, so that no pass may merge them."""
        return type(self).for_place is not Edit.for_place

    def split_gate(self, transfer: bool = False) -> tuple[Gate | None, Edit]:
        """Separate the condition of a `ConditionalEdit` from what it does. Hooks call this.

        Args:
            transfer: Whether the gate accepts a model other than the one that it was fitted on.

        Returns:
            The gate that selects tokens, and the edit to apply to them. By default, None and this edit.
        """
        return None, self

    def get_direction(self) -> Direction | None:
        """Return the direction or subspace in which this edit acts. Override it together with `replace_direction`.

        Returns:
            The direction, or by default None. Sweeps build controls of an edit that has one by replacing it.
        """
        return None

    def replace_direction(self, direction: DirectionLike) -> Edit:
        """Build the same edit along another direction. A `Steer` keeps its norm, and a `ClampDirection` its bounds.

        Args:
            direction: A direction with the width and the rank of `get_direction().basis`.

        Returns:
            A copy of this edit, with the same provenance.

        Raises:
            TypeError: If this edit has no direction.
        """
        raise TypeError(f"{self!r} has no direction to replace.")

    def __call__(self, x: Any, *, transfer: bool = False) -> Any:
        """Return an edited copy of `x`.

        Args:
            x: A `[..., d]` tensor or array.
            transfer: Allow activations of a model other than the one that this edit was fitted on.

        Returns:
            A tensor or an array, like `x` and in its shape.

        Raises:
            ValueError: If `x` has another width or comes from another model, or `apply` changes the shape.
        """
        if not transfer:
            require_same_model(self.provenance, get_provenance(x), self)
        rows = as_tensor(x)
        shape = rows.shape
        if self.width not in (None, shape[-1]):
            raise ValueError(f"{self!r} takes vectors of width {self.width}, got width {shape[-1]}.")
        # A sweep calls this for every variant and batch, so each avoidable tensor operation is skipped.
        flat = rows if len(shape) == 2 else rows.reshape(-1, shape[-1])
        edited = self._match_device_and_dtype(flat).apply(flat.clone())
        if not isinstance(edited, Tensor) or edited.shape != flat.shape:
            actual = tuple(edited.shape) if isinstance(edited, Tensor) else edited
            raise ValueError(f"{type(self).__name__}.apply must return shape {tuple(flat.shape)}, got {actual}.")
        edited = edited if flat is rows else edited.reshape(shape)
        if not isinstance(x, Tensor):
            return edited.detach().numpy()
        edited = edited.to(x.dtype) if x.is_floating_point() else edited
        return attach_provenance(edited, x.provenance, x.groups) if isinstance(x, ActivationTensor) else edited

    def at(
        self,
        site: str,
        *,
        pos: Position,
        heads: int | Sequence[int] | None = None,
        dims: Dims | None = None,
        during: During | None = None,
        transfer: bool = False,
    ) -> Hook:
        """Create a hook that applies this edit.

        Args:
            site: One hook name.
            pos: An index, a slice, "all" (every token but BOS), a selector such as `Role("user")`, or a list
                with one entry per example. It counts within each example, so -1 never selects padding.
            heads: At a per-head site, the heads to edit.
            dims: The entries of the last axis to edit, such as neurons at `mlp.hook_post`: an index, a slice or a
                list. At a per-head site they count within each head.
            during: In generation, edit the "prompt", the "new" tokens or "both". By default new tokens are
                edited when `pos` runs to the end of the text: -1, "all", an open slice or `Role("assistant")`.
            transfer: Allow a model other than the one that this edit was fitted on.

        Returns:
            The `(name, function)` pair that `run_with_hooks` and `hooks` take.

        Raises:
            ValueError: If `site` is a pattern, or `during` is not one of its options.
            TypeError: If `pos` is None.
        """
        return Hook(site, EditHook(self, site, pos, heads, during, transfer, dims))

    def _match_device_and_dtype(self, x: Tensor) -> Edit:
        # Not cached, so that gradients and in-place updates of the edit's tensors take effect.
        movable = {name: value for name, value in vars(self).items() if isinstance(value, Tensor | torch.nn.Module)}
        moved = {name: _move_value(value, x) for name, value in movable.items()}
        if all(value is movable[name] for name, value in moved.items()):
            return self
        local = copy.copy(self)
        vars(local).update(moved)
        return local

    def __repr__(self) -> str:
        attributes = (
            f"{name}={list(value.shape) if isinstance(value, Tensor) else value!r}"
            for name, value in vars(self).items()
            if isinstance(value, Tensor | int | float | str)
            and name != "width"
            and not name.startswith("_")
            # An option that is at its class's default is omitted.
            and not (value is False and getattr(type(self), name, None) is False)
        )
        return f"{type(self).__name__}({', '.join(attributes)})"


def _move_value(value: Any, like: Tensor) -> Any:
    """Return a tensor or a module on the device and in the dtype of `like`, leaving the original unchanged."""
    if isinstance(value, Tensor):
        # A blocking copy to a GPU would wait for every queued kernel, in each pass.
        non_blocking = value.is_cpu and like.is_cuda
        return value.to(like.device, like.dtype if value.is_floating_point() else None, non_blocking=non_blocking)
    if not isinstance(value, torch.nn.Module):
        return value
    # `Module.to` works in place. Dropout or batch statistics would make a row depend on its batch.
    module = copy.copy(value)
    module.training = False
    for name in ("_parameters", "_buffers", "_modules"):
        vars(module)[name] = {key: _move_value(member, like) for key, member in vars(value)[name].items()}
    return module
