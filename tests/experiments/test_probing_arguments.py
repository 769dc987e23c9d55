from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import tl_probing as tlp
from tests.support.planted import make_synthetic_activations
from tests.support.two_features import build_two_feature_model, sample_sentences
from tl_probing.data.activation_tensor import attach_provenance, get_groups

FIRST, SECOND = "blocks.0.hook_resid_post", "blocks.1.hook_resid_post"
LABELS = np.arange(120) % 2
TEMPLATES = np.arange(120) // 2 % 10
CHAT_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"


def make_activations(name="text", sign=1, **columns):
    layers = np.random.default_rng(sign + 1).normal(size=(2, 120, 6)) + sign * 3 * (LABELS[:, None] - 0.5)
    return make_synthetic_activations(LABELS, *layers, name=name, template=TEMPLATES, **columns)


@pytest.fixture(scope="module")
def acts():
    return make_activations()


@pytest.fixture(scope="module")
def negations():
    return make_activations("not", -1)


@pytest.fixture(scope="module")
def monitor(acts):
    return tlp.Monitor.fit(acts, FIRST)


def test_select_reads_a_binary_column_as_a_mask(acts):
    assert torch.equal(acts.select(acts.rows["label"])[FIRST], acts.tensors[FIRST][1::2])


def test_reordered_series_is_rejected(acts, monitor):
    reordered = acts.rows.sort_values("label")["label"] == 1
    for select in (acts.select, acts[FIRST].__getitem__, lambda mask: monitor.evaluate(acts, by={"odd": mask})):
        with pytest.raises(ValueError, match="sort_index"):
            select(reordered)


def test_concatenation_links_named_groups_and_texts_but_not_default_groups(acts, negations):
    def count_groups(*parts):
        return len(np.unique(get_groups(torch.cat([part[FIRST] for part in parts]))))

    by_city = make_activations(group=np.arange(120) % 7)
    assert count_groups(by_city.select(slice(50)), by_city.select(slice(50, None))) == 7
    assert count_groups(acts, acts) == 120
    assert count_groups(acts, negations) == 240


@pytest.mark.parametrize(
    ("probe", "methods"),
    [
        (tlp.LinearProbe(), ["predict", "predict_proba", "predict_log_proba", "decision_function"]),
        (tlp.RidgeProbe(1.0), ["predict"]),
    ],
)
def test_probe_needs_transfer_for_another_site(acts, probe, methods):
    probe.fit(acts[FIRST], LABELS)
    for method in (getattr(probe, name) for name in methods):
        with pytest.raises(ValueError, match=f"fitted at {FIRST}, but these rows come from {SECOND}"):
            method(acts[SECOND])
        np.testing.assert_array_equal(method(acts[SECOND], transfer=True), method(acts.tensors[SECOND]))
    assert probe.score(acts[SECOND], LABELS, transfer=True) == probe.score(acts.tensors[SECOND], LABELS)


def test_ccs_eraser_and_monitor_need_transfer_for_another_site(acts, negations, monitor):
    ccs = tlp.CCS(2).fit(acts[FIRST], negations[FIRST], LABELS)
    for method, sides in [
        (ccs.predict, [acts, negations]),
        (ccs.losses, [acts, negations]),
        (tlp.leace(acts[FIRST], LABELS), [acts]),
        (monitor.measure, [acts]),
    ]:
        with pytest.raises(ValueError, match="transfer=True"):
            method(*(side[SECOND] for side in sides))
        expected = method(*(side.tensors[SECOND] for side in sides))
        np.testing.assert_array_equal(method(*(side[SECOND] for side in sides), transfer=True), expected)


def test_next_block_input_is_the_same_site(acts):
    probe = tlp.LinearProbe().fit(acts[FIRST], LABELS)
    assert probe.score(attach_provenance(acts.tensors[FIRST], {"site": "blocks.1.hook_resid_pre"}), LABELS) > 0.95


