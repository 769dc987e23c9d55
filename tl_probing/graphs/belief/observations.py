"""Validation and splitting of the accuracy table that a belief model is fitted to."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tl_probing.graphs.task.mixtures import get_mixture_columns, read_mixture_weights

SPLITS = ("train", "validation", "test")


def validate_curves(curves: pd.DataFrame, graphs: Sequence[str], *, observed: bool) -> pd.DataFrame:
    """Return a validated copy of the model's input columns, plus `accuracy` and `walk` if `observed`."""
    mixture = get_mixture_columns(curves, graphs)
    numeric = [*mixture, "length", *["accuracy"] * observed]
    if missing := [column for column in ("graph", *numeric) if column not in curves]:
        raise ValueError(f"curves lacks the columns {missing}. Its columns are {list(curves.columns)}.")
    if curves.empty:
        raise ValueError("curves has no rows.")
    rows = curves[numeric].astype(float).reset_index(drop=True)
    rows.insert(len(mixture), "graph", curves["graph"].to_numpy(object))
    if not np.isfinite(rows[numeric].to_numpy()).all():
        raise ValueError(f"The columns {numeric} hold missing or infinite values. Drop those rows first.")
    if unknown := sorted(set(rows["graph"]) - set(graphs), key=str):
        raise ValueError(f"The graphs {unknown} are not among {list(graphs)}. Pass graphs={{name: graph, ...}}.")
    if (rows["length"] < 0).any():
        raise ValueError("The length column cannot be negative.")
    weights = read_mixture_weights(rows, graphs)
    if (weights < 0).any() or not np.allclose(weights.sum(axis=1), 1):
        raise ValueError(f"The mixture weights in {mixture} must be between 0 and 1 and sum to 1.")
    if not observed:
        return rows

    # The range is wider than [0, 1] to allow simulated additive noise.
    if not rows["accuracy"].between(-0.5, 1.5).all():
        raise ValueError("The accuracy column must be a probability, from 0 to 1. Divide percentages by 100.")
    if not weights[np.arange(len(rows)), pd.Index(graphs).get_indexer(rows["graph"])].all():
        raise ValueError(
            f"Some rows were observed on a graph whose weight is 0. rho is the weight of the second of {list(graphs)}: "
            "check the order of graphs=."
        )
    if "walk" in curves and curves["walk"].notna().any():
        if curves["walk"].isna().any():
            raise ValueError("Only some rows have a walk id. Give all of them one, or drop the column.")
        rows["walk"] = curves["walk"].to_numpy()
    return rows


def split_by_walk(rows: pd.DataFrame, mixture: list[str], seed: int) -> np.ndarray:
    """Assign walks to splits, 50/25/25 within each mixture. Without walk ids, all rows are training rows.

    An id that recurs under several mixtures stays in one split, since such walks may share their seed.
    """
    if "walk" not in rows:
        return np.full(len(rows), "train")
    walks = rows.sort_values([*mixture, "walk"]).drop_duplicates("walk").sample(frac=1, random_state=seed)
    order = pd.Index(walks.sort_values(mixture, kind="stable")["walk"])
    return np.array(["train", "test", "train", "validation"])[order.get_indexer(rows["walk"]) % 4]
