"""GPU results match CPU results. Without a GPU these tests are skipped, but most run with `--simulate-gpu`."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tl_probing as tlp
from tests.artifacts import samples
from tests.processes import workload
from tests.support import graph_models, tiny_models
from tests.support.tiny_models import RESID, TEXTS

IS_SIMULATED = hasattr(torch, "simulated")
GPU = "simulated" if IS_SIMULATED else "cuda"
pytestmark = pytest.mark.skipif(not (IS_SIMULATED or torch.cuda.is_available()), reason="needs a CUDA GPU")
requires_cuda = pytest.mark.skipif(IS_SIMULATED, reason="needs a CUDA GPU")


def run_sweeps(model):
    corrupt = [text.replace("e", "a") for text in TEXTS]
    vector = torch.linspace(-1, 1, tiny_models.WIDTH)
    results = [
        tlp.patch_sweep(model, TEXTS, corrupt, "blocks.*.hook_resid_pre", metric=tlp.LogitDiff(5, 9), pos="each"),
        tlp.patch_sweep(model, TEXTS, corrupt, "blocks.*.attn.hook_z", metric=tlp.KL(), pos="all", heads="each"),
        tlp.steer_sweep(model, TEXTS, {RESID: vector}, metric=tlp.Loss(), pos="all", n_random=2),
    ]
    return np.concatenate([result.examples["value"] for result in results]), results[0].provenance


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_gpu_sweeps_are_packed_and_match_cpu(build_model, family):
    expected, cpu_provenance = run_sweeps(build_model(family))
    values, gpu_provenance = run_sweeps(build_model(family).to(GPU))
    assert_allclose(values, expected, atol=2e-4)
    assert gpu_provenance.pop("min_gap") == pytest.approx(cpu_provenance.pop("min_gap"), abs=2e-4)
    assert gpu_provenance == cpu_provenance
    assert gpu_provenance["path"] == "packed"


@pytest.mark.parametrize("row_device", ["cpu", GPU], ids=["host_rows", "device_rows"])
def test_objects_saved_from_gpu_load_on_cpu_and_match(model_kind, make_tokenizer, tmp_path, row_device, monkeypatch):
    def save_and_load_samples(device, row_device):
        # Sweeps then move even these few rows to the GPU for fitting.
        monkeypatch.setattr("tl_probing.experiments.site_loop._MIN_ACCELERATOR_ENTRIES", 0)
        monkeypatch.setattr("tl_probing.experiments.site_loop.process_device", lambda: device)
        model = graph_models.build_graph_model(model_kind, "gpt2", make_tokenizer(), tmp_path).to(device)
        for index, sample in enumerate(
            [*samples.create_text_samples(model, row_device), *samples.create_graph_samples(model)]
        ):
            yield tlp.load(tlp.save(sample, tmp_path / f"{device}-{index}"))

    for expected, actual in zip(
        save_and_load_samples("cpu", "cpu"), save_and_load_samples(GPU, row_device), strict=True
    ):
        # With four walks of a random model, the belief parameters are sensitive to floating-point error.
        if "Belief" not in type(actual).__name__:
            outputs = map(samples.compute_outputs, (actual, expected))
            assert_allclose(*outputs, atol=0.02, rtol=0.01, err_msg=repr(actual))


def test_gpu_reuses_store_written_on_cpu(build_model, tmp_path):
    expected, _ = workload.run_experiments(build_model(), tmp_path)
    actual, _ = workload.run_experiments(build_model().to(GPU), tmp_path)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3, equal_nan=True)


@requires_cuda
def test_extract_reduces_batch_size_after_cuda_out_of_memory(build_model):
    model = build_model().to(GPU)
    prompts = torch.randint(1, 500, (4000, 90), generator=torch.Generator().manual_seed(0))
    site = "blocks.2.hook_resid_post"
    expected = tlp.extract(model, prompts, site)[site]
    torch.cuda.empty_cache()
    initial_oom_count = torch.cuda.memory_stats()["num_ooms"]
    memory_limit = torch.cuda.memory_reserved() + (256 << 20)
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.mem_get_info()[1])
    try:
        actual = tlp.extract(model, prompts, site, batch_tokens=prompts.numel())[site]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > initial_oom_count
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@requires_cuda
@tiny_models.requires_latest_release
@pytest.mark.parametrize("family", ["llama", "gemma2", "mistral"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_long_prompt_is_accurate_and_needs_less_memory(build_model, family, dtype):
    model = build_model(family, dtype=dtype).to(GPU)
    model.cfg.n_ctx = 16_384
    prompts = torch.randint(1, 500, (1, model.cfg.n_ctx), generator=torch.Generator().manual_seed(0))
    site = "blocks.1.hook_resid_post"

    def extract_rows():
        torch.cuda.reset_peak_memory_stats()
        return tlp.extract(model, prompts, site, pos="all")[site].float(), torch.cuda.max_memory_allocated()

    fused, fused_bytes = extract_rows()
    with tlp.disable_optimizations():
        eager, eager_bytes = extract_rows()
        model.to(torch.float32)
        expected, _ = extract_rows()
    assert fused_bytes < eager_bytes / 2
    assert (fused - expected).norm() < 1.25 * (eager - expected).norm() + 1e-4 * expected.norm()


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "seed": 0}])
def test_gpu_generation_from_padded_long_prompts_matches_cpu(build_model, sampling):
    prompts = [" ".join(TEXTS), " ".join(TEXTS[:3])]
    options = {"max_new_tokens": 4, "stop_at_eos": False, **sampling}
    expected = tlp.generate(build_model("llama"), prompts, **options)
    assert tlp.generate(build_model("llama").to(GPU), prompts, **options) == expected


@requires_cuda
@pytest.mark.parametrize("max_pending_bytes", [1, 20_000, 1 << 28])
def test_rows_copied_asynchronously_equal_rows_kept_on_the_gpu(build_model, max_pending_bytes, monkeypatch):
    monkeypatch.setattr("tl_probing.numerics.transfer._MAX_PENDING_BYTES", max_pending_bytes)
    model = build_model("llama").to(GPU)
    prompts = torch.randint(1, 500, (200, 20), generator=torch.Generator().manual_seed(0))
    actual, expected = (
        tlp.extract(model, prompts, RESID, pos="all", batch_tokens=100, device=device) for device in ("cpu", GPU)
    )
    assert all(torch.equal(actual[site], expected[site].cpu()) for site in expected)
