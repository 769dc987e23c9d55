"""The options of `tl-probing probe`, and the checks that need no file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

lazy from sklearn.base import is_regressor

from tl_probing.data.readers.suffixes import TREEBANK_SUFFIXES
lazy from tl_probing.cli.probe.estimators import build_estimator

_CLASSIFICATION_OPTIONS = (
    "also_label",
    "balanced",
    "mdl",
    "baseline",
    "diagnose",
    "capacity",
    "transfer_by",
    "negation",
    "monitor",
    "amnesic",
)
_SEQUENCE_PROBES = ("attention", "multimax", "pooled-mean", "pooled-max", "pooled-ema")
# These need one activation for each row.
_SINGLE_ROW_OPTIONS = ("pool", "mdl", "diagnose", "capacity", "transfer_by", "negation", "amnesic")
_TABLE_OPTIONS = ("text", "sheet", "negation", "keep_labels")


@dataclass(frozen=True)
class ProbeOptions:
    """One attribute for each option. Construction raises `ValueError` if the options conflict."""

    out: Path
    file: Path | None
    example: bool
    text: str | None
    label: str | None
    also_label: list[str] | None
    control_label: str | None
    group: str | None
    sheet: str | None
    keep_labels: bool
    test: list[Path] | None
    split_by: str | None
    model: str
    site: str
    pool: Literal["last", "first", "mean", "max"] | None
    truncate: bool
    probe: str
    estimator: str | None
    balanced: bool
    mdl: Literal["online", "variational"] | None
    baseline: list[str] | None
    diagnose: bool
    capacity: bool
    transfer_by: str | None
    negation: str | None
    monitor: str | None
    false_positive_rate: float | None
    amnesic: bool
    store: Path | None
    device: str | None
    dtype: str | None
    seed: int

    def __post_init__(self) -> None:
        if self.example == (self.file is not None):
            raise ValueError("Specify either FILE or --example.")
        if self.estimator is not None and self.probe != "linear":
            raise ValueError(f"--estimator {self.estimator} cannot be combined with --probe {self.probe}.")
        if self.is_regression and (option := self._find_specified(_CLASSIFICATION_OPTIONS)):
            raise ValueError(f"{option} is for classes, so it cannot be combined with {self.probe_option}.")
        if self.is_treebank and (option := self._find_specified(_TABLE_OPTIONS)):
            raise ValueError(f"{option} applies only to a table, but {self.file or '--example'} is a treebank.")
        if self.is_treebank and self.group not in (None, "sentence", "document"):
            raise ValueError(f"--group must be 'sentence' or 'document' for a treebank, got {self.group!r}.")
        if self.mdl == "variational" and (self.probe not in ("linear", "mlp") or self.estimator is not None):
            raise ValueError(f"--mdl variational requires --probe linear or --probe mlp, got {self.probe_option}.")
        if self.amnesic and self.pool == "max":
            raise ValueError("--amnesic edits tokens, which cannot erase a label from --pool max. Use another --pool.")
        if "hook" not in self.site:
            raise ValueError(f"--site must be a hook name, such as blocks.*.hook_resid_post, got {self.site!r}.")
        if self.false_positive_rate is not None and self.monitor is None:
            raise ValueError("--false-positive-rate sets a monitor's threshold, so it requires --monitor.")
        if self.is_sequence_probe:
            self._validate_sequence_options()
        self._validate_test_files()

    @property
    def is_sequence_probe(self) -> bool:
        return self.probe in _SEQUENCE_PROBES

    @property
    def pooling(self) -> Literal["last", "first", "mean", "max"] | None:
        """The `pool` argument of `extract`."""
        return None if self.is_sequence_probe else self.pool or "last"

    @cached_property
    def is_regression(self) -> bool:
        if self.estimator is None:
            return self.probe == "ridge"
        return is_regressor(build_estimator(self.estimator, self.balanced))

    @property
    def probe_option(self) -> str:
        """The option that selects the probe, as it is spelled on the command line."""
        return f"--probe {self.probe}" if self.estimator is None else f"--estimator {self.estimator}"

    @property
    def is_treebank(self) -> bool:
        return self.file is None or _is_treebank(self.file)

    def _find_specified(self, names: tuple[str, ...]) -> str | None:
        """Return the first of the options `names` that has a value, as it is spelled on the command line."""
        specified = (name for name in names if getattr(self, name) not in (None, False, []))
        return next((f"--{name.replace('_', '-')}" for name in specified), None)

    def _validate_sequence_options(self) -> None:
        if self.is_treebank:
            raise ValueError(f"{self.probe_option} needs a table with a label for each text, not a treebank.")
        if option := self._find_specified(_SINGLE_ROW_OPTIONS):
            raise ValueError(f"{self.probe_option} reads all tokens of a text, so it cannot be combined with {option}.")
        if self.balanced and self.probe.startswith("pooled"):
            raise ValueError(f"--balanced cannot be combined with {self.probe_option}.")

    def _validate_test_files(self) -> None:
        names = [file.stem for file in self.test or []]
        for file in self.test or []:
            if names.count(file.stem) > 1:
                raise ValueError(f"Each --test file names a held-out set, but several are named {file.stem!r}.")
            if _is_treebank(file) != self.is_treebank:
                expected = "a treebank" if self.is_treebank else "a table"
                raise ValueError(f"--test {file} must be {expected}, as the training file is.")


def _is_treebank(file: Path) -> bool:
    return file.suffix.lower() in TREEBANK_SUFFIXES
