import json
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tl_probing as tlp
from tests.support.pass_observer import count_tokens, interrupt_after, read_directory_files, record_passes
from tests.support.tiny_models import HEAD_COUNT, RESID, TEXTS, WIDTH, get_cached_activation
from tl_probing.activations.sharded_matrices import ShardedMatrices
from tl_probing.artifacts.directory_format import FORMAT_VERSION
from tl_probing.artifacts.shard import Shard
from tl_probing.data.activation_tensor import get_groups, get_provenance

SITE = "blocks.1.hook_resid_post"
WORDS = tlp.read_example()[:30]
RELEASED = Path(__file__).parent / "released_store"


def extract(model, store=None, data=WORDS, sites=RESID, **options):
    return tlp.extract(model, data, sites, store=store, **{"batch_tokens": 80} | options)


def assert_same(actual, expected, tolerance=0.0):
    assert (actual.sites, actual.texts, actual.n_heads) == (expected.sites, expected.texts, expected.n_heads)
    pd.testing.assert_frame_equal(actual.rows, expected.rows)
    for site in expected:
        torch.testing.assert_close(actual[site], expected[site], atol=tolerance, rtol=tolerance)


def list_shards(directory):
    return sorted(directory.glob("shard-*"))


@pytest.fixture(scope="module")
def in_memory(model):
    return extract(model)


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    extract(model, directory)
    return directory


@pytest.fixture
def finished(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "store"))


@pytest.fixture
def unfinished(model, tmp_path):
    with interrupt_after(model, 5), pytest.raises(KeyboardInterrupt):
        extract(model, tmp_path / "store")
    return tmp_path / "store"


def test_store_equals_in_memory_extraction(finished, in_memory):
    loaded = tlp.load(finished)
    assert len(list_shards(finished)) > 3
    assert_same(loaded, in_memory)
    assert loaded.provenance == in_memory.provenance
    assert len({file.stat().st_mode for file in finished.glob("[!.]*.*")}) == 1


