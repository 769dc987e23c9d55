"""The result of a probe sweep, and the base class that it shares with ridge and CCS sweeps."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy.sparse import csc_array
lazy from matplotlib.figure import Figure

from tl_probing.activations.activations import Activations
from tl_probing.activations.extract import extract_like
from tl_probing.activations.text_activations import group_by_text
from tl_probing.experiments.probing.baselines import get_column_prefix
from tl_probing.experiments.probing.card import (
    describe_supervised_method,
    format_convergence,
    format_label_balance,
    format_score,
    format_test_set,
)
from tl_probing.experiments.probing.comparisons import (
    decide_chance_comparison,
    decide_comparisons,
    get_bounds,
    is_class_weighted,
)
from tl_probing.experiments.probing.seeds import ProbingResult
from tl_probing.experiments.probing.task import ACCURACY_COLUMNS, CONTROL_COLUMNS
from tl_probing.lens.fingerprint.model_description import require_matching_model
from tl_probing.lens.hook_points.sites import match_sites
from tl_probing.lens.models.interface import Model, require_model
from tl_probing.lens.positions.selection import Position
from tl_probing.probes.ccs import CCS
from tl_probing.probes.joint_prediction import predict_jointly
from tl_probing.probes.majority import compute_chance_accuracy
from tl_probing.probes.probe import Probe
from tl_probing.probes.ridge import RidgeProbe
from tl_probing.probes.sequence.base import SequenceProbe
from tl_probing.probes.sklearn_estimator import SklearnAdapter
from tl_probing.results.intervals import EstimateColumns, get_estimate_columns
from tl_probing.results.result import format_estimate
from tl_probing.results.verdicts import Verdict, decide_verdict
lazy from tl_probing.experiments.probing.plots import plot_probe_sweep
lazy from tl_probing.results.figures import UserAxes

_MAX_DENSE_CLASSES = 100


@dataclass(eq=False, repr=False)
class SiteSweep[P: Probe | RidgeProbe | SklearnAdapter | CCS](ProbingResult):
    """A result with one fitted probe for each site.

    Attributes:
        probes: The fitted probe of each site.
        best_site: The site that was selected, without the test rows. With several seeds it is the first seed's,
            because the other seeds select on that seed's test rows.
    """

    title = "Is it decodable?"
    _card_heading: ClassVar[str] = "Probe card"
    _verdict_column = "is_above_chance"

    probes: dict[str, P]
    best_site: str

    @property
    def probe(self) -> P:
        """The probe of `best_site`."""
        return self.probes[self.best_site]

    @property
    def best(self) -> pd.Series:
        """The table row of `best_site`."""
        return self._first_run.table.set_index("site").loc[self.best_site]

    @property
    def card(self) -> dict[str, str]:
        """The verdict, the method and the findings as text, by heading."""
        card = {"Verdict": self.verdict.format_opening()}
        if len(self.runs) > 1:
            selections = zip(self.provenance["seed"], self.runs, strict=True)
            listed = "; ".join(f"{seed} selects {run.best_site}" for seed, run in selections)
            card["Seeds"] = f"{listed}. The entries below describe the first."
        return card | self._first_run._build_card()

    def drop_estimators(self) -> Self:
        """Remove the scikit-learn estimators from the probes, for a result that cannot be saved with them.

        Returns:
            A copy with all tables, whose scikit-learn probes cannot predict.
        """
        return replace(self, probes=drop_estimators(self.probes), runs=[run.drop_estimators() for run in self.runs])

    def details(self) -> dict[str, pd.DataFrame]:
        return build_details(self._card_heading, self.card, self._get_detail_tables())

    @abstractmethod
    def _build_card(self) -> dict[str, str]:
        """Return the card of a single run, without its verdict."""

    @abstractmethod
    def _get_detail_tables(self) -> dict[str, pd.DataFrame | None]:
        """Return the report's tables after the card. Those that are None are omitted."""

    def _extract_inputs(self, model: Model, texts: Any, pos: Position | None, transfer: bool) -> Activations:
        """Extract `texts` at `best_site` with the options of the training rows."""
        require_model(model)
        if not transfer:
            require_matching_model(model, self.probe.provenance_, "This probe")
        acts = extract_like(model, texts, self.probe.provenance_, pos)
        return group_by_text(acts, ()) if isinstance(self.probe, SequenceProbe) else acts

    def _get_best_site_rows(self, table: pd.DataFrame | None) -> list[pd.Series]:
        return [] if table is None else [row for _, row in table[table["site"] == self.best_site].iterrows()]

    def _format_site_count(self) -> str:
        """Return the sentence that counts the sites above chance, after a space; or nothing for a single site."""
        if len(self.table) == 1 or "is_above_chance" not in self.table:
            return ""
        count = self.table["is_above_chance"].sum()
        labels = f" (of each of {self.provenance['label_count']} labels)" if "label_count" in self.provenance else ""
        verb = "exceeds" if count == 1 else "exceed"
        return f" After adjustment for the {len(self.table)} sites{labels}, {count} of them {verb} chance."

    def _format_best(self, name: str | EstimateColumns, format_spec: str = ".1%") -> str:
        value, low, high = self.best[get_estimate_columns(name)]
        return format_estimate(value, low, high, format_spec)


