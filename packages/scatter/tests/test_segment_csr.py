"""Reductions over ranges of rows."""

import random
from math import inf, nan

import pytest
import torch

import geomops.scatter
from geomops.scatter import segment_csr, segment_max_csr, segment_mean_csr, segment_min_csr

every_reduction = pytest.mark.parametrize("how", ["sum", "mean", "min", "max"])


def reduction(how, indptr):
    if how in ("min", "max"):
        return lambda ops, src: getattr(ops, f"segment_{how}_csr")(src, indptr)
    return lambda ops, src: ops.segment_csr(src, indptr, reduce=how)


def random_indptr(shape, rows, device):
    return torch.randint(rows + 1, shape, device=device).sort().values


@every_reduction
def test_dtypes_and_widths(how, float_dtype, width, device, values, agree):
    indptr = torch.tensor([2, 2, 3, 10, 10, 150, 183, 195, 195], device=device)
    agree(reduction(how, indptr), values(200, width, how=how, dtype=float_dtype))


@every_reduction
@pytest.mark.parametrize("margin", [0, 2500])
def test_segment_sizes(how, margin, group_sizes, values, agree):
    indptr = torch.cat([group_sizes.new_zeros(1), group_sizes.cumsum(0)]) + margin
    agree(reduction(how, indptr), values(int(indptr[-1]) + margin, 4, how=how))


@every_reduction
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integers(how, dtype, device, values, agree):
    agree(reduction(how, random_indptr([90], 200, device)), values(200, 3, dtype=dtype) // 8)


@every_reduction
def test_strides(how, layout, device, values, agree):
    indptr = random_indptr([20], 100, device)
    agree(reduction(how, layout(indptr)), layout(values(100, 8, how=how)), grad_layout=layout)


@every_reduction
def test_broadcast_indptr_shapes(how, device, values, agree):
    rng = random.Random(0)
    for _ in range(60):
        shape = [rng.choice([1, 2, 3, 7]) for _ in range(rng.randint(1, 4))]
        dim = rng.randrange(len(shape))
        leading = [rng.choice([size, size, 1]) for size in shape[:dim]]
        indptr = random_indptr([*leading, rng.randint(2, 6)], shape[dim], device)
        agree(reduction(how, indptr), values(*shape, how=how))


@every_reduction
@pytest.mark.parametrize(
    ("shape", "indptr"),
    [([0, 3], [0]), ([0, 3], [0, 0, 0]), ([4, 3], [2]), ([4, 3], [4, 4]), ([4, 0], [0, 1, 4]), ([0, 4], [[0, 4]])],
    ids=str,
)
def test_empty_inputs(how, shape, indptr, device, values, agree):
    agree(reduction(how, torch.tensor(indptr, device=device)), values(*shape))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("sum", [8, 0, -1]), ("add", [8, 0, -1]), ("mean", [4, 0, -1]), ("min", [2, 0, -1]), ("max", [6, 0, -1])],
)
def test_names_and_keywords_and_out_is_overwritten(name, expected, device):
    src, indptr = torch.tensor([2.0, 6, -1], device=device), torch.tensor([0, 2, 2, 3], device=device)
    out = torch.tensor([99, nan, -99], device=device)
    assert segment_csr(src=src, indptr=indptr, out=out, reduce=name) is out
    assert out.tolist() == expected

    out.fill_(50)
    result = getattr(geomops.scatter, f"segment_{name}_csr")(src=src, indptr=indptr, out=out)
    assert (result[0] if name in ("min", "max") else result) is out
    assert out.tolist() == expected


def test_integer_means_round_toward_zero(device):
    src, indptr = torch.tensor([-1, -2, 1, 2], device=device), torch.tensor([0, 2, 4], device=device)
    assert segment_mean_csr(src, indptr).tolist() == [-1, 1]


@every_reduction
def test_rows_outside_every_segment_take_no_part(how, device):
    src = torch.tensor([nan, inf, 3, -inf], device=device, requires_grad=True)
    result = segment_csr(src, torch.tensor([2, 3], device=device), reduce=how)
    assert result.tolist() == [3]
    result.backward()
    assert src.grad.tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize(("extreme", "sign"), [(segment_max_csr, 1), (segment_min_csr, -1)], ids=["max", "min"])
def test_nan_infinity_and_ties(extreme, sign, device):
    src = torch.tensor([nan, nan, nan, -inf, -inf, 1, 4, 4], device=device) * sign
    values, arg = extreme(src, torch.tensor([0, 2, 5, 5, 8], device=device))
    assert ((values * sign).tolist(), arg.tolist()) == ([0, -inf, 0, 4], [8, 3, 8, 6])
    assert arg.dtype == torch.int64