def test_stored_heads_match_run_with_cache(model, tmp_path):
    site = "blocks.1.attn.hook_z"
    acts = extract(model, tmp_path, TEXTS, site, pos=-1, batch_tokens=1)
    assert acts.n_heads == {site: HEAD_COUNT}
    torch.testing.assert_close(
        acts.by_head(site), torch.stack([get_cached_activation(model, text, site)[-1] for text in TEXTS])
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_stored_unchanged_and_fitted_in_float32(build_model, dtype, tmp_path):
    model = build_model(dtype=dtype)
    acts = extract(model, tmp_path, sites=SITE)
    assert acts[SITE].dtype == dtype
    assert_same(extract(model, tmp_path, sites=SITE), extract(model, sites=SITE))
    nouns = (acts.rows["label"] == "NOUN").to_numpy()
    erased = tlp.leace(acts[SITE], nouns)(acts[SITE].float())
    torch.testing.assert_close(erased[nouns].mean(0), erased[~nouns].mean(0), atol=1e-4, rtol=0)


def test_interrupted_store_does_not_load_and_resumes(model, unfinished, in_memory):
    inodes = {file: file.stat().st_ino for file in list_shards(unfinished)}
    (unfinished / ".shard-000000007.safetensors.0123abcd.tmp").write_text("half a shard")
    with pytest.raises(ValueError, match="unfinished"):
        tlp.load(unfinished)
    with record_passes(model) as all_passes:
        extract(model)
    with record_passes(model) as remaining_passes:
        resumed = extract(model, unfinished)
    assert_same(resumed, in_memory)
    assert count_tokens(remaining_passes) < count_tokens(all_passes[2:])
    assert inodes
    assert inodes == {file: file.stat().st_ino for file in inodes}
    assert not list(unfinished.glob("*.tmp"))


def test_resuming_allows_other_batches_and_a_read_only_hook(model, unfinished, in_memory):
    with model.hooks(fwd_hooks=[(SITE, lambda x, hook: None)]):
        assert_same(extract(model, unfinished, batch_tokens=200), in_memory, 1e-4)


def test_finished_store_is_not_modified(model, finished, in_memory):
    before = read_directory_files(finished)
    with record_passes(model) as passes:
        assert_same(extract(model, finished), in_memory)
    assert [rows for rows, _ in passes] == [1]
    assert read_directory_files(finished) == before


@pytest.mark.parametrize("full_at", [1, 6])
def test_full_disk_raises_and_keeps_finished_shards(model, tmp_path, in_memory, full_at):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(passes):
        if len(passes) == full_at:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))

    try:
        with record_passes(model, limit_file_size), pytest.raises(OSError, match="Could not write"):
            extract(model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert bool(list_shards(tmp_path)) == (full_at > 1)
    with pytest.raises((ValueError, FileNotFoundError), match=r"unfinished|not a saved"):
        tlp.load(tmp_path)
    assert_same(extract(model, tmp_path), in_memory)


@pytest.mark.parametrize("state", ["finished", "unfinished"])
@pytest.mark.parametrize(
    ("other", "mismatch"),
    [
        ({"data": WORDS[::-1]}, "data"),
        ({"data": replace(WORDS, rows=WORDS.rows.assign(label=WORDS.rows["label"].str.lower()))}, "data"),
        ({"sites": SITE}, "sites"),
        ({"pool": "mean"}, "settings"),
        ({"prepend_bos": False}, "tokens"),
    ],
    ids=["order", "labels", "sites", "pool", "bos"],
)
def test_store_rejects_different_data_or_settings(model, request, model_kind, state, other, mismatch):
    directory = request.getfixturevalue(state)
    before = read_directory_files(directory)
    with pytest.raises(ValueError, match=f"made with different {mismatch}"):
        extract(model, directory, **other)
    assert read_directory_files(directory) == before


def test_store_rejects_different_per_example_positions(model, tmp_path):
    extract(model, tmp_path, TEXTS, pos=[1, 1, 1, 1])
    with pytest.raises(ValueError, match="different settings"):
        extract(model, tmp_path, TEXTS, pos=[1, 2, 1, 1])


def test_store_rejects_a_model_with_one_changed_weight(build_model, finished):
    model = build_model()
    extract(model, finished)
    with torch.no_grad():
        model.W_E[599, 7] += 0.01
    with pytest.raises(ValueError, match="different weights"):
        extract(model, finished)


def test_store_rejects_extraction_under_an_edit(model, unfinished):
    steering = [tlp.Steer(torch.ones(WIDTH), 0.05).at(SITE, pos="all")]
    with pytest.raises(ValueError, match="other numbers"), tlp.editing(model, steering):
        extract(model, unfinished)


def test_store_rejects_a_concurrent_writer(model, build_model, tmp_path, in_memory):
    second_model, errors = build_model(), []

    def start_second_writer(passes):
        if len(passes) in (1, 4):
            with pytest.raises(FileExistsError, match="Another run is writing") as error:
                extract(second_model, tmp_path)
            errors.append(error)

    with record_passes(model, start_second_writer):
        assert_same(extract(model, tmp_path), in_memory)
    assert len(errors) == 2


def test_stores_and_saved_objects_never_overwrite_each_other(model, finished, in_memory, tmp_path):
    saved = in_memory.save(tmp_path / "saved")
    before = read_directory_files(tmp_path)
    for directory in (saved, tmp_path):
        with pytest.raises(FileExistsError, match="holds other files"):
            extract(model, directory)
    with pytest.raises(FileExistsError, match="never overwritten"):
        in_memory.save(finished, overwrite=True)
    assert read_directory_files(tmp_path) == before


def test_truncated_shard_is_reported_and_recomputed_after_deletion(model, finished, in_memory):
    shard = list_shards(finished)[2]
    shard.write_bytes(shard.read_bytes()[:-5])
    for use in (lambda: tlp.load(finished), lambda: extract(model, finished)):
        with pytest.raises(ValueError, match=f"{shard.name} is missing, truncated or altered"):
            use()
    shard.unlink()
    with pytest.raises(ValueError, match="missing"):
        tlp.load(finished)
    assert_same(extract(model, finished), in_memory)


def test_altered_value_is_detected_when_its_site_is_read(finished, in_memory, tmp_path):
    shard = list_shards(finished)[1]
    row = Shard.open(shard).read(SITE)[0].numpy().tobytes()
    shard.write_bytes(shard.read_bytes().replace(row, row[4:] + row[:4]))
    acts = tlp.load(finished)
    assert torch.equal(acts[acts.sites[0]], in_memory[acts.sites[0]])
    for use in (lambda: acts[SITE], lambda: list(acts.batches(SITE, 7)), lambda: acts.save(tmp_path / "copy")):
        with pytest.raises(ValueError, match="altered"):
            use()


def test_store_rejects_a_shard_of_another_store(model, finished, tmp_path):
    extract(model, tmp_path / "other", pool="first")
    shutil.copy(list_shards(tmp_path / "other")[0], list_shards(finished)[0])
    with pytest.raises(ValueError, match="altered"):
        tlp.load(finished)
    (finished / "manifest.json").unlink()
    with pytest.raises(ValueError, match="another store"):
        extract(model, finished)


def test_load_rejects_a_shard_symlinked_outside(finished, tmp_path):
    shard = list_shards(finished)[0]
    shard.symlink_to(shard.rename(tmp_path / "outside"))
    with pytest.raises(ValueError, match="outside it"):
        tlp.load(finished)


@pytest.mark.parametrize("manifest", ["manifest.json", "settings/manifest.json"])
def test_store_rejects_a_newer_format_version(model, finished, manifest):
    (finished / manifest).write_text(json.dumps({"format": "tl_probing", "version": FORMAT_VERSION + 1}))
    with pytest.raises(ValueError, match="Upgrade"):
        extract(model, finished)


def test_no_shard_is_written_with_nan(model, tmp_path):
    def inject_nan(x, hook):
        return x * torch.nan if x.shape[1] < 7 else x

    with model.hooks(fwd_hooks=[(SITE, inject_nan)]), pytest.raises(ValueError, match="NaN or infinity for example 1"):
        extract(model, tmp_path, TEXTS)
    assert all(Shard.open(file).read(SITE).isfinite().all() for file in list_shards(tmp_path))


@given(st.lists(st.integers(0, len(WORDS.rows) - 1), max_size=40), st.integers(1, 50))
def test_selected_rows_are_batched_in_order(original, in_memory, indices, size):
    indices = np.array(indices, dtype=int)
    for acts in (tlp.load(original).select(indices), in_memory.select(indices)):
        assert torch.equal(acts[SITE], in_memory[SITE][indices]) if len(indices) else not len(acts.tensors[SITE])
        for batch_index, (rows, labels) in enumerate(acts.batches(SITE, size) if len(indices) else ()):
            row_slice = slice(batch_index * size, (batch_index + 1) * size)
            assert torch.equal(rows, in_memory[SITE][indices[row_slice]])
            assert list(labels) == WORDS.rows["label"].iloc[indices[row_slice]].tolist()
            assert list(get_groups(rows)) == list(acts.independent_groups()[row_slice])
            assert get_provenance(rows) == get_provenance(in_memory[SITE])
        assert not len(indices) or batch_index == (len(indices) - 1) // size


def test_saved_selection_holds_only_its_rows_and_is_independent_of_the_store(
    finished, in_memory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    acts = tlp.load("store").select(slice(105, None, -1)).select([60, 97, 97, 0])
    monkeypatch.chdir(finished)
    copy = acts.save(tmp_path / "copy")
    acts.save(copy, overwrite=True)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(finished)
    assert_same(tlp.load(copy), in_memory.select([45, 8, 8, 105]))
    assert sum(len(Shard.open(file).read(SITE)) for file in list_shards(copy)) == 3


def test_probe_sweep_loads_one_site_at_a_time(finished, in_memory, monkeypatch):
    read, alive, gather = [], [], ShardedMatrices._gather_rows

    def record_gather(self, site, *args):
        alive.append({name for name, storage in read if storage() is not None} | {site})
        matrix = gather(self, site, *args)
        read.append((site, weakref.ref(matrix.untyped_storage())))
        return matrix

    monkeypatch.setattr(ShardedMatrices, "_gather_rows", record_gather)
    acts = tlp.load(finished)
    assert not read
    pd.testing.assert_frame_equal(tlp.probe_sweep(acts, C=0.1).table, tlp.probe_sweep(in_memory, C=0.1).table)
    assert max(map(len, alive)) == 1


@pytest.mark.parametrize("method", ["leace", "mean_projection"])
def test_erasers_are_fitted_from_a_stores_batches(finished, in_memory, method):
    fit, rows = getattr(tlp, method), in_memory[SITE]
    streamed = fit(tlp.load(finished).batches(SITE, 50))
    torch.testing.assert_close(streamed(rows), fit(rows, in_memory.rows["label"])(rows), atol=2e-3, rtol=0)
    assert streamed.provenance["model"] == in_memory.provenance["model"]


def test_store_of_the_first_release_loads():
    """Its hook wrote each token's position, plus ten times its text's length in tokens, plus 100 times the layer."""
    acts = tlp.load(RELEASED)
    assert acts.rows[["text", "label"]].to_numpy().tolist() == [["Bees", "NOUN"], ["fly", "VERB"], ["Go", "VERB"]]
    lengths = acts.rows.groupby("example")["position"].transform("max") + 1
    for layer in (0, 1):
        expected = torch.tensor(acts.rows["position"] + 10 * lengths + 100.0 * layer).float()
        assert torch.equal(acts[f"blocks.{layer}.hook_resid_post"], expected[:, None].expand(-1, 32))
