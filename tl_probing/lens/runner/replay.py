"""Running the model's blocks on the tokens of variants, with the arguments of a recorded pass."""

from collections.abc import Mapping
from enum import Enum
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tl_probing.lens.hook_points.hook_scope import HookScope
from tl_probing.lens.models.interface import Model, is_causal
from tl_probing.lens.passes.forward import make_pass_context
from tl_probing.lens.passes.packed_attention import PackedAttention, PackedLayout
from tl_probing.lens.passes.prefix_sharing import TreePass
from tl_probing.lens.passes.token_hooks import PackedPass, declare_packed_pass
from tl_probing.lens.runner.interventions import copy_index
from tl_probing.lens.runner.readout import Rows
from tl_probing.lens.tokenization.tokens import Tokens


class ReplayMode(Enum):
    """How the tokens of variants are arranged."""

    # Only the tokens from an edit on, many variants to a row, against the recorded keys and values.
    PACKED = "packed"
    # One whole prompt to a row, which suits recurrent and bidirectional layers. MLPs skip the unchanged tokens.
    BATCHED = "batched"
    # The same, with every module run on every token.
    UNPRUNED = "unpruned"


class Replay:
    """One recorded pass: each block's input and arguments and, for packed rows, its keys and values.

    Attributes:
        token_index: The index of each `[example, position]` among the flattened tokens of the recorded pass.
        max_start_layer: The last layer at which a variant can start. Later ones read state that it writes.
    """

    def __init__(
        self,
        model: Model,
        points: Mapping[str, Any],
        scope: HookScope,
        tokens: Tokens,
        mode: ReplayMode,
        tree_pass: TreePass | None = None,
    ) -> None:
        """Attach the hooks that record the next pass, which is over `tokens`, padded or as `tree_pass`."""
        self.model = model
        self.mode = mode
        self.is_causal = is_causal(model)
        self.blocks = list(model.blocks)
        self.max_start_layer = len(self.blocks)
        self._context = make_pass_context(model, tokens)
        padded_shape = self._context.call.attention_mask.shape
        self._shape = tree_pass.tree.shape if tree_pass else padded_shape
        self.token_index = (
            tree_pass.tree.node_index if tree_pass else np.arange(np.prod(padded_shape)).reshape(padded_shape)
        )
        self._residuals: list[Float[Tensor, "row slot d_model"]] = []
        self._block_calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        if mode is ReplayMode.PACKED:
            self._attention = tree_pass.attention if tree_pass else PackedAttention(model, padded_shape[1])
        for layer, block in enumerate(self.blocks):
            scope.add_pre_hook(block, partial(self._record_block_call, layer))
            if mode is ReplayMode.PACKED and tree_pass is None:
                self._attention.attach(scope, layer, None, padded_shape)
        scope.add_hook(points[f"blocks.{len(self.blocks) - 1}.hook_resid_post"], self._residuals.append)

    def get_residuals(self, layer: int, example: Rows, position: Rows) -> Float[Tensor, "token d_model"]:
        """Return the recorded input of `layer`, before any hook in that block. The last index is the final output."""
        recorded = self._residuals[layer].flatten(0, 1)
        return recorded.index_select(0, copy_index(self.token_index[example, position], recorded))

    def run_block(
        self,
        layer: int,
        hidden: Float[Tensor, "row slot d_model"],
        layout: PackedLayout,
        is_required: Bool[np.ndarray, "row slot"] | None = None,
    ) -> Float[Tensor, "row slot d_model"]:
        """Run one block on the first rows and slots of `layout`, as many as `hidden` has.

        With `is_required`, the output is valid only at those slots.
        """
        block = self.blocks[layer]
        row_count, slot_count = hidden.shape[:2]
        active = np.s_[:row_count, :slot_count]
        example, position = layout.example[active], layout.position.numpy()[active]
        with HookScope() as scope, declare_packed_pass(PackedPass(self._context, example, position)):
            if self.mode is ReplayMode.PACKED:
                gather = partial(self._gather_tokens, layout, active)
                self._attention.attach(scope, layer, layout, (row_count, slot_count))
            else:
                gather = partial(self._gather_examples, example[:, 0])
            if is_required is not None and self.mode is not ReplayMode.UNPRUNED:
                attention = getattr(block, "attn", None)
                # Every token contributes keys and values, but nothing else.
                for parent, name in ((attention, "q"), (attention, "o"), (block, "mlp")):
                    if isinstance(module := getattr(parent, name, None), torch.nn.Module):
                        _restrict_to_tokens(scope, module, is_required[active])
            args, kwargs = tree_map_only(Tensor, gather, self._block_calls[layer])
            output = block(hidden, *args, **kwargs)
        return output if isinstance(output, Tensor) else output[0]

    def _record_block_call(self, layer: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if layer != len(self._block_calls):
            raise NotImplementedError(f"Block {layer} does not run exactly once and in order.")
        self._residuals.append(args[0])
        self._block_calls.append((args[1:], kwargs))
        # Gemma 4 passes one layer's keys and values to later layers in a mapping.
        if layer and any(isinstance(value, Mapping) and value for value in (*args, *kwargs.values())):
            self.max_start_layer = min(self.max_start_layer, layer - 1)

    def _gather_examples(self, examples: Rows, argument: Tensor) -> Tensor:
        if argument.ndim < 2 or len(argument) == 1:
            return argument
        if len(argument) != self._shape[0]:
            raise NotImplementedError(f"A block argument of shape {tuple(argument.shape)} has no batch axis.")
        return argument.index_select(0, copy_index(examples, argument))

    def _gather_tokens(self, layout: PackedLayout, active: tuple[slice, slice], argument: Tensor) -> Tensor:
        """Gather an argument with a value per token, such as rotary embeddings. A mask is replaced in attention."""
        if argument.ndim not in (2, 3) or argument.shape[1] != self._shape[1]:
            return argument
        if id(argument) not in layout.cache:
            # A batch axis of size 1 is broadcast over the examples.
            index = self.token_index[layout.example, layout.position.numpy()] % argument.shape[:2].numel()
            layout.cache[id(argument)] = argument.flatten(0, 1)[copy_index(index, argument)]
        return layout.cache[id(argument)][active]


def _restrict_to_tokens(scope: HookScope, module: torch.nn.Module, mask: Bool[np.ndarray, "row slot"]) -> None:
    """Make a module that processes tokens independently run on the masked ones only, and return zeros elsewhere."""
    indices = np.flatnonzero(mask)

    def gather_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (args[0].flatten(0, 1)[None, copy_index(indices, args[0])], *args[1:]), kwargs

    def scatter_output(_: Tensor, output: Any) -> Any:
        if isinstance(output, tuple):
            return scatter_output(_, output[0]), *output[1:]
        # Some expert layers return flattened tokens.
        rows = output if output.ndim == 2 else output[0]
        scattered = rows.new_zeros(mask.size, *rows.shape[1:]).index_copy_(0, copy_index(indices, rows), rows)
        return scattered if output.ndim == 2 else scattered.unflatten(0, mask.shape)

    scope.add_pre_hook(module, gather_input)
    scope.add_post_hook(module, scatter_output)
