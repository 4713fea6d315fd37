"""Reductions by an index in any order."""

from math import inf, nan

import pytest
import torch

import geomops.scatter
from geomops.scatter import scatter, scatter_max, scatter_mean, scatter_min, scatter_mul, scatter_softmax, scatter_sum

REDUCTIONS = ["sum", "mean", "mul", "min", "max"]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]

both_extremes = pytest.mark.parametrize(("extreme", "sign"), [(scatter_max, 1), (scatter_min, -1)], ids=["max", "min"])


@pytest.fixture(params=[*REDUCTIONS, "sum-deterministic", "mean-deterministic"])
def how(request):
    """Every reduction, and once more those that take another path in deterministic mode."""
    name, *modes = request.param.split("-")
    for mode in modes:
        request.getfixturevalue(mode)
    return name


def reduction(how, index, dim=0, dim_size=None):
    def call(ops, src, old=None):
        args = src, index, dim, None if old is None else old.clone(), dim_size
        return getattr(ops, f"scatter_{how}")(*args) if how in ("min", "max") else ops.scatter(*args, how)

    return call


def softmax(index, dim=0, dim_size=None):
    return lambda ops, src: ops.scatter_softmax(src, index, dim, dim_size)


def test_dtypes_and_widths(how, float_dtype, width, uneven_index, values, agree):
    agree(reduction(how, uneven_index), values(300, width, how=how, dtype=float_dtype))


@pytest.mark.parametrize("columns", [1, 8])
def test_group_sizes(how, columns, group_sizes, shuffled_index, values, agree):
    src = values(len(shuffled_index), columns, how=how)
    agree(reduction(how, shuffled_index, dim_size=len(group_sizes)), src)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize("columns", [64, 131])
def test_hubs_of_wide_rows(how, dtype, columns, device, values, agree):
    index = torch.repeat_interleave(torch.tensor([5000, 0, 1, 2049, 33, 2100], device=device))
    index = index[torch.randperm(len(index), device=device)]
    agree(reduction(how, index), values(len(index), columns, how=how, dtype=dtype))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("columns", [1, 3, 16])
def test_integers(how, dtype, columns, device, values, agree):
    src = values(200, columns, how=how, dtype=dtype)
    src = src // 8 if how in ("sum", "mean") else src
    agree(reduction(how, torch.randint(70, [200], device=device)), src)


def test_strides(how, layout, device, values, agree):
    index = torch.randint(40, [100], device=device)
    agree(reduction(how, layout(index)), layout(values(100, 8, how=how)), grad_layout=layout)


def test_strides_of_a_full_index(how, layout, device, values, agree):
    index = torch.randint(9, [40, 8], device=device)
    agree(reduction(how, layout(index)), layout(values(40, 8, how=how)), grad_layout=layout)


def test_strides_of_out(how, layout, device, uneven_index, values, agree):
    old = values(40, 8, how=how)
    if 0 in layout(old).stride():
        with pytest.raises(RuntimeError, match="more than one element"):
            scatter(old, torch.arange(40, device=device), 0, layout(old), reduce=how)
        return
    index = uneven_index

    def call(ops, src, old):
        return ops.scatter(src, index, 0, layout(old.detach().clone()).copy_(old), reduce=how)

    agree(call, values(300, 8, how=how), old)


def test_broadcast_index_shapes(how, random_problem, values, agree):
    for seed in range(60):
        shape, dim, index = random_problem(seed)
        agree(reduction(how, index, dim, [None, 6][seed % 2]), values(*shape, how=how))


def test_broadcast_index_shapes_with_out(how, random_problem, values, agree):
    for seed in range(60, 100):
        shape, dim, index = random_problem(seed)
        src = values(*shape, how=how)
        shape[dim] = 5
        agree(reduction(how, index, dim), src, values(*shape, how=how))


@pytest.mark.parametrize(("shape", "dim"), [([0], 0), ([0, 3], 0), ([4, 0], 0), ([0, 4], 1), ([2, 0, 3], 1)], ids=str)
@pytest.mark.parametrize("dim_size", [None, 5])
def test_empty_sources(how, shape, dim, dim_size, device, values, agree):
    agree(reduction(how, torch.arange(shape[dim], device=device), dim, dim_size), values(*shape))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sum", [8, 0, -1]),
        ("add", [8, 0, -1]),
        ("mean", [4, 0, -1]),
        ("mul", [12, 1, -1]),
        ("min", [2, 0, -1]),
        ("max", [6, 0, -1]),
    ],
)
def test_names_defaults_and_keywords(name, expected, device):
    src, index = torch.tensor([[2.0, -1, 6]], device=device), torch.tensor([0, 2, 0], device=device)
    assert scatter(src, index, reduce=name).tolist() == [expected]
    result = getattr(geomops.scatter, f"scatter_{name}")(src=src, index=index, dim=1, out=None, dim_size=3)
    assert (result[0] if name in ("min", "max") else result).tolist() == [expected]


