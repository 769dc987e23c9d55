import pandas as pd
import pytest
import torch

import tl_probing as tlp
from tests.erasers.test_leace import compute_class_means
from tests.support.tiny_models import RESID, count_hooks

ORDERED_SITES = ["blocks.0.hook_resid_mid", "blocks.1.attn.hook_z", "blocks.1.hook_mlp_out", "blocks.2.hook_resid_post"]
DATA = tlp.read_example()
TEXTS = pd.DataFrame({"text": DATA.texts, "label": [len(text) % 3 for text in DATA.texts]})


def measure_class_separation(model, hooks, data, sites, **extraction_options):
    with tlp.editing(model, hooks):
        acts = tlp.extract(model, data, sites, **extraction_options)
    labels = acts.rows["label"].to_numpy()
    return torch.stack(
        [compute_class_means(acts[site], labels).std(0).norm() / acts[site].std(0).norm() for site in sites]
    )


@pytest.mark.parametrize(
    ("data", "extraction_options", "pos", "method"),
    [
        (DATA, {}, "all", "leace"),
        (TEXTS, {}, -1, "mean_projection"),
        (TEXTS, {"pool": "mean"}, "all", "leace"),
    ],
    ids=["words", "last tokens", "means"],
)
def test_every_site_is_erased_with_all_erasers_applied(model, data, extraction_options, pos, method, tmp_path):
    hooks_before = count_hooks(model)
    scrubber = tlp.scrub(model, data, ORDERED_SITES[::-1], method=method, **extraction_options)
    scrubber = tlp.load(scrubber.save(tmp_path / "scrubber"))
    assert (list(scrubber), scrubber.table["site"].tolist(), count_hooks(model)) == (
        ORDERED_SITES,
        ORDERED_SITES,
        hooks_before,
    )
    assert (
        measure_class_separation(model, scrubber.hooks(pos=pos), data, ORDERED_SITES, **extraction_options).max() < 1e-4
    )

    acts = tlp.extract(model, data, ORDERED_SITES, **extraction_options)
    independent_hooks = [tlp.leace(acts[site], acts.rows["label"]).at(site, pos=pos) for site in ORDERED_SITES]
    assert measure_class_separation(model, independent_hooks, data, ORDERED_SITES, **extraction_options).max() > 1e-2


def test_several_columns_are_scrubbed_together(model):
    data = TEXTS.assign(length=TEXTS["text"].str.len())
    scrubber = tlp.scrub(model, data, RESID, label=["label", "length"], continuous=["length"])
    assert scrubber.table["rank"].tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pos": [1] * len(TEXTS)}, "same tokens"),
        ({"pool": "max"}, "no edit of the tokens"),
        ({"label": "color"}, "no column 'color'"),
        ({"method": "pca"}, "method must be one of"),
    ],
)
def test_scrub_rejects_invalid_arguments(model, options, message):
    with pytest.raises(ValueError, match=message):
        tlp.scrub(model, TEXTS, RESID, **options)


def test_scrub_fits_on_the_device_of_the_model_until_it_is_out_of_memory(model, monkeypatch):
    monkeypatch.setattr("tl_probing.experiments.site_loop._MIN_ACCELERATOR_ENTRIES", 1)
    monkeypatch.setattr("tl_probing.experiments.erasure.scrubbing.get_input_device", lambda _: torch.device("meta"))
    devices = []

    def fit_on_host(rows, labels):
        devices.append(rows.device.type)
        if rows.is_meta:
            raise torch.OutOfMemoryError
        return tlp.leace(rows, labels)

    tlp.scrub(model, tlp.read_example()[:10], "blocks.0.hook_resid_post", method=fit_on_host)
    assert devices == ["meta", "cpu"]
