"""The result of `score_withheld_edges`."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from tl_probing.results.result import Result, format_estimate
from tl_probing.results.verdicts import CANNOT_TELL, NO_CLEAR_EFFECT, Verdict, decide_verdict
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.legends import add_legend

# The fraction of a seen neighbor's gain below which a gain is too small to decide between the answers.
_EQUIVALENCE_MARGIN = 0.25
GAIN_COLUMNS = ["gain", "ci_low", "ci_high"]
EXCESS_COLUMNS = ["excess", "excess_low", "excess_high"]


class Comparison(StrEnum):
    """The values of the `comparison` column."""

    UNMATCHED = "withheld vs all non-neighbours"
    FREQUENCY_MATCHED = "withheld vs frequency-matched"
    COUNT_MATCHED = "withheld vs count-matched"
    SEEN = "seen vs frequency-matched"
    SEEN_MINUS_WITHHELD = "seen vs withheld"


@dataclass(eq=False, repr=False)
class WithheldEdges(Result, kind="withheld edges"):
    """For each `comparison` of two kinds of word, the `gain`: their mean logit difference, with its interval.

    `count_baseline` is the gain that the context's counts predict, and `excess` is the gain minus that prediction.

    Attributes:
        examples: A row for each walk and comparison, with the walk's `graph` and withheld `edge`.
    """

    title = "Does the model infer an edge that its context does not contain?"
    definitions: ClassVar[Mapping[str, str]] = {
        "Withheld neighbor": "A neighbor of the current word whose edge does not occur in the walk. The edge to a "
        "seen neighbor does occur.",
        "Gain": "The mean logit of the first kind of word in a comparison minus that of the second.",
        "Frequency-matched": "The non-neighbors that occur most nearly as often in the context.",
        "Count baseline": "A regression of the model's logits for non-neighbors on word identity, frequency, "
        "recency, and counts over 2 to 6 steps. The excess is the gain minus the baseline's prediction of it.",
        "Count-matched": "The non-neighbor, equally many observed steps away, that the count baseline scores just "
        "above the withheld neighbor. A model that only counts has no gain over it.",
    }

    @property
    def inference(self) -> Verdict:
        """Whether the withheld neighbor exceeds frequency-matched words, count-matched words and the count baseline."""
        rows = self._rows
        matched = rows.loc[Comparison.COUNT_MATCHED]
        bounds = {
            "the count baseline": matched[EXCESS_COLUMNS[1:]],
            "count-matched words": matched[GAIN_COLUMNS[1:]],
            "frequency-matched words": rows.loc[Comparison.FREQUENCY_MATCHED, GAIN_COLUMNS[1:]],
        }
        # Every comparison must hold, so no adjustment for their number is required.
        for control, (low, high) in bounds.items():
            verdict = decide_verdict(low, high)
            if verdict.is_effect:
                continue
            reason = f"against {control}, {verdict.reason}"
            if verdict.label == NO_CLEAR_EFFECT and not matched["excess_high"] < self._margin:
                limit = f"an excess of {_EQUIVALENCE_MARGIN:.0%} of a seen neighbor's gain is not excluded"
                return Verdict(CANNOT_TELL, f"{reason}, but {limit}")
            return Verdict(verdict.label, reason)
        return Verdict(verdict.label, f"against both kinds of matched word and the count baseline, {verdict.reason}")

    @property
    def copying(self) -> Verdict:
        """Whether a seen neighbor gains more than the withheld one, each over words of its frequency."""
        return decide_verdict(*self._rows.loc[Comparison.SEEN_MINUS_WITHHELD, GAIN_COLUMNS[1:]])

    @property
    def is_copying_substantial(self) -> bool:
        """Whether the preference for seen edges clearly exceeds a quarter of their gain.

        An ideal observer has a small preference too, because some contexts do not determine the graph.
        """
        return self.copying.is_effect and self._rows.loc[Comparison.SEEN_MINUS_WITHHELD, "ci_low"] > self._margin

    def summary(self) -> str:
        return f"{self.describe_inference()} {self.describe_copying()}"

    def describe_inference(self) -> str:
        """State the verdict on inference, and its evidence.

        Returns:
            Two sentences.
        """
        return (
            f"{self.inference.format_opening('of a withheld edge (the test of structure inference)')} The withheld "
            f"neighbor's gain in logits is {self._format_gain(Comparison.FREQUENCY_MATCHED)} over frequency-matched "
            f"words, {self._format_gain(Comparison.COUNT_MATCHED)} over count-matched words, and "
            f"{self._format_gain(Comparison.COUNT_MATCHED, EXCESS_COLUMNS)} over the count baseline."
        )

    def describe_copying(self) -> str:
        """State the verdict on copying, and its evidence.

        Returns:
            Two sentences.
        """
        return (
            f"{self.copying.format_opening('of having seen an edge (the test of copying)')} A seen neighbor's gain "
            f"over frequency-matched words is {self._format_gain(Comparison.SEEN)}, which differs from the withheld "
            f"neighbor's by {self._format_gain(Comparison.SEEN_MINUS_WITHHELD)}."
        )

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot each comparison's gain beside the count baseline's.

        Args:
            ax: The axes to draw on. By default, a new figure.

        Returns:
            The figure.
        """
        figure, (axes,) = draw.create_figure(ax=ax, width=7, height=3)
        draw.plot_bars(axes, self.table["comparison"], self.table[GAIN_COLUMNS])
        y = np.arange(len(self.table))
        labels = self.table["comparison"].str.capitalize().str.replace(" vs ", " vs\n")
        axes.set_yticks(y, list(labels.str.replace("neighbours", "neighbors")))
        edge, face = draw.get_foreground_color(), draw.get_background_color()
        axes.plot(self.table["count_baseline"], y, "D", color=edge, markerfacecolor=face, label="Count baseline")
        draw.plot_zero_line(axes, "x")
        axes.set_xlabel("Gain (logits)")
        add_legend(axes)
        return figure

    @property
    def _rows(self) -> pd.DataFrame:
        return self.table.set_index("comparison")

    @property
    def _margin(self) -> float:
        return _EQUIVALENCE_MARGIN * self._rows.loc[Comparison.SEEN, "gain"]

    def _format_gain(self, comparison: Comparison, columns: list[str] = GAIN_COLUMNS) -> str:
        value, low, high = self._rows.loc[comparison, columns]
        return "undefined" if np.isnan(value) else format_estimate(value, low, high, "+.2f")
