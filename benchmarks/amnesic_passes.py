"""The model passes of `amnesic` on GPT-2 and EWT, against a `run_with_hooks` loop.

    TL_PROBING_DATA=... python benchmarks/amnesic_passes.py

Every variant costs the loop the same, so the peer runs one variant, which is checked against ours, and its duration is
multiplied by the pass count. The peer's texts are sorted by length, which minimizes padding.
"""

import numpy as np
import torch
from timing import (
    load_model,
    measure_our_time,
    measure_time,
    print_comparison,
    read_treebank,
)

import tl_probing as tlp
from tl_probing.experiments.erasure.behavior import BehaviorSample, ControlledEraser, prepare_erasure_terms
from tl_probing.experiments.erasure.data import AmnesicSplit, LabeledDataset
from tl_probing.experiments.erasure.methods import as_erasure_method
from tl_probing.lens.runner.runner import open_runner

RESID = "blocks.*.hook_resid_post"


@torch.no_grad()
def compute_peer_losses(model, texts, word_positions, fit):
    """Return each text's loss with its words' last tokens erased, in batches of 32."""
    order = np.argsort([len(model.tokenizer.encode(text)) for text in texts])
    losses = np.empty(len(texts))
    for batch in np.split(order, range(32, len(order), 32)):
        ids = model.to_tokens([texts[example] for example in batch], padding_side="right")
        attention_mask = (ids != model.tokenizer.pad_token_id).index_fill(1, torch.tensor(0), True)
        is_erased = torch.zeros_like(attention_mask)
        for row, example in enumerate(batch):
            is_erased[row, word_positions[example]] = True
        hook = (fit.site, lambda x, hook, is_erased=is_erased: fit.eraser(x).where(is_erased[..., None], x))
        logits = model.run_with_hooks(ids, attention_mask=attention_mask.long(), fwd_hooks=[hook])
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten(), reduction="none")
        losses[batch] = (loss.view_as(ids)[:, 1:-1] * attention_mask[:, 2:]).sum(1) / attention_mask[:, 2:].sum(1)
    return losses


def benchmark_amnesic_passes(model, data):
    """Time the default text sample at every third layer, without controls, which cost the same as the eraser."""
    sites = tlp.sites(model, RESID)[1::3]
    options = {"pos": None, "pool": None, "truncate": False, "progress": False}
    train, test = (LabeledDataset(model, part, sites, **options) for part in (data[::40], data[1::10]))
    parts = AmnesicSplit.from_datasets(train, {"test": test}, seed=0, allow_overlap=False, split_by=None)
    method = as_erasure_method("leace")
    fits = [ControlledEraser.fit(site, method, parts.eraser_subset, n_controls=0, seed=0) for site in sites]
    behavior = BehaviorSample(parts.held_out["test"], prepare_erasure_terms(tlp.Loss(), test), max_tokens=2000, seed=0)

    def run_passes():
        with open_runner(model, sites) as runner:
            return behavior.measure(runner, fits)[0]

    seconds, default_kernel_seconds, measured = measure_our_time(run_passes, 1)
    texts = measured.units["text"].tolist()
    positions = test.plan.rows.groupby("example")["position"].agg(list)
    word_positions = positions[measured.units["example"]].tolist()
    pass_seconds, expected = measure_time(lambda: compute_peer_losses(model, texts, word_positions, fits[0]), 3)
    difference = np.abs(measured.edited[0, 0] - expected).max()
    assert difference < 2e-3, difference
    variant_count = measured.edited[..., 0].size
    name = f"amnesic passes, {variant_count} variants of {len(texts)} texts"
    print_comparison(
        name, pass_seconds * (1 + variant_count), seconds, default_kernel_seconds, f"losses agree to {difference:.0e}"
    )


if __name__ == "__main__":
    benchmark_amnesic_passes(load_model("gpt2"), read_treebank())