def test_out_is_returned_and_its_size_wins(how, device):
    out = torch.ones(4, device=device)
    src, index = torch.tensor([3.0, -2], device=device), torch.tensor([1, 1], device=device)
    assert scatter(src, index, out=out, dim_size=2, reduce=how) is out
    assert out.tolist() == [1, {"sum": 2, "mean": 1, "mul": -6, "min": -2, "max": 3}[how], 1, 1]


def test_out_may_be_the_source(how, device, values):
    src, index = values(50, 4, how=how), torch.randint(50, [50], device=device)
    expected = scatter(src, index, 0, src.clone(), reduce=how)
    assert torch.equal(scatter(src, index, 0, src, reduce=how), expected)


def test_integer_means_round_down(device):
    index = torch.tensor([0, 0, 1, 1], device=device)
    assert scatter_mean(torch.tensor([-1, -2, 1, 2], device=device), index).tolist() == [-2, 1]


def test_int64_values_keep_every_bit(device):
    src, index = torch.tensor([2**60 + 1, 2**60 + 3], device=device), torch.tensor([0, 0], device=device)
    results = [scatter(src, index, reduce=how).item() for how in ("sum", "mean", "min", "max")]
    assert results == [2**61 + 4, 2**60 + 2, 2**60 + 1, 2**60 + 3]


@pytest.mark.usefixtures("either_mode")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_values_are_summed_in_float32(dtype, device):
    src = torch.full([5000], 3.0, dtype=dtype, device=device)
    index = torch.zeros(5000, dtype=torch.int64, device=device)
    assert scatter_mean(src, index).item() == 3
    assert scatter_mean(src * 1024, index).item() == 3072
    assert scatter_sum(src, index).item() == torch.tensor(15_000, dtype=dtype).item()


@pytest.mark.usefixtures("either_mode")
def test_nan_and_infinity_stay_in_their_groups(device, assert_matches):
    src = torch.tensor([nan, 1, inf, 1, inf, -inf, 2], device=device)
    index = torch.tensor([0, 0, 1, 1, 2, 2, 3], device=device)
    assert_matches(scatter_sum(src, index), [nan, inf, nan, 2])
    assert_matches(scatter_mul(src, index), [nan, inf, -inf, 2])


def test_a_zero_factor_gets_the_product_of_the_others(device):
    src = torch.tensor([0.0, 2, 3, 0, 0, 5], device=device, requires_grad=True)
    scatter_mul(src, torch.tensor([0, 0, 0, 1, 1, 1], device=device)).sum().backward()
    assert src.grad.tolist() == [6, 0, 0, 0, 0, 0]


def test_empty_groups_give_zero_and_zeros_in_out_win(device):
    src, index = torch.tensor([-1.0, -2], device=device), torch.tensor([0, 2], device=device)
    assert [each.tolist() for each in scatter_max(src, index)] == [[-1, 0, -2], [0, 2, 1]]
    assert [each.tolist() for each in scatter_max(src, index, out=src.new_zeros(3))] == [[0, 0, 0], [2, 2, 2]]


@both_extremes
@pytest.mark.parametrize("first", [0, 31, 7168, 99_998])
def test_the_first_of_many_equal_values_wins(extreme, sign, first, device):
    src = torch.full([100_000], float(sign), device=device)
    src[:first] = 0
    values, arg = extreme(src.requires_grad_(), torch.zeros(100_000, dtype=torch.int64, device=device))
    assert (values.tolist(), arg.tolist()) == ([sign], [first])
    values.backward()
    assert src.grad.nonzero().tolist() == [[first]]


@both_extremes
def test_zeros_of_either_sign_tie(extreme, sign, device):
    src = torch.tensor([-0.0, 0.0, 0.0, -0.0], device=device) * sign
    assert extreme(src, torch.tensor([0, 0, 1, 1], device=device))[1].tolist() == [0, 2]


@both_extremes
def test_an_old_value_wins_a_tie(extreme, sign, device):
    src = torch.tensor([1.0 * sign, 2 * sign], device=device, requires_grad=True)
    old = torch.full([2], float(sign), device=device, requires_grad=True)
    values, arg = extreme(src, torch.tensor([0, 1], device=device), out=old.clone())
    assert (values.tolist(), arg.tolist()) == ([sign, 2 * sign], [2, 1])
    values.sum().backward()
    assert (src.grad.tolist(), old.grad.tolist()) == ([0, 1], [1, 0])


