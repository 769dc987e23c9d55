"""Planning the rows of examples that may have a label for each token."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tl_probing.activations.plan import ExtractionPlan, Pool, plan_rows
from tl_probing.data.examples import Examples
from tl_probing.data.labeled_tokens import get_token_values
from tl_probing.data.labels import as_array
from tl_probing.lens.models.interface import Model
from tl_probing.lens.tokenization.tokens import Tokens


def resolve_position(examples: Examples, pos: Any, pool: Pool | None) -> Any:
    """Return `pos`, whose default is every token if the tokens have labels."""
    return "all" if pos is None and pool is None and examples.token_labels else pos


def plan_labeled_rows(model: Model, examples: Examples, tokens: Tokens, pos: Any, pool: Pool | None) -> ExtractionPlan:
    """Plan rows as `plan_rows` does, and give each the labels of its token. A token without any label gets no row."""
    if examples.token_labels and pool in ("mean", "max"):
        raise ValueError(f"pool={pool!r} combines tokens, so labels must have one value for each text, not each token.")
    plan = plan_rows(model, examples, tokens, resolve_position(examples, pos, pool), pool)
    if examples.tokens is None or not examples.token_labels:
        return plan
    layout = examples.tokens.layout
    columns = {name: get_token_values(values, layout, plan.rows) for name, values in examples.token_labels.items()}
    is_labeled = ~np.all([pd.isna(values) for values in columns.values()], axis=0)
    if not is_labeled.any():
        raise ValueError("None of the tokens that pos selects has a label.")
    labels = pd.DataFrame({name: as_array(values[is_labeled]) for name, values in columns.items()})
    rows = plan.rows[is_labeled].reset_index(drop=True)
    if "label" in labels:
        rows["label"] = labels.pop("label")
    # Each row is one token, because the tokens are not pooled.
    return replace(plan, rows=rows.join(labels), tokens=plan.tokens.select_rows(is_labeled), row=np.arange(len(rows)))
