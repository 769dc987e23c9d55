"""Concept scrubbing (Belrose et al. 2023): erasing at several sites at once."""

from numpy.typing import ArrayLike

from tl_probing.activations.extract import extract
from tl_probing.activations.inputs import tokenize_examples
from tl_probing.activations.plan import ExtractionPlan, Pool
from tl_probing.activations.settings import serialize_position
from tl_probing.activations.token_labels import plan_labeled_rows
from tl_probing.artifacts.distributed import create_progress_bar
from tl_probing.data.arguments import as_seed
from tl_probing.erasers.concepts import Continuous
from tl_probing.erasers.eraser import Eraser
from tl_probing.erasers.scrubber import Scrubber
from tl_probing.experiments.erasure.methods import Method, as_erasure_method, require_erasable
from tl_probing.experiments.site_loop import map_sites
from tl_probing.experiments.splitting import RowSubset, require_labels
from tl_probing.hooks.editing import editing
from tl_probing.lens.hook_points.sites import Sites, find_sites
from tl_probing.lens.models.interface import Model, evaluation_mode, get_input_device
from tl_probing.lens.passes.recording import record_sites
from tl_probing.lens.positions.selection import Position
from tl_probing.lens.tokenization.tokens import Prompts, Tokens


def scrub(
    model: Model,
    data: Prompts,
    sites: Sites,
    *,
    method: Method = "leace",
    label: str | list[str] = "label",
    pos: Position | None = None,
    pool: Pool | None = None,
    truncate: bool = False,
    continuous: Continuous = False,
    shrinkage: float | None = None,
    C: float | None = None,
    max_rounds: int | None = None,
    min_rounds: int | None = None,
    groups: ArrayLike | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Scrubber:
    """Fit an eraser at each site in model order, on the activations with the earlier erasers applied.

    During fitting, the earlier erasers edit `pos` for texts (by default the last token, or "all" with mean
    pooling or per-token labels), and "all" for words. Pass the same position to `.hooks(pos=...)`.

    Args:
        model: The TransformerLens model.
        data: Labeled data, in any form that `extract` takes. For token ids, use `Examples.from_tokens`.
        sites: Hook names or patterns.
        method: "leace", "inlp", "mean_projection", or a function `(rows, labels) -> Eraser`.
        label: The column of the data's rows to erase. Several columns are erased together, and a `method` function
            gets them as a DataFrame.
        pos: The tokens to extract and edit: an index, "all", a selector or a slice.
        pool: As for `extract`, except for "max".
        truncate: Truncate texts that are longer than the model's context.
        continuous: As for `leace`. Only for the built-in methods.
        shrinkage: As for `leace`. Only for that method.
        C: As for `inlp`. Only for that method.
        max_rounds: As for `inlp`. Only for that method.
        min_rounds: As for `inlp`. Only for that method.
        groups: As for `inlp`. Only for that method.
        seed: Seeds the dev split of INLP.
        progress: Show a progress bar.

    Returns:
        The erasers by site.

    Raises:
        ValueError: If an argument belongs to another method, or `label` is not a column.
        TypeError: If a `method` function does not return an `Eraser`.
    """
    seed = as_seed(seed)
    erasure_method = as_erasure_method(method).bind_options(
        continuous=None if continuous is False else continuous,
        shrinkage=shrinkage,
        C=C,
        max_rounds=max_rounds,
        min_rounds=min_rounds,
        groups=groups,
    )
    examples, tokens = tokenize_examples(model, data, truncate=truncate)
    plan = plan_labeled_rows(model, examples, tokens, pos, pool)
    require_erasable(plan)
    if missing := [name for name in ([label] if isinstance(label, str) else label) if name not in plan.rows]:
        raise ValueError(f"The rows have no column {missing[0]!r}. They have {', '.join(map(str, plan.rows))}.")
    if label == "label":
        require_labels(plan.rows)

    def fit_site(site: str, subsets: list[RowSubset]) -> Eraser:
        return erasure_method.fit(subsets[0][site], subsets[0].rows[label], seed)

    scrubber = Scrubber({})
    edit_position = _get_edit_position(plan)
    ordered_sites = _sort_sites_by_execution(model, sites, tokens)
    with create_progress_bar("Scrubbing", len(ordered_sites), "site", progress) as bar:
        for site in ordered_sites:
            with editing(model, scrubber.hooks(pos=edit_position)):
                acts = extract(model, data, site, pos=pos, pool=pool, truncate=truncate)
            (eraser,) = map_sites(
                fit_site,
                [site],
                [RowSubset.from_activations(acts)],
                settings={"method": erasure_method, "label": label, "seed": seed},
                description="Erasing",
                progress=False,
                device=get_input_device(model),
            )
            eraser.provenance["fit"] = eraser.provenance["fit"] | {"after_erasing": list(scrubber)}
            scrubber.erasers[site] = eraser
            bar.update()
    return scrubber


def _get_edit_position(plan: ExtractionPlan) -> Position:
    """Return a position that selects the tokens of `plan` in any batch of texts."""
    if plan.unit == "word":
        return "all"
    if plan.pool == "last" and plan.pos == "all":
        return -1
    if plan.pool in ("first", "last") or serialize_position(plan.pos) is None:
        raise ValueError(
            'To scrub, pos must name the same tokens for a hook as for the rows: an index, "all", a selector or a '
            'slice, with no pool but "mean".'
        )
    return plan.pos


def _sort_sites_by_execution(model: Model, sites: Sites, tokens: Tokens) -> list[str]:
    executed: list[str] = []
    shortest = tokens.take(tokens.lengths.argsort()[:1])
    with evaluation_mode(model):
        record_sites(model, shortest, find_sites(model, sites), lambda site, _: executed.append(site))
    return executed
