"""The coordinate manager: keys, ancestry, copies and lifetime. Also kernel generators and the enumerations."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch

import geomops.sparsetensor as ME


def rows(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def origin_of(manager, key):
    features = manager.get_coordinates(key).float()
    return ME.MinkowskiGlobalPooling()(ME.SparseTensor(features, None, 1, key, manager)).coordinate_map_key


def scene(count, device, channels=4):
    coordinates = torch.cat([torch.randint(2, (count, 1)), torch.randint(-6, 6, (count, 3))], 1).int()
    return ME.SparseTensor(torch.randn(count, channels), coordinates, device=device)


def every_kind_of_layer(device):
    return torch.nn.Sequential(
        ME.MinkowskiConvolution(4, 4, 3, dimension=3),
        ME.MinkowskiConvolution(4, 4, 2, 2, dimension=3),
        ME.MinkowskiChannelwiseConvolution(4, 3, dimension=3),
        ME.MinkowskiAvgPooling(3, dimension=3),
        ME.MinkowskiMaxPooling(2, 2, dimension=3),
        ME.MinkowskiPoolingTranspose(3, 2, dimension=3),
        ME.MinkowskiConvolutionTranspose(4, 4, 2, 2, dimension=3),
    ).to(device)


def test_keys_compare_by_stride_and_id():
    key = ME.CoordinateMapKey([2, 4], "a")
    assert key == ME.CoordinateMapKey(torch.IntTensor([2, 4]), "a") == pickle.loads(pickle.dumps(key))
    assert hash(key) == hash(ME.CoordinateMapKey((2, 4), "a"))
    assert key not in (ME.CoordinateMapKey([2, 4], ""), ME.CoordinateMapKey([4, 2], "a"), ([2, 4], "a"))
    key.get_tensor_stride().append(1)
    assert key.get_key() == ([2, 4], "a")


def test_the_first_map_at_a_stride_has_the_empty_id_and_later_ones_fresh_ids():
    manager, points = ME.CoordinateManager(1), rows([[0, 0], [0, 4]])
    wanted = [(1, ""), (2, "map2"), (1, ""), (2, ""), (2, ""), (4, "mine"), (4, "mine")]
    ids = [manager.insert_and_map(points, *each)[0].get_key()[1] for each in wanted]
    assert [ids[i] for i in (0, 1, 3, 5)] == ["", "map2", "", "mine"]
    assert len(set(ids)) == 6


def test_a_strided_map_keeps_the_id_and_is_reused_as_it_stands():
    manager = ME.CoordinateManager(1)
    first, second = (manager.insert_and_map(rows([[0, -1], [0, 1]]))[0] for _ in range(2))
    coarse = manager.insert_and_map(rows([[0, 100]]), 2)[0]
    assert manager.stride(first, 1) == first
    assert manager.stride(first, [2]) == coarse
    assert manager.get_coordinates(coarse).tolist() == [[0, 100]]
    strided = manager.stride(second, 2)
    assert strided.get_key() == ([2], second.get_key()[1])
    assert sorted(manager.get_coordinates(strided).tolist()) == [[0, -2], [0, 0]]


def test_a_map_shares_no_memory_with_its_caller(device):
    manager, points = ME.CoordinateManager(1), rows([[0, 1], [0, 2]], device)
    key = manager.insert_and_map(points)[0]
    points += 1
    manager.get_coordinates(key).zero_()
    assert manager.get_coordinates(key).tolist() == [[0, 1], [0, 2]]


def test_coordinates_of_another_dtype_are_floored(device):
    manager = ME.CoordinateManager(1)
    with pytest.warns(UserWarning, match="floored"):
        key = manager.insert_and_map(torch.tensor([[0, -0.5], [1, 2.9]], device=device))[0]
    assert manager.get_coordinates(key).tolist() == [[0, -1], [1, 2]]


def test_derived_maps_remember_the_inserted_samples(device):
    manager = ME.CoordinateManager(1)
    key = manager.insert_and_map(rows([[3, 5], [0, 1], [3, 2], [4, 0], [0, 7]], device))[0]
    batch, samples = manager.origin_map(key)
    assert batch.tolist() == [0, 3, 4]
    assert [sample.tolist() for sample in samples] == [[1, 4], [], [], [0, 2], [3]]
    assert samples[0].dtype == torch.int64

    pruned = manager.stride(manager._maps.subset(key, torch.tensor([1], device=device)), 2)
    assert [sample.tolist() for sample in manager.origin_map(pruned)[1]] == [[0], [], [], [], []]
    assert origin_of(manager, pruned) == origin_of(manager, key)
    assert origin_of(manager, key).get_tensor_stride() == [0]
    assert manager.get_coordinates(origin_of(manager, key)).tolist() == [[0, 0], [3, 0], [4, 0]]

    other = manager.insert_and_map(rows([[5, 0], [0, 0]], device))[0]
    union, places = manager._maps.union([pruned, other])
    assert union.get_tensor_stride() == [1]
    assert manager.get_coordinates(union).tolist() == [[0, 0], [5, 0]]
    assert places.tolist() == [0, 1, 0]
    assert manager.origin_map(union)[0].tolist() == [0, 3, 4, 5]


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_manager_gives_the_same_bits(device, duplicate):
    x, model = scene(400, device), every_kind_of_layer(device)
    manager, key, expected = x.coordinate_manager, x.coordinate_map_key, model(x)
    pruned, origin = manager._maps.subset(key, torch.arange(0, device=device)), origin_of(manager, key)
    other = duplicate(manager)
    assert other != manager
    assert torch.equal(model(ME.SparseTensor(x.F, coordinate_map_key=key, coordinate_manager=other)).F, expected.F)
    assert other.origin_map(pruned)[0].tolist() == [0, 1]
    assert origin_of(other, key) == origin
    assert other.insert_and_map(x.C)[0] == manager.insert_and_map(x.C)[0]


def test_a_pickle_holds_no_tables_and_has_a_version():
    x = scene(400, "cpu")
    before = len(pickle.dumps(x.coordinate_manager))
    ME.MinkowskiConvolution(4, 4, 5, dimension=3)(x)
    assert len(pickle.dumps(x.coordinate_manager)) == before
    with pytest.raises(ValueError, match="format version 99"):
        ME.CoordinateManager(3).__setstate__({**x.coordinate_manager.__getstate__(), "format": 99})


def test_a_manager_moves_with_its_keys(cuda):
    x = scene(400, "cpu")
    manager, key = x.coordinate_manager, x.coordinate_map_key
    strided = manager.stride(key, 2)
    moved = manager._to(cuda)
    assert torch.equal(moved.stride_map(key, strided)[1], manager.stride_map(key, strided)[1].cuda())


def test_layers_share_one_table(device):
    x = scene(400, device)
    for _ in range(2):
        y = ME.MinkowskiConvolution(4, 4, 3, 2, dimension=3).to(device)(x)
        assert ME.MinkowskiMaxPooling(3, 2, dimension=3)(x).coordinate_map_key == y.coordinate_map_key
        ME.MinkowskiConvolutionTranspose(4, 4, 3, 2, dimension=3).to(device)(y)
    assert len(x.coordinate_manager._kernel_maps) == 1


def test_maps_made_for_inference_serve_training(device):
    model, fresh = every_kind_of_layer(device), scene(300, device)
    with torch.inference_mode():
        seen = ME.SparseTensor(fresh.F, fresh.C)
        model(seen)
    gradients = []
    for x in (fresh, seen):
        features = fresh.F.clone().requires_grad_()
        x = ME.SparseTensor(features, coordinate_map_key=x.coordinate_map_key, coordinate_manager=x.coordinate_manager)
        gradients.append(torch.autograd.grad(model(x).F.square().sum(), features)[0])
    assert torch.equal(*gradients)


def test_a_thousand_changing_scenes_leave_nothing_behind(device):
    model = every_kind_of_layer(device)

    def step(number):
        x = scene(20 + number % 37, device)
        model(x).F.sum().backward()
        model.zero_grad()
        return weakref.ref(x.coordinate_manager)

    def held():
        return len(gc.get_objects()), torch.cuda.memory_allocated() if device.type == "cuda" else 0

    step(0)
    gc.collect()
    gc.disable()
    try:
        objects, memory = held()
        assert all(step(number)() is None for number in range(1000))
        assert held()[0] < objects + 500
        assert held()[1] <= memory
    finally:
        gc.enable()


def test_the_global_manager_is_shared_on_request():
    assert ME.sparse_tensor_operation_mode() == ME.SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
    assert scene(5, "cpu").coordinate_manager is not scene(5, "cpu").coordinate_manager
    assert ME.global_coordinate_manager() is None
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        assert scene(5, "cpu").coordinate_manager is scene(5, "cpu").coordinate_manager
        mine = ME.CoordinateManager(3)
        ME.set_global_coordinate_manager(mine)
        assert scene(5, "cpu").coordinate_manager is ME.global_coordinate_manager() is mine
    finally:
        ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode(0))
        ME.clear_global_coordinate_manager()
    assert ME.global_coordinate_manager() is None


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, k: ME.CoordinateManager(0), ValueError, "D is 0"),
        (lambda m, k: m.insert_and_map([[0, 1, 2]]), TypeError, "coordinates is a list"),
        (lambda m, k: m.insert_and_map(rows([[0, 1]])), ValueError, r"shape \[1, 2\]"),
        (lambda m, k: m.insert_and_map(rows([0, 1, 2])), ValueError, r"expected \[N, 3\]"),
        (lambda m, k: m.insert_and_map(rows([[-1, 1, 2]])), ValueError, "batch index -1"),
        (lambda m, k: m.insert_and_map(torch.tensor([[0, 2**31, 2]])), ValueError, "int32"),
        (lambda m, k: m.insert_and_map(rows([[0, 1, 2]]), [1, 2, 3]), ValueError, "tensor_stride"),
        (lambda m, k: m.insert_and_map(rows([[0, 1, 2]]), 1, 7), TypeError, "string_id"),
        (lambda m, k: m.size(ME.CoordinateMapKey([8, 8], "lost")), ValueError, "lost"),
        (lambda m, k: m.size("key"), TypeError, "CoordinateMapKey"),
        (lambda m, k: m.stride(k, 0), ValueError, "stride is 0"),
        (lambda m, k: m.stride(k, 1.5), TypeError, "stride is 1.5"),
        (lambda m, k: ME.set_global_coordinate_manager(k), TypeError, "CoordinateManager"),
        (lambda m, k: ME.set_sparse_tensor_operation_mode(2), ValueError, "SparseTensorOperationMode"),
        (lambda m, k: ME.set_gpu_allocator("pool"), ValueError, "GPUMemoryAllocatorType"),
        (lambda m, k: ME.KernelGenerator(3), ValueError, "dimension is -1"),
        (lambda m, k: ME.KernelGenerator(dimension=2), ValueError, "kernel_size is -1"),
        (lambda m, k: ME.KernelGenerator(3, dilation=0, dimension=2), ValueError, "dilation is 0"),
        (lambda m, k: ME.KernelGenerator(2, region_type=1, dimension=2), ValueError, "odd sizes"),
        (lambda m, k: ME.KernelGenerator(3, region_type=2, dimension=2), ValueError, "region_offsets is None"),
        (lambda m, k: ME.KernelGenerator(3, 1, 1, False, 2, rows([[1]]), dimension=2), ValueError, r"\[K, 2\]"),
        (lambda m, k: ME.KernelGenerator(3, axis_types=[0, 1], dimension=2), ValueError, "axis_types"),
    ],
)
@pytest.mark.filterwarnings("ignore:coordinates")
def test_bad_arguments_are_named(call, error, message):
    manager = ME.CoordinateManager(2)
    with pytest.raises(error, match=message):
        call(manager, manager.insert_and_map(rows([[0, 1, 2]]))[0])


@pytest.mark.parametrize(("region_type", "volume"), [(0, 15), (1, 7), (2, 3)])
def test_a_kernel_generator_lists_its_settings_and_pickles(region_type, volume):
    steps = rows([[0, 0], [1, 2], [-1, 0]])
    made = ME.KernelGenerator(np.array([5, 3]), torch.IntTensor([2, 1]), 2, False, region_type, steps, dimension=2)
    for each in (made, pickle.loads(pickle.dumps(made))):
        assert (each.kernel_size, each.kernel_stride, each.kernel_dilation) == ([5, 3], [2, 1], [2, 2])
        assert each.region_type is ME.RegionType(region_type)
        assert each.kernel_volume == volume
        assert each.region_offsets.tolist() == (steps.tolist() if region_type == 2 else [])
