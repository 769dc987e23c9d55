"""Print the calibration table of docs/results/calibration.md, or the rows of the named modules.

    python -m benchmarks.calibration [intervals monitors ...]

Each module of this package, except the harness, has a function `measure_rows()` that yields `harness.Row`.
"""

import importlib
import pkgutil
import sys

from benchmarks import calibration
from benchmarks.calibration.harness import TABLE_HEADER

module_names = [
    module.name for module in pkgutil.iter_modules(calibration.__path__) if module.name not in ("__main__", "harness")
]
print(TABLE_HEADER)
for name in sys.argv[1:] or module_names:
    for row in importlib.import_module(f"benchmarks.calibration.{name}").measure_rows():
        print(row.format_markdown(), flush=True)
