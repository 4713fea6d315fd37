"""Faults that users have met in MinkowskiEngine."""

import copy
import itertools
import pickle

import numpy as np
import pytest
import torch

import geomops.sparsetensor as ME


def values(x):
    return x.F.flatten().tolist()


def with_kernel(layer, taps, device):
    with torch.no_grad():
        layer.kernel.copy_(torch.tensor(taps).view_as(layer.kernel))
    return layer.to(device)


@pytest.fixture
def layer(device):
    return with_kernel(ME.MinkowskiConvolution(1, 1, 3, dimension=1), [1, 10, 100], device)


def test_mixed_precision_works(layer, on_line, device):
    with torch.autocast(device.type, torch.float16):
        results = [layer(on_line())]
    results.append(layer.half()(on_line().half()))
    for result in results:
        assert (result.dtype, result.C.dtype) == (torch.float16, torch.int32)
        assert values(result) == [210, 321, 32, 40]


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))], ids=["copy", "pickle"]
)
def test_a_model_can_be_copied_after_a_call(duplicate, layer, on_line):
    layer(on_line())
    twin = duplicate(layer)
    assert twin.in_channels == 1
    assert values(twin(on_line())) == [210, 321, 32, 40]


@pytest.fixture(params=[np.array, torch.tensor], ids=["numpy", "torch"])
def labelled(request):
    array = request.param
    return {
        "coordinates": array([[1, 0], [1, 0], [2, 0], [2, 0]]),
        "labels": array([11, 11, 20, 21]),
        "ignore_label": 255,
    }


def test_the_mixed_voxel_is_the_one_marked(labelled):
    assert ME.utils.sparse_quantize(**labelled)[1].tolist() == [11, 255]


def test_only_maps_come_back_when_asked_even_with_labels(labelled):
    assert ME.utils.sparse_quantize(**labelled, return_maps_only=True).tolist() == [0, 2]


@pytest.mark.parametrize("pruned", [False, True])
def test_empty_input_works(pruned, on_line, device):
    x = ME.MinkowskiPruning()(on_line(), torch.zeros(4, dtype=torch.bool)) if pruned else on_line([], [])
    layer = ME.MinkowskiConvolution(1, 3, 3, dimension=1).to(device)
    result = layer(x)
    assert result.shape == (0, 3)
    result.F.sum().backward()
    assert torch.equal(layer.kernel.grad, torch.zeros_like(layer.kernel))
    assert x.dense(torch.Size([2, 1, 3]))[0].tolist() == [[[0, 0, 0]]] * 2


def test_splitting_a_batch_keeps_the_order_of_rows(device):
    coordinates = torch.IntTensor([[0, 5], [2, 1], [0, 3], [0, 4]])
    x = ME.SparseTensor(torch.tensor([[1.0], [2], [3], [4]]), coordinates, device=device)
    assert [each.flatten().tolist() for each in x.decomposed_features] == [[1, 3, 4], [], [2]]


@pytest.mark.parametrize(
    ("least", "expected"), [(None, [0, 0, 1, 2]), (0, [0, 0, 1, 2]), (torch.IntTensor([2]), [1, 2])]
)
def test_dense_subtracts_only_what_it_is_given(least, expected, on_line):
    assert on_line([2, 3], [1, 2]).dense(min_coordinate=least)[0].flatten().tolist() == expected


def test_cross_and_custom_kernels_have_their_own_shapes(on_line, device):
    grid = torch.IntTensor([[0, *each] for each in itertools.product(range(3), repeat=2)])
    cross = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=2)
    pool = ME.MinkowskiSumPooling(3, kernel_generator=cross, dimension=2)
    assert values(pool(ME.SparseTensor(torch.ones(9, 1), grid, device=device))) == [3, 4, 3, 4, 5, 4, 3, 4, 3]

    custom = ME.KernelGenerator(
        region_type=ME.RegionType.CUSTOM, region_offsets=torch.IntTensor([[0], [2]]), dimension=1
    )
    layer = with_kernel(ME.MinkowskiConvolution(1, 1, kernel_generator=custom, dimension=1), [1, 10], device)
    assert values(layer(on_line())) == [31, 2, 43, 4]


def test_a_sum_keeps_its_order_of_rows(scattered_tensor):
    x = scattered_tensor()
    y = ME.SparseTensor(x.F, x.C, coordinate_manager=x.coordinate_manager)
    assert y.coordinate_map_key != x.coordinate_map_key
    assert torch.equal((x + y).C, x.C)
    assert torch.equal((x + y).F, 2 * x.F)


def test_a_unet_on_a_pruned_tensor_is_told_why_cat_fails(on_line, device):
    skip = ME.MinkowskiPruning()(on_line(), torch.tensor([True, False, True, True]))
    y = ME.MinkowskiConvolution(1, 1, 2, 2, dimension=1).to(device)(skip)
    up = ME.MinkowskiConvolutionTranspose(1, 1, 2, 2, dimension=1).to(device)
    with pytest.raises(ValueError, match="differ") as error:
        ME.cat(up(y), skip)
    assert str(up(y).coordinate_map_key) in str(error.value)
    assert str(skip.coordinate_map_key) in str(error.value)
    assert ME.cat(up(y, skip), skip).shape == (3, 2)


def test_global_pooling_keeps_samples_apart(device):
    coordinates = torch.IntTensor([[batch, row] for row, batch in enumerate([2, 0, 1, 2, 0, 3, 5, 4])])
    x = ME.SparseTensor(torch.arange(1.0, 9)[:, None], coordinates, device=device)
    assert values(ME.MinkowskiGlobalSumPooling()(x)) == [7, 3, 5, 6, 8, 7]

    features = torch.tensor([[1.0, 9], [5, 2], [3, 4]], requires_grad=True)
    x = ME.SparseTensor(features, torch.IntTensor([[0, 0], [0, 1], [0, 2]]), device=device)
    ME.MinkowskiGlobalMaxPooling()(x).F.sum().backward()
    assert features.grad.tolist() == [[0, 1], [1, 0], [0, 0]]


def test_slices_and_strides_find_the_right_cell(on_line, device):
    points = torch.tensor([[0, each + 0.5] for each in range(6)])
    field = ME.TensorField(torch.arange(6.0)[:, None], points, device=device)
    pool = ME.MinkowskiSumPooling(2, 2, dimension=1)
    assert values(pool(field.sparse()).slice(field)) == [1, 1, 5, 5, 9, 9]

    assert pool(on_line([16777219], [1])).C.tolist() == [[0, 16777218]]
    far = ME.TensorField(torch.ones(1, 1), torch.IntTensor([[0, 16777219]]), device=device)
    assert far.sparse(2).C.tolist() == [[0, 16777218]]


def test_assigning_to_the_private_features_replaces_them(on_line):
    x = on_line()
    doubled = x._F = x._F * 2
    assert x.F is doubled
    assert torch.equal(x._C, x.C)
    with pytest.raises(ValueError, match="features has shape"):
        x._F = doubled[1:]


def test_a_numpy_integer_is_a_minimum_for_every_axis(device):
    x = ME.SparseTensor(torch.ones(1, 1), torch.IntTensor([[0, 1, 2]]), device=device)
    assert x.dense(min_coordinate=np.int64(1))[0].tolist() == [[[[0, 1]]]]
