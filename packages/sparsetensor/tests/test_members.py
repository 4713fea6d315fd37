"""The less known members of managers, keys, tensors and kernels, in the forms that projects use."""

import copy
import pickle

import numpy as np
import pytest
import torch

import geomops.sparsetensor as ME
from geomops.sparsetensor.MinkowskiSparseTensor import _get_coordinate_map_key


def listed(tensors):
    return [each.tolist() for each in tensors]


def test_a_tensor_stride_stands_for_the_first_map_at_it(scattered_tensor):
    x = scattered_tensor(dimension=2)
    manager, fine = x.coordinate_manager, x.coordinate_map_key
    named = manager.stride(fine, 2, "named")  # older than the one with the id ""
    coarse = manager.stride(1, 2)
    scattered_tensor(dimension=2, manager=manager)
    assert named.get_key() == ([2, 2], "named")
    assert manager._manager.get_coordinate_map_keys(2) == [coarse, named]
    assert manager.get_coordinate_map_keys(4) == []
    expected = manager.kernel_map(fine, coarse, 2, 3)
    for one, two in ((1, 2), ([1, 1], (2, 2)), (torch.IntTensor([1, 1]), torch.IntTensor([2, 2]).numpy())):
        found = manager.kernel_map(one, two, stride=2, kernel_size=3)
        assert (list(found), listed(found.values())) == (list(expected), listed(expected.values()))
        assert all(each.is_contiguous() for each in found.values())
        assert torch.equal(manager.get_coordinates(one), x.C)
        assert manager.size(two) == manager.size(coarse)
        assert listed(manager.stride_map(one, two)) == listed(manager.stride_map(fine, coarse))
    with pytest.raises(AssertionError, match=r"no map at the tensor stride 8, only at \[\[1, 1\], \[2, 2\]\]"):
        manager.get_coordinates(8)


def test_arguments_have_both_of_their_names(on_line):
    x = on_line()
    manager, key = x.coordinate_manager, x.coordinate_map_key
    coarse = manager.stride(coordinate_map_key=key, stride=2)
    assert coarse == manager.stride(key=key, stride=2)
    assert manager.size(coordinate_map_key=key) == manager.size(key=key) == 4
    assert torch.equal(manager.get_coordinates(coords_key_or_tensor_strides=1), manager.get_coordinates(key=key))
    assert listed(manager.stride_map(key, stride_key=coarse)) == listed(manager.stride_map(key, strided_key=coarse))


def test_an_unused_id(on_line):
    x = on_line()
    manager = x.coordinate_manager
    first, second = (manager.get_unique_coordinate_map_key(1) for _ in range(2))
    other = on_line(coordinate_manager=manager)
    assert len({first[1], second[1], other.coordinate_map_key.get_key()[1], ""}) == 4
    assert manager.insert_and_map(x.C, *first)[0] == ME.CoordinateMapKey(*first)


