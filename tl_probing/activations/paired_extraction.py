"""Extracting two lists of prompts in shared passes, so that the prefix of each pair runs once."""

from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from tl_probing.activations.activations import Activations
from tl_probing.activations.extract import extract
from tl_probing.activations.inputs import tokenize_examples
from tl_probing.activations.plan import get_default_position
from tl_probing.activations.token_labels import plan_labeled_rows
from tl_probing.lens.hook_points.sites import Sites
from tl_probing.lens.hook_points.user_hooks import has_user_hooks
from tl_probing.lens.models.interface import Model, require_model
from tl_probing.lens.positions.selection import Position, as_position
from tl_probing.lens.positions.selectors import Selector
from tl_probing.lens.tokenization.tokens import Prompts


def extract_pairs(
    model: Model,
    first: Prompts,
    second: Prompts,
    sites: Sites,
    *,
    pos: Position | None = None,
    labels: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    progress: bool = False,
) -> tuple[Activations, Activations]:
    """Return what `extract` returns for `first`, with `labels` and `groups`, and for `second`."""
    require_model(model)
    pos = as_position(pos)
    sides: list[tuple[Any, Any, Any]] = [(first, labels, groups), (second, None, None)]
    options: dict[str, Any] = {"pos": pos, "progress": progress}
    # A hook, or a position for each example, refers to the examples of one side.
    if _are_texts(first, second) and isinstance(pos, int | Selector | None) and not has_user_hooks(model):
        tokenized = [tokenize_examples(model, *side) for side in sides]
        first_default, second_default = (get_default_position(tokens, None) for _, tokens in tokenized)
        if pos is not None or (first_default == second_default and not isinstance(first_default, list)):
            plans = [plan_labeled_rows(model, examples, tokens, pos, None) for examples, tokens in tokenized]
            joined = extract(model, [*side for side, _, _ in sides], sites, **options)
            row_ranges = (slice(len(plans[0].rows)), slice(len(plans[0].rows), None))
            first_acts, second_acts = (
                replace(
                    joined,
                    tensors={site: matrix[row_range] for site, matrix in joined.tensors.items()},
                    rows=plan.rows,
                    texts=examples.texts,
                    provenance=joined.provenance | {"data": examples.source},
                )
                for row_range, plan, (examples, _) in zip(row_ranges, plans, tokenized, strict=True)
            )
            return first_acts, second_acts
    first_acts = extract(model, first, sites, labels=labels, groups=groups, **options)
    return first_acts, extract(model, second, sites, **options)


def _are_texts(first: Any, second: Any) -> bool:
    """Return whether both are nonempty lists of strings, or both of chats."""
    if not all(isinstance(side, list) and side for side in (first, second)):
        return False
    prompts = [*first, *second]
    return all(isinstance(prompt, str) for prompt in prompts) or all(
        isinstance(prompt, list) and prompt and isinstance(prompt[0], dict) for prompt in prompts
    )
