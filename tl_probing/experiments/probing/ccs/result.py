"""The result of a CCS sweep."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
lazy from matplotlib.figure import Figure

from tl_probing.activations.settings import ExtractionSettings
from tl_probing.experiments.probing.card import (
    describe_inputs,
    format_convergence,
    format_interval_method,
    format_label_balance,
    format_settings,
)
from tl_probing.experiments.probing.comparisons import decide_chance_comparison, get_bounds
from tl_probing.experiments.probing.result import SiteSweep
from tl_probing.experiments.probing.task import ACCURACY_COLUMNS
from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.selection import Position
from tl_probing.probes.ccs import CCS
from tl_probing.results.intervals import get_estimate_columns
from tl_probing.results.verdicts import CANNOT_TELL, Verdict, decide_verdict
lazy from tl_probing.experiments.probing.plots import create_axes, set_site_axes
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.legends import add_legend

PC_COLUMNS = ("pc_accuracy", "pc_low", "pc_high")
SUPERVISED_COLUMNS = ("supervised_accuracy", "supervised_low", "supervised_high")
RANDOM_COLUMNS = ("random_accuracy", "random_low", "random_high")
ZERO_SHOT_COLUMNS = ("zero_shot_accuracy", "zero_shot_low", "zero_shot_high")
PC_GAIN_COLUMNS = ("gain_over_pc", "gain_low", "gain_high")
AGREEMENT_COLUMNS = ("pc_agreement", "agreement_low", "agreement_high")

# The lowest CCS loss of a constant probe, which outputs 0.4 on both sides.
_CONSTANT_PROBE_LOSS = 0.2
_MAX_LISTED_WORDINGS = 5


@dataclass(eq=False, repr=False)
class CCSSweep(SiteSweep[CCS], kind="ccs sweep"):
    """CCS's test accuracy by site, with those of the top principal component, a supervised probe and random directions.

    Attributes:
        probes: The fitted CCS of each site.
        best_site: The site with the highest training accuracy, or without labels the lowest training loss.
        splits: Each pair's assignment to train or test, and each training pair's wording.
    """

    title = "Can it be found without labels?"
    _card_heading = "CCS card"

    splits: pd.DataFrame

    @property
    def oriented(self) -> bool:
        """Whether labels determined the signs. If not, all of a site's predictions may be inverted."""
        return self.probe.oriented_

    def _build_card(self) -> dict[str, str]:
        extraction = ExtractionSettings.from_provenance(self.provenance)
        restart_losses = self.probe.restarts_["loss"]
        criterion = "highest training accuracy" if self.oriented else "lowest training loss"
        card = describe_inputs(self.provenance, "pair") | {
            "Site": f"{self.best_site}, which has the {criterion} among {len(self.table)} site(s)",
            "Position": format_settings({key: getattr(extraction, key) for key in ("pos", "pool", "heads", "bos")}),
            "Probe": f"CCS on {self.probe.n_features_in_} dimensions, each side centered separately and both scaled, "
            "without the test pairs",
            "Wordings": self._format_wordings() or "one",
            "Settings": format_settings(self.provenance["ccs"]),
            "Sign": "from the training labels" if self.oriented else "UNORIENTED: every prediction may be inverted",
            "Converged": format_convergence(self.best["converged"]),
            "Training loss": f"{self.probe.loss_:.3f}; the restarts range from {restart_losses.min():.3f} to "
            f"{restart_losses.max():.3f}, and a constant probe has {_CONSTANT_PROBE_LOSS}",
            "Test loss": self._format_best("loss", ".3f"),
            "Agreement with the principal component": self._format_best(AGREEMENT_COLUMNS),
        }
        if self.oriented:
            card |= {
                "Label balance": format_label_balance(self.splits),
                "Test accuracy": self._format_best(ACCURACY_COLUMNS),
                "Principal component": f"{self._format_best(PC_COLUMNS)}: the top one of the pairs' differences",
                "Supervised probe": f"{self._format_best(SUPERVISED_COLUMNS)}: linear, on the pairs' differences",
                "Random directions": f"{self._format_best(RANDOM_COLUMNS)}: the mean of {self.provenance['n_random']}, "
                "each oriented like CCS",
                "Zero-shot": f"{self._format_best(ZERO_SHOT_COLUMNS)}: the side that the model finds more probable, "
                "centered and oriented like CCS"
                if "zero_shot_accuracy" in self.table
                else "not measured: it requires a causal model as model=",
                "Majority baseline": f"{self.best['majority']:.1%}",
            }
        return card | {
            "Intervals": format_interval_method(self.provenance, "the restarts"),
            "What this shows": "Whether some direction at this site gives statements and their negations opposite "
            "predictions. Any feature that negation flips does, so it need not be truth, nor one that the model uses.",
        }

    def predict(
        self, model: Model, yes: Any, no: Any, *, pos: Position | None = None, transfer: bool = False
    ) -> pd.DataFrame:
        """Classify new pairs with the probe of `best_site`, using the extraction options of its training pairs.

        Args:
            model: The model that the probe was fitted on.
            yes: The statements, as strings or any other input of `extract`.
            no: Their negations, in the same order.
            pos: The position to extract. By default, that of the training pairs.
            transfer: Accept another model.

        Returns:
            One row for each pair: example, text, predicted, score (from 0 to 1, not calibrated) and oriented.

        Raises:
            ValueError: If the probe was fitted on another model and `transfer` is False.
        """
        statements, negations = (self._extract_inputs(model, texts, pos, transfer) for texts in (yes, no))
        matrices = statements.tensors[self.best_site], negations.tensors[self.best_site]
        return statements.rows[["example", "text"]].assign(
            predicted=self.probe.predict(*matrices),
            score=self.probe.predict_proba(*matrices)[:, 1],
            oriented=self.oriented,
        )

    @property
    def verdict(self) -> Verdict:
        """Whether CCS exceeds chance, as a `label` and a `reason`. It is "cannot tell" if the seeds disagree."""
        return super().verdict if self.oriented else Verdict(CANNOT_TELL, "the pairs have no labels")

    def _decide_verdict(self) -> Verdict:
        return decide_chance_comparison(self.best)

    def _get_main_score(self) -> tuple[str, float, str]:
        name, format_spec = ("accuracy", ".1%") if self.oriented else ("loss", ".3f")
        return f"test {name} at each seed's selected site", self.best[name], format_spec

    def _format_wordings(self) -> str:
        """List the training pairs' wordings, or return an empty string if CCS centered only one."""
        if self.probe.wording_means_ is None:
            return ""
        counts = self.splits["wording"].value_counts()
        listed = ", ".join(f'"{name}" ({count:,} pairs)' for name, count in counts.head(_MAX_LISTED_WORDINGS).items())
        return f"{len(counts)}, each centered separately: {listed}{', ...' * (len(counts) > _MAX_LISTED_WORDINGS)}"

    def _format_evidence(self) -> str:
        best = self.best
        notes = f" Wordings: {wordings}." if (wordings := self._format_wordings()) else ""
        notes += "" if self.table["converged"].all() else " Some probes did not converge: see the table."
        if not self.oriented:
            return (
                f"Unoriented: there is no sign and no accuracy. At {self.best_site}, where training loss is lowest, "
                f"test loss is {self._format_best('loss', '.3f')}, against {_CONSTANT_PROBE_LOSS} for a constant "
                f"probe. The top principal component gives the same prediction on {best['pc_agreement']:.1%} of test "
                f"pairs.{notes}"
            )
        text = (
            f"At {self.best_site}, selected on the training pairs, CCS has test accuracy "
            f"{self._format_best(ACCURACY_COLUMNS)}. The top principal component scores {best['pc_accuracy']:.1%}, a "
            f"supervised probe {best['supervised_accuracy']:.1%}, random directions {best['random_accuracy']:.1%} and "
            f"the majority baseline {best['majority']:.1%}."
        )
        gains = {"the principal component": get_bounds(best, PC_GAIN_COLUMNS)}
        if "zero_shot_accuracy" in best:
            text += f" The model's zero-shot accuracy is {self._format_best(ZERO_SHOT_COLUMNS)}."
            gains["zero-shot"] = get_bounds(best, "gain_over_zero_shot")
        else:
            notes += " For the zero-shot accuracy, pass a causal model as model=."
        if self.verdict.is_effect:
            claims = (
                f"{'' if decide_verdict(*bounds).is_effect else 'not '}clearly better than {name}"
                for name, bounds in gains.items()
            )
            text += f" CCS is {', and '.join(claims)}."
        elif self.verdict.label != CANNOT_TELL:
            text += " CCS is not clearly above chance"
            if best["loss_high"] < _CONSTANT_PROBE_LOSS / 2:
                text += ", yet its loss is low: it may have found another feature, such as a difference in wording"
            text += "."
        return text + self._format_site_count() + notes

    def _plot_run(self, ax: UserAxes) -> Figure:
        table = self.table
        figure, (accuracy_axes, *other_axes) = create_axes(2, ax)
        x = set_site_axes([accuracy_axes, *other_axes], table, self.best_site)
        if self.oriented:
            curves = [
                draw.AccuracyCurve("Supervised", x, table["supervised_accuracy"], draw.get_color(2), "^"),
                draw.AccuracyCurve("Principal component", x, table["pc_accuracy"], draw.get_color(1), "s"),
                draw.AccuracyCurve("Random directions", x, table["random_accuracy"], draw.GRAY, "."),
                draw.AccuracyCurve("CCS", x, table[list(ACCURACY_COLUMNS)], draw.get_color(0)),
            ]
            if "zero_shot_accuracy" in table:
                curves.append(
                    draw.AccuracyCurve("Zero-shot", x, table["zero_shot_accuracy"], draw.get_color(3), "", "-.")
                )
            draw.plot_accuracy(accuracy_axes, curves, majority=self.best["majority"])
        else:
            agreement = draw.AccuracyCurve(None, x, table[list(AGREEMENT_COLUMNS)], draw.get_color(1))
            draw.plot_accuracy(accuracy_axes, [agreement], ylabel="Agreement with the\nprincipal component")
        add_legend(accuracy_axes)
        for axes in other_axes:
            draw.plot_curve(axes, x, table[get_estimate_columns("loss")], draw.get_color(0), "Test pairs")
            axes.plot(x, table["train_loss"], ".-", color=draw.get_color(4), label="Training pairs")
            axes.axhline(_CONSTANT_PROBE_LOSS, color=draw.GRAY, linestyle="--", label="Constant probe")
            axes.set(ylabel="CCS loss", ylim=(0, None))
            add_legend(axes)
        return figure

    def _get_detail_tables(self) -> dict[str, pd.DataFrame | None]:
        return {"Restarts at the selected site": self.probe.restarts_}
