"""Interpolation, splatting and `spmm`: products with a sparse matrix."""

import pytest
import torch

import geomops.sparsetensor as ME
from geomops.sparsetensor import reference


def test_nothing_is_renormalised(on_line, device):
    query = torch.tensor([[0, 0.5], [0, 1.5], [0, 1], [1, 1], [0, -1.25]], device=device)
    assert on_line().features_at_coordinates(query).flatten().tolist() == [2.5, 1.5, 3, 0, 0.75]


@pytest.mark.parametrize(
    ("count", "queries", "channels", "dimension", "stride"),
    [(0, 5, 3, 2, 1), (5, 0, 3, 2, 1), (9, 700, 8, 1, 3), (200, 150, 3, 3, 2), (99, 20, 80, 4, 1)],
)
def test_interpolation(
    count, queries, channels, dimension, stride, float_dtype, scattered_tensor, scattered_points, assert_same_function
):
    x = scattered_tensor(count, channels, dimension, stride, float_dtype, extent=2)
    query = scattered_points(queries, dimension, extent=3 * stride).requires_grad_()
    result = x.features_at_coordinates(query)
    assert result.dtype == float_dtype
    assert_same_function(result, lambda wide: reference.interpolate(x.C, wide, x.tensor_stride, query.detach()), x.F)
    assert not x.detach().features_at_coordinates(query).requires_grad


def test_queries_at_the_ends_of_int32(on_line, device):
    x = on_line([2**31 - 1, -(2**31), 0], [4, 8, 16])
    positions = [2**31 - 0.75, -(2**31) - 0.25, 2**32, float("inf"), float("nan")]
    query = torch.tensor([[0, each] for each in positions], dtype=torch.float64, device=device)
    assert x.features_at_coordinates(query).flatten().tolist() == [3, 6, 0, 0, 0]
    assert torch.equal(x.features_at_coordinates(x.C), x.F)


def test_the_layer_can_return_its_terms(scattered_tensor, scattered_points, assert_matches):
    x, query = scattered_tensor(), scattered_points(50)
    out, (rows, queries), weights = ME.MinkowskiInterpolation(True, True)(x, query)
    assert_matches(out, torch.zeros_like(out).index_add(0, queries, x.F[rows] * weights[:, None]))
    assert torch.equal(ME.MinkowskiInterpolation()(x, query), out)
    assert torch.equal(ME.MinkowskiInterpolation(return_weights=True)(x, query)[1], weights)
    assert torch.equal(ME.MinkowskiInterpolation(return_kernel_map=True)(x, query)[1][0], rows)


@pytest.mark.parametrize(("count", "dimension"), [(0, 3), (1, 3), (600, 1), (40, 3)])
def test_splatting(count, dimension, float_dtype, scattered_field, assert_same_function):
    field = scattered_field(count, 8, dimension, float_dtype, extent=2)
    x = field.splat()
    assert torch.equal(x.C.long(), reference.splat(field.C, field.F)[0])
    assert_same_function(x.F, lambda wide: reference.splat(field.C, wide)[1], field.F)
    back = x.detach().interpolate(field)
    assert back.coordinate_field_map_key == field.coordinate_field_map_key
    assert torch.equal(back.F, x.features_at_coordinates(field.C))


def test_splatting_keeps_corners_of_no_weight(device):
    x = ME.TensorField(torch.ones(1, 1), torch.tensor([[0.0, 3]]), device=device).splat()
    assert (x.C.tolist(), x.F.tolist()) == ([[0, 3], [0, 4]], [[1], [0]])


def coo(terms, size, device, dtype=torch.float64, channels=8):
    rows, cols = (torch.randint(max(each, 1), [terms], device=device) for each in size)
    vals, mat = (
        torch.randn(*shape, device=device).to(dtype).requires_grad_() for shape in ([terms], [size[1], channels])
    )
    return rows.int(), cols, vals, mat


@pytest.mark.parametrize(("terms", "size"), [(0, (0, 0)), (0, (3, 2)), (2000, (3, 40)), (50, (70, 9))])
def test_spmm(terms, size, float_dtype, device, assert_same_function):
    rows, cols, vals, mat = coo(terms, size, device, float_dtype)
    result = ME.spmm(rows, cols, vals, torch.Size(size), mat)
    assert_same_function(result, lambda vals, mat: reference.spmm(rows, cols, vals, size, mat), vals, mat)


def test_spmm_has_second_derivatives(device):
    rows, cols, vals, mat = coo(6, (3, 4), device, channels=2)
    assert torch.autograd.gradgradcheck(lambda vals, mat: ME.spmm(rows, cols, vals, (3, 4), mat), (vals, mat))


@pytest.mark.parametrize("bad", [-1, 4])
@pytest.mark.parametrize("name", ["rows", "cols"])
def test_spmm_names_an_entry_outside_the_matrix(name, bad):
    rows, cols, vals, mat = coo(6, (4, 4), "cpu")
    {"rows": rows, "cols": cols}[name][2] = bad
    with pytest.raises(IndexError, match=rf"{name}\[2\] has the value {bad}"):
        ME.spmm(rows, cols, vals, (4, 4), mat)


def test_bad_calls_are_named(on_line, device):
    x, (rows, cols, vals, mat) = on_line(), coo(6, (4, 4), device)
    for message, call in [
        (r"expected \[M, 2\]", lambda: x.features_at_coordinates(torch.ones(3, 3, device=device))),
        (r"expected \[M, 2\]", lambda: x.features_at_coordinates(torch.ones(2, device=device))),
        ("stride of 0", lambda: ME.MinkowskiGlobalPooling()(x).features_at_coordinates(x.C.float())),
        ("one length", lambda: ME.spmm(rows, cols[1:], vals, (4, 4), mat)),
        ("size is", lambda: ME.spmm(rows, cols, vals, (4, 5), mat)),
        ("rows is torch.float64", lambda: ME.spmm(vals, cols, vals, (4, 4), mat)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(RuntimeError, match="same device"):
        x.features_at_coordinates(torch.ones(1, 2, device="meta"))
