"""The signature of a runner's job, which a store and all processes must share.

Edits and metrics are identified by their data and by their outputs on fixed inputs, never by their code.
Stores record both, so the fixed inputs are part of the saved format.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.artifacts.digest import get_digest_parts
from tl_probing.artifacts.signature import JobSignature, LegacyCheck
from tl_probing.artifacts.store import Store
from tl_probing.lens.fingerprint.model_description import get_model_epsilon
from tl_probing.lens.hook_points.sites import is_attention_map
from tl_probing.lens.models.interface import Model, get_input_device
from tl_probing.lens.runner.interventions import Intervention
from tl_probing.lens.runner.readout import FullLogitsReadout, Readout
from tl_probing.lens.runner.scoring import MAX_LOGITS_PER_CALL

type Shapes = Mapping[str, tuple[int, ...]]

# One input row for each scale, so that both small changes and large thresholds have an effect.
_INPUT_SCALES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)

get_digest_parts.register(Intervention, lambda item: [item.site, item.selection, item.parameters])
get_digest_parts.register(
    Readout, lambda item: [item.selection] if item.parameters is None else [item.selection, item.parameters]
)
# A user's function may hold anything. Its self-test reads every prompt.
get_digest_parts.register(FullLogitsReadout, lambda _: [])


def build_runner_job(
    model: Model,
    settings: Mapping[str, Any],
    get_shapes: Callable[[], Shapes],
    run_self_test: Callable[[Int[np.ndarray, " example"]], list[Tensor]],
    examples: Int[np.ndarray, " example"],
    *,
    is_fully_hashed: bool = False,
    matches_store: Callable[[Store, float], bool] = lambda *_: False,
) -> JobSignature:
    """Describe a job of the runner.

    Args:
        model: The model that it runs.
        settings: Its `Tokens` under "prompts", and any other data, interventions and readouts, in nested lists.
        get_shapes: Returns the shape of one token's activation at each site.
        run_self_test: Computes the output for some examples.
        examples: The indices of the examples for the self-test.
        is_fully_hashed: Whether processes can skip the self-test.
        matches_store: Recomputes a sample of a store's values, and compares them within a relative tolerance.

    Returns:
        The signature.
    """
    get_shapes = cache(get_shapes)
    # A metric is often a small difference of large logits, so its relative rounding error is larger than theirs.
    tolerance = max(1e-3, get_model_epsilon(model))
    key_count = max(int(tokens.lengths.max()) for tokens in settings["prompts"])

    def iterate_responses(value: Any) -> Iterator[Tensor]:
        if isinstance(value, Intervention) and len(value.selection.example):
            shape = get_shapes()[value.site]
            yield _compute_intervention_response(
                value, (shape[0], key_count) if is_attention_map(value.site) else shape
            )
        elif isinstance(value, Readout) and len(value.selection.example):
            yield _compute_readout_response(value, model)
        elif isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                yield from iterate_responses(item)

    @torch.no_grad()
    def compute_responses() -> dict[str, Tensor]:
        responses = {name: list(iterate_responses(value)) for name, value in settings.items()}
        return {name: torch.cat(tensors) for name, tensors in responses.items() if tensors}

    legacy_names = [name for name in settings if name != "prompts"]
    legacy_check = LegacyCheck(legacy_names, partial(_find_legacy_mismatches, model, legacy_names, matches_store))
    settings = {"weights": model, **settings}
    return JobSignature(settings, run_self_test, examples, tolerance, is_fully_hashed, compute_responses, legacy_check)


def _find_legacy_mismatches(
    model: Model, names: Sequence[str], matches_store: Callable[[Store, float], bool], store: Store, _: Any
) -> list[str]:
    """Release 0.1.0 hashed the closures of edits and metrics, so compare the stored values themselves."""
    # Single values from differently composed batches differ by several rounding steps.
    return [] if matches_store(store, max(1e-3, 8 * get_model_epsilon(model))) else [" or ".join(names)]


def _compute_intervention_response(intervention: Intervention, shape: tuple[int, ...]) -> Float[Tensor, " response"]:
    """Apply `intervention` to fixed rows at evenly spaced tokens, and project the relative differences to 2-D."""
    inputs, projection = _make_fixed_activations(math.prod(shape))
    if is_attention_map(intervention.site):
        inputs = inputs.abs()
    rows = np.linspace(0, len(intervention.selection.example) - 1, len(inputs)).astype(np.int64)
    outputs = intervention.apply(inputs.reshape(-1, *shape).clone(), rows).flatten(1).cpu().float()
    norms = inputs.norm(dim=1, keepdim=True) + outputs.norm(dim=1, keepdim=True)
    return ((outputs - inputs) / norms).double().matmul(projection).flatten().float()


def _compute_readout_response(readout: Readout, model: Model) -> Float[Tensor, " response"]:
    """Score two fixed logit vectors at every position. Return the normalized scores and their log scale."""
    logits = _make_fixed_rows(2, model.cfg.d_vocab)
    if readout.vocabulary is not None:
        logits = logits[:, readout.vocabulary.cpu()]
    logits = logits.to(get_input_device(model))
    row_count = len(readout.weights)
    chunk_size = max(1, MAX_LOGITS_PER_CALL // logits.shape[1])
    scores = []
    for edited, unedited in (logits, logits.flip(0)):
        for rows in np.split(np.arange(row_count), range(chunk_size, row_count, chunk_size)):
            reference = unedited.repeat(len(rows), 1) if readout.needs_unedited_logits else None
            chunk = readout.score(edited.repeat(len(rows), 1), rows, reference).cpu().double()
            scores.append(chunk * torch.from_numpy(readout.weights[rows]))
    response = torch.cat(scores)
    scale = response.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-30)
    return torch.cat([response / scale, scale.log()[None]]).float()


@cache
def _make_fixed_activations(width: int) -> tuple[Float[Tensor, "row d"], Float[Tensor, "d 2"]]:
    """Return the input rows for an intervention, and the projection of its output."""
    rows = _make_fixed_rows(len(_INPUT_SCALES) + 2, width)
    return rows[2:] * rows.new_tensor(_INPUT_SCALES)[:, None], rows[:2].T.double()


def _make_fixed_rows(row_count: int, width: int) -> Float[Tensor, "row d"]:
    # Of NumPy's and torch's generators, only RandomState guarantees the same stream in every release.
    return torch.from_numpy(np.random.RandomState(0).standard_normal((row_count, width))).float()
