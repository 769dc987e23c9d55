"""The entries of a probe card, which states a sweep's method and findings in text."""

from collections.abc import Mapping

import pandas as pd

from tl_probing.activations.settings import ExtractionSettings
from tl_probing.artifacts.provenance import Provenance
from tl_probing.experiments.probing.task import ACCURACY_COLUMNS, ControlProvenance
from tl_probing.experiments.splitting import SplitProvenance
from tl_probing.results.intervals import CONFIDENCE, EstimateColumns, get_estimate_columns

INTERVAL_PROVENANCE = {
    "intervals": "from the leave-one-group-out jackknife over the test groups, with Student's t, and in Wilson's form "
    "for proportions"
}


def describe_inputs(provenance: Provenance, unit: str) -> dict[str, str]:
    """Return the entries for the model, the data and the split. `unit` is the noun for one row."""
    model = provenance["model"]
    return {
        "Model": format_settings({key: model[key] for key in ("name", "revision", "class", "dtype", "fingerprint")}),
        "Data": _format_data(provenance["data"]),
        "Split": _format_split(provenance["split"], unit),
    }


def describe_supervised_method(provenance: Provenance, best: pd.Series, tried: pd.DataFrame) -> dict[str, str]:
    """Return the entries that classification and ridge sweeps share. `best` is the best site's table row."""
    extraction = ExtractionSettings.from_provenance(provenance)
    hyperparameters = [
        name for name in tried.drop(columns="site") if not name.startswith(("dev_", "converged", "chosen", "round"))
    ]
    position = format_settings({name: getattr(extraction, name) for name in ("pos", "pool", "heads")})
    bos = "BOS" if extraction.bos else "no BOS"
    return describe_inputs(provenance, "row") | {
        "Site": f"{best.name}, the best of {tried['site'].nunique()} on dev",
        "Position": f"a row per {extraction.unit}; {position}; {bos} before the text",
        "Settings": format_settings(provenance["probe"] | {name: best[name] for name in hyperparameters}),
        "Tried": "; ".join(
            f"{name}: {', '.join(map(str, tried[name].unique()))}" for name in ["site", *hyperparameters]
        ),
        "Control task": _format_control(provenance["control"]),
        "Intervals": format_interval_method(provenance, "the control labels"),
        "What this shows": "How well this kind of probe can decode the label at this site, on data like this. "
        "It does not show that the model uses it.",
    }


def format_interval_method(provenance: Provenance, omitted_variance: str) -> str:
    # Release 0.1.0 did not record the method.
    method = provenance.get("intervals", "from 2,000 resamples of the test groups")
    return (
        f"{CONFIDENCE:.0%}, {method}; they do not include the sampling variance of the training set or of "
        f"{omitted_variance}"
    )


def format_score(row: pd.Series, name: str | EstimateColumns, format_spec: str = ".1%") -> str:
    """Format an estimate in a table row, with its interval in parentheses if it has one."""
    value, low, high = row[get_estimate_columns(name)]
    return f"{value:{format_spec}}" + ("" if pd.isna(low) else f" ({low:{format_spec}} to {high:{format_spec}})")


def format_test_set(row: pd.Series) -> str:
    """Format a test set's accuracy, chance level, AUROC and row count. Only the AUROC shows a reversed direction."""
    text = f"{format_score(row, ACCURACY_COLUMNS)} on {row['rows']:,} rows, where chance is {row['majority']:.1%}"
    if pd.notna(row.get("auroc")):
        text += f", with AUROC {format_score(row, 'auroc', '.3f')}"
    return text + (", so the direction is REVERSED" if row.get("is_reversed") else "")


def format_label_balance(splits: pd.DataFrame) -> str:
    """Format the frequency of each training label, and the number of test rows with any other label."""
    frequencies = splits.loc[splits["split"] != "test", "label"].value_counts(normalize=True)
    text = ", ".join(f"{label} {frequency:.1%}" for label, frequency in frequencies.items())
    if unseen_count := (~splits["label"].isin(frequencies.index)).sum():
        text += f". Test rows with a label not seen in training, which count as errors: {unseen_count:,}."
    return text


def format_bins(provenance: Provenance) -> str:
    """Return the sentence that says how numeric labels were binned, after a space; or nothing for classes."""
    return f" The labels are numbers, divided into {provenance['bins']} quantile bins." if "bins" in provenance else ""


def format_convergence(converged: bool) -> str:
    return "yes" if converged else "NO: these scores may be too low"


def format_settings(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in settings.items() if value is not None)


def _format_data(data: Provenance) -> str:
    return format_settings(data) or "given in memory"


def _format_split(split: SplitProvenance, unit: str) -> str:
    def format_counts(counts: dict[str, int]) -> str:
        return f"{counts['rows']:,} {unit}s in {counts['groups']:,} groups"

    text = f"Fitted on {format_counts(split['fit'])}"
    if split.get("folds"):
        text += f", with {split['folds']}-fold grouped cross-validation"
    elif "dev" in split:
        text += f", of which dev was {format_counts(split['dev'])}"
    text += f". Tested on {format_counts(split['test'])}"
    if split["test_data"] is not None:
        text += f" from separate data ({_format_data(split['test_data'])})"
    if split.get("by"):
        text += f", split by {split['by']}"
    if dropped_count := split["dropped_for_overlap"]:
        text += f". Training {unit}s dropped for sharing a text or group with the test {unit}s: {dropped_count:,}"
    return f"{text}. Seed {split['seed']}."


def _format_control(control: ControlProvenance) -> str:
    if control["kind"] == "given labels":
        return f"The given labels ({control['column']})."
    if control["kind"] == "labels shuffled within tokens":
        return "Labels shuffled among the rows of each token, which keeps only what the token itself predicts."
    if control["kind"] == "shuffled labels":
        return "Shuffled labels: rows are whole texts, so there are no word types to memorize."
    ceiling = f" Perfect memorization would score {control['ceiling']:.1%}." if "ceiling" in control else ""
    return f"A random label for each word type.{ceiling}"
