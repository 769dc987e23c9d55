"""`Monitor`: a fitted probe with a calibration, a decision threshold and an outlier detector."""

import copy
from collections.abc import Hashable

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone

from tl_probing.activations.activations import Activations
from tl_probing.activations.extract import extract_like
from tl_probing.activations.settings import get_prepend_bos
from tl_probing.activations.text_activations import find_varying_columns, group_by_text
from tl_probing.artifacts.provenance import Provenance
from tl_probing.artifacts.saveable import Saveable
from tl_probing.data.arguments import as_seed
from tl_probing.experiments.monitoring.calibration import fit_calibration, validate_costs
from tl_probing.experiments.monitoring.check import MonitorCheck, check_monitor
from tl_probing.experiments.monitoring.drift import Drift, measure_drift
from tl_probing.experiments.monitoring.held_out_rows import (
    find_positives,
    score_labeled_units,
    score_rows,
    score_units,
    select_unused_rows,
)
from tl_probing.experiments.monitoring.hook import MonitorHook, MonitorHookPair, scan_texts
from tl_probing.experiments.monitoring.readings import Readings
from tl_probing.experiments.monitoring.scorer import ERROR_SUBJECT, Scorer, Unit, require_width
from tl_probing.experiments.monitoring.slices import Slices, resolve_slices, split_slices
from tl_probing.experiments.monitoring.threshold import (
    as_false_positive_rate,
    compute_operating_point,
    require_enough_negatives,
)
from tl_probing.experiments.monitoring.training_rows import (
    as_row_activations,
    read_reference_rows,
    require_enough_rows,
    resolve_aggregation,
    resolve_probe_site,
    select_positive_class,
    split_monitor_rows,
)
from tl_probing.experiments.overlap import RowHashes
from tl_probing.experiments.splitting import RowSubset
from tl_probing.hooks.token_hook import During
from tl_probing.lens.fingerprint.setup_guard import SetupGuard
from tl_probing.lens.models.interface import Model, require_model
from tl_probing.lens.positions.selection import Position
from tl_probing.lens.tokenization.tokens import Prompts
from tl_probing.numerics.rows import as_rows
from tl_probing.probes.linear import DEFAULT_PENALTIES, LinearProbe
from tl_probing.probes.outlier_detector import OutlierDetector
from tl_probing.probes.probe import Probe
from tl_probing.probes.sequence.base import SequenceProbe
from tl_probing.probes.sklearn_probe import as_classifier


