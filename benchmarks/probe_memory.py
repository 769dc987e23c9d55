"""Peak memory above the data, for each probe and eraser on 2,000 rows of width 65,536. The limit is 2 GB.

python benchmarks/probe_memory.py [linear] [ridge] ...

The peak is that of the process so far. Name one case to measure it alone. Iterations are limited where they
do not change the peak.
"""

import sys

import numpy as np
import torch
from timing import get_peak_megabytes, measure_time

import tl_probing as tlp
from tl_probing.probes.outlier_detector import OutlierDetector

ROW_COUNT, WIDTH = 2000, 65_536
FITS = {
    "mean-difference": lambda x, y: tlp.MeanDifferenceProbe().fit(x, y),
    "linear": lambda x, y: tlp.LinearProbe().fit(x, y),
    "outliers": lambda x, y: OutlierDetector.from_rows(x, np.arange(len(x))),
    "ccs": lambda x, y: tlp.CCS(max_iter=10).fit(*x.chunk(2)),
    "mlp": lambda x, y: tlp.MLPProbe(max_iter=1).fit(x, y),
    "ridge": lambda x, y: tlp.RidgeProbe().fit(x, y.astype(float)),
    "mean-projection": tlp.mean_projection,
    "leace": tlp.leace,
    "inlp": lambda x, y: tlp.inlp(x, y, max_rounds=2),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    labels = np.arange(ROW_COUNT) % 2
    # In place, so that the peak before the first fit is the size of the data.
    rows = torch.randn(ROW_COUNT, WIDTH).addr_(torch.from_numpy(labels).float(), 0.2 * torch.randn(WIDTH))
    baseline = get_peak_megabytes()
    for name in sys.argv[1:] or FITS:
        seconds, _ = measure_time(lambda name=name: FITS[name](rows, labels), 1)
        peak = get_peak_megabytes() - baseline
        print(f"{name:<16} {seconds:6.1f} s  peak {peak:5.0f} MB above the data", flush=True)
        assert peak < 2000
