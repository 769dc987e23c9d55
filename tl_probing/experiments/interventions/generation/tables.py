"""The tables of a generation sweep, from its replies and their scores."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from tl_probing.experiments.interventions.controlled.comparison import (
    build_measure_columns,
    compare_with_controls,
)
from tl_probing.experiments.interventions.effects import is_binary
from tl_probing.results.intervals import build_interval_columns, compute_nanmean

# The condition of the replies to the prompting baseline's prompts. It is not a control.
PROMPTING = "prompting"
FLUENCY_CHANGE_COLUMNS = ("fluency_change", "fluency_change_low", "fluency_change_high")


def get_cell_columns(table: pd.DataFrame) -> list[str]:
    return ["variant" if "variant" in table else "site", "strength"]


def build_generation_tables(
    examples: pd.DataFrame, prompts: pd.DataFrame, scores: Float[np.ndarray, " reply"]
) -> dict[str, pd.DataFrame]:
    """Return the `table`, `draws`, `examples` and `prompts` of a `GenerationSweep`.

    Args:
        examples: The replies, by run and then by prompt. The runs are in the order of `compare_with_controls`,
            followed by any prompting baseline.
        prompts: Each prompt's group and unedited reply.
        scores: The score of each row of `prompts`, followed by that of each row of `examples`.
    """
    prompt_count, groups = len(prompts), prompts["group"].to_numpy()
    baseline, values = scores[:prompt_count], scores[prompt_count:].reshape(-1, prompt_count)
    keys = examples.iloc[::prompt_count][[*get_cell_columns(examples), "condition", "draw"]].reset_index(drop=True)
    measures = {"value": values, "change": values - baseline}
    is_swept = (keys["condition"] != PROMPTING).to_numpy()
    is_proportion = is_binary(scores)
    table, draws = compare_with_controls(
        keys[is_swept],
        {name: matrix[is_swept] for name, matrix in measures.items()},
        groups,
        is_proportion=is_proportion,
    )
    if not is_swept.all():
        columns = build_measure_columns(
            {name: matrix[~is_swept] for name, matrix in measures.items()}, groups, is_proportion
        )
        row = keys[~is_swept].drop(columns="draw").assign(**columns, n_draws=1)
        table = pd.concat([table, row], ignore_index=True)

    fluency = {name: examples[name].to_numpy(float).reshape(values.shape) for name in ("fluency_loss", "repetition")}
    fluency["empty_fraction"] = (examples["token_count"] == 0).to_numpy(float).reshape(values.shape)
    fluency["fluency_change"] = fluency["fluency_loss"] - prompts["fluency_loss"].to_numpy()
    draws = draws.assign(**{name: compute_nanmean(matrix[is_swept]) for name, matrix in fluency.items()})
    table_rows = (keys["draw"] == 0).cumsum().to_numpy()
    # An empty reply has no loss, so each prompt's mean is over the draws that have one.
    means = {name: pd.DataFrame(matrix).groupby(table_rows).mean().to_numpy() for name, matrix in fluency.items()}
    change_columns = build_interval_columns({FLUENCY_CHANGE_COLUMNS: means.pop("fluency_change")}, groups)
    for offset, (name, matrix) in enumerate(means.items(), 1):
        table.insert(table.columns.get_loc("ci_high") + offset, name, compute_nanmean(matrix))
    examples = examples.assign(
        value=values.ravel(), baseline=np.tile(baseline, len(values)), change=measures["change"].ravel()
    )
    return {
        "table": table.assign(**change_columns),
        "draws": draws,
        "examples": examples,
        "prompts": prompts.assign(value=baseline),
    }
