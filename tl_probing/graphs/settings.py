"""Settings and presets of the graph study."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from tl_probing.data.arguments import as_integer, as_number, as_seed, require_choice
from tl_probing.experiments.controls import DEFAULT_DRAW_COUNT
from tl_probing.graphs.task.vocabulary import Vocabulary

# Fewer walks cannot be split into training, validation and test; shorter ones give a belief fit too few lengths.
_MINIMUMS = {
    "n_walks": 4,
    "length": 80,
    "n_contexts": 8,
    "n_pairs": 2,
    "n_edited_pairs": 2,
    "pair_length": 32,
    "n_withheld_walks": 2,
}


@dataclass(frozen=True)
class StudySettings:
    """The sizes and the seed of a `Study`.

    The defaults suit GPT-2 on a laptop. `PRESETS["paper"]` is the protocol of Kowalyshyn et al. (2026).

    Attributes:
        vocabulary: For the curves and the pure walks' geometry. Pairs and interleaved walks always share words.
        mixtures: Values of rho, the total weight of the graphs after the first, which share it equally. Each graph
            is also run alone.
        n_walks: The number of walks for each mixture.
        length: The number of words in each of those walks.
        segment_length: The number of words in each segment.
        window: The number of positions that a neighbor hit is averaged over.
        mean_window: The number of positions that a node mean is averaged over.
        n_pairs: The number of pairs that are patched and erased.
        n_edited_pairs: The number of pairs that are steered. Four for each node narrow the intervals greatly.
        pair_length: The number of words in each walk of a pair. An eraser gains more from many short walks than
            from few long ones.
        n_contexts: The number of walks on each graph that probes, erasers and steering vectors are fitted on.
        n_positions: The number of final positions used from each of those walks. None selects the last three quarters.
        n_edited_layers: The number of layers that are erased and steered, evenly spaced between the middle and
            the output if there are enough. Later layers are not probed. None selects all layers.
        strengths: The steering strengths.
        n_controls: The number of draws of each erasure and steering control.
        n_heads: The number of induction heads to ablate. None selects 10% of all heads.
        n_head_sets: The number of random control sets of heads.
        n_ablated_walks: The number of walks on each graph for each set of heads. Each has `ablated_length` words.
        seed: The random seed.
        n_withheld_walks: The number of walks that withhold an edge. Each has `withheld_length` words.
    """

    vocabulary: Vocabulary = "disjoint"
    mixtures: tuple[float, ...] = (0, 0.5, 1)
    n_walks: int = 8
    length: int = 300
    segment_length: int = 100
    window: int = 20
    mean_window: int = 200
    n_pairs: int = 32
    n_edited_pairs: int = 64
    pair_length: int = 32
    n_contexts: int = 384
    n_positions: int | None = None
    n_edited_layers: int | None = 2
    strengths: tuple[float, ...] = (0, 5)
    n_controls: int = DEFAULT_DRAW_COUNT
    n_heads: int | None = None
    n_head_sets: int = 24
    n_ablated_walks: int = 8
    seed: int = 0
    n_withheld_walks: int = 64

    @property
    def withheld_length(self) -> int:
        """1.5 times `pair_length`, but at least 192 and at most `length`: it must show nearly every other edge."""
        return min(max(3 * self.pair_length // 2, 192), self.length)

    @property
    def ablated_length(self) -> int:
        """`pair_length`, but at least 48: an induction head needs earlier visits to the current word."""
        return max(self.pair_length, 48)

    def __post_init__(self) -> None:
        require_choice("vocabulary", self.vocabulary, get_args(Vocabulary))
        converted: dict[str, Any] = {
            "mixtures": _as_numbers("mixtures", self.mixtures, 0, 1),
            "strengths": _as_numbers("strengths", self.strengths),
            "seed": as_seed(self.seed),
        }
        for name, value in vars(self).items():
            is_unset = value is None and name in ("n_positions", "n_edited_layers", "n_heads")
            if name not in (*converted, "vocabulary") and not is_unset:
                converted[name] = as_integer(name, value, _MINIMUMS.get(name, 1))
        for name, value in converted.items():
            object.__setattr__(self, name, value)
        if (self.n_positions or 0) > self.pair_length:
            raise ValueError(f"n_positions cannot exceed pair_length={self.pair_length}, got {self.n_positions}.")
        if not self.strengths:
            raise ValueError("strengths must contain at least one strength.")


def _as_numbers(
    name: str, values: Sequence[float], minimum: float | None = None, maximum: float | None = None
) -> tuple[float, ...]:
    return tuple(as_number(name, value, minimum, maximum) for value in np.ravel(values).tolist())


PRESETS = {
    "quick": StudySettings(),
    "paper": StudySettings(
        mixtures=(0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 1),
        n_walks=16,
        length=2000,
        window=1,
        mean_window=50,
        n_pairs=200,
        n_edited_pairs=500,
        pair_length=1400,
        n_contexts=1000,
        n_positions=8,
        n_edited_layers=None,
        strengths=(-5, -2, -1, -0.5, 0, 0.5, 1, 2, 5),
        n_heads=32,
        n_head_sets=DEFAULT_DRAW_COUNT,
        n_ablated_walks=16,
        n_withheld_walks=200,
    ),
}
