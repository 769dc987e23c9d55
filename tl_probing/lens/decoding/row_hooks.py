"""Hooks that act on some rows of a batch, so that variants share calls of `model.generate` where packing fails."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from tl_probing.lens.passes.forward import DeclaredCall, declare_call, declared_call
from tl_probing.lens.passes.pass_context import PassContext


def combine_row_hooks(parts: Sequence[tuple[slice, Callable[..., Tensor]]]) -> Callable[..., Tensor]:
    """Return one hook function that calls each of `parts` as if its rows were the whole batch of a declared call."""

    def edit_rows(activation: Tensor, hook: Any) -> Tensor:
        declared = declared_call.get()
        assert declared is not None
        edited = activation.clone()
        for rows, function in parts:
            with declare_call(declared.model, partial(_restrict_pass, declared, rows)):
                edited[rows] = function(edited[rows], hook)
        return edited

    return edit_rows


def _restrict_pass(declared: DeclaredCall, rows: slice, column_count: int) -> PassContext:
    call, first_column = declared.get_pass(column_count)
    return PassContext(replace(call, batch=call.batch[rows], attention_mask=call.attention_mask[rows]), first_column)
