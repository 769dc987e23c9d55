"""Output directories that have no manifest, as release 0.1.0 wrote them. Their outputs are identified by content."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

import tl_probing as tlp
from tl_probing.artifacts.digest import compute_digest
from tl_probing.cli.output.manifest import OutputManifest
from tl_probing.results.result import Result

_REPORT_SIGNATURE = re.compile(
    r'<!DOCTYPE html>.*<h1>(Probing .* for |.* on random walks: ).*</h1>\n<p class="subtitle">', re.DOTALL
)
_GRAPH_PARTS = (
    "behaviour",
    "belief",
    "geometry",
    "erasure",
    "patching",
    "withheld",
    "steering",
    "induction",
    "conclusion",
)
# The heading of each result's section. A saved result that the report does not show is the user's.
_PROBE_HEADINGS = {
    "sweep": "Is it decodable?",
    "diagnosis": "Is it linear?",
    "capacity": "Is it the model, or the probe?",
    "transfer": "Does it carry over?",
    "ccs": "Can it be found without labels?",
    "monitoring": "Can the monitor be trusted?",
    "erasure": "Can it be erased?",
    "amnesic": "Does the model use it?",
}
_TEMPORARY_NAME = re.compile(r"\.writing-[a-z0-9_]{8}")
# These temporary directories have no lock, and were in use only while finished results were written.
_TEMPORARY_LIFETIME_SECONDS = 3600


def infer_manifest(directory: Path) -> OutputManifest:
    """List the report, the saved results that it shows, and the CSV files that hold their tables."""
    manifest = OutputManifest("0.1.0")
    for name in _find_outputs(directory):
        manifest.add(name, directory / name)
    return manifest


def remove_legacy_temporaries(directory: Path) -> None:
    """Delete the temporary directories that killed runs left in `directory`."""
    for path in directory.glob(".writing-*"):
        if _TEMPORARY_NAME.fullmatch(path.name) and time.time() - path.lstat().st_mtime > _TEMPORARY_LIFETIME_SECONDS:
            shutil.rmtree(path, ignore_errors=True)


def _find_outputs(directory: Path) -> Iterator[str]:
    report = directory / "report.html"
    page = report.read_text(encoding="utf-8", errors="replace") if report.is_file() else ""
    if not (signature := _REPORT_SIGNATURE.match(page[:10_000])):
        return
    if signature[1].startswith("Probing"):
        names = [name for name, heading in _PROBE_HEADINGS.items() if f"<h2>{heading}</h2>" in page]
    else:
        names = [f"results/{part}" for part in _GRAPH_PARTS]
    results = {name: result for name in names if isinstance(result := _load_or_none(directory / name), Result)}
    # Without its first result, the page is one that a user rendered with a similar title.
    if not names or names[0] not in results:
        return
    yield from ("report.html", *results)
    yield from (name for name, table in _list_tables(results).items() if _matches_table(directory / name, table))
    eraser = getattr(results.get("erasure"), "eraser", None)
    if eraser is not None and compute_digest(_load_or_none(directory / "eraser")) == compute_digest(eraser):
        yield "eraser"
    if "monitoring" in results:
        calibration = getattr(_load_or_none(directory / "monitor"), "calibration", None)
        if calibration == results["monitoring"].provenance["monitor"]["calibration"]:
            yield "monitor"


def _list_tables(results: dict[str, Result]) -> dict[str, pd.DataFrame | None]:
    tables: dict[str, pd.DataFrame | None] = {
        f"{Path(name).name}.csv": result.table for name, result in results.items()
    }
    tables |= {f"examples/{Path(name).name}.csv": results[name].examples for name in results if "/" in name}
    if (sweep := results.get("sweep")) is not None:
        tables["probes.csv"] = tables.pop("sweep.csv")
        tables["predictions.csv"] = sweep.examples[sweep.examples["site"] == getattr(sweep, "best_site", None)]
        tables |= {f"{name}.csv": getattr(sweep, name, None) for name in ("baselines", "held_out")}
    return tables


def _load_or_none(path: Path) -> object:
    with suppress(ValueError, OSError):
        return tlp.load(path)
    return None


def _matches_table(file: Path, table: pd.DataFrame | None) -> bool:
    """Whether `file` has the header, the row count and the numbers of `table`."""
    if table is None or not file.is_file():
        return False
    numeric_columns = table.select_dtypes("number").columns
    try:
        content = pd.read_csv(file, low_memory=False)
        if list(content.columns) != list(table.columns) or len(content) != len(table):
            return False
        actual, expected = (frame[numeric_columns].to_numpy(dtype=float) for frame in (content, table))
    except ValueError:
        return False
    return bool(np.allclose(actual, expected, equal_nan=True))
