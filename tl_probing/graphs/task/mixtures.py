"""The table columns that describe a mixture of graphs: `rho`, or `share_<name>` for each graph."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from tl_probing.graphs.task.walks import Walks


def describe_mixture(walks: Walks) -> dict[str, float]:
    """Return the value of each mixture column for `walks`."""
    if len(walks.shares) == 2:
        return {"rho": float(walks.shares[1])}
    return {f"share_{name}": float(weight) for name, weight in zip(walks.task.names, walks.shares, strict=True)}


def get_mixture_columns(rows: pd.DataFrame, graphs: Sequence[str]) -> list[str]:
    """Return a `share_<name>` column for each graph, or else `rho`, the weight of the second of two graphs."""
    weight_columns = [f"share_{graph}" for graph in graphs]
    if set(weight_columns) <= set(rows.columns):
        return weight_columns
    if len(graphs) > 2:
        raise ValueError(f"rho mixes two graphs. For {len(graphs)}, curves must have the columns {weight_columns}.")
    return ["rho"] if len(graphs) == 2 or "rho" in rows else []


def read_mixture_weights(rows: pd.DataFrame, graphs: Sequence[str]) -> Float[np.ndarray, "row graph"]:
    """Return the weight of each graph in each row's mixture."""
    if len(graphs) == 1:
        return np.ones((len(rows), 1))
    values = rows[get_mixture_columns(rows, graphs)].to_numpy(float)
    return values if values.shape[1] == len(graphs) else np.column_stack([1 - values, values])