def test_call_without_transfer_does_not_recommend_it(acts):
    test = make_activations("other")
    test.provenance["model"]["fingerprint"] = "other"
    with pytest.raises(ValueError, match="must come from one model") as raised:
        tlp.probe_sweep(acts, test)
    assert "transfer" not in str(raised.value)


def test_monitor_judges_its_own_measurements(acts, monitor):
    judged = monitor.judge(monitor.measure(acts[FIRST].bfloat16()))
    np.testing.assert_allclose(judged["score"], monitor.probe.decision_function(acts[FIRST].bfloat16()), atol=1e-4)


def test_monitor_rejects_probe_of_transformed_rows(acts):
    with pytest.raises(ValueError, match="computed from the activations"):
        tlp.Monitor(tlp.LinearProbe().fit(acts[FIRST] - 1, LABELS), acts)


def test_monitor_holds_out_whole_templates_although_groups_cross_them(tmp_path):
    acts = make_activations(group=np.arange(120) // 20)
    acts.provenance["data"] = {"group": "city"}
    monitor = tlp.load(tlp.Monitor.fit(acts, FIRST, split_by="template").save(tmp_path / "monitor"))
    scored = monitor.evaluate(acts).examples["example"].tolist()
    assert scored == tlp.probe_sweep(acts, sites=FIRST, split_by="template").examples["example"].tolist()
    assert len(set(TEMPLATES[scored])) == 2


def test_ccs_sweep_applies_sites_and_split_by(acts, negations):
    sweep = tlp.ccs_sweep(acts, negations, sites=SECOND, split_by="template")
    assert sweep.table["site"].tolist() == [SECOND]
    assert sweep.splits.groupby(TEMPLATES[sweep.splits["example"]])["split"].nunique().eq(1).all()


def test_transfer_matrix_applies_split_by():
    acts = make_activations(topic=np.arange(120) // 60)
    result = tlp.transfer_matrix(acts, FIRST, "topic", split_by="template")
    assert len(set(TEMPLATES[result.examples["example"]])) == 2


class UnreadableTensors(dict):
    def __getitem__(self, site):
        raise AssertionError("The activations were read before the arguments were checked.")


EXPERIMENTS = {
    "probe_sweep": tlp.probe_sweep,
    "ridge_sweep": tlp.ridge_sweep,
    "diagnose": tlp.diagnose,
    "capacity_sweep": lambda acts, **options: tlp.capacity_sweep(acts, FIRST, **options),
    "transfer_matrix": lambda acts, **options: tlp.transfer_matrix(acts, FIRST, "template", **options),
    "check_erasure": lambda acts, **options: tlp.check_erasure(acts, FIRST, **options),
    "ccs_sweep": lambda acts, **options: tlp.ccs_sweep(acts, make_activations("not"), **options),
    "Monitor.fit": lambda acts, **options: tlp.Monitor.fit(acts, FIRST, **options),
}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        *((name, {"seed": -1}, "seed must be at least 0, got -1") for name in EXPERIMENTS),
        *((name, {"split_by": "absent"}, "no column 'absent'") for name in EXPERIMENTS),
        ("probe_sweep", {"C": "0.1"}, "C must be a number, got '0.1'"),
        ("probe_sweep", {"cv": 2.5}, "cv must be an integer, got 2.5"),
        ("probe_sweep", {"probe": tlp.LinearProbe(choose_by="auroc")}, "choose_by must be one of"),
        ("ridge_sweep", {"probe": tlp.LinearProbe()}, "probe must be a tlp.RidgeProbe"),
        ("diagnose", {"mlp": tlp.MLPProbe(depth=0)}, "depth must be at least 1, got 0"),
        ("capacity_sweep", {"widths": [0, -4]}, "widths must be at least 0, got -4"),
        ("check_erasure", {"method": "pca"}, "method must be one of"),
        ("ccs_sweep", {"pos": 2}, "pos=2 cannot apply to Activations"),
        ("ccs_sweep", {"model": object()}, "Expected a TransformerBridge"),
        ("ccs_sweep", {"wording": 3}, "wording must be the name of a column"),
        ("Monitor.fit", {"base_rate": 2}, "base_rate must be strictly between 0 and 1, got 2"),
    ],
)
def test_invalid_argument_is_rejected_before_activations_are_read(acts, name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        EXPERIMENTS[name](replace(acts, tensors=UnreadableTensors(acts.tensors)), **options)


@pytest.mark.parametrize("name", ["n_walks", "n_heads", "seed", "mixtures", "strengths", "vocabulary"])
def test_study_settings_name_an_invalid_field(name):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be .* got '4'"):
        tlp.graphs.StudySettings(**{name: "4"})


def test_confusion_of_many_classes_is_sparse(acts):
    sweep, labels = tlp.probe_sweep(acts, sites=FIRST), np.arange(3000)
    sweep.examples = pd.DataFrame({"site": FIRST, "label": labels, "predicted": labels % 2})
    confusion = sweep.confusion()
    assert confusion.shape == (3000, 3000)
    assert confusion.memory_usage().sum() < 200_000
    assert [confusion.loc[7, 1], confusion.loc[7, 0], confusion[0].sum()] == [1, 0, 1500]
    assert sweep.details()["Confusion at the selected site"].shape == (3000, 3)


@pytest.mark.parametrize(
    "extraction_options", [{}, {"pos": tlp.Role("user"), "pool": "mean"}], ids=["default", "selector"]
)
def test_scan_reads_the_training_tokens_by_default(build_model, extraction_options):
    model = build_model()
    model.tokenizer.chat_template = CHAT_TEMPLATE
    texts = [text[:20].strip() for text in tlp.read_example().texts[:24]]
    chats = [
        [{"role": role, "content": content} for role, content in turns.items()]
        for turns in ({"system": "Be brief", "user": text, "assistant": "Yes it is"} for text in texts)
    ]
    acts = tlp.extract(model, chats, SECOND, labels=LABELS[:24], **extraction_options)
    monitor = tlp.Monitor(tlp.LinearProbe().fit(acts[SECOND], LABELS[:24]), acts)
    expected = monitor.probe.decision_function(acts[SECOND])
    np.testing.assert_allclose(monitor.scan(model, chats).by_text["score"], expected, atol=5e-3)


def test_scrub_applies_or_rejects_method_options(model):
    texts = tlp.read_example().texts[:20]
    data = tlp.Examples.from_texts(texts, LABELS[:20])
    scrubber = tlp.scrub(model, data, FIRST, pos=slice(None), pool="mean", shrinkage=0.25)
    assert scrubber[FIRST].provenance["fit"]["shrinkage"] == 0.25
    with pytest.raises(ValueError, match="max_rounds applies only to method='inlp'"):
        tlp.scrub(model, data, FIRST, max_rounds=3)


def test_amnesic_applies_split_by_and_sums_the_terms_of_a_metric(build_model, model_kind, monkeypatch):
    monkeypatch.setattr("tl_probing.experiments.erasure.probes.MLPProbe", lambda **_: tlp.MeanDifferenceProbe())
    model = build_two_feature_model(build_model, model_kind)
    data = sample_sentences(model, 40, "tone")
    data = tlp.Examples(data.texts, data.rows.assign(template=data.rows["example"] % 5))
    answers = [" qzqx", " xqzq"]
    difference, first, second = (
        tlp.amnesic(model, data, sites=SECOND, metric=metric, n_controls=2, retain=[], split_by="template").examples
        for metric in (tlp.LogitDiff(*answers), *map(tlp.LogProb, answers))
    )
    assert (difference["example"] % 5).nunique() == 1
    for column in ("intact", "erased"):
        np.testing.assert_allclose(difference[column], first[column] - second[column], atol=1e-4)
