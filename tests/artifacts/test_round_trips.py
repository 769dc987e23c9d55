import subprocess
import sys
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import tl_probing as tlp
from tl_probing.data.activation_tensor import attach_provenance

PROVENANCE = {"model": {"name": "toy", "fingerprint": "abc"}, "extraction": {"unit": "text", "rule": [1, None]}}
CODES = np.arange(30) % 3
X = attach_provenance(torch.randn(30, 6, generator=torch.Generator().manual_seed(0)), PROVENANCE, np.arange(30))


class Scale(tlp.Edit, kind="test scale"):
    _factor = 1.0

    def __init__(self, factor, notes=None):
        self._factor, self.notes = factor, notes

    @cached_property
    def unsaveable(self):
        return object()

    def apply(self, x):
        return x * self._factor


@pytest.fixture
def save_and_load(tmp_path):
    return lambda saveable: tlp.load(saveable.save(tmp_path / "saved"))


@pytest.mark.parametrize(
    "labels",
    [
        CODES * 2**60,
        CODES == 1,
        CODES.astype(np.float32),
        np.array(["1", "né", "nan"])[CODES],
        pd.Series(CODES).map("class {}".format),
        pd.Series(CODES).astype("category"),
        pd.Series(CODES).astype("Int64"),
        torch.tensor(CODES, dtype=torch.uint8),
        np.datetime64("2020-01-01") + CODES,
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_a_probe_predicts_the_same_labels_after_loading(save_and_load, labels):
    probe = tlp.LinearProbe(C=(0.1, 1), cv=2).fit(X, labels)
    loaded = save_and_load(probe)
    np.testing.assert_array_equal(loaded.predict(X), probe.predict(X), strict=True)
    np.testing.assert_array_equal(loaded.predict_proba(X), probe.predict_proba(X))
    pd.testing.assert_frame_equal(loaded.validation_, probe.validation_)
    assert loaded.get_params() == probe.get_params()
    assert loaded.provenance_ == PROVENANCE


@pytest.mark.parametrize(
    "create_edit",
    [
        lambda: tlp.leace(X, CODES),
        lambda: tlp.Steer(X[3], strength=np.float32(-2)),
        lambda: tlp.Steer(tlp.LinearProbe().fit(X, CODES).direction(1)),
        lambda: tlp.Ablate(),
        lambda: tlp.Ablate(mean=X),
        lambda: tlp.Patch(X.bfloat16()),
        lambda: Scale(torch.nn.Parameter(torch.arange(6.0))),
    ],
    ids=["leace", "steer", "direction", "zero", "mean", "patch", "user-defined, with a private attribute"],
)
def test_edit_gives_the_same_output_after_loading(save_and_load, create_edit):
    edit = create_edit()
    loaded = save_and_load(edit)
    assert type(loaded) is type(edit)
    assert torch.equal(loaded(X), edit(X))
    assert loaded.provenance == edit.provenance


def test_a_fresh_process_loads_without_importing_the_class(tmp_path):
    tlp.Steer(torch.ones(2), 3.0).save(tmp_path / "steer")
    code = "import sys, tl_probing; print(tl_probing.load(sys.argv[1])([0.0, 1.0]).tolist())"
    root = Path(tlp.__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "steer"], text=True, cwd=root)
    assert printed.strip() == "[3.0, 4.0]"


def test_activations_keep_their_dtypes_and_unusual_columns(save_and_load):
    rows = pd.DataFrame({"example": [0, 1, 2], "text": ["a", "b", "c"], "label": None, "group": [0, 0, 1]})
    rows["mixed"] = [1, "one", pd.NA]
    rows["lists"] = [[1, 2], [3, 4], (5, 6)]
    rows["dicts"] = [{"a": 1}, {"b": 2}, {}]
    rows["ids"] = pd.Series([2**60 + 1, None, 3], dtype=object)
    rows["level"] = pd.Categorical([2, 1, None], categories=[3, 2, 1], ordered=True)
    rows["count"] = pd.array([1, None, 3], dtype="Int64")
    rows["when"] = pd.to_datetime(["2020-01-01", None, "2021-01-01"]).as_unit("ns")
    rows[7] = [0.5, np.nan, np.inf]
    rows.index = [5, 3, 3]
    shared = X[:3].bfloat16()
    acts = tlp.Activations({"a": shared, "same": shared, "view": X[:6, :3].T}, rows, list("abc"), {"a": 2}, PROVENANCE)
    loaded = save_and_load(acts)
    pd.testing.assert_frame_equal(loaded.rows, rows, check_exact=True)
    assert repr(loaded.rows.to_dict("list")) == repr(rows.to_dict("list"))
    assert (loaded.sites, loaded.texts, loaded.n_heads, loaded.provenance) == (
        acts.sites,
        acts.texts,
        {"a": 2},
        PROVENANCE,
    )
    for site in acts:
        torch.testing.assert_close(loaded[site], acts[site], rtol=0, atol=0)


def test_plain_values_keep_their_types(save_and_load):
    notes = {1: (2, [3.0, None]), "1": float("nan"), (0, 1): {"type": "tensor"}, "back": np.arange(3.0)[::-1]}
    assert repr(save_and_load(Scale(1, notes)).notes) == repr(notes)


def test_cached_properties_are_not_saved(save_and_load):
    edit = Scale(2)
    assert edit.unsaveable is not save_and_load(edit).unsaveable


def test_a_subclass_is_not_saved_as_its_parent(tmp_path):
    class Mine(tlp.Steer):
        pass

    with pytest.raises(TypeError, match="Give the class a kind"):
        Mine(torch.ones(2)).save(tmp_path / "mine")


def test_registering_a_duplicate_kind_raises():
    with pytest.raises(ValueError, match="already belongs to Steer"):
        type("Mine", (tlp.Steer,), {}, kind="steer")
