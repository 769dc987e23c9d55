"""Writes a small sample of every saved kind, for later releases to load: python -m tests.artifacts.samples NAME"""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, Ridge

import tl_probing as tlp
from tests.support import graph_models, tiny_models
from tl_probing import graphs
from tl_probing.graphs.conclusion import build_conclusion

RELEASED = Path(__file__).with_name("released")
SITE = "blocks.1.hook_resid_post"
ROWS = torch.linspace(-2, 2, 3 * tiny_models.WIDTH).view(3, -1).sin()


def compute_outputs(saved):
    """Return values that must stay equal across releases."""
    if isinstance(saved, tlp.PositionMeans):
        values = saved.means[:, :2]
    elif isinstance(saved, tlp.ConditionalEdit):
        values = saved.edit(ROWS) * saved.monitor.threshold
    elif isinstance(saved, tuple):
        values = saved[1](ROWS[None])
    elif isinstance(saved, tlp.AttentionProbe | tlp.MultiMaxProbe | tlp.PooledProbe):
        values = saved.predict_proba([ROWS, -ROWS[:2]])
    elif isinstance(saved, tlp.Edit):
        values = saved(ROWS)
    elif isinstance(saved, tlp.Activations):
        values = saved[SITE][:3]
    elif isinstance(saved, tlp.SteeringVector):
        values = saved.vector
    elif isinstance(saved, tlp.CCS):
        values = saved.predict_proba(ROWS, -ROWS)
    elif isinstance(saved, tlp.Monitor):
        values = saved.judge(saved.measure(ROWS).numpy())
    elif hasattr(saved, "predict") and hasattr(saved, "get_params"):
        values = getattr(saved, "predict_proba", saved.predict)(ROWS)
    else:
        values = saved.table.select_dtypes("number").fillna(0).sum()
    return np.asarray(values, dtype=float).ravel().tolist()


def create_text_samples(model, device="cpu"):
    texts = tlp.read_example().texts[:60]
    is_long = np.array([len(text) > 42 for text in texts])
    negations = [f"Not {text}" for text in texts]
    acts, negated = (tlp.extract(model, prompts, SITE, labels=is_long, device=device) for prompts in (texts, negations))
    acts.rows["half"] = np.arange(60) % 2
    x = acts[SITE] + (5 * torch.from_numpy(is_long)[:, None] * ROWS[0]).to(device)
    acts.tensors[SITE] = x
    prompts = texts[:3]
    metric = tlp.LogitDiff(5, 6)
    mlp = tlp.MLPProbe(2, n_seeds=1)
    vector = tlp.mean_difference(acts.select(is_long), acts.select(~is_long), n_shuffled=2)[SITE]
    monitor = tlp.Monitor.fit(acts, SITE)
    yield from (acts, vector, tlp.Steer(vector), tlp.Patch(x[0]), tlp.Ablate(mean=x))
    yield from (erase(x, is_long) for erase in (tlp.leace, tlp.mean_projection, tlp.inlp))
    yield from (
        probe.fit(x, is_long) for probe in (tlp.LinearProbe(), mlp, tlp.MeanDifferenceProbe(), tlp.RidgeProbe())
    )
    yield from (tlp.CCS().fit(x, negated[SITE]), tlp.ccs_sweep(acts, negated))
    yield from (monitor, monitor.evaluate(acts), monitor.drift(negated), monitor.scan(model, prompts))
    yield tlp.probe_sweep(acts, {"negated": negated}, mdl="online", baselines="majority")
    yield from (tlp.ridge_sweep(acts), tlp.diagnose(acts, mlp=mlp), tlp.capacity_sweep(acts, SITE, widths=[0], C=1))
    yield from (tlp.mdl(x, is_long), tlp.mutual_information(x, is_long), tlp.transfer_matrix(acts, SITE, "half"))
    yield tlp.check_erasure(acts, SITE)
    yield tlp.scrub(model, tlp.read_example()[:20], SITE)
    yield tlp.amnesic(model, tlp.Examples.from_texts(texts, is_long), sites=SITE, n_controls=2)
    yield tlp.patch_sweep(model, prompts, texts[3:6], SITE, metric=metric, pos=-1)
    yield tlp.steer_sweep(model, prompts, {SITE: vector}, metric=metric, strengths=[1], pos=-1, n_random=2)
    yield from (tlp.AblateDirection(vector), tlp.ClampDirection(vector, max=0.0), tlp.AddNoise(0.1), tlp.Resample(x))
    yield from (tlp.Patch(x[0], basis=vector), tlp.fit_position_means(model, prompts, SITE)[SITE])
    yield tlp.ConditionalEdit(tlp.Steer(vector), monitor)
    yield (hook := tlp.Steer(vector).at(SITE, pos=slice(1, None), dims=[0, 3]))
    variants = tlp.variant_sweep(model, texts[:4], {"steered": [hook], "none": []}, metric=metric, n_random=2)
    yield from (variants, variants.select_best())
    yield tlp.generation_sweep(
        model, prompts, {SITE: vector}, scorer=count_characters, strengths=[1], pos=-1, max_new_tokens=2, n_random=2
    )
    yield tlp.probe_sweep(acts, label=["label", "half"])
    yield from (tlp.SklearnProbe(LogisticRegression()).fit(x, is_long), tlp.SklearnRegressor(Ridge()).fit(x, is_long))
    by_text = tlp.group_by_text(tlp.extract(model, texts, SITE, pos=slice(1, 4), labels=is_long, device=device))
    for probe in (tlp.AttentionProbe(n_seeds=1), tlp.MultiMaxProbe(n_seeds=1), tlp.PooledProbe("ema")):
        yield probe.fit(by_text[SITE], is_long)


