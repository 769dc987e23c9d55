import numpy as np
import pytest
import torch

import tl_probing as tlp
from tests.support.pass_observer import count_tokens, simulate_out_of_memory
from tests.support.tiny_models import RESID, TEXTS
from tl_probing.lens.runner.runner import open_runner
from tl_probing.lens.tokenization.tokens import encode_prompts
from tl_probing.metrics.terms import prepare_terms

CPU_OUT_OF_MEMORY = RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes.")


@pytest.mark.parametrize(("error", "use_store"), [(torch.OutOfMemoryError, False), (CPU_OUT_OF_MEMORY, True)])
def test_extraction_reduces_and_retains_its_batch_size(model, error, use_store, tmp_path):
    words = tlp.read_example()
    expected = tlp.extract(model, words, RESID, pool="mean")
    with simulate_out_of_memory(model, 150, error) as passes:
        acts = tlp.extract(model, words, RESID, pool="mean", store=tmp_path if use_store else None)
    assert 1 <= sum(count_tokens([recorded_pass]) > 150 for recorded_pass in passes) <= 3
    for site in expected:
        torch.testing.assert_close(acts[site], expected[site], atol=1e-4, rtol=1e-4)


def test_out_of_memory_on_one_example_is_raised(model):
    with simulate_out_of_memory(model, 8), pytest.raises(torch.OutOfMemoryError):
        tlp.extract(model, TEXTS, RESID)


def test_other_errors_are_not_retried(model):
    with (
        simulate_out_of_memory(model, 0, RuntimeError("wrong shape")) as passes,
        pytest.raises(RuntimeError, match="shape"),
    ):
        tlp.extract(model, TEXTS, RESID)
    assert len(passes) == 1


def test_runner_map_reduces_its_batch_size(model):
    tokens = encode_prompts(model, TEXTS)
    readout = prepare_terms(tlp.LogitDiff(5, 9), model, tokens)[0].readout
    actual = np.full(len(TEXTS), np.nan)
    with open_runner(model, []) as runner, simulate_out_of_memory(model, tokens.lengths.max()):
        for batch, values in runner.map_batches(
            lambda batch: runner.start(tokens, batch, readout).baseline, {}, tokens
        ):
            actual[batch] = values
    with torch.no_grad():
        expected = [-model(text)[0, -1, [5, 9]].diff().item() for text in TEXTS]
    assert actual == pytest.approx(expected, abs=1e-4)
