from dataclasses import replace

import numpy as np
import pytest
import torch

import tl_probing as tlp
from tests.support.planted_cue import SITE, make_cue_texts, make_token_activations
from tests.support.tiny_models import RESID, WIDTH
from tl_probing.activations.sharded_matrices import ShardedMatrices
from tl_probing.probes.sequence import sequences

FAST_PROBE = tlp.AttentionProbe(n_seeds=1, patience=1)


def extract_texts(model, sites, **options):
    texts = tlp.read_example().texts[:60]
    return tlp.extract(model, texts, sites, pos="all", labels=[" the " in text for text in texts], **options)


def test_sweep_scores_texts_against_shuffled_labels(tmp_path):
    acts = make_token_activations(*make_cue_texts(300, 30))
    longer = make_token_activations(*make_cue_texts(60, 300, seed=1), name="longer")
    sweep = tlp.probe_sweep(acts, {"longer": longer}, probe=tlp.MultiMaxProbe(n_seeds=1), baselines=["length"])
    assert len(sweep.examples) == 60 and sweep.examples["text"].str.startswith("text ").all()
    assert sweep.best["accuracy"] > 0.95 and sweep.best["control_accuracy"] == pytest.approx(0.5)
    assert sweep.held_out["accuracy"].item() > 0.9
    assert sweep.verdict.is_effect and sweep.card["Control task"].startswith("Shuffled labels")
    assert tlp.load(sweep.save(tmp_path / "sweep")).summary() == sweep.summary()
    assert sweep.plot().axes


def test_grouping_restores_the_order_of_shuffled_token_rows():
    texts, labels = make_cue_texts(5, 6)
    acts = make_token_activations(texts, labels)
    grouped = tlp.group_by_text(acts.select(np.random.default_rng(0).permutation(len(acts)))).select([3, 1])
    assert grouped.rows["label"].tolist() == labels[[3, 1]].tolist()
    assert torch.equal(grouped[SITE].read(), torch.cat([texts[3], texts[1]]))


def test_predictions_and_reextracted_baselines_read_every_token(model):
    acts = extract_texts(model, RESID)
    sweep = tlp.probe_sweep(acts, probe=FAST_PROBE, sites=acts.sites[:2], baselines=["embeddings"], model=model)
    examples = sweep.examples[sweep.examples["site"] == sweep.best_site]
    predictions = sweep.predict(model, examples["text"].tolist())
    assert predictions["predicted"].tolist() == examples["predicted"].tolist()
    embeddings = tlp.probe_sweep(
        acts, probe=FAST_PROBE, baselines={"own": extract_texts(model, "hook_embed")}, sites=SITE
    )
    assert sweep.baselines["auroc"][0] == pytest.approx(embeddings.baselines["auroc"].item())


def test_a_store_larger_than_memory_is_read_in_parts(model, tmp_path, monkeypatch):
    stored = extract_texts(model, SITE, store=tmp_path / "store", batch_tokens=200)
    in_memory = replace(stored, tensors=dict(stored.tensors))
    max_rows = len(stored) // 5
    monkeypatch.setattr(sequences, "CHUNK_ENTRIES", max_rows // 2 * WIDTH)
    monkeypatch.setattr("tl_probing.experiments.monitoring.training_rows._MAX_REFERENCE_TOKENS", max_rows)
    gather_rows = ShardedMatrices._gather_rows

    def gather_few_rows(self, site, offsets, verified):
        assert len(offsets) <= max_rows
        return gather_rows(self, site, offsets, verified)

    monkeypatch.setattr(ShardedMatrices, "_gather_rows", gather_few_rows)
    for probe in tlp.AttentionProbe(n_seeds=1, patience=1, memory=1 << 10), tlp.PooledProbe(max_tokens=max_rows):
        tables = [tlp.probe_sweep(acts, probe=probe).table for acts in (stored, in_memory)]
        assert tables[0].equals(tables[1])
    train = tlp.group_by_text(stored).select(slice(40))
    monitor = tlp.Monitor(probe.fit(train[SITE], train.rows["label"]), train)
    assert monitor.evaluate(stored).table.equals(monitor.evaluate(in_memory).table)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda acts: replace(acts, rows=acts.rows.assign(label=acts.rows["position"] % 2)), {}, "one 'label' for"),
        (lambda acts: replace(acts, provenance=acts.provenance | {"extraction": {"unit": "text"}}), {}, 'pos="all"'),
        (lambda acts: acts, {"cv": 3}, "cv=3"),
        (lambda acts: acts, {"mdl": "online"}, "mdl='online'"),
    ],
)
def test_unsuitable_rows_and_options_are_rejected(change, options, message):
    with pytest.raises(ValueError, match=message):
        tlp.probe_sweep(change(make_token_activations(*make_cue_texts(20, 6))), probe=FAST_PROBE, **options)


def test_control_labels_may_have_one_value_for_each_text():
    texts, labels = make_cue_texts(60, 6)
    sweep = tlp.probe_sweep(make_token_activations(texts, labels), probe=FAST_PROBE, control_labels=labels)
    assert sweep.best["control_accuracy"] == pytest.approx(sweep.best["accuracy"], abs=0.1)


def test_grouped_texts_are_rejected_where_rows_are_required():
    acts = tlp.group_by_text(make_token_activations(*make_cue_texts(20, 4)))
    with pytest.raises(TypeError, match="Only a sequence probe"):
        tlp.probe_sweep(acts)
    with pytest.raises(TypeError, match="grouped by text"):
        tlp.Activations.concatenate([acts, acts])