class Monitor(Scorer, Saveable, kind="monitor"):
    """Flags one class of a fitted probe while the model runs, without changing the model's output.

    Args:
        probe: A fitted classifier of single rows, or a sequence probe. The monitor keeps a copy.
        train: The activations that the probe was fitted on. The monitor keeps summary statistics and hashes, to
            detect drift and to exclude those rows from calibration and evaluation.
        site: By default, the site that the probe was fitted at.
        positive: The class to flag. With two classes it defaults to the second.
        unit: With token or word rows, what is flagged: each "token"; a "text" if any of its tokens is; or a text by its
            "last token". The default is "text" for a sequence probe, whose score of a token is that of the text so far.

    Attributes:
        calibration: The row counts and the sigmoid of `calibrate`. While it is None, probabilities are the probe's.
        costs: The costs of a false positive and of a false negative.
        operating_point: The target rate, the counts of negatives and the thresholds of `set_threshold`, or None.

    Raises:
        TypeError: If `probe` is not a fitted classifier, or `train` is not `Activations`.
        ValueError: If `probe` was not fitted on `train[site]`, or `positive` is not one of its classes.
    """

    def __init__(
        self,
        probe: Probe,
        train: Activations,
        *,
        site: str | None = None,
        positive: Hashable | None = None,
        unit: Unit | None = None,
    ) -> None:
        train = as_row_activations(train)
        self.site = resolve_probe_site(probe, train, site)
        self.positive = select_positive_class(positive, probe.classes_.tolist())
        self.aggregation = resolve_aggregation(unit, probe, train)
        rows, groups = read_reference_rows(probe, train, self.site)
        require_width(probe, rows)
        # Refitting the user's probe must not change a calibrated monitor.
        self.probe = copy.deepcopy(probe)
        self.provenance = train.provenance | {"site": self.site}
        self.outlier_detector = OutlierDetector.from_rows(rows, groups)
        self.training_rows = self.used_rows = RowHashes.from_activations(train)
        self.calibration = None
        self.costs = (1.0, 1.0)
        self.operating_point = None

    @classmethod
    def fit(
        cls,
        acts: Activations,
        site: str,
        *,
        probe: BaseEstimator | None = None,
        positive: Hashable | None = None,
        unit: Unit | None = None,
        false_positive_rate: float | None = None,
        benign: Activations | None = None,
        by: Slices = (),
        split_by: str | None = None,
        false_positive_cost: float = 1.0,
        false_negative_cost: float = 1.0,
        base_rate: float | None = None,
        seed: int = 0,
    ) -> Monitor:
        """Fit a probe on 60% of the groups and `calibrate` it on another 20%.

        The last 20% are the test rows of `probe_sweep` with this seed. `evaluate(acts)` scores only those.

        Args:
            acts: Labeled activations.
            site: The site to monitor.
            probe: The classifier to copy. By default a `LinearProbe` whose penalty is cross-validated.
            positive: The class to flag. With two classes it defaults to the second.
            unit: What is flagged, as for `Monitor`. With `false_positive_rate`, the default is "text" if each text has
                one label.
            false_positive_rate: Set the threshold for this rate with `set_threshold`, instead of from the costs.
            benign: The negatives that set that threshold. By default, those of the calibration rows.
            by: Slices of those negatives, in each of which the rate must hold, as for `set_threshold`.
            split_by: A column of `acts.rows`, such as a template, whose values are held out instead of groups.
            false_positive_cost: The cost of flagging a negative row.
            false_negative_cost: The cost of not flagging a positive row.
            base_rate: The expected fraction of positives in deployment. By default, that of the calibration rows.
            seed: Seeds the splits.

        Returns:
            The calibrated monitor.

        Raises:
            ValueError: If `positive` is not a class, there are too few negatives for `false_positive_rate`, or
                calibration fails as described for `calibrate`.
        """
        acts = as_row_activations(acts)
        seed = as_seed(seed)
        validate_costs(false_positive_cost, false_negative_cost, base_rate)
        probe = clone(as_classifier(probe, LinearProbe(C=DEFAULT_PENALTIES, seed=seed), seed))
        rate = None if false_positive_rate is None else as_false_positive_rate(false_positive_rate)
        if rate is None and (benign is not None or len(by)):
            raise ValueError("benign and by set a threshold at a false-positive rate, but false_positive_rate is None.")
        if unit is None and rate is not None and "label" not in find_varying_columns(acts.rows[["example", "label"]]):
            unit = "text"
        by_text = resolve_aggregation(unit, probe, acts) is not None
        split = split_monitor_rows(
            acts, site, split_by, seed, is_sequence_probe=isinstance(probe, SequenceProbe), by_text=by_text
        )
        positive = select_positive_class(positive, split.classes)
        acts = acts.select_sites(split.site)
        calibration = acts.select(split.calibration)
        if rate is not None:
            negatives = calibration if benign is None else as_row_activations(benign)
            columns = resolve_slices(by, acts if benign is None else negatives, by_text=by_text)
            by = {name: values[split.calibration] if benign is None else values for name, values in columns.items()}
            require_enough_rows(negatives, positive, rate, by, by_text=by_text, is_benign=benign is not None)

        train = acts.select(split.train)
        inputs = group_by_text(train) if isinstance(probe, SequenceProbe) else train
        monitor = cls(probe.fit(inputs[split.site], inputs.rows["label"]), train, positive=positive, unit=unit)
        if split_by is not None:
            held_out = acts.select(np.concatenate([split.calibration, split.test]))
            monitor.training_rows = monitor.training_rows.exempt_rows(held_out)
        monitor.calibrate(
            calibration,
            false_positive_cost=false_positive_cost,
            false_negative_cost=false_negative_cost,
            base_rate=base_rate,
        )
        return monitor if rate is None else monitor.set_threshold(negatives, false_positive_rate=rate, by=by)

    def set_threshold(
        self, benign: Activations, *, false_positive_rate: float, by: Slices = (), transfer: bool = False
    ) -> Monitor:
        """Set the threshold so that new negatives like these are flagged at an expected rate of at most the target.

        It is the `ceil((n + 1) * (1 - false_positive_rate))`-th smallest score of the `n` negative units. If the
        highest scores cluster by group, the negatives count as fewer, and the threshold is higher.

        Args:
            benign: Activations that are extracted like the training rows. Training rows among them are excluded, and so
                are positives if they have labels.
            false_positive_rate: The target, such as 0.01, for each `unit`.
            by: Slices in each of which the rate must hold: columns of `benign.rows`, or `{name: a value for each row
                or text}`. The highest of their thresholds is used, since a running model's slice is unknown.
            transfer: Accept rows of another model, tokenizer or chat template.

        Returns:
            This monitor.

        Raises:
            ValueError: If there are fewer than `1 / false_positive_rate - 1` such negatives, overall or in a slice.
        """
        rate = as_false_positive_rate(false_positive_rate)
        subset = select_unused_rows(self, benign, self.training_rows, transfer)
        columns = resolve_slices(by, subset.acts, by_text=self.aggregation is not None)
        is_labeled = subset.rows["label"].notna().any()
        is_positive = find_positives(self, subset) if is_labeled else np.zeros(len(subset), dtype=bool)
        units = score_units(self, subset)
        is_negative = ~units.reduce_any(is_positive)
        slices = split_slices(columns, units.rows.index[is_negative])
        require_enough_negatives(slices, rate, self._unit_noun, "Rows that overlap the training rows are excluded.")
        scores = units.scores["score"].to_numpy()[is_negative]
        self.operating_point = compute_operating_point(
            scores, units.rows.groups[is_negative], slices, rate, self._unit_noun
        )
        self.used_rows = self.used_rows.add_rows(subset.acts)
        return self

    def calibrate(
        self,
        held_out: Activations,
        *,
        false_positive_cost: float = 1.0,
        false_negative_cost: float = 1.0,
        base_rate: float | None = None,
        transfer: bool = False,
    ) -> Monitor:
        """Fit Platt scaling to labeled rows, and set the threshold from the costs.

        A threshold from `set_threshold` is kept. With `transfer`, it is set again from the negatives of `held_out`.

        Args:
            held_out: Labeled activations. Training rows among them are excluded.
            false_positive_cost: The cost of flagging a negative row.
            false_negative_cost: The cost of not flagging a positive row.
            base_rate: The expected fraction of positives in deployment. By default, that of `held_out`.
            transfer: Accept rows of another model, tokenizer or chat template.

        Returns:
            This monitor.

        Raises:
            ValueError: If the rows lack positives or negatives, or the probe does not score positives higher.
        """
        costs = validate_costs(false_positive_cost, false_negative_cost, base_rate)
        subset = select_unused_rows(self, held_out, self.training_rows, transfer)
        units, is_positive = score_labeled_units(self, subset)
        calibration = fit_calibration(units.scores["score"].to_numpy(), is_positive, subset, self.positive, base_rate)
        if self.operating_point is not None and transfer:
            self.set_threshold(held_out, false_positive_rate=self.operating_point["false_positive_rate"], transfer=True)
        self.calibration = calibration
        self.costs = costs
        self.used_rows = (self.training_rows if self.operating_point is None else self.used_rows).add_rows(subset.acts)
        return self

    def at(
        self, *, pos: Position | None = None, during: During | None = None, transfer: bool = False
    ) -> MonitorHookPair:
        """Build a read-only hook that scores tokens.

        Args:
            pos: As for `Edit.at`. By default the rule that selected the training tokens, or "all" for word rows.
            during: In generation, score the "prompt", the "new" tokens or "both".
            transfer: Accept another model, tokenizer or chat template.

        Returns:
            A `(name, function)` pair for TransformerLens, with `.readings` and `.clear()`.

        Raises:
            ValueError: If `pos` is None and the training rows were extracted at per-example positions.
        """
        guard = None if transfer else SetupGuard(self.provenance, ERROR_SUBJECT)
        return MonitorHookPair(self.site, MonitorHook(self, pos, during, guard))

    def scan(self, model: Model, texts: Prompts, *, pos: Position | None = None, transfer: bool = False) -> Readings:
        """Score tokens, running the model no further than the site.

        Args:
            model: The TransformerLens model.
            texts: Strings, chats or tokens.
            pos: The tokens to score, as for `at`.
            transfer: Accept another model, tokenizer or chat template.

        Returns:
            The token scores, which a notebook displays as highlighted text.

        Raises:
            ValueError: If `model` differs from that of the training rows and `transfer` is False.
        """
        return scan_texts(model, texts, self.at(pos=pos, transfer=transfer), get_prepend_bos(self.provenance, texts))

    def score(
        self, model: Model, texts: Prompts, *, pos: Position | None = None, transfer: bool = False
    ) -> pd.DataFrame:
        """Score texts or their tokens, extracted as the training rows were. The threshold is set for such units.

        Args:
            model: The TransformerLens model.
            texts: Data in any form that `extract` takes.
            pos: The tokens to extract. By default, as for the training rows.
            transfer: Accept another model, tokenizer or chat template.

        Returns:
            A table with a row for each `unit`: example, position, text, score, probability, flagged and unfamiliar.
            Where tokens decide for their text, `token` and `position` are those of the deciding token.

        Raises:
            ValueError: If `model` differs from that of the training rows and `transfer` is False.
        """
        require_model(model)
        if not transfer:
            SetupGuard(self.provenance, ERROR_SUBJECT).check_model(model)
        units = score_units(self, RowSubset.from_activations(extract_like(model, texts, self.provenance, pos)))
        return units.describe_units(self.aggregation).drop(columns=["label", "group"]).join(units.scores)

    def evaluate(self, acts: Activations, *, by: Slices = (), seed: int = 0, transfer: bool = False) -> MonitorCheck:
        """Measure error rates, cost, calibration and the ROC curve on labeled rows, for each `unit`.

        Args:
            acts: Labeled activations. Rows that were used for training, calibration or the threshold are excluded.
            by: The slices to report: columns of `acts.rows`, or `{name: a value for each row or text}`.
            seed: Has no effect, because the intervals are deterministic.
            transfer: Accept rows of another model, tokenizer or chat template.

        Returns:
            A result with a table row for all rows and for each slice. `MonitorCheck` lists its columns.

        Raises:
            ValueError: If every row is excluded, or a label is not one of the probe's classes.
        """
        as_seed(seed)
        subset = select_unused_rows(self, acts, self.used_rows, transfer)
        columns = resolve_slices(by, subset.acts, by_text=self.aggregation is not None)
        units, is_positive = score_labeled_units(self, subset)
        return check_monitor(
            units.describe_units(self.aggregation),
            units.scores.assign(positive=is_positive),
            units.rows.groups,
            split_slices(columns, units.rows.index),
            self._build_provenance(subset),
        )

    def drift(self, acts: Activations, *, transfer: bool = False) -> Drift:
        """Test whether rows have the distribution of the training rows.

        Args:
            acts: Activations, which need no labels. Training rows among them are excluded.
            transfer: Accept rows of another model, tokenizer or chat template.

        Returns:
            A result with a table row for each tested feature. `Drift` lists its columns.

        Raises:
            ValueError: If fewer than 2 groups remain.
        """
        subset = select_unused_rows(self, acts, self.training_rows, transfer)
        rows = as_rows(subset[self.site])
        return measure_drift(
            subset, rows, score_rows(self, subset), self.outlier_detector, self._build_provenance(subset)
        )

    def _build_provenance(self, subset: RowSubset) -> Provenance:
        monitor = {
            "positive": self.positive,
            "costs": list(self.costs),
            "threshold": self.threshold,
            "calibration": self.calibration,
            "unit": self.unit,
            "operating_point": self.operating_point,
            "probe": self.probe.describe(),
            "trained_on": self.provenance,
        }
        rows = subset.get_counts() | {"left_out": len(subset.acts) - len(subset)}
        return subset.acts.provenance | {"site": self.site, "rows": rows, "monitor": monitor}
