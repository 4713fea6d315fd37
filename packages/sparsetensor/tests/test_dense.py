"""Conversions to and from torch's dense and COO tensors."""

import pytest
import torch

import geomops.sparsetensor as ME


def placed(x, features, origin, step, shape):
    """A dense array, filled a row at a time."""
    array = features.new_zeros(shape)
    for (batch, *position), row in zip(x.C.tolist(), features, strict=True):
        array[(batch, slice(None), *[(each - origin) // step for each in position])] = row
    return array


@pytest.mark.parametrize(("contract", "step"), [(True, 2), (False, 1)])
@pytest.mark.parametrize("shape", [None, (5, 99, 17, 18)])
def test_dense(contract, step, shape, scattered_tensor, assert_same_function):
    x = scattered_tensor(40, dimension=2, stride=2)
    array, least, stride = x.dense(shape, torch.IntTensor([-10, -10]), contract)
    sizes = (4, 3, *((x.C[:, 1:].amax(0) + 10) // step + 1).tolist()) if shape is None else (5, 3, 17, 18)
    assert (least.tolist(), stride.tolist()) == ([[-10, -10]], [2, 2])
    assert least.dtype == stride.dtype == torch.int32
    assert array.is_contiguous()
    assert_same_function(array, lambda wide: placed(x, wide, -10, step, sizes), x.F)


def test_dense_reports_the_least_coordinate_without_subtracting_it(on_line):
    array, least, _ = on_line([4, 7], [True, True], dtype=torch.bool, tensor_stride=2).dense()
    assert (array.flatten().tolist(), least.tolist()) == ([False, False, True, True], [[4]])
    assert ME.MinkowskiToDenseTensor((1, 1, 3))(on_line([1], [5])).tolist() == [[[0, 5, 0]]]


def test_an_edit_of_the_coordinates_changes_no_array_and_no_layer(on_line):
    x = on_line()
    x.C[:, 1] += 2
    assert x.dense(min_coordinate=torch.IntTensor([-1]))[0].tolist() == [[[1, 2, 3, 0, 4]]]
    assert x.sparse()[1].tolist() == [[-1]]
    assert ME.MinkowskiReLU()(x).C[:, 1].tolist() == [-1, 0, 1, 3]


def test_dense_of_no_rows_and_of_a_pooled_tensor(on_line):
    empty = on_line([], [], requires_grad=True)
    assert empty.dense()[0].shape == (0, 1, 0)
    empty.dense((2, 1, 3))[0].sum().backward()
    assert empty.F.grad.shape == (0, 1)
    assert empty.sparse()[0].to_dense().numel() == 0
    assert ME.MinkowskiGlobalSumPooling()(on_line()).dense()[0].tolist() == [[[10]]]


@pytest.mark.parametrize(
    ("options", "values", "least"),
    [
        ({}, [1, 0, 0, 2], -1),
        ({"contract_coords": False}, [1, 0, 0, 0, 0, 0, 2], -2),
        ({"min_coords": torch.IntTensor([-4]), "max_coords": torch.IntTensor([[6]])}, [0, 1, 0, 0, 2, 0], -2),
        ({"max_coords": torch.IntTensor([4])}, [1, 0, 0, 2], -1),
    ],
)
def test_coo(options, values, least, on_line):
    x = on_line([4, -2], [2, 1], tensor_stride=2, requires_grad=True)
    array, origin, stride = x.sparse(**options)
    assert array.is_sparse
    assert array.to_dense().tolist() == [[[each] for each in values]]
    assert (origin.tolist(), stride.tolist()) == ([[least]], [2])
    assert torch.autograd.grad(array.to_dense().square().sum(), x.F)[0].tolist() == [[4], [2]]


def test_rows_that_have_no_place_are_refused(on_line):
    x = on_line([2, 6], [1, 2], tensor_stride=2)
    for message, call in [
        ("below the origin", on_line().dense),
        ("below the origin", lambda: on_line().dense(min_coordinate=0)),
        ("below the origin", lambda: x.dense(min_coordinate=torch.IntTensor([4]))),
        ("below the origin", lambda: x.sparse(torch.IntTensor([4]))),
        ("outside the result", lambda: x.dense((1, 1, 3))),
        ("outside the result", lambda: x.dense((0, 1, 4))),
        ("outside the result", lambda: x.sparse(max_coords=torch.IntTensor([4]))),
        ("multiples", lambda: x.dense(min_coordinate=torch.IntTensor([1]))),
        ("expected 1 ints", lambda: x.dense(min_coordinate=torch.IntTensor([0, 0]))),
        ("expected 1 ints", lambda: x.dense(min_coordinate=torch.zeros(1))),
        ("shape is", lambda: x.dense((1, 1, 4, 4))),
        ("share a cell", on_line([2, 3], [1, 2], tensor_stride=2).dense),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.fixture
def array(device):
    return (torch.randn(2, 3, 4, 5, device=device) * (torch.rand(2, 3, 4, 5, device=device) < 0.3)).requires_grad_()


@pytest.mark.parametrize(("format", "axis"), [(None, 1), ("BCXX", 1), ("BXCX", 2), ("BXXC", 3)])
def test_to_sparse_keeps_occupied_sites_in_order(format, axis, array, assert_same_function):
    x, occupied = ME.to_sparse(array.movedim(1, axis), format), array.abs().sum(1) > 0
    assert torch.equal(x.C.long(), occupied.nonzero())
    assert_same_function(x.F, lambda wide: wide.movedim(1, 3)[occupied], array)
    assert torch.equal(x.dense(array.shape)[0], array)
    assert torch.equal(ME.to_sparse(array, coordinates=ME.dense_coordinates(array.shape) * 2).C, x.C * 2)
    assert ME.to_sparse(array * 0).shape == (0, 3)


def test_all_sites_are_kept_on_request(array):
    sites = ME.dense_coordinates(array.shape)
    assert sites.dtype == torch.int32
    assert torch.equal(sites.long(), torch.ones(2, 4, 5).nonzero())
    layers = ME.MinkowskiToSparseTensor(), ME.MinkowskiToSparseTensor(coordinates=sites)
    for x in (ME.to_sparse_all(array), ME.to_sparse_all(array, sites), *(layer(array) for layer in layers)):
        assert torch.equal(x.C.cpu(), sites)
        assert torch.equal(ME.MinkowskiToDenseTensor()(x), array)
        assert ME.MinkowskiToFeature()(x) is x.F
    assert ME.to_sparse_all(array[:0]).shape == (0, 3)


def test_bad_arrays_are_named(array):
    for message, call in [
        ("format", lambda: ME.to_sparse(array, "XBXC")),
        ("format", lambda: ME.to_sparse(array, "BCX")),
        ("at least one more", lambda: ME.to_sparse(array[0, 0])),
        ("at least one more", lambda: ME.dense_coordinates((2, 3))),
        ("40 sites", lambda: ME.to_sparse_all(array, torch.zeros(3, 3, dtype=torch.int32))),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
