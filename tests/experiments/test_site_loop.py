import numpy as np
import pandas as pd
import pytest
import torch

import tl_probing as tlp
from tests.support.tiny_models import RESID
from tl_probing.artifacts.messages import deserialize_message, serialize_message
from tl_probing.experiments import site_loop
from tl_probing.experiments.probing.task import ProbePair
from tl_probing.experiments.splitting import RowSubset


@pytest.fixture(scope="module", params=["in memory", "in a store"])
def rows(request, model, tmp_path_factory):
    store = tmp_path_factory.mktemp("rows") / "store" if request.param == "in a store" else None
    return RowSubset.from_activations(tlp.extract(model, torch.arange(1, 41).reshape(8, 5), RESID, store=store))


def map_on_meta_device(function, rows):
    options = {"settings": {}, "description": "", "progress": False, "device": "meta"}
    return site_loop.map_sites(function, rows.acts.sites, [rows], **options)


def get_device_type(site, subsets):
    return subsets[0][site].device.type


def test_small_matrices_stay_on_the_host(rows):
    assert map_on_meta_device(get_device_type, rows) == ["cpu"] * 3


def test_sites_are_fitted_on_the_accelerator_until_it_is_out_of_memory(rows, monkeypatch):
    monkeypatch.setattr(site_loop, "_MIN_ACCELERATOR_ENTRIES", 1)

    def fail_at_second_site(site, subsets):
        if site == rows.acts.sites[1] and subsets[0][site].is_meta:
            raise torch.OutOfMemoryError
        return get_device_type(site, subsets)

    assert map_on_meta_device(fail_at_second_site, rows) == ["meta", "cpu", "cpu"]


def test_results_return_to_the_host(rows, monkeypatch):
    monkeypatch.setattr(site_loop, "_MIN_ACCELERATOR_ENTRIES", 1)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: torch.zeros(x.shape) if x.is_meta else x, raising=False)

    def create_edit(site, subsets):
        edit = tlp.Steer(torch.ones(32))
        edit.vector = subsets[0][site][0]
        assert edit.vector.is_meta
        return {"edits": [edit]}

    assert all(result["edits"][0].vector.is_cpu for result in map_on_meta_device(create_edit, rows))


def test_message_keeps_records_tables_and_scalar_types():
    x = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    probe = tlp.LinearProbe(C=[0.1, 1]).fit(x, ["a", "b"] * 20)
    pair, scalar = deserialize_message(serialize_message([ProbePair(probe, probe), np.float32(0.1)]))
    np.testing.assert_array_equal(pair.control.predict_proba(x), probe.predict_proba(x))
    pd.testing.assert_frame_equal(pair.task.validation_, probe.validation_)
    assert type(scalar) is np.float32