@both_extremes
def test_nan_is_absent_and_infinity_is_present(extreme, sign, float_dtype, device):
    src = torch.tensor([nan, nan, nan, -inf, -inf, -3, nan, inf], dtype=float_dtype, device=device) * sign
    values, arg = extreme(src.requires_grad_(), torch.tensor([0, 0, 1, 1, 1, 2, 2, 3], device=device))
    assert ((values * sign).tolist(), arg.tolist()) == ([0, -inf, -3, inf], [8, 3, 5, 7])
    values.backward(torch.ones_like(values))
    assert src.grad.tolist() == [0, 0, 0, 1, 0, 1, 0, 1]


@pytest.mark.parametrize("name", ["min", "max"])
def test_hubs_that_are_mostly_nan(name, device, values, agree):
    src = values(30_000, 4, how=name)
    src[:20_000] = nan
    src[:, 1] = nan
    src[25_000:, 1:3] = inf if name == "min" else -inf
    src[:, 3] = nan
    agree(reduction(name, torch.randint(3, [30_000], device=device)), src)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_the_ends_of_an_integer_range_are_values(dtype, device):
    ends = [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    src, index = torch.tensor(ends, dtype=dtype, device=device), torch.tensor([0, 1], device=device)
    for extreme in (scatter_min, scatter_max):
        assert [each.tolist() for each in extreme(src, index)] == [ends, [0, 1]]


def test_softmax_dtypes_and_widths(float_dtype, width, uneven_index, values, agree):
    src = values(300, width, how="max", dtype=float_dtype)
    agree(softmax(uneven_index), src, tolerance=16 * torch.finfo(float_dtype).eps)


def test_softmax_group_sizes(shuffled_index, values, agree):
    agree(softmax(shuffled_index), values(len(shuffled_index), 3, how="max", dtype=torch.float64), tolerance=1e-12)


def test_softmax_strides(layout, uneven_index, values, agree):
    agree(softmax(layout(uneven_index)), layout(values(300, 8)), tolerance=1e-5, grad_layout=layout)


def test_softmax_broadcast_index_shapes(random_problem, values, agree):
    for seed in range(60):
        shape, dim, index = random_problem(seed)
        agree(softmax(index, dim, [None, 6][seed % 2]), values(*shape), tolerance=1e-5)


def test_softmax_is_shifted_and_masked(device, assert_matches):
    src = torch.tensor([1e4, 1e4, -1e4, -1e4, -inf, 5, -inf, -inf], device=device)
    index = torch.tensor([0, 0, 1, 1, 2, 2, 4, 4], device=device)
    assert_matches(scatter_softmax(src=src, index=index), [0.5, 0.5, 0.5, 0.5, 0, 1, nan, nan])


def test_softmax_of_a_float16_hub(device):
    src = torch.zeros(2**17, dtype=torch.float16, device=device)
    assert scatter_softmax(src, torch.zeros_like(src, dtype=torch.int64)).eq(2**-17).all()


def test_softmax_of_nothing(device, values, agree):
    agree(softmax(torch.zeros(0, dtype=torch.int64, device=device)), values(0, 3))


@pytest.mark.parametrize("value", [nan, inf])
@pytest.mark.parametrize("rows", [3, 5000])
def test_nan_or_infinity_reaches_a_whole_softmax_wherever_it_comes(value, rows, device):
    src = torch.randn(rows, 4, device=device)
    src[[0, rows // 2, -1], [0, 1, 2]] = value
    result = scatter_softmax(src, torch.zeros(rows, dtype=torch.int64, device=device), 0)
    assert result.isnan().sum(0).tolist() == [rows, rows, rows, 0]


@pytest.mark.parametrize("groups", [5, 3000, 1_500_000], ids=["one_pass", "two_passes", "three_passes"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_an_index_that_ascends_or_nearly_does(groups, dtype, device, values, agree):
    """One descent must be noticed wherever it lies, the edges between a GPU's blocks included."""
    ascending = torch.randint(1, groups, [9000], device=device, dtype=dtype).sort().values
    src = values(9000, 1, how="max")
    for place in (0, 1, 511, 512, 1024, 2048, 8999):
        index = ascending.clone()
        index[place] = 0
        agree(reduction("max", index, dim_size=groups), src)


def test_an_ascending_index_of_many_rows(device, values, agree):
    index = torch.randint(70_000, [600_001], device=device).sort().values
    agree(reduction("max", index), values(len(index), 1, how="max"))


def test_an_int32_index(how, uneven_index, values, agree):
    agree(reduction(how, uneven_index.int()), values(300, 8, how=how))
    agree(reduction(how, uneven_index.int()), values(300, 8, how=how), values(40, 8, how=how))
