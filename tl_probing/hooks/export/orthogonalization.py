"""Folding directional ablation into a model's weights."""

from os import PathLike
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.artifacts.files import lock_path, make_temporary_directory, replace_directory
from tl_probing.hooks.ablate_direction import AblateDirection
from tl_probing.hooks.build import require_matching_edits
from tl_probing.hooks.direction import DirectionLike
from tl_probing.lens.export.checkpoint import Checkpoint
from tl_probing.lens.export.residual_writers import find_writer_axes, record_block_outputs
from tl_probing.lens.models.interface import Model, lock_model, require_model, unwrap_compiled

_CHUNK_ROW_COUNT = 4096
# The bound on the remaining component, in units of the rounding error of one addition to the residual stream.
_ROUNDING_FACTOR = 16
_MIN_TOLERANCE = 1e-3


def orthogonalize_weights(
    model: Model, direction: DirectionLike, output_directory: str | PathLike[str], *, transfer: bool = False
) -> Path:
    """Write a Hugging Face checkpoint that cannot write `direction` to its residual stream (Arditi et al. 2024).

    The direction is projected out of the embeddings and of every matrix and bias that writes to the stream. Tied
    embeddings are untied. The checkpoint computes what `model` does under these hooks, which include BOS:

        tlp.build_hooks(model, tlp.AblateDirection(direction), tlp.find_residual_sites(model), pos=slice(0, None))

    Args:
        model: A `TransformerBridge` whose weights are not processed. It is not changed.
        direction: A direction or a subspace, as for `AblateDirection`.
        output_directory: A new or empty directory for the weights, in the model's dtype, and the tokenizer. It is
            filled only when the checkpoint is complete.
        transfer: Allow a direction that was fitted on another model.

    Returns:
        `output_directory`, with `~` expanded.

    Raises:
        ValueError: If `direction` is not valid for this model, if a norm follows a sublayer (Gemma, OLMo 2, BERT), or
            if the model is a `HookedTransformer`, has hooks, or has processed, quantized or PEFT weights.
        FileExistsError: If `output_directory` is not empty.
    """
    require_model(model)
    model = unwrap_compiled(model)
    edit = AblateDirection(direction)
    if edit.width != model.cfg.d_model:
        raise ValueError(f"direction has width {edit.width}, but the residual stream has {model.cfg.d_model}.")
    path = Path(output_directory).expanduser()
    _require_empty(path)
    with lock_model(model), torch.no_grad():
        checkpoint = Checkpoint(model)
        require_matching_edits(model, [] if transfer else [edit])
        axes = find_writer_axes(checkpoint)
        projected = {key: _project_weight(edit, checkpoint.tensors[key], axis) for key, axis in axes.items()}
        _require_orthogonal(record_block_outputs(checkpoint, projected), edit.basis)
        target = path.resolve()
        with make_temporary_directory(target) as directory:
            checkpoint.write(directory, projected)
            with lock_path(target):
                _require_empty(path)
                replace_directory(directory, target)
    return path


def _require_empty(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"output_directory must be new or empty, but {path} is not.")


def _project_weight(edit: AblateDirection, weight: Tensor, axis: int) -> Tensor:
    """Return a projected copy on the CPU. Only a chunk at a time is converted to float32."""
    projected = torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
    sources, targets = (torch.atleast_2d(tensor.movedim(axis, -1)) for tensor in (weight, projected))
    # Stacked experts are a batch of matrices.
    step = 1 if sources.ndim > 2 else _CHUNK_ROW_COUNT
    for source, target in zip(sources.split(step), targets.split(step), strict=True):
        target.copy_(edit(source))
    return projected


def _require_orthogonal(outputs: list[Float[Tensor, "token d"]], basis: Float[Tensor, "d rank"]) -> None:
    """Check the defining property, so that an unknown writer or norm is an error and not a wrong checkpoint."""
    basis = basis.cpu().double()
    scale = 0.0
    for layer, output in enumerate(outputs):
        # Rounding errors persist when a later block cancels large values.
        scale = torch.clamp((output.double().square() @ basis.square()).sum(dim=1), min=scale)  # type: ignore[assignment]
        tolerance = max(_ROUNDING_FACTOR * torch.finfo(output.dtype).eps, _MIN_TOLERANCE)
        remaining = (output.double() @ basis).square().sum(dim=1)
        if not (remaining / (scale + torch.finfo(torch.float64).tiny)).mean() <= tolerance**2:
            raise ValueError(
                f"Cannot fold a projection into this architecture: the output of block {layer} still has the direction "
                "after its output matrices are projected, as when a norm acts on the stream. Use hooks instead."
            )
