"""The cells of a sweep (every combination of site, position and head), and the tables that list them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool

from tl_probing.lens.hook_points.heads import resolve_heads
from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.selection import Position, Selection, describe_position
from tl_probing.lens.tokenization.tokens import Tokens, get_token_strings

type SweptPosition = Position | Literal["each"]
type SweptHeads = int | Sequence[int] | Literal["each"] | None
# The value of a table's `position` column.
type PositionLabel = int | str


@dataclass(frozen=True, eq=False)
class Cell:
    """One cell. `position` and `head` label it in a table; `selection` and `heads` are what it edits."""

    site: str
    position: PositionLabel
    selection: Selection
    head: int | None
    heads: Any


def is_each(value: object) -> bool:
    return isinstance(value, str) and value == "each"


def select_each_position(*prompt_sets: Tokens) -> dict[PositionLabel, Selection]:
    """Return a selection in the first prompt set for every position.

    Positions count from 0 if all prompts have the same length. Otherwise they count from the end, and each covers the
    examples that have a token other than BOS at that position in every set.
    """
    first = prompt_sets[0]
    lengths = np.stack([tokens.lengths for tokens in prompt_sets])
    if not np.ptp(lengths):
        return {position: first.select(position) for position in range(lengths.max())}
    common_lengths = np.min([tokens.lengths - tokens.has_bos for tokens in prompt_sets], axis=0)
    selections: dict[PositionLabel, Selection] = {}
    for position in range(-common_lengths.max(), 0):
        examples = np.flatnonzero(common_lengths >= -position)
        selections[position] = Selection(examples, first.lengths[examples] + position)
    return selections


def get_position_label(pos: SweptPosition) -> PositionLabel:
    if isinstance(pos, int | np.integer):
        return int(pos)
    return pos if isinstance(pos, str) else describe_position(pos)


def build_cells(
    shapes: Mapping[str, tuple[int, ...]], selections: Mapping[PositionLabel, Selection], heads: SweptHeads
) -> list[Cell]:
    """Return the cells ordered by site, position and head. `shapes` has one token's activation shape for each site."""
    cells = []
    for site, shape in shapes.items():
        resolve_heads(0 if is_each(heads) else heads, shape, site)  # type: ignore[arg-type]
        for label, selection in selections.items():
            if is_each(heads):
                cells += [Cell(site, label, selection, head, head) for head in range(shape[0])]
            else:
                cells.append(Cell(site, label, selection, None, heads))
    return cells


def build_cell_table(cells: Sequence[Cell]) -> pd.DataFrame:
    table = pd.DataFrame([{"site": cell.site, "position": cell.position, "head": cell.head} for cell in cells])
    return table if cells[0].head is not None else table.drop(columns="head")


def build_coverage_mask(
    selections: Sequence[Selection | None], value_count: int, example_count: int
) -> Bool[np.ndarray, "cell value"]:
    """Return which examples have a token in each selection. None, and a metric's single value, cover all examples."""
    if value_count != example_count:
        return np.ones((len(selections), 1), dtype=bool)
    has_token = np.zeros((len(selections), example_count), dtype=bool)
    for row, selection in zip(has_token, selections, strict=True):
        row[slice(None) if selection is None else selection.example] = True
    return has_token


def get_position_tokens(model: Model, tokens: Tokens, labels: Iterable[PositionLabel]) -> dict[int, str]:
    """Return the longest prompt's token at each integer position in `labels`, for axis labels."""
    strings = get_token_strings(model, tokens.ids[int(tokens.lengths.argmax())])
    return {label: strings[label] for label in labels if isinstance(label, int)}


def build_example_table(keys: pd.DataFrame, **values: np.ndarray) -> pd.DataFrame:
    """Return a row for each row of `keys` and each example, from arrays that broadcast to `[key, example]`."""
    arrays = np.broadcast_arrays(*values.values())
    example_count = arrays[0].shape[1]
    columns = {name: array.ravel() for name, array in zip(values, arrays, strict=True)}
    table = keys.loc[keys.index.repeat(example_count)].reset_index(drop=True)
    return table.assign(example=np.tile(np.arange(example_count), len(keys)), **columns)


def describe_cell(row: pd.Series | Mapping[str, Any]) -> str:
    """Describe the cell or the variant of a table's row, as in "blocks.0.attn.hook_z (head 3, position -1)"."""
    details = []
    if "head" in row:
        details.append(f"heads {row['head']!r}" if isinstance(row["head"], str) else f"head {row['head']}")
    if "dim" in row:
        details.append(f"dimension {row['dim']}")
    if "position" in row:
        details.append("all positions" if row["position"] == "all" else f"position {row['position']}")
    if "strength" in row:
        details.append(f"strength {row['strength']:g}")
    name = f"the variant {row['variant']!r}" if "variant" in row else row["site"]
    return f"{name} ({', '.join(details)})" if details else name
