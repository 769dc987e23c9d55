"""The time of `tl-probing graph` with its default settings, by part.

    python benchmarks/graph.py [MODEL [OUT]]

"In the model" is the time inside the model's blocks, which this package can reduce only by running fewer
tokens. The report is written to OUT.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

START_TIME = time.perf_counter()


def main(model_name, output_directory):
    import tl_probing as tlp
    from tl_probing.cli.graph import run_study
    from tl_probing.cli.output.directory import OutputDirectory

    study = tlp.graphs.Study(tlp.load_model(model_name, "cpu"))
    print(f"{model_name:<28}{'seconds':>8}{'in the model':>14}")
    print(f"{'imports and loading':<28}{time.perf_counter() - START_TIME:8.1f}", flush=True)
    block = type(study.model.blocks[0])
    forward = block._call_impl
    block_seconds = []

    def time_forward(*args, **kwargs):
        start = time.perf_counter()
        try:
            return forward(*args, **kwargs)
        finally:
            block_seconds.append(time.perf_counter() - start)

    def time_part(name, compute):
        block_seconds.clear()
        start = time.perf_counter()
        result = compute()
        print(f"{name:<28}{time.perf_counter() - start:8.1f}{sum(block_seconds):14.1f}", flush=True)
        return result

    # Timing with a hook would disable the runner's optimizations.
    with patch.object(block, "_call_impl", time_forward):
        results = dict(study.run(time_part))
    with patch.object(study, "run", lambda keep: ((name, keep(name, lambda n=name: results[n])) for name in results)):
        time_part("report", lambda: run_study(study, OutputDirectory(output_directory)))
    print(f"{'all':<28}{time.perf_counter() - START_TIME:8.1f}")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(
            sys.argv[1] if len(sys.argv) > 1 else "gpt2",
            Path(sys.argv[2] if len(sys.argv) > 2 else temporary_directory),
        )
