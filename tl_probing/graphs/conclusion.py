"""The study's answer to its question, and the evidence for each side."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
lazy from matplotlib.figure import Figure

from tl_probing.artifacts.provenance import Provenance
from tl_probing.graphs.accuracy.result import NeighbourCurves
from tl_probing.graphs.withheld.result import EXCESS_COLUMNS, GAIN_COLUMNS, Comparison, WithheldEdges
from tl_probing.results.result import Result
from tl_probing.results.verdicts import CANNOT_TELL, get_opening
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes

STRUCTURE_INFERENCE, COPYING, BOTH, EITHER = "structure inference", "copying", "both", "either"
_PLOTTED_ESTIMATES = {
    "Inference: withheld edge over the count baseline": (Comparison.COUNT_MATCHED, EXCESS_COLUMNS),
    "Copying: seen edge over withheld edge": (Comparison.SEEN_MINUS_WITHHELD, GAIN_COLUMNS),
}


@dataclass(eq=False, repr=False)
class Conclusion(Result, kind="graph conclusion"):
    """The last result of a `Study`. Its table has each `part`'s `finding`, and the `side` that an effect supports.

    Only the rows that are `decisive` determine the answer. A model that counts transitions also learns the task,
    arranges its words like the graph, and can be patched and steered, so those findings support "either" side.

    Attributes:
        examples: The gains that the decisive rows report. It is empty if edges were not withheld.
        answer: "structure inference", "copying", "both" or "cannot tell".
        reason: A clause that explains the answer.
    """

    title = "Conclusion: does the model infer the graph, or copy transitions?"
    definitions: ClassVar[Mapping[str, str]] = {
        "Structure inference": "The model predicts an edge that its context never shows, beyond what word "
        "frequencies and counts of transitions over one or several steps explain.",
        "Copying": "The model prefers the edges that its context shows to an edge of the graph that it does not.",
        "Side": "The answer that an effect in that part supports. Both answers predict the parts marked 'either'.",
    }

    answer: str
    reason: str

    def summary(self) -> str:
        findings = self.table.loc[self.table["decisive"], "finding"]
        return " ".join([f"{self.answer.capitalize()}: {self.reason}.", *findings])

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot the deciding estimate of each side, with its interval.

        Args:
            ax: The axes to draw on. By default, a new figure.

        Returns:
            The figure.
        """
        figure, (axes,) = draw.create_figure(ax=ax, width=6, height=2)
        gains = self.examples.set_index("comparison")
        estimates = [
            gains.reindex([row], columns=columns).to_numpy()[0] for row, columns in _PLOTTED_ESTIMATES.values()
        ]
        draw.plot_bars(axes, range(len(estimates)), pd.DataFrame(estimates))
        axes.set_yticks(range(len(estimates)), [textwrap.fill(label, 20) for label in _PLOTTED_ESTIMATES])
        draw.plot_zero_line(axes, "x")
        axes.set_xlabel("Gain (logits)" if len(self.examples) else "Not measured")
        return figure


def build_conclusion(results: Mapping[str, Result], provenance: Provenance) -> Conclusion:
    """Combine the results of a study, by part name."""
    curves, withheld = results["behaviour"], results.get("withheld")
    assert isinstance(curves, NeighbourCurves)
    rows = []
    if isinstance(withheld, WithheldEdges):
        answer, reason = decide_answer(withheld)
        rows.append((STRUCTURE_INFERENCE, "withheld", True, withheld.describe_inference()))
        rows.append((COPYING, "withheld", True, withheld.describe_copying()))
        gains = withheld.table
    else:
        answer = CANNOT_TELL
        reason = (
            "no graph has an edge that can be withheld and compared with equally distant words, as a grid has"
            if curves.learned
            else "the model is not clearly above chance on any graph"
        )
        gains = pd.DataFrame(columns=["comparison", "gain", "ci_low", "ci_high"])
    for part in sorted((part for part in results if part != "withheld"), key=lambda part: part != "induction"):
        rows.append((COPYING if part == "induction" else EITHER, part, False, get_opening(results[part].summary())))
    table = pd.DataFrame(rows, columns=["side", "part", "decisive", "finding"])
    return Conclusion(table, gains, provenance, answer, reason)


def decide_answer(withheld: WithheldEdges) -> tuple[str, str]:
    """Return the answer and its reason."""
    inference = withheld.inference
    if inference.is_effect:
        reason = "the model predicts a withheld edge better than the counts in its context explain"
        if withheld.is_copying_substantial:
            return BOTH, f"{reason}, but it predicts the edges that occur in its context better still"
        return STRUCTURE_INFERENCE, f"{reason}, and it shows no substantial preference for the edges that do occur"
    if not withheld.copying.is_effect:
        return CANNOT_TELL, "neither test shows a clear effect, so more walks with a withheld edge are required"
    reason = "the model predicts the edges that occur in its context better than a withheld edge"
    if inference.label == CANNOT_TELL:
        return CANNOT_TELL, f"{reason}, but these walks neither show nor exclude that it also infers the withheld edge"
    return COPYING, f"{reason}, on which it has no substantial gain over the count baseline"
