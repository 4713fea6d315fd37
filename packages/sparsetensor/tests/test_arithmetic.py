"""Arithmetic, unions, pruning, and the functions that join tensors on one key."""

import operator

import numpy as np
import pytest
import torch
from torch import nn

import geomops.sparsetensor as ME
from geomops.sparsetensor import reference

OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]


def like(x, features):
    return type(x)(features, None, 1, x.coordinate_key, x.coordinate_manager)


@pytest.fixture
def x(scattered):
    return scattered(30)


@pytest.mark.parametrize("op", [*OPERATORS, operator.pow])
def test_on_one_key(op, x):
    x = like(x, x.F.detach().abs())
    matrix = torch.rand_like(x.F)
    for other in (2, 0.5, np.float32(3), matrix, matrix[0], matrix[:, :1], matrix[0, 0], like(x, matrix)):
        plain = other.F if isinstance(other, type(x)) else other.item() if isinstance(other, np.generic) else other
        for result, expected in ((op(x, other), op(x.F, plain)), (op(other, x), op(plain, x.F))):
            assert (type(result), result.coordinate_key) == (type(x), x.coordinate_key)
            assert torch.equal(result.F, expected)
    assert torch.equal((-x).F, -x.F)


@pytest.mark.parametrize("op", [operator.iadd, operator.isub, operator.imul])
def test_in_place_writes_into_the_features(op, x):
    features, other = x.detach().F, like(x, torch.randn_like(x.F))
    expected = op(features.clone(), other.F)
    assert op(x, other) is x
    assert x.F is features
    assert torch.equal(features, expected)


@pytest.mark.parametrize("op", OPERATORS)
@pytest.mark.parametrize(("count", "other_count"), [(60, 50), (0, 9), (9, 0), (0, 0)])
def test_on_a_union(op, count, other_count, scattered_tensor, assert_same_function):
    a = scattered_tensor(count, dimension=2, stride=2)
    b = scattered_tensor(other_count, dimension=2, manager=a.coordinate_manager)
    result = op(a, b)
    assert torch.equal(result.C, reference.quantize(torch.cat([a.C, b.C]), torch.cat([a.F, b.F]), "first")[0])
    assert result.tensor_stride == [1, 1]
    assert result.coordinate_map_key.get_key()[1] != ""
    in_a, in_b = reference.find(a.C, result.C), reference.find(b.C, result.C)

    def formula(left, right):
        left, right = torch.cat([left, left.new_zeros(1, 3)]), torch.cat([right, right.new_ones(1, 3)])
        return torch.where(in_b[:, None] < 0, left[in_a], op(left[in_a], right[in_b]))

    assert_same_function(result.F, formula, a.F, b.F)


def test_a_union_promotes_types_and_broadcasts_channels(on_line):
    a = on_line([0, 1], [1, 2], dtype=torch.int64)
    b = on_line([2, 1], [4, 8], coordinate_manager=a.coordinate_manager)
    assert (a / ME.cat(b, b + b)).F.tolist() == [[1, 1], [0.25, 0.125], [0, 0]]


def test_mismatches_are_refused(on_line):
    x = on_line()
    other_key, other_manager = on_line(coordinate_manager=x.coordinate_manager), on_line()
    field = ME.TensorField(x.F, x.C, coordinate_manager=x.coordinate_manager)
    two, three = ME.cat(x, x), ME.cat(other_key, other_key, other_key)
    for message, call in [
        ("managers", lambda: x + other_manager),
        ("managers", lambda: x + on_line(tensor_stride=2)),
        ("managers", lambda: ME.cat(x, other_manager)),
        ("managers", lambda: ME.MinkowskiUnion()(x, other_manager)),
        ("keys", lambda: operator.iadd(x, other_key)),
        ("keys", lambda: ME.mean(x, other_key)),
        ("keys", lambda: field + ME.TensorField(x.F, x.C, coordinate_manager=x.coordinate_manager)),
        ("one kind", lambda: x + field),
        ("one kind", lambda: ME.cat(field, x)),
        ("broadcast", lambda: x + x.F[:3]),
        ("broadcast", lambda: x + x.F[None]),
        ("broadcast", lambda: two * ME.cat(x, x, x)),
        ("channels", lambda: operator.imul(x, two)),
        ("channels", lambda: two + three),
        ("channels", lambda: ME.sum(x, two)),
        ("channels", lambda: ME.MinkowskiUnion()(x, three)),
        ("no tensors", lambda: ME.cat([])),
        ("mask has shape", lambda: ME.MinkowskiPruning()(x, torch.ones(3, dtype=torch.bool))),
        ("mask is torch.float32", lambda: ME.MinkowskiPruning()(x, torch.ones(4))),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    for call in (lambda: x + "1", lambda: ME.cat(x, x.F), lambda: ME.MinkowskiUnion()(x, field)):
        with pytest.raises(TypeError):
            call()


def test_union_sums_any_number_of_tensors(float_dtype, scattered_tensor, assert_same_function):
    first = scattered_tensor(40, dimension=2, dtype=float_dtype)
    more = [
        scattered_tensor(count, dimension=2, dtype=float_dtype, manager=first.coordinate_manager) for count in (0, 70)
    ]
    parts = [first, *more, first]
    result, joined = ME.MinkowskiUnion()(*parts), torch.cat([each.C for each in parts])
    assert torch.equal(result.C, reference.quantize(joined, joined, "first")[0])

    def formula(*wide):
        return reference.quantize(joined, torch.cat([*wide, wide[0]]), "sum")[1]

    assert_same_function(result.F, formula, *(each.F for each in parts[:3]))


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_pruning_keeps_rows_in_order_on_a_fresh_map(share, scattered_tensor, assert_same_function):
    x = scattered_tensor(stride=2)
    mask = torch.rand(len(x), device=x.device) < share
    result = ME.MinkowskiPruning()(x, mask)
    assert torch.equal(result.C, x.C[mask])
    assert result.tensor_stride == [2, 2, 2]
    assert result.coordinate_map_key.get_key()[1] != ""
    assert_same_function(result.F, lambda wide: wide[mask], x.F)


@pytest.mark.parametrize(
    ("function", "stack", "formula"),
    [
        (ME.cat, ME.MinkowskiStackCat, lambda parts: torch.cat(parts, 1)),
        (ME.sum, ME.MinkowskiStackSum, lambda parts: torch.stack(parts).sum(0)),
        (ME.mean, ME.MinkowskiStackMean, lambda parts: torch.stack(parts).mean(0)),
        (ME.var, ME.MinkowskiStackVar, lambda parts: torch.stack(parts).var(0, correction=0)),
    ],
    ids=["cat", "sum", "mean", "var"],
)
def test_joining_on_one_key(function, stack, formula, x, assert_same_function):
    children = nn.Identity(), ME.MinkowskiTanh(), ME.MinkowskiReLU()
    assert isinstance(stack(), nn.Sequential)
    for join in (lambda parts: function(*parts), function, lambda _: stack(*children)(x)):
        result = join([child(x) for child in children])
        assert (type(result), result.coordinate_key) == (type(x), x.coordinate_key)
        assert_same_function(result.F, lambda wide: formula([wide, wide.tanh(), wide.relu()]), x.F)


def test_sixteen_bit_sums_are_rounded_once(on_line):
    big = on_line([0], [2048], dtype=torch.float16)
    one = like(big, torch.ones_like(big.F))
    for total in (ME.sum(big, one, one), ME.MinkowskiUnion()(big, one, one)):
        assert (total.dtype, total.F.item()) == (torch.float16, 2050)
