"""Standard deviations, and the logarithms of softmax."""

from math import inf, log, nan, sqrt

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from geomops.scatter import scatter_log_softmax, scatter_logsumexp, scatter_softmax, scatter_std

every_statistic = pytest.mark.parametrize("name", ["std", "logsumexp", "log_softmax"])


def statistic(name, index, dim=0, **options):
    def call(ops, src, old=None):
        into = {} if old is None else {"out": old.clone()}
        return getattr(ops, f"scatter_{name}")(src, index, dim, **into, **options)

    return call


def tensors(device, src, index):
    return torch.tensor(src, device=device, requires_grad=True), torch.tensor(index, device=device)


@every_statistic
def test_dtypes_and_widths(name, float_dtype, width, uneven_index, values, agree):
    src = values(300, width, how="max", dtype=float_dtype)
    tolerance = torch.finfo(float_dtype).eps * (2 if float_dtype.itemsize == 2 else 1000)
    agree(statistic(name, uneven_index), src, tolerance=tolerance)


@every_statistic
def test_group_sizes(name, shuffled_index, values, agree):
    src = values(len(shuffled_index), 2, how="max", dtype=torch.float64)
    agree(statistic(name, shuffled_index), src, tolerance=1e-10)


@every_statistic
def test_hubs_of_wide_rows(name, float_dtype, device, values, agree):
    src, index = values(9000, 72, how="max", dtype=float_dtype), torch.randint(2, [9000], device=device)
    agree(statistic(name, index), src, tolerance=max(1e-3, 2 * torch.finfo(float_dtype).eps))


@every_statistic
def test_many_narrow_rows(name, float_dtype, cuda):
    """Their tiles are the longest, and take the most shared memory."""
    src, index = torch.ones(2**22, 8, dtype=float_dtype, device=cuda), torch.arange(2**22, device=cuda) // 4
    expected = {"std": 0, "logsumexp": 1 + log(4), "log_softmax": -log(4)}[name]
    for columns in (src, src[:, :1]):
        result = {"std": scatter_std, "logsumexp": scatter_logsumexp, "log_softmax": scatter_log_softmax}[name]
        assert (result(columns, index, 0) - expected).abs().max() < 0.02


@every_statistic
def test_strides(name, layout, uneven_index, values, agree):
    agree(statistic(name, layout(uneven_index)), layout(values(300, 8)), tolerance=1e-4, grad_layout=layout)


@every_statistic
def test_broadcast_index_shapes(name, random_problem, values, agree):
    for seed in range(50):
        shape, dim, index = random_problem(seed)
        src = values(*shape, how="max", dtype=torch.float64)
        agree(statistic(name, index, dim, dim_size=[None, 6][seed % 2]), src, tolerance=1e-11)
        if name != "log_softmax":
            shape[dim] = 5
            agree(statistic(name, index, dim), src, values(*shape, dtype=torch.float64).abs() + 1, tolerance=1e-11)


@every_statistic
@pytest.mark.parametrize(("shape", "dim"), [([0], 0), ([0, 3], 0), ([4, 0], 0), ([2, 0, 3], 1)], ids=str)
@pytest.mark.parametrize("dim_size", [None, 5])
def test_empty_sources(name, shape, dim, dim_size, device, values, agree):
    agree(statistic(name, torch.arange(shape[dim], device=device), dim, dim_size=dim_size), values(*shape))


@pytest.mark.parametrize("function", [scatter_std, scatter_logsumexp])
def test_out_is_returned_and_has_derivatives(function, device):
    src, index = torch.randn(6, 2, dtype=torch.float64, device=device), torch.tensor([2, 0, 2, 2, 0, 3], device=device)
    inputs = src.requires_grad_(), (torch.rand(5, 2).to(src) + 1).requires_grad_()
    out = inputs[1].detach().t().contiguous().t()
    assert function(src, index, 0, out) is out
    torch.testing.assert_close(out, function(src, index, 0, inputs[1].clone()))
    assert gradcheck(lambda src, old: function(src, index, 0, old.clone()), inputs, nondet_tol=1e-12)
    assert gradgradcheck(lambda src, old: function(src, index, 0, old.clone()), inputs, nondet_tol=1e-12)