def test_origins(scattered_tensor, scattered_points):
    manager = ME.CoordinateManager(3, minkowski_algorithm=ME.MinkowskiAlgorithm.SPEED_OPTIMIZED)
    assert manager.minkowski_algorithm is ME.MinkowskiAlgorithm.SPEED_OPTIMIZED
    assert manager.number_of_unique_batch_indices() == 0
    with pytest.raises(ValueError, match="no map yet"):
        manager.origin()
    points = scattered_points(samples=(4, 1))
    key = manager.insert_field(points, [1, 1, 1])
    assert manager.number_of_unique_batch_indices() == 2
    assert manager.get_coordinates(manager.origin_field()).tolist() == [[1, 0, 0, 0], [4, 0, 0, 0]]
    batch, rows = manager.origin_field_map(key)
    assert batch.tolist() == [1, 4]
    assert listed(rows) == [(points[:, 0] == each).nonzero()[:, 0].tolist() for each in range(5)]

    x = scattered_tensor()
    manager = x.coordinate_manager
    assert manager.origin() == ME.MinkowskiGlobalPooling()(x).coordinate_map_key
    assert manager.number_of_unique_batch_indices() == 3
    scattered_tensor(samples=(2,), manager=manager)
    assert manager.get_coordinates(manager.origin())[:, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("stride", [1, 3])
def test_a_field_in_its_manager(stride, scattered_points, device):
    manager, points = ME.CoordinateManager(2), scattered_points(80, 2)
    key = manager.insert_field(points, 1, "cloud")
    field = ME.TensorField(points[:, 1:], coordinate_field_map_key=key, coordinate_manager=manager)
    assert key.get_key() == ([1, 1], "cloud")
    assert manager.insert_field(points[:5], 1, "cloud") != key
    assert torch.equal(manager.get_coordinate_field(key), points)
    assert torch.equal(manager.get_coordinate_field(1), field.C)
    assert manager.field_to_sparse_keys(key) == []

    cells = torch.cat([points[:, :1], (points[:, 1:] / stride).floor() * stride], 1).int()
    made, (first, inverse) = manager.field_to_sparse_insert_and_map(key, stride, "cells")
    assert made.get_key() == ([stride] * 2, "cells")
    assert torch.equal(manager.get_coordinates(made), cells[first])
    assert torch.equal(manager.get_coordinates(made)[inverse], cells)
    x = field.sparse(stride)
    assert manager.field_to_sparse_keys(key) == [made, x.coordinate_key]
    for each in (made, x.coordinate_key):
        assert listed(manager.get_field_to_sparse_map(key, each)) == listed([first, inverse])
        assert listed(manager.field_to_sparse_map(key, each)) == [inverse.tolist(), list(range(80))]

    kept = ME.MinkowskiPruning()(x, x.C[:, 1] >= 0)
    assert not manager.exists_field_to_sparse(key, kept.coordinate_key)
    rows, places = manager.field_to_sparse_map(key, kept.coordinate_key)
    assert manager.exists_field_to_sparse(key, kept.coordinate_key)
    assert torch.equal(places, (points[:, 1] >= 0).nonzero()[:, 0])
    assert torch.equal(kept.C[rows], cells[places])
    assert listed(manager.get_field_to_sparse_map(key, kept.coordinate_key)) == listed([rows, places])


def test_a_union_sets_its_key(on_line):
    a = on_line()
    manager = a.coordinate_manager
    b, key = on_line((3, 7), (1, 1), coordinate_manager=manager), ME.CoordinateMapKey(2)
    assert (key.is_key_set(), key.get_coordinate_size()) == (False, 2)
    assert not pickle.loads(pickle.dumps(key)).is_key_set()
    maps = manager.union_map([a.coordinate_key, b.coordinate_key], key)
    assert listed(maps) == [[[0, 1, 2, 3], [0, 1, 2, 3]], [[0, 1], [3, 4]]]
    assert manager.get_coordinates(key)[:, 1].tolist() == [-1, 0, 1, 3, 7]
    with pytest.raises(ValueError, match="expected an unset key"):
        manager.union_map([a.coordinate_key], key)


def test_a_key_is_set_once():
    for arguments in (([2, 4], "a"), [([2, 4], "a")]):
        key = ME.CoordinateMapKey(3)
        with pytest.raises(ValueError, match="unset"):
            key.get_key()
        with pytest.raises(ValueError, match="2 ints"):
            key.set_key([2], "a")
        key.set_key(*arguments)
        assert {key} == {ME.CoordinateMapKey([2, 4], "a")}
        with pytest.raises(ValueError, match="already"):
            key.set_key([1, 1], "")


def test_a_layer_sets_an_unset_key(on_line):
    x = on_line()
    for layer in (ME.MinkowskiSumPooling(2, 2, dimension=1), ME.MinkowskiGlobalSumPooling()):
        key = _get_coordinate_map_key(x)
        assert torch.equal(layer(x, key).F, layer(x).F)
        assert key == layer(x).coordinate_map_key
    assert _get_coordinate_map_key(x, x) == x.coordinate_map_key
    assert x.coordinate_manager.size(_get_coordinate_map_key(x, x.C[:2], 4)) == 2


def test_global_pooling_onto_given_rows(scattered, assert_matches):
    x, pool = scattered(), ME.MinkowskiGlobalMaxPooling()
    pooled = pool(x)
    assert pool(x, pooled).coordinate_key == pool(x, pooled.coordinate_key).coordinate_key == pooled.coordinate_key
    assert_matches(pool(x, pooled.C.flip(0)).F, pooled.F.flip(0))
    with pytest.raises(ValueError, match="no row for sample 0"):
        pool(x, pooled.C[1:])
    with pytest.raises(ValueError, match="result of global pooling"):
        pool(x, x.coordinate_key)


def test_members_of_tensors_and_fields(scattered):
    x = scattered()
    rows = [(x.C[:, 0] == each).nonzero()[:, 0].tolist() for each in range(4)]
    assert listed(x._batchwise_row_indices) == listed(x._sorted_batchwise_row_indices) == rows
    assert (x._D, x.get_device()) == (3, x.F.get_device())
    assert x.detach() is x
    assert not x.requires_grad


def test_a_tensor_or_field_can_be_given_another_key(on_line):
    x = on_line()
    manager, field = x.coordinate_manager, ME.TensorField(x.F, x.C.float())
    x.coordinate_map_key = on_line([7, 5, 6, 4], coordinate_manager=manager).coordinate_map_key
    assert x.C[:, 1].tolist() == [7, 5, 6, 4]
    assert ME.MinkowskiSumPooling(3, dimension=1)(x).F[:, 0].tolist() == [4, 9, 6, 6]
    field.coordinate_field_map_key = field.coordinate_manager.insert_field(field.C * 0)
    assert field.sparse().F.tolist() == [[2.5]]


@pytest.mark.parametrize("number", [float, np.float32])
def test_a_whole_float_is_a_size(number, on_line):
    x = on_line([0, 2, 4], [1, 2, 4], tensor_stride=number(2))
    y = ME.MinkowskiSumPooling(number(2), number(2), number(1), dimension=1)(x)
    assert (y.tensor_stride, y.dense()[0].tolist()) == ([4], [[[3, 4]]])


def test_the_first_member_of_an_enumeration_is_true():
    mode = ME.SparseTensorQuantizationMode
    assert (mode.RANDOM_SUBSAMPLE or mode.UNWEIGHTED_AVERAGE) is mode.RANDOM_SUBSAMPLE


def test_a_mask_may_be_bytes(on_line):
    mask = torch.tensor([0, 1, 0, 2], dtype=torch.uint8)
    assert ME.MinkowskiPruning()(on_line(), mask).F.tolist() == [[2], [4]]


def test_initializing_coordinates(on_line):
    x = on_line(quantization_mode=ME.SparseTensorQuantizationMode.UNWEIGHTED_SUM)
    wanted = ME.CoordinateMapKey([2], "mine")
    coordinates, features, key = x.initialize_coordinates(x.C[[1, 1, 0, 1]], x.F, wanted)
    assert (coordinates.tolist(), features.tolist(), key) == ([[0, 0], [0, -1]], [[7], [3]], wanted)


def test_members_of_kernels():
    generator = ME.KernelGenerator(3, dimension=2)
    kind, offsets, volume = generator.get_kernel([4, 4], False)
    assert (kind, offsets.numel(), volume, generator.axis_types) == (ME.RegionType.HYPER_CUBE, 0, 9, None)
    assert generator.requires_strided_coordinates
    assert not ME.KernelGenerator(3, (1, 2), dimension=2).requires_strided_coordinates
    layers = [ME.MinkowskiConvolution(2, 3, *each, dimension=2) for each in ((1, 1), (1, 2), (3, 1))]
    assert [each.use_mm for each in layers] == [each.kernel.dim() == 2 for each in layers] == [True, False, False]


@pytest.mark.parametrize(
    ("attribute", "argument"), [("kernel_size",) * 2, ("kernel_stride", "stride"), ("kernel_dilation", "dilation")]
)
def test_a_kernel_can_be_changed_after_a_call(attribute, argument, on_line):
    x, layer = on_line(), ME.MinkowskiSumPooling(3, dimension=1)
    before = layer(x).F
    setattr(layer.kernel_generator, attribute, [2])
    expected = ME.MinkowskiSumPooling(**{"kernel_size": 3, argument: 2}, dimension=1)(x).F
    assert layer(x).F.tolist() == copy.deepcopy(layer)(x).F.tolist() == expected.tolist() != before.tolist()
