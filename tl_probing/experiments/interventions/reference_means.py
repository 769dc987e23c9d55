"""Fitting the means that mean ablation by position writes."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from numpy.typing import ArrayLike

from tl_probing.activations.extract import extract
from tl_probing.data.activation_tensor import get_provenance
from tl_probing.data.arguments import as_row_values
from tl_probing.data.labels import as_array
from tl_probing.hooks.position_means import PositionMeans
from tl_probing.lens.hook_points.sites import Sites
from tl_probing.lens.models.interface import Model, require_model
from tl_probing.lens.tokenization.tokens import Prompts, encode_prompts
from tl_probing.numerics.rows import as_rows


def fit_position_means(
    model: Model,
    reference: Prompts,
    sites: Sites,
    *,
    templates: ArrayLike | None = None,
    prompt_templates: ArrayLike | None = None,
) -> dict[str, PositionMeans]:
    """Fit mean ablation by position: each token is replaced by the mean of the reference prompts at its position.

    With `templates`, this is the ablation that Wang et al. (2022) use to test a circuit.

    Args:
        model: A `TransformerBridge` or a `HookedTransformer`.
        reference: The prompts to average over: strings, chats or token ids.
        sites: Hook names, with `*` for the layer.
        templates: A template id for each reference prompt. Each template then has its own means, and all of its
            prompts must have the same number of tokens. By default, the mean at a position is over all reference
            prompts that are long enough.
        prompt_templates: The template id of each prompt that will be edited. By default, `templates`: the prompts
            correspond to the reference prompts row for row.

    Returns:
        An edit for each site, for `build_hooks` or `edit_sweep`.

    Raises:
        ValueError: If the prompts of a template differ in length, or `prompt_templates` has an unknown id.
    """
    require_model(model)
    lengths = encode_prompts(model, reference, name="reference").lengths
    codes, prompt_codes = _encode_templates(templates, prompt_templates, lengths)
    template_lengths = pd.Series(lengths).groupby(codes).max().to_numpy()
    acts = extract(model, reference, sites, pos=slice(0, None))
    example, position = (acts.rows[column].to_numpy() for column in ("example", "position"))
    shape = (len(template_lengths), int(lengths.max()))
    cells = torch.from_numpy(np.ravel_multi_index((codes[example], position), shape))
    edits = {}
    for site in acts.sites:
        rows = as_rows(acts[site])
        counts = torch.bincount(cells, minlength=shape[0] * shape[1]).clamp(min=1)
        means = rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, cells, rows) / counts[:, None]
        edits[site] = PositionMeans(
            means.unflatten(0, shape), template_lengths, prompt_codes, get_provenance(acts[site])
        )
    return edits


def _encode_templates(
    templates: ArrayLike | None, prompt_templates: ArrayLike | None, lengths: Int[np.ndarray, " reference"]
) -> tuple[Int[np.ndarray, " reference"], Int[np.ndarray, " example"] | None]:
    """Return the template index of each reference prompt, and of each prompt to edit."""
    if templates is None:
        if prompt_templates is not None:
            raise ValueError("prompt_templates requires templates, the template of each reference prompt.")
        return np.zeros_like(lengths), None
    codes, names = pd.factorize(as_row_values("templates", templates, len(lengths)), use_na_sentinel=False)
    for code, name in enumerate(names.tolist()):
        if len(distinct := np.unique(lengths[codes == code])) > 1:
            raise ValueError(
                f"The reference prompts of template {name!r} have {distinct.tolist()} tokens, so their positions do "
                "not correspond. Give each length its own template id."
            )
    if prompt_templates is None:
        return codes, codes
    prompt_names = as_array(prompt_templates).ravel()
    prompt_codes = pd.Index(names).get_indexer(pd.Index(prompt_names))
    if (prompt_codes < 0).any():
        unknown = prompt_names[prompt_codes < 0].tolist()[0]
        raise ValueError(f"prompt_templates contains {unknown!r}, which is the template of no reference prompt.")
    return codes, prompt_codes
