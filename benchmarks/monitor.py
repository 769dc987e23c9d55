"""The overhead of a monitor in a forward pass and in generation.

The timing noise between two passes exceeds the overhead. So the hook is timed within each run and compared with the
remainder of that run. Attaching and removing the hook is timed separately.

TL_PROBING_DATA=... python benchmarks/monitor.py
"""

import time
from dataclasses import dataclass, field
from statistics import median

import torch
from timing import SITE, SMOL_LM, load_model, measure_time, read_treebank

import tl_probing as tlp


@dataclass
class TimedHook:
    function: object
    seconds: list = field(default_factory=list)

    def __call__(self, activation, hook):
        start = time.perf_counter()
        self.function(activation, hook=hook)
        self.seconds.append(time.perf_counter() - start)


def measure_overhead(name, model, monitor, run_model, repeats):
    def attach_and_remove_hook():
        with model.hooks(fwd_hooks=[monitor.at(pos="all")]):
            pass

    timed_hook = TimedHook(monitor.at(pos="all").function)
    model_durations, hook_durations = [], []
    for _ in range(1 + repeats):
        timed_hook.seconds.clear()
        with model.hooks(fwd_hooks=[(SITE, timed_hook)]):
            total_seconds, output = measure_time(run_model)
        hook_durations.append(sum(timed_hook.seconds))
        model_durations.append(total_seconds - hook_durations[-1])
    assert torch.equal(output, run_model())
    model_seconds = min(model_durations)
    monitor_seconds = median(hook_durations[1:])
    attach_seconds, _ = measure_time(attach_and_remove_hook, 3)
    print(
        f"{name:<34} model {1e3 * model_seconds:7.1f} ms  "
        f"monitor {1e3 * monitor_seconds:5.2f} ms ({monitor_seconds / model_seconds:.1%})  "
        f"in a hook's first call {1e3 * hook_durations[0]:5.1f} ms  attaching {1e3 * attach_seconds:.1f} ms",
        flush=True,
    )


def benchmark_monitor(name):
    model = load_model(name)
    examples = read_treebank()[:60]
    acts = tlp.extract(model, examples, SITE)
    monitor = tlp.Monitor(tlp.LinearProbe(C=0.01).fit(acts[SITE], acts.rows["label"]), acts, positive="NOUN")
    token_ids = model.to_tokens(" ".join(examples.texts))[0]
    name = name.rpartition("/")[2]
    for batch, length, repeats in ((1, 16, 9), (8, 64, 3)):
        tokens = token_ids[: batch * length].reshape(batch, length)
        measure_overhead(
            f"{name}, {batch} x {length} tokens", model, monitor, lambda tokens=tokens: model(tokens), repeats
        )
    options = {"max_new_tokens": 16, "do_sample": False, "stop_at_eos": False, "verbose": False}
    measure_overhead(
        f"{name}, generating 16 tokens", model, monitor, lambda: model.generate(token_ids[None, :16], **options), 1
    )


if __name__ == "__main__":
    with torch.no_grad():
        for name in ("gpt2", SMOL_LM):
            benchmark_monitor(name)
