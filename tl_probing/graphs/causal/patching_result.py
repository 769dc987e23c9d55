"""The result of `patch_graphs`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
lazy from matplotlib.figure import Figure

from tl_probing.experiments.interventions.controlled.comparison import OUTDATED_RESULT
from tl_probing.experiments.interventions.effects import POOLED_EFFECT_COLUMNS
from tl_probing.graphs.causal.verdicts import NO_GAP, drop_output_sites
from tl_probing.graphs.task.pairs import PairsDescription
from tl_probing.results.result import Result, format_estimate
from tl_probing.results.verdicts import CANNOT_TELL, Verdict, decide_verdict
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.legends import add_legend

_LABELS = {
    "all": "All neighbors",
    "seen": "Edges seen in the corrupt walk",
    "unseen": "Edges unseen in the corrupt walk",
    "withheld": "The edge withheld from both",
}


@dataclass(eq=False, repr=False)
class GraphPatching(Result, kind="graph patching"):
    """For each kind of `neighbours` and each site, the fraction of the gap that patching restores, with its interval.

    "all" is the graph contrast. "seen" and "unseen" keep only the clean neighbors whose edge does, or does not,
    occur in the corrupt walk. "withheld" compares the neighbor that neither walk shows with the frequency-matched
    words that are neighbors in neither graph.
    One pair with a small gap can dominate the mean `effect`, so the summary and the figure show `pooled_effect`, the
    ratio of the means, and only for parts whose gap is clearly not zero.

    Attributes:
        gaps: Each part's mean contrast with no patch, and the interval of the gap.
    """

    title = "At which layer does the last position encode the graph?"
    definitions: ClassVar[Mapping[str, str]] = {
        "Pair": "Two walks that end on the same word: a clean one on the first graph and a corrupt one on the other.",
        "Graph contrast": "The mean logit of that word's neighbors in the first graph minus that in the other.",
        "Gap": "The contrast after the clean walk minus that after the corrupt walk.",
        "Patching": "Copying the last word's activation from the clean to the corrupt walk. At the last layer's "
        "output it restores the whole gap by construction.",
    }

    gaps: pd.DataFrame

    def summary(self) -> str:
        gaps = self.gaps.set_index("neighbours")
        pairs = PairsDescription(**self.provenance["pairs"])
        overall = gaps.loc["all"]
        contrast = (
            f"The graph contrast is {overall['clean']:.2f} after {pairs.clean} walks and {overall['corrupt']:.2f} "
            f"after {pairs.corrupt} walks."
        )
        sentences = self._describe_restoration() if "all" in self._parts_with_gap else [NO_GAP.format_opening()]
        sentences.append(contrast)
        if "withheld" in gaps.index:
            withheld = gaps.loc["withheld"]
            gap = format_estimate(withheld["gap"], withheld["ci_low"], withheld["ci_high"], "+.2f")
            sentences.append(
                f"The gap of the withheld neighbor over non-neighbors is {gap}. It is not a test of inference, "
                "because counts over several steps also affect it."
            )
        return " ".join(sentences)

    def details(self) -> dict[str, pd.DataFrame]:
        return {"Unpatched contrasts": self.gaps}

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot the fraction of the gap restored, and the contrast between its two unpatched values.

        Args:
            ax: Two axes to draw on. By default, a new figure.

        Returns:
            The figure.
        """
        figure, (effect_axes, value_axes) = draw.create_figure(2, ax=ax, width=5.5)
        for gap, color in zip(self.gaps.itertuples(), draw.get_colors(), strict=False):
            part_rows = self.table[self.table["neighbours"] == gap.neighbours]
            x = draw.set_site_axis(effect_axes, list(part_rows["site"]))
            label = _LABELS[gap.neighbours]
            if gap.neighbours in self._parts_with_gap:
                draw.plot_curve(effect_axes, x, part_rows[list(POOLED_EFFECT_COLUMNS)], color, label)
            x = draw.set_site_axis(value_axes, list(part_rows["site"]))
            value_axes.plot(x, part_rows["value"], "o-", color=color, markersize=draw.get_marker_size(0.6), label=label)
            value_axes.axhline(gap.clean, color=color, linestyle="--", linewidth=draw.get_line_width(0.5))
            value_axes.axhline(gap.corrupt, color=color, linestyle=":", linewidth=draw.get_line_width(0.5))
        draw.plot_zero_line(effect_axes, "y")
        effect_axes.set_ylabel("Fraction of the\nmean gap restored")
        value_axes.set_ylabel("Contrast (logits)")
        draw.set_title(value_axes, "Unpatched values: clean is dashed, corrupt is dotted")
        # A part with no clear gap has no fraction, so each axes lists its own series.
        if self._parts_with_gap:
            add_legend(effect_axes)
        else:
            draw.set_title(effect_axes, "No clear gap to restore")
        add_legend(value_axes)
        return figure

    def _describe_restoration(self) -> list[str]:
        overall = drop_output_sites(self.table[self.table["neighbours"] == "all"], self.provenance.get("output_site"))
        if overall.empty:
            reason = "at the last layer's output, patching restores the whole gap by construction"
            return [Verdict(CANNOT_TELL, reason).format_opening("of patching")]
        above_half = overall[overall["pooled_effect"] > 0.5]
        row = above_half.iloc[0] if len(above_half) else overall.iloc[overall["pooled_effect"].fillna(0).argmax()]
        verdict = decide_verdict(row["adjusted_low"], row["adjusted_high"]) if "verdict" in row else OUTDATED_RESULT
        site_effects = self.table[self.table["site"] == row["site"]].set_index("neighbours")["pooled_effect"]
        effect = format_estimate(row["pooled_effect"], row["pooled_low"], row["pooled_high"], ".2f")
        selection = "first to restore more than half" if len(above_half) else "largest below the model's output"
        return [
            verdict.format_opening(f"of patching the last position at {row['site']}, adjusted for the number of sites"),
            f"The patch at this site restores {effect} of the mean gap, and is the {selection}.",
            *(
                f"For the edges that are {part} in the corrupt walk, it restores {site_effects[part]:.2f}."
                for part in ("seen", "unseen")
                if part in self._parts_with_gap
            ),
        ]

    @property
    def _parts_with_gap(self) -> set[str]:
        """The parts whose gap interval excludes zero. Other fractions are undefined."""
        return set(self.gaps.loc[self.gaps["ci_low"] * self.gaps["ci_high"] > 0, "neighbours"])
