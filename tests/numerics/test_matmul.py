import numpy as np
import pytest
import torch

from tl_probing.numerics import matmul
from tl_probing.numerics.matmul import FastMatmulMode, linear
from tl_probing.numerics.moments import add_upper_gram

PROCESSORS = {
    "Zen 5": {"cpu_name": "AMD EPYC 9B45", "avx512_f": True},
    "Zen 3": {"cpu_name": "AMD EPYC", "avx512_f": False},
    "Xeon": {"cpu_name": "Intel Xeon", "avx512_f": True},
    "Arm": {},
}


@pytest.fixture(autouse=True, params=PROCESSORS)
def processor(request, monkeypatch):
    """Test every kernel, regardless of the host processor."""
    monkeypatch.setattr(matmul, "_PROCESSOR", PROCESSORS[request.param])
    return request.param


def make_random_tensor(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("width", [3, 257, 1030])
def test_blocked_gram_matrix_matches_direct_product(width):
    x, total = make_random_tensor(100, width), torch.ones(width, width)
    add_upper_gram(total, x)
    np.testing.assert_allclose(total.triu(), (1 + x.double().T @ x.double()).triu(), atol=1e-3)


@pytest.mark.parametrize(
    "x",
    [
        make_random_tensor(5, 300),
        make_random_tensor(2, 3, 300),
        make_random_tensor(300, 5).T,
        make_random_tensor(5, 600)[:, ::2],
        make_random_tensor(300),
    ],
)
@pytest.mark.parametrize(
    "weight", [make_random_tensor(256, 300), make_random_tensor(300, 256).T, make_random_tensor(256, 600)[:, ::2]]
)
def test_linear_has_full_precision_in_every_layout(x, weight):
    bias = make_random_tensor(256)
    np.testing.assert_allclose(linear(x, weight, bias), x.double() @ weight.double().T + bias, atol=2e-4)


@pytest.mark.parametrize(("rows", "faster_on"), [((5,), {"Zen 3", "Zen 5"}), ((10, 20), {"Zen 5"})])
def test_onednn_is_used_only_where_faster(processor, rows, faster_on):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        linear(make_random_tensor(*rows, 300), make_random_tensor(256, 300))
    used = any("mkldnn" in event.name for event in profile.events())
    assert used == (matmul.HAS_ONEDNN and processor in faster_on)


def test_linear_propagates_gradients():
    x, weight = make_random_tensor(2, 300).requires_grad_(), make_random_tensor(256, 300)
    linear(x, weight).sum().backward()
    np.testing.assert_allclose(x.grad[0], weight.sum(0), atol=1e-4)


def test_fast_matmul_mode_preserves_results():
    x, weight, bias = make_random_tensor(4, 300), make_random_tensor(300, 256), make_random_tensor(256)

    def compute_products():
        return [
            torch.nn.functional.linear(x, weight.T, bias),
            torch.addmm(bias, x, weight),
            torch.addmm(bias, x, weight, alpha=2),
            torch.addmm(make_random_tensor(4, 256), x, weight),
        ]

    with FastMatmulMode():
        fast = compute_products()
    torch.testing.assert_close(fast, compute_products(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("sum_count", [1, 17, 50])
@pytest.mark.parametrize("shape", [(20, 30), (1091, 65), (5, 400)], ids=str)
def test_weighted_row_sums_match_float64_product(monkeypatch, shape, sum_count):
    monkeypatch.setattr(matmul, "_MIN_ELEMENTS_TO_PARALLELIZE", 1000)
    coefficients, matrix = make_random_tensor(sum_count, shape[0]), make_random_tensor(*shape)
    error = matmul.compute_weighted_row_sums(coefficients, matrix) - coefficients.double() @ matrix.double()
    assert error.abs().max() < 2e-3
