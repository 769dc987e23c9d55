import dataclasses
import json

import numpy as np
import pytest
import torch
from sklearn.base import BaseEstimator

import tl_probing as tlp
from tl_probing import loading
from tl_probing.artifacts import directory_format
from tl_probing.artifacts.digest import compute_digest
from tl_probing.artifacts.kinds import KINDS
from tl_probing.artifacts.schemas import SCHEMAS
from tl_probing.artifacts.schemas.schema import AddKeys

ROWS = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
LABELS = np.arange(40) % 2


@pytest.fixture
def saved_eraser(tmp_path):
    eraser = tlp.leace(ROWS, LABELS)
    eraser.converged = False
    return eraser.save(tmp_path / "eraser")


def rewrite_content(path, modify):
    manifest = directory_format._read_manifest(path)
    modify(manifest["content"])
    manifest["checksum"] = directory_format._compute_manifest_checksum(manifest)
    (path / "manifest.json").write_text(json.dumps(manifest))


def replace_schema(monkeypatch, kind, **changes):
    monkeypatch.setitem(SCHEMAS, kind, dataclasses.replace(SCHEMAS[kind], **changes))


def test_every_builtin_kind_declares_its_fields_and_parameters():
    loading._register_builtin_kinds()
    builtin = {kind: cls for kind, cls in KINDS.items() if cls.__module__.startswith("tl_probing.")}
    assert builtin.keys() == SCHEMAS.keys()
    for kind, cls in builtin.items():
        declared = set(SCHEMAS[kind].attribute_by_key.values())
        if dataclasses.is_dataclass(cls):
            # Stored matrices always load on the CPU.
            assert {field.name for field in dataclasses.fields(cls)} - {"device"} == declared, kind
        elif issubclass(cls, BaseEstimator):
            # A scikit-learn estimator is saved in `saved_states`.
            assert cls().get_params().keys() - {"estimator"} <= declared, kind


@pytest.mark.parametrize(
    "create",
    [
        lambda: tlp.Steer(ROWS[0]),
        lambda: tlp.Patch(ROWS),
        lambda: tlp.Ablate(),
        lambda: tlp.Ablate(mean=ROWS),
        lambda: tlp.leace(ROWS, LABELS),
        lambda: tlp.inlp(ROWS, LABELS),
        lambda: tlp.LinearProbe(),
        lambda: tlp.LinearProbe(C=[0.1, 1]).fit(ROWS, LABELS),
        lambda: tlp.MeanDifferenceProbe().fit(ROWS, LABELS),
        lambda: tlp.MLPProbe(2, n_seeds=1).fit(ROWS, LABELS),
        lambda: tlp.RidgeProbe().fit(ROWS, LABELS),
        lambda: tlp.CCS().fit(ROWS, ROWS.flip(0)),
    ],
)
def test_builtin_objects_have_no_undeclared_attribute(create, tmp_path):
    original = create()
    path = original.save(tmp_path / "saved")
    assert directory_format._read_manifest(path)["content"]["extras"] == {}
    assert compute_digest(tlp.load(path)) == compute_digest(original)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda node: node["fields"].pop("converged"), r"missing keys \['converged'\]"),
        (lambda node: node["fields"].update(is_converged=False), r"unknown keys \['is_converged'\]"),
        (lambda node: node.update(schema_version=99), "Upgrade"),
        (lambda node: (node.pop("schema_version"), node["fields"].pop("reads")), r"missing keys \['reads'\]"),
    ],
)
def test_load_rejects_fields_that_differ_from_the_schema(saved_eraser, modify, message):
    rewrite_content(saved_eraser, modify)
    with pytest.raises(ValueError, match=message):
        tlp.load(saved_eraser)


def test_load_rejects_a_partly_fitted_probe(tmp_path):
    path = tlp.LinearProbe().fit(ROWS, LABELS).save(tmp_path / "probe")
    rewrite_content(path, lambda node: node["fields"].pop("converged_"))
    with pytest.raises(ValueError, match=r"missing keys \['converged_'\]"):
        tlp.load(path)


def test_renamed_attribute_keeps_its_saved_key(saved_eraser, monkeypatch, tmp_path):
    expected_digest = compute_digest(tlp.load(saved_eraser))
    replace_schema(monkeypatch, "eraser", attributes={"converged": "is_converged"})
    loaded = tlp.load(saved_eraser)
    assert loaded.is_converged is False
    assert compute_digest(loaded) == expected_digest
    assert directory_format._read_manifest(loaded.save(tmp_path / "again"))["content"]["fields"]["converged"] is False


def test_save_fails_if_an_attribute_is_renamed_without_its_schema(monkeypatch, tmp_path):
    eraser = tlp.leace(ROWS, LABELS)
    vars(eraser).pop("converged", None)
    monkeypatch.delattr(tlp.Eraser, "converged", raising=False)
    with pytest.raises(ValueError, match=r"missing keys \['converged'\]"):
        eraser.save(tmp_path / "eraser")


def test_added_key_gets_its_default_and_changes_no_digest(saved_eraser, monkeypatch):
    expected_digest, schema = compute_digest(tlp.load(saved_eraser)), SCHEMAS["eraser"]
    migrations = (*schema.migrations, AddKeys(shrinkage=0.0))
    replace_schema(monkeypatch, "eraser", required=f"{schema.required} shrinkage", migrations=migrations)
    loaded = tlp.load(saved_eraser)
    assert loaded.shrinkage == 0.0
    assert compute_digest(loaded) == expected_digest
    loaded.shrinkage = 0.5
    assert compute_digest(loaded) != expected_digest


def test_attribute_attached_by_a_user_survives_in_both_formats(tmp_path):
    edit = tlp.Steer(ROWS[0])
    edit.note = "layer 6"
    path = edit.save(tmp_path / "edit")
    assert tlp.load(path).note == "layer 6"
    rewrite_content(path, lambda node: (node.pop("schema_version"), node["fields"].update(node.pop("extras"))))
    assert tlp.load(path).note == "layer 6"
