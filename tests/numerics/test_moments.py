import numpy as np
import torch

from tl_probing.numerics.moments import compute_mean_and_scale


def make_random_tensor(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_moments_are_accurate_with_large_offset():
    x = make_random_tensor(5000, 3) * torch.tensor([1, 1e-6, 1e4]) + torch.tensor([1e5, 0, 0])
    mean, scale = compute_mean_and_scale(x)
    np.testing.assert_allclose(scale, x.double().std(0, correction=0), rtol=1e-4)
    assert ((mean - x.double().mean(0)).abs() < 0.005 * scale).all()


def test_moments_of_constant_column_are_exact():
    x = torch.tensor([0.1, 0.0, -12345.678]).repeat(3001, 1)
    mean, scale = compute_mean_and_scale(x)
    assert torch.equal(mean, x[0])
    assert scale.tolist() == [1, 1, 1]
