"""Pairing each patched token with the source token that it is read from."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from tl_probing.experiments.interventions.cells import (
    PositionLabel,
    SweptPosition,
    get_position_label,
    is_each,
    select_each_position,
)
from tl_probing.hooks.token_hook import select_suffixes
from tl_probing.lens.positions.selection import Selection, require_every_example
from tl_probing.lens.tokenization.tokens import Tokens

# For each position label: the target tokens that are overwritten, and the source position that each is read from.
type Alignment = dict[PositionLabel, tuple[Selection, Int[np.ndarray, " row"]]]


def align_positions(
    target: Tokens, target_pos: SweptPosition, source: Tokens, source_pos: SweptPosition, others: Sequence[Tokens] = ()
) -> Alignment:
    """Pair each selected target token with a source token. "each" and "all" align the prompts at their ends.

    "each" covers only the positions that the sources in `others` have too.
    """
    label = get_position_label(target_pos)
    if isinstance(target_pos, str) and target_pos in ("each", "all"):
        if is_each(target_pos):
            selections = select_each_position(target, source, *others)
        else:
            common_lengths = np.minimum(target.lengths - target.has_bos, source.lengths - source.has_bos)
            selections = {label: select_suffixes(target, target.lengths - common_lengths)}
        offsets = source.lengths - target.lengths
        return {key: (written, written.position + offsets[written.example]) for key, written in selections.items()}
    written = target.select(target_pos)
    read = source.select(source_pos)
    require_every_example(written, len(target), target_pos)
    written_counts = np.bincount(written.example, minlength=len(target))
    read_counts = np.bincount(read.example, minlength=len(target))
    if len(mismatches := np.flatnonzero(written_counts != read_counts)):
        pair = mismatches[0]
        raise ValueError(
            f"The positions select {written_counts[pair]} token(s) in one prompt of pair {pair} and "
            f"{read_counts[pair]} in the other. Use negative positions, or pass clean_pos."
        )
    return {label: (written, read.position)}
