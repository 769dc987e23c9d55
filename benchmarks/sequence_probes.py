"""Sequence probes, with three seeds and a control task, against a plain PyTorch training loop for each of the six.

The peer has padded tokens in memory, fused Adam, the same heads, batch size, step sizes and penalty, and stops early by
the same rule. Its MultiMax is told which class has the cue; ours trains both signs.

python benchmarks/sequence_probes.py
"""

import numpy as np
import torch
import torch.nn.functional as F
from timing import measure_median_time, measure_our_time, print_comparison
from torch.nn.utils.rnn import pad_sequence

import tl_probing as tlp

HEAD_COUNT, SEED_COUNT, BATCH_SIZE, PATIENCE, C = 4, 3, 32, 5, 0.1


def make_texts(text_count, length, width, seed):
    """Return Gaussian tokens, with a cue in one token of every other text. Lengths are from `length / 2` on."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(length // 2, length + 1, (text_count,), generator=generator).tolist()
    texts = [torch.randn(count, width, generator=generator) for count in lengths]
    for tokens in texts[1::2]:
        tokens[torch.randint(len(tokens), (), generator=generator)] += 10 * width**-0.5
    return texts, np.arange(text_count) % 2


def compute_peer_logits(kind, weights, intercept, x, mask):
    scores = x @ weights.T
    if kind == "attention":
        queries, values = scores.chunk(2, dim=2)
        return ((4 * queries).masked_fill(~mask, -torch.inf).softmax(1) * values).sum((1, 2)) + intercept
    scores = scores.masked_fill(~mask, -torch.inf)
    if not torch.is_grad_enabled():
        return scores.amax(1).sum(1) + intercept
    smooth = (4 * scores).logsumexp(1) / 4
    return (smooth + (scores.amax(1) - smooth).detach()).sum(1) + intercept


def train_peer_model(kind, train, dev, seed):
    """Return the lowest dev loss and its parameters. `train` and `dev` are `(x, mask, labels)`."""
    torch.manual_seed(seed)
    x, mask, labels = train
    width = x.shape[2]
    weights = (0.1 * width**-0.5 * torch.randn(HEAD_COUNT * (1 + (kind == "attention")), width)).requires_grad_()
    intercept = torch.zeros((), requires_grad=True)
    groups = [
        {"params": [weights], "lr": 0.03 * (32 / width) ** 0.5, "weight_decay": 1 / (C * len(x))},
        {"params": [intercept], "lr": 0.5},
    ]
    optimizer = torch.optim.Adam(groups, fused=True)
    best, reference_loss, stale_epochs = (np.inf, None), np.inf, 0
    while stale_epochs < PATIENCE:
        for batch in torch.randperm(len(x)).split(BATCH_SIZE):
            logits = compute_peer_logits(kind, weights, intercept, x.index_select(0, batch), mask[batch])
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(logits, labels[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            loss = F.binary_cross_entropy_with_logits(compute_peer_logits(kind, weights, intercept, *dev[:2]), dev[2])
        if loss < best[0]:
            best = loss.item(), (weights.detach().clone(), intercept.detach().clone())
        reference_loss, stale_epochs = (loss, 0) if loss < reference_loss - 2e-3 else (reference_loss, stale_epochs + 1)
    return best


def pad_texts(texts, mean, scale):
    mask = pad_sequence([torch.ones(len(tokens), 1, dtype=torch.bool) for tokens in texts], batch_first=True)
    return pad_sequence(texts, batch_first=True).sub_(mean).div_(scale), mask


def fit_peer(kind, texts, targets, is_dev):
    """Return a function that gives the logits of the first target's best model."""
    sample = torch.cat(texts[:200])
    mean, scale = sample.mean(0), sample.std(0)
    parts = [np.flatnonzero(~is_dev), np.flatnonzero(is_dev)]
    inputs = [pad_texts([texts[index] for index in part], mean, scale) for part in parts]
    best = []
    for labels in targets:
        sets = [(*padded, torch.tensor(labels[part]).float()) for padded, part in zip(inputs, parts, strict=True)]
        best.append(min((train_peer_model(kind, *sets, seed) for seed in range(SEED_COUNT)), key=lambda run: run[0]))
    return lambda texts: compute_peer_logits(kind, *best[0][1], *pad_texts(texts, mean, scale)).numpy()


def benchmark_probe(kind, probe, text_count, length, width):
    texts, labels = make_texts(text_count, length, width, seed=0)
    test_texts, test_labels = make_texts(400, length, width, seed=1)
    targets = [labels, np.random.default_rng(0).permutation(labels)]
    is_dev = np.arange(text_count) < text_count // 5
    peer_seconds, predict = measure_median_time(lambda: fit_peer(kind, texts, targets, is_dev))
    *seconds, (fitted, _) = measure_our_time(lambda: probe.fit_copies(texts, np.arange(2), targets, is_dev[None]))
    peer_accuracy = np.mean((predict(test_texts) > 0) == test_labels)
    accuracy = fitted.score(test_texts, test_labels)
    assert accuracy > peer_accuracy - 0.02, (accuracy, peer_accuracy)
    name = f"{type(probe).__name__}, {text_count:,} texts x {length} tokens x {width}"
    print_comparison(name, peer_seconds, *seconds, f"accuracy {peer_accuracy:.3f} and {accuracy:.3f}")


if __name__ == "__main__":
    for kind, probe in {"attention": tlp.AttentionProbe(), "multimax": tlp.MultiMaxProbe()}.items():
        benchmark_probe(kind, probe, 1000, 48, 768)
