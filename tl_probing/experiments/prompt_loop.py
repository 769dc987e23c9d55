"""The loop over batches of prompts of generation and monitor scans."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tl_probing.artifacts.distributed import (
    get_world_size,
    map_across_ranks,
    run_on_all_ranks,
    split_batches_across_ranks,
)
from tl_probing.artifacts.signature import require_same_settings
from tl_probing.lens.models.interface import Model
from tl_probing.lens.passes.out_of_memory import AdaptiveBatchSizer, Indices
from tl_probing.lens.tokenization.tokens import Tokens


def can_divide_prompts(model: Model, tokens: Tokens, settings: Mapping[str, Any], *, has_opaque_state: bool) -> bool:
    """Return whether processes can divide the prompts, after verifying that all have the same job.

    Args:
        model: The model.
        tokens: The prompts.
        settings: Everything else that determines the results.
        has_opaque_state: Whether a user's function takes part. It may record what it sees, so it needs every prompt.
    """
    if get_world_size() == 1 or any(run_on_all_ranks(lambda: has_opaque_state)):
        return False
    require_same_settings(lambda: {"weights": model, "prompts": tokens.ids, **settings})
    return True


def map_prompts[T](
    function: Callable[[Indices], Sequence[T]], tokens: Tokens, batches: Sequence[Indices], *, is_divided: bool
) -> list[T]:
    """Return the result for each prompt, where `function` computes those of a batch.

    A batch is halved after an out-of-memory error. With `is_divided`, each process runs some of the batches.
    """
    sizer = AdaptiveBatchSizer()

    def run_batch(batch: Indices) -> list[T]:
        parts = sizer.run_in_batches(batch, function, int(tokens.lengths[batch].max()))
        return [result for _, results in parts for result in results]

    if is_divided:
        finished = map_across_ranks(split_batches_across_ranks(batches), run_batch)
    else:
        finished = ((batch, run_batch(batch)) for batch in batches)
    by_example = {**dict(zip(batch.tolist(), results, strict=True)) for batch, results in finished}
    return [by_example[example] for example in range(len(tokens))]