@dataclass(eq=False, repr=False)
class ProbeSweep(SiteSweep[Probe], kind="probe sweep"):
    """Test accuracy, control accuracy and selectivity by site, with 95% intervals over groups.

    Attributes:
        probes: The fitted probe of each site.
        best_site: The site with the highest dev accuracy. Test rows do not affect it.
        tried: The dev scores of each site and hyperparameter setting.
        splits: Each row's assignment to train, dev or test.
        held_out: With named test sets, the same scores for each set and site, and each baseline's accuracy and gap.
        baselines: Each baseline's scores, and each site's paired `gap` in accuracy and `information_gain` over it.
        learning_curves: With `mdl`, each site's learning curve.
    """

    tried: pd.DataFrame
    splits: pd.DataFrame
    held_out: pd.DataFrame | None = None
    baselines: pd.DataFrame | None = None
    learning_curves: pd.DataFrame | None = None

    @property
    def baseline_verdicts(self) -> dict[str, Verdict]:
        """For each baseline, whether the probe of `best_site` is more accurate. They are those of the first seed."""
        rows = self._get_best_site_rows(self._first_run.baselines)
        return {row["baseline"]: decide_verdict(*get_bounds(row, "gap")) for row in rows}

    def _build_card(self) -> dict[str, str]:
        best = self.best
        parameters = f" {self.probe.n_parameters_:,} parameters," if self.probe.n_parameters_ else ""
        card = describe_supervised_method(self.provenance, best, self.tried) | {
            "Label balance": format_label_balance(self.splits),
            "Probe": f"{self.provenance['probe']['family']},{parameters} on "
            f"{self.probe.n_features_in_} dimensions; any scaling is fitted without the test rows",
            "Converged": format_convergence(best["converged"]),
            "Dev accuracy": f"{best['dev_accuracy']:.1%}",
            "Test accuracy": format_score(best, ACCURACY_COLUMNS),
            "Control accuracy": format_score(best, CONTROL_COLUMNS),
            "Selectivity": format_score(best, "selectivity"),
            "Majority baseline": f"{best['majority']:.1%}",
        }
        for heading, column, format_spec in (
            ("Balanced accuracy", "balanced_accuracy", ".1%"),
            ("AUROC, each class against the rest", "auroc", ".3f"),
            ("Mutual information in bits, at least", "information", ".2f"),
            (f"Compression by the {self.provenance.get('mdl')} code", "compression", ".2f"),
        ):
            if column in best:
                card[heading] = format_score(best, column, format_spec)
        for row in self._get_best_site_rows(self.held_out):
            card[f"Held-out set: {row['set']}"] = self._format_held_out_set(row)
        for row in self._get_best_site_rows(self.baselines):
            gap = f"the selected site exceeds it by {format_score(row, 'gap')}"
            verdict = self.baseline_verdicts[row["baseline"]].label
            card[f"Baseline: {row['baseline']}"] = f"{format_score(row, ACCURACY_COLUMNS)}; {gap}: {verdict}"
        return card

    def confusion(self, site: str | None = None) -> pd.DataFrame:
        """Count the test rows by label and prediction. With several seeds, they are the first seed's.

        Args:
            site: The site whose probe predicts. By default, `best_site`.

        Returns:
            A table with the labels as its index and the predictions as its columns. With more than 100 classes, the
            columns are sparse.

        Raises:
            ValueError: If `site` is not a site of the sweep.
        """
        counts = self._count_predictions(site)
        classes = pd.Index(self.probe.classes_).union(pd.Index(counts["label"].unique()))
        cells = classes.get_indexer(counts["label"]), classes.get_indexer(counts["predicted"])
        matrix = csc_array((counts["rows"].to_numpy(), cells), shape=(len(classes), len(classes)))
        axes = {"index": classes.rename("label"), "columns": classes.rename("predicted")}
        if len(classes) > _MAX_DENSE_CLASSES:
            return pd.DataFrame.sparse.from_spmatrix(matrix, **axes)
        return pd.DataFrame(matrix.toarray(), **axes)

    def predict(self, model: Model, texts: Any, *, pos: Position | None = None, transfer: bool = False) -> pd.DataFrame:
        """Classify new texts with the probe of `best_site`, using the extraction options of its training rows.

        Args:
            model: The model that the probe was fitted on.
            texts: Strings, or any other input of `extract`.
            pos: The positions to extract. By default, those of the training rows.
            transfer: Accept another model.

        Returns:
            One row for each text, or for each word with a word-level probe: example, position, text, predicted,
            probability, and a column `p(class)` for each class.

        Raises:
            ValueError: If the probe was fitted on another model and `transfer` is False.
        """
        acts = self._extract_inputs(model, texts, pos, transfer)
        classes = self.probe.classes_
        ((log_probabilities, predicted),) = predict_jointly([self.probe], acts.tensors[self.best_site])
        probabilities = np.exp(log_probabilities)
        table = acts.rows[["example", "position", "text"]].assign(
            predicted=predicted,
            probability=probabilities[np.arange(len(predicted)), pd.Index(classes).get_indexer(predicted)],
        )
        return table.join(pd.DataFrame(probabilities, columns=[f"p({label})" for label in classes]))

    def _decide_verdict(self) -> Verdict:
        best = self.best
        if not is_class_weighted(self.probe):
            if not (verdict := decide_chance_comparison(best)).is_effect:
                return verdict
            bounds = {"chance": get_bounds(best, "above_chance")}
        else:
            # Class weights trade accuracy for the recall of rare classes.
            chance = compute_chance_accuracy(self.examples["label"].to_numpy(), is_balanced=True)
            low, high = get_bounds(best, "balanced_accuracy")
            bounds = {"chance in balanced accuracy": (low - chance, high - chance)}
        bounds["the control task"] = get_bounds(best, "selectivity")
        for row in self._get_best_site_rows(self.baselines):
            bounds[f"the baseline {row['baseline']!r}"] = get_bounds(row, "gap")
        return decide_comparisons(bounds)

    def _get_main_score(self) -> tuple[str, float, str]:
        return "test accuracy at each seed's selected site", self.best["accuracy"], ".1%"

    def _format_evidence(self) -> str:
        best = self.best
        sentences = [
            f"At {self.best_site}, selected on dev, test accuracy is {self._format_best(ACCURACY_COLUMNS)}, against "
            f"{best['majority']:.1%} for the majority baseline.{self._format_site_count()}"
        ]
        if "auroc" in best and pd.notna(best["auroc"]):
            auroc = self._format_best("auroc", ".3f")
            sentences.append(f"Balanced accuracy is {best['balanced_accuracy']:.1%}, and AUROC is {auroc}.")
            if best["auroc_low"] > 0.5 and best.get("above_chance_low", 1) <= 0 and not is_class_weighted(self.probe):
                sentences.append("The ranking is better than chance, although the accuracy is not clearly so.")
        sentences.append(
            f"The control task ({self.provenance['control']['kind']}) scores {best['control_accuracy']:.1%}, so "
            f"selectivity is {100 * best['selectivity']:.1f} points."
        )
        if "compression" in best:
            sentences.append(f"The {self.provenance['mdl']} code compresses the labels by {best['compression']:.2f}.")
        sentences += [_format_baseline_comparison(row) for row in self._get_best_site_rows(self.baselines)]
        for row in self._get_best_site_rows(self.held_out):
            sentences.append(f"Held-out set {row['set']}: {self._format_held_out_set(row)}.")
        tables = self.table, *self._get_comparisons().values()
        if not all(table.filter(like="converged").all(axis=None) for table in tables):
            sentences.append("Some probes did not converge: see the tables.")
        return " ".join(sentences)

    def _format_held_out_set(self, row: pd.Series) -> str:
        names = () if self.baselines is None else self.baselines["baseline"].unique()
        prefixes = {name: prefix for name in names if f"{(prefix := get_column_prefix(name))}gap" in row}
        scores = ", ".join(f"{name} {row[f'{prefix}accuracy']:.1%}" for name, prefix in prefixes.items())
        return format_test_set(row) + (f"; baselines on this set: {scores}" if scores else "")

    def _plot_run(self, ax: UserAxes) -> Figure:
        return plot_probe_sweep(self.table, self.best_site, self._get_comparisons(), self.provenance.get("mdl"), ax)

    def _get_comparisons(self) -> dict[str, pd.DataFrame]:
        """Return whichever of `held_out` and `baselines` exist, by the column that names their rows."""
        tables = {"set": self.held_out, "baseline": self.baselines}
        return {key: table for key, table in tables.items() if table is not None}

    def _get_detail_tables(self) -> dict[str, pd.DataFrame | None]:
        if max(len(self.probe.classes_), self.examples["label"].nunique()) > _MAX_DENSE_CLASSES:
            confusion = self._count_predictions(None)
        else:
            confusion = self.confusion().add_prefix("as ").reset_index()
        return {
            "Held-out sets": self.held_out,
            "Baselines": self.baselines,
            "Confusion at the selected site": confusion,
            "Learning curves": self.learning_curves,
            "Every setting tried": self.tried,
        }

    def _count_predictions(self, site: str | None) -> pd.DataFrame:
        """Return one row for each pair of a label and a prediction that occurs, the most frequent first."""
        (site,) = match_sites(site or self.best_site, list(self.probes))
        examples = self._first_run.examples
        rows = examples[examples["site"] == site]
        counts = rows.groupby(["label", "predicted"], sort=False, observed=True).size()
        return counts.sort_values(ascending=False, kind="stable").reset_index(name="rows")


def _format_baseline_comparison(row: pd.Series) -> str:
    gap, low, high = 100 * row[get_estimate_columns("gap")]
    relation = "exceeds" if low > 0 else "is less accurate than" if high < 0 else "does not clearly exceed"
    return (
        f"The probe {relation} the {row['baseline']} baseline, which scores {row['accuracy']:.1%}: the gap is "
        f"{format_estimate(gap, low, high, '+.1f')} points."
    )


def build_details(
    card_heading: str, card: dict[str, str], tables: dict[str, pd.DataFrame | None]
) -> dict[str, pd.DataFrame]:
    """Return the card as a table, then those of `tables` that are not None."""
    card_table = pd.DataFrame(card.items(), columns=["item", "value"])
    return {card_heading: card_table} | {heading: table for heading, table in tables.items() if table is not None}


def drop_estimators[P](probes: dict[str, P]) -> dict[str, P]:
    """Return each site's probe without its scikit-learn estimator, if it has one."""
    return {
        site: probe.drop_estimator() if isinstance(probe, SklearnAdapter) else probe for site, probe in probes.items()
    }
