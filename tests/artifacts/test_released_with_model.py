"""Objects and stores of an earlier release, used with the model that made them. Never rewrite an archive: add one."""

import json
import shutil
import tarfile

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tl_probing as tlp
from tests.artifacts import model_samples
from tests.artifacts.model_samples import CHATS, CLEAN, FIRST_SITE, LABELS, LAST_SITE, STORE_CALLS, VECTOR
from tests.support import tiny_models
from tests.support.pass_observer import count_tokens, read_directory_files, record_passes

pytestmark = [
    pytest.mark.model,
    pytest.mark.skipif("bridge" not in tiny_models.MODEL_KINDS, reason="needs TransformerBridge"),
]


@pytest.fixture(scope="module", params=sorted(model_samples.ARCHIVE_DIRECTORY.glob("*.tar.xz")), ids=lambda p: p.name)
def samples(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(request.param) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="module")
def expected(samples):
    return json.loads((samples / "expected.json").read_text())


@pytest.fixture(scope="module")
def archived_model(samples):
    return model_samples.load_model(samples / "model")


@pytest.fixture(scope="module")
def other_model(samples):
    model = model_samples.load_model(samples / "model")
    with torch.no_grad():
        model.W_E.mul_(1.5)
    return model


def apply_eraser(model, eraser):
    return model.run_with_hooks(CLEAN[0], fwd_hooks=[eraser.at(LAST_SITE, pos=-1)])


def apply_eraser_to_rows(model, eraser):
    return eraser(tlp.extract(model, CLEAN, LAST_SITE)[LAST_SITE])


def sweep_steering_vector(model, vector):
    return tlp.steer_sweep(model, CLEAN, {LAST_SITE: vector}, metric=tlp.KL(), pos=-1, strengths=[1], n_random=1)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("eraser", apply_eraser),
        ("eraser", apply_eraser_to_rows),
        ("probe_sweep", lambda model, sweep: sweep.predict(model, CHATS[:2])),
        ("monitor", lambda model, monitor: monitor.score(model, CHATS[:2])),
        ("monitor", lambda model, monitor: monitor.scan(model, CHATS[:2])),
        ("steering_vector", sweep_steering_vector),
    ],
)
def test_fitted_object_accepts_its_model_and_rejects_another(samples, archived_model, other_model, name, use):
    use(archived_model, tlp.load(samples / name))
    with pytest.raises(ValueError, match="transfer=True"):
        use(other_model, tlp.load(samples / name))


def test_saved_nested_selector_reads_the_same_tokens(samples, archived_model, expected):
    predictions = tlp.load(samples / "probe_sweep").predict(archived_model, CHATS)
    assert_allclose(predictions[["p(False)", "p(True)"]], expected["sweep_probabilities"], atol=1e-4)
    scores = tlp.load(samples / "monitor").score(archived_model, CHATS)
    assert_allclose(scores["probability"], expected["monitor_probabilities"], atol=1e-4)


def test_saved_activations_combine_with_new_ones(samples, archived_model, expected):
    saved = tlp.load(samples / "activations")
    assert_allclose(saved[LAST_SITE], expected["rows"])
    selector = model_samples.make_chat_selector()
    new = tlp.extract(archived_model, CHATS, LAST_SITE, pos=selector, pool="mean", labels=LABELS)
    assert_allclose(tlp.load(samples / "eraser")(new[LAST_SITE]), expected["erased_rows"], atol=1e-4)
    is_training_row = np.arange(len(saved)) < 16
    tlp.probe_sweep(saved.select(is_training_row), test=new.select(~is_training_row), C=1.0)


def test_erasers_keep_their_convergence_flag(samples):
    assert tlp.load(samples / "unconverged_eraser").converged is False
    assert tlp.load(samples / "eraser").converged is True


@pytest.mark.parametrize("name", ["words", "chats"])
def test_only_a_finished_extraction_store_loads(samples, expected, name):
    assert_allclose(tlp.load(samples / "finished" / name)[LAST_SITE], expected[name])
    with pytest.raises(ValueError, match="unfinished"):
        tlp.load(samples / "unfinished" / name)


@tiny_models.requires_latest_release
@pytest.mark.parametrize("name", STORE_CALLS)
def test_store_resumes_and_reuses_its_shards(samples, archived_model, expected, name, tmp_path):
    # The first call on a model also runs the runner's self-tests.
    STORE_CALLS[name](archived_model, tmp_path / "first")
    token_counts = []
    for state in ("finished", "unfinished"):
        store = shutil.copytree(samples / state / name, tmp_path / state)
        before = read_directory_files(store)
        with record_passes(archived_model) as passes:
            assert_allclose(STORE_CALLS[name](archived_model, store), expected[name], atol=1e-4)
        token_counts.append(count_tokens(passes))
        assert before.items() <= read_directory_files(store).items()
        assert len(list(store.glob("shard-*"))) <= len(list((samples / "finished" / name).glob("shard-*")))
        assert_allclose(STORE_CALLS[name](archived_model, store), expected[name], atol=1e-4)
    with record_passes(archived_model) as passes:
        STORE_CALLS[name](archived_model, tmp_path / "new")
    # With a metric function, every stored value is recomputed to verify it.
    assert name == "edit_sweep" or token_counts[0] < token_counts[1]
    assert name == "edit_sweep" or token_counts[0] < count_tokens(passes)


DIFFERENT_CALLS = [
    ("words", {"pool": "first"}),
    ("words", {"sites": [FIRST_SITE, LAST_SITE]}),
    ("words", {"data": tlp.read_example()[1:9]}),
    ("chats", {"pool": "max"}),
    ("chats", {"pos": tlp.Role("user")}),
    ("patch_sweep", {"clean": CLEAN[::-1]}),
    ("patch_sweep", {"direction": "corrupt"}),
    ("patch_sweep", {"metric": tlp.LogitDiff(5, [9, 9, 9, 9, 9, 8])}),
    ("steer_sweep", {"vector": VECTOR.roll(1)}),
    ("steer_sweep", {"seed": 1}),
    ("steer_sweep", {"pos": [-1, -1, -1, -2, -1, -1]}),
    ("steer_sweep", {"metric": tlp.LogProb([5, 6, 7, 8, 9, 11])}),
    ("edit_sweep", {"metric": lambda logits: logits[:, -1, 6]}),
    ("variants", {"second_edit": tlp.Steer(VECTOR, 0.3)}),
    ("variants", {"second_edit": tlp.Steer(VECTOR.flip(0), 0.25)}),
    ("variants", {"second_pos": -1}),
]


@tiny_models.requires_latest_release
@pytest.mark.parametrize("state", ["finished", "unfinished"])
@pytest.mark.parametrize(("name", "options"), DIFFERENT_CALLS)
def test_store_rejects_a_different_call(samples, archived_model, state, name, options):
    store = samples / state / name
    shards = {file: file.read_bytes() for file in store.glob("shard-*")}
    with pytest.raises(ValueError, match="is unchanged"):
        STORE_CALLS[name](archived_model, store, **options)
    assert {file: file.read_bytes() for file in store.glob("shard-*")} == shards


@tiny_models.requires_latest_release
def test_finished_store_rejects_different_labels(samples, archived_model):
    with pytest.raises(ValueError, match="different data"):
        model_samples.extract_chats(archived_model, samples / "finished/chats", labels=LABELS[::-1])


@pytest.mark.parametrize("name", STORE_CALLS)
def test_store_rejects_a_different_model(samples, other_model, name):
    with pytest.raises(ValueError, match="different weights"):
        STORE_CALLS[name](other_model, samples / "unfinished" / name)
