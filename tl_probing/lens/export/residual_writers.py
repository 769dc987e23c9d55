"""The weights that write to the residual stream, and a pass of the model with new values for them."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.lens.export.checkpoint import Checkpoint
from tl_probing.lens.hook_points.hook_scope import HookScope
from tl_probing.lens.hook_points.user_hooks import has_user_hooks
from tl_probing.lens.models.interface import Model, evaluation_mode, list_modules
from tl_probing.lens.passes.forward import call_model

_OUTPUT_PROJECTION = re.compile(
    r".*\.(o_proj|out_proj|c_proj|dense|wo|down_proj|dense_4h_to_h|fc2|fc_out|w2|output_linear)"
    r"(\.weight|\.bias|_bias)?"
)
_SAMPLE_LENGTH = 32


def find_writer_axes(checkpoint: Checkpoint) -> dict[str, int]:
    """Return the key of each weight and bias that writes to the residual stream, and its axis of size `d_model`.

    Raises:
        ValueError: If a norm follows a sublayer.
    """
    model = checkpoint.model
    if post_norms := [site for site in model.hook_dict if re.fullmatch(r"blocks\.\d+\.ln\d_post\.hook_out", site)]:
        raise ValueError(
            f"Cannot fold a projection into this architecture: a norm ({post_norms[0].removesuffix('.hook_out')}) "
            "follows the sublayer, and its gain restores the direction. Use hooks instead."
        )
    embeddings = tuple(f"{component.name}." for component in _list_embeddings(model))
    blocks = tuple(f"{block.name}." for block in model.blocks)
    axes = {}
    for key, tensor in checkpoint.tensors.items():
        if key.startswith(embeddings) or (key.startswith(blocks) and _OUTPUT_PROJECTION.fullmatch(key)):
            axis = _get_output_axis(checkpoint.skeleton.get_submodule(key.rpartition(".")[0]), key)
            if tensor.ndim and tensor.shape[axis] == model.cfg.d_model:
                axes[key] = axis
    return axes


def record_block_outputs(
    checkpoint: Checkpoint, replacements: Mapping[str, Tensor]
) -> list[Float[Tensor, "token d_model"]]:
    """Return each block's output on sample tokens, as the model computes it with `replacements` for some weights.

    Only one block's replacements are on the device at a time, and no tensor of the model is written to.
    """
    model = checkpoint.model
    if has_user_hooks(model):
        raise ValueError("The model has hooks attached, which a checkpoint cannot hold. Remove them first.")
    outputs = []
    with evaluation_mode(model), HookScope() as scope, ExitStack() as active_replacements:

        def replace_weights(component: Any, *_: Any) -> None:
            # By component, because the unembedding may share the embedding's tensor.
            keys = {id(checkpoint.tensors[key]): key for key in replacements if key.startswith(f"{component.name}.")}
            for module in list_modules(component):
                for name, weight in module._parameters.items():
                    if weight is not None and id(weight) in keys:
                        active_replacements.callback(module._parameters.__setitem__, name, weight)
                        replacement = replacements[keys[id(weight)]].to(weight.device)
                        module._parameters[name] = torch.nn.Parameter(replacement, requires_grad=False)

        for component in (*_list_embeddings(model), *model.blocks):
            scope.add_pre_hook(component, partial(replace_weights, component))
            scope.add_hook(component.hook_out, lambda _: active_replacements.close())
        for block in model.blocks:
            scope.add_hook(block.hook_out, lambda x: outputs.append(x.flatten(0, -2).cpu()))
        ids = torch.linspace(0, model.cfg.d_vocab - 1, min(_SAMPLE_LENGTH, model.cfg.n_ctx)).long()[None]
        call_model(model, ids, torch.ones_like(ids, dtype=torch.bool))
    return outputs


def _list_embeddings(model: Model) -> list[Any]:
    return [model.embed, *([model.pos_embed] if hasattr(model, "pos_embed") else [])]


def _get_output_axis(module: torch.nn.Module, key: str) -> int:
    if key.endswith("bias"):
        return -1
    if key.endswith("down_proj"):
        # Stacked experts. Their layout differs between architectures, and `down_proj` may be square.
        return -1 if module.gate_up_proj.shape[-1] == 2 * module.down_proj.shape[-2] else -2  # type: ignore[index]
    # GPT-2's `Conv1D` and an embedding hold `[in, out]`.
    return 0 if isinstance(module, torch.nn.Linear) else -1