@pytest.mark.parametrize("unbiased", [True, False])
def test_std_is_torchs_for_one_group(unbiased, device, assert_matches):
    src = torch.randn(5000, 3, device=device) + 1e5
    result = scatter_std(src, src.new_zeros(5000, dtype=torch.int64), 0, unbiased=unbiased)
    assert_matches(result[0], src.double().std(0, unbiased), tolerance=1e-6)


def test_std_of_equal_values_is_zero_and_so_is_its_gradient(float_dtype, device):
    src = torch.tensor([0.1] * 7000 + [-3.3], dtype=float_dtype, device=device, requires_grad=True)
    result = scatter_std(src, torch.tensor([0] * 7000 + [2], device=device))
    assert result.tolist() == [0, 0, 0]
    assert not torch.autograd.grad(result.sum(), src)[0].any()


def test_std_of_extreme_values(device, assert_matches):
    src = torch.tensor([1e100, 3e100, 1, inf, nan, 2, inf], dtype=torch.float64, device=device)
    result = scatter_std(src, torch.tensor([0, 0, 1, 1, 2, 2, 3], device=device))
    assert_matches(result, torch.tensor([sqrt(2) * 1e100, nan, nan, nan], dtype=torch.float64))
    large = torch.tensor([-30_000, 30_000], dtype=torch.float16, device=device)
    assert scatter_std(large, torch.tensor([0, 0], device=device), unbiased=False).item() == 30_000


@pytest.mark.parametrize(("dtype", "offset"), [(torch.uint8, 200), (torch.int32, 2**30), (torch.int64, 2**40)], ids=str)
def test_std_of_integers_is_float32(dtype, offset, device):
    src, index = torch.tensor([1, 3], dtype=dtype, device=device) + offset, torch.tensor([0, 0], device=device)
    torch.testing.assert_close(scatter_std(src, index), torch.tensor([sqrt(2)], device=device))
    assert scatter_std(src, index, out=torch.full([1], 7.0, device=device)).tolist() == [3]


def test_logsumexp_of_special_values(device, assert_matches):
    src, index = tensors(device, [nan, 2, nan, -inf, -inf, inf, 1, -inf, 5], [0, 0, 1, 2, 2, 3, 3, 4, 4])
    result = scatter_logsumexp(src, index, dim_size=6)
    assert_matches(result, [2, 0, -inf, inf, 5, 0])
    assert torch.autograd.grad(result, src, torch.ones_like(result))[0].tolist() == [0, 1, 0, 0, 0, 1, 0, 0, 1]


def test_an_old_value_is_one_more_member_of_a_logsumexp(device, assert_matches):
    src, index = tensors(device, [0.0, 1, 1, nan], [0, 1, 2, 5])
    out = torch.tensor([0, -inf, 1000, 7, -inf, 3], device=device)
    assert_matches(scatter_logsumexp(src, index, out=out), [log(2), 1, 1000, 7, -inf, 3], tolerance=1e-9)


def test_a_large_offset_costs_a_gradient_no_digits(device, assert_matches):
    src, index = tensors(device, [1e6, 1e6, 1e6], [0, 0, 0])
    assert_matches(torch.autograd.grad(scatter_logsumexp(src, index), src)[0], [1 / 3] * 3)
    assert_matches(scatter_log_softmax(src, index), [-log(3)] * 3)


@pytest.mark.parametrize("eps", [0, 1e-12])
def test_log_softmax_of_special_values(eps, device, assert_matches):
    src, index = tensors(device, [0, -200, -inf, -inf, 4, nan, 1, -inf, inf, 1], [0, 0, 1, 2, 2, 3, 3, 3, 4, 4])
    result = scatter_log_softmax(src, index, -1, eps)
    assert_matches(result, [0, -200, -inf, -inf, 0, nan, nan, nan, nan, nan])
    (gradient,) = torch.autograd.grad(result, src, torch.ones_like(result))
    assert_matches(gradient[:7], [-1, 1, 1, 1, -1, nan, nan])


def test_exponentials_keep_their_digits_down_to_underflow(device):
    gaps = -torch.linspace(0, 110, 64 * 500, device=device).view(1, -1)
    src = torch.cat([torch.zeros_like(gaps), gaps])
    result = scatter_softmax(src, torch.tensor([0, 0], device=device), 0)
    torch.testing.assert_close(result.double(), src.double().softmax(0), rtol=4e-7, atol=3e-45)
