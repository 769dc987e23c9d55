"""Fused layers against the model's own code, which `disable_optimizations` selects."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

import tl_probing as tlp
from tests.support.accelerator import LargestTensorRecorder, record_host_reads
from tests.support.architectures import build_bridge, build_reference
from tests.support.tiny_models import RESID, requires_latest_release
from tl_probing.lens.models.interface import evaluation_mode

pytestmark = requires_latest_release
TOKENS = torch.arange(3, 18).reshape(3, 5)


def check_rows(model, site):
    actual = tlp.extract(model, TOKENS, site, pos="all")
    with tlp.disable_optimizations():
        expected = tlp.extract(model, TOKENS, site, pos="all")
    for name in expected:
        torch.testing.assert_close(actual[name], expected[name], atol=2e-5, rtol=1e-5)


def spy_on_function(monkeypatch, name):
    monkeypatch.setattr(F, name, Mock(wraps=getattr(F, name)))
    return getattr(F, name)


# Gemma's and Qwen3.5's norms scale by 1 + weight, and OLMo 2's scales before it rounds.
@pytest.mark.parametrize(
    ("name", "is_fused"), [("Llama", True), ("Qwen3", True), ("Gemma 3", False), ("Qwen3.5", False), ("OLMo 2", False)]
)
def test_accelerator_fuses_only_norms_with_llamas_code(name, is_fused, monkeypatch):
    model = build_bridge(build_reference(name, 50))
    rms_norm = spy_on_function(monkeypatch, "rms_norm")
    with record_host_reads():
        check_rows(model, RESID)
    assert rms_norm.called == is_fused


@pytest.mark.parametrize(("site", "norm_count"), [("blocks.0.hook_resid_post", 2), ("blocks.0.ln2.hook_scale", 1)])
def test_layer_norm_is_fused_unless_its_intermediate_value_is_hooked(site, norm_count, monkeypatch):
    model = build_bridge(build_reference("GPT-2", 50))
    layer_norm = spy_on_function(monkeypatch, "layer_norm")
    check_rows(model, site)
    weights = {id(call.args[2]) for call in layer_norm.call_args_list if len(call.args) > 2}
    assert len(weights) == norm_count


def test_fused_gelu_is_accurate_at_every_magnitude():
    model = build_bridge(build_reference("GPT-2", 50))
    (gelu,) = {module for module in model.original_model.transformer.h[0].modules() if "GELU" in type(module).__name__}
    values = torch.cat([sign * torch.logspace(-6, 30, 500) for sign in (-1, 1)])
    with evaluation_mode(model):
        assert "forward" in vars(gelu)
        actual = gelu(values)
    assert "forward" not in vars(gelu)
    torch.testing.assert_close(actual, F.gelu(values.double(), approximate="tanh").float(), atol=1e-7, rtol=1e-6)


def test_delta_rule_does_not_pad_a_short_prompt_to_a_chunk():
    model = build_bridge(build_reference("Qwen3.5", 50))
    check_rows(model, RESID)
    with LargestTensorRecorder() as recorder:
        tlp.extract(model, TOKENS, RESID)
    # A chunk has 64 x 64 decay factors for each of the four heads.
    assert recorder.entry_count < len(TOKENS) * 4 * 64 * 64