def count_characters(prompts, replies):
    return [len(reply) for reply in replies]


def create_graph_samples(model):
    task = graphs.GraphTask({"grid": graphs.grid(3, 3), "ring": graphs.ring(9)}, model.tokenizer, "shared")
    walks = [graphs.segmented_walks(task, rho, 4, 80) for rho in (0, 1)]
    measurements = [graphs.read_walks(model, walk_set, SITE) for walk_set in walks]
    curves = graphs.neighbour_curves(*measurements)
    yield from (curves, graphs.node_geometry(measurements[0], n_permutations=20))
    yield from (
        fit(curves.examples, graphs=task.graphs, early_length=100)
        for fit in (graphs.fit_belief, graphs.compare_beliefs)
    )
    pairs, contexts = (graphs.prompt_pairs(task, "grid", "ring", 8, 24, seed=seed) for seed in (0, 1))
    acts = graphs.family_activations(model, contexts, SITE, n_positions=2)
    yield (withheld := graphs.score_withheld_edges(model, task, 4, 40))
    yield build_conclusion({"behaviour": curves, "withheld": withheld}, {})
    yield graphs.patch_graphs(model, pairs, SITE)
    yield graphs.probe_and_erase(model, acts, pairs, n_controls=2)
    yield graphs.steer_graphs(model, acts, pairs, strengths=[1], n_controls=2)
    yield graphs.ablate_induction_heads(model, walks[0], n_random=2, sites=SITE)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory, TemporaryDirectory() as output_directory:
        tiny_model = graph_models.build_graph_model(
            tiny_models.MODEL_KINDS[-1],
            "gpt2",
            tiny_models.train_tokenizer(Path(temporary_directory))(),
            Path(temporary_directory),
        )
        expected = {}
        for index, sample in enumerate([*create_text_samples(tiny_model), *create_graph_samples(tiny_model)]):
            name = tlp.save(sample, Path(output_directory, f"{index:02}-{type(sample).__name__}")).name
            expected[name] = compute_outputs(sample)
        Path(output_directory, "expected.json").write_text(json.dumps(expected))
        shutil.make_archive(RELEASED / sys.argv[1], "xztar", output_directory, owner="root", group="root")
