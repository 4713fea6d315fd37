"""The voxelizers, against a loop over the points."""

import pickle

import numpy as np
import pytest
import torch

from geomops.sparsetensor.spconv import tensorview, utils

UNIT = [1, 1, 1], [0, 0, 0, 4, 5, 2]


def by_loop(points, size, bounds, max_voxels, max_points, with_means):
    size, (low, high) = np.float32(size), np.float32(bounds).reshape(2, -1)
    grid, numbers, members, ids = np.floor((high - low) / size + 0.5), {}, [], []
    for point in points:
        cell = np.floor((point[: len(size)] - low) / size)
        key = tuple(cell[::-1])
        if ((cell >= 0) & (cell < grid)).all() and key not in numbers and len(numbers) < max_voxels:
            numbers[key] = len(members)
            members.append([])
        ids.append(numbers.get(key, -1))
        if key in numbers:
            members[numbers[key]].append(point)
    voxels = np.zeros((len(members), max_points, points.shape[1]))
    for voxel, each in zip(voxels, members, strict=True):
        voxel[:] = np.mean(each[:max_points], 0) if with_means else 0
        voxel[: len(each)] = each[:max_points]
    counts = [min(len(each), max_points) for each in members]
    return voxels, np.array(list(numbers), int).reshape(-1, len(size)), np.array(counts, int), np.array(ids, int), grid


@pytest.mark.parametrize("with_means", [False, True])
@pytest.mark.parametrize(("rows", "max_voxels"), [(0, 5), (400, 4), (400, 1000)])
@pytest.mark.parametrize("axes", [1, 2, 3, 4])
def test_against_a_loop(axes, rows, max_voxels, with_means, device, assert_matches):
    points = (torch.randn(rows, 5) * 10).round() / 10  # many lie on a cell's face
    points[::50, 0] = torch.nan
    size, bounds = np.array([0.3, 0.5, 0.8, 1.0][:axes]), np.array([-1.2] * axes + [1.3] * axes)
    *expected, grid = by_loop(points.numpy(), size, bounds, max_voxels, 3, with_means)
    voxelizer = utils.PointToVoxel(size, bounds, 5, max_voxels, 3, device)
    made = voxelizer.generate_voxel_with_id(points.to(device), empty_mean=with_means)
    assert voxelizer.grid_size == grid[::-1].tolist()
    assert [each.dtype for each in made] == [torch.float32, torch.int32, torch.int32, torch.int64]
    for pair in zip(made, expected, strict=True):
        assert_matches(*pair)
    assert all(map(torch.equal, voxelizer(points.double().to(device), False, with_means), made[:3]))

    on_arrays = pickle.loads(pickle.dumps(getattr(utils, f"Point2VoxelCPU{axes}d")(size, bounds, 5, max_voxels, 3)))
    call = on_arrays.point_to_voxel_empty_mean if with_means else on_arrays.point_to_voxel
    for array, tensor in zip(call(tensorview.from_numpy(points.numpy())), made[:3], strict=True):
        assert_matches(torch.from_numpy(array.numpy()), tensor)
        assert not np.shares_memory(array.numpy(), array.numpy_view())


def test_a_mean_stays_in_its_voxel(device):
    points = torch.tensor([[0.5, 0.5, 0.5], [0.25, 0.5, 0.5], [3.5, 3, 1]], device=device)
    voxels, _, _ = utils.PointToVoxel(*UNIT, 3, 10, 3, device)(points, empty_mean=True)
    assert voxels[1].tolist() == [[3.5, 3, 1]] * 3


def test_gathering_by_id(device):
    features, ids = torch.randn(3, 2, 2, device=device, requires_grad=True), torch.tensor([2, -1, 2, 0], device=device)
    gathered = utils.gather_features_by_pc_voxel_id(features, ids, 7)
    assert torch.equal(gathered, features[ids].where(ids[:, None, None] >= 0, 7))
    assert torch.autograd.grad(gathered.sum(), features)[0][:, 0, 0].tolist() == [1, 0, 2]
    labels = torch.tensor([4, 5, 6], device=device)
    assert utils.gather_features_by_pc_voxel_id(labels, ids, -1).tolist() == [6, -1, 6, 4]
    assert utils.gather_features_by_pc_voxel_id(features[:0], ids[1:2]).tolist() == [[[0, 0], [0, 0]]]


def test_in_a_process_forked_after_threads_have_run(run_python):
    result = run_python("""
        import multiprocessing, torch
        from geomops.sparsetensor.spconv import tensorview, utils
        torch.set_num_threads(2)
        points, settings = torch.rand(100_000, 3), ([0.1] * 3, [0, 0, 0, 1, 1, 1], 3, 2000, 4)
        assert len(utils.PointToVoxel(*settings)(points)[0]) == 1000

        def count(_):
            voxels, _, _ = utils.Point2VoxelCPU3d(*settings).point_to_voxel(tensorview.from_numpy(points.numpy()))
            return len(voxels.numpy())

        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map_async(count, [0]).get(100) == [1000]
    """)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, r"expected \[N, 4\]", lambda: utils.PointToVoxel(*UNIT, 4, 9, 9)(torch.ones(2, 3))),
        (ValueError, "twice as many", lambda: utils.PointToVoxel([1, 1], UNIT[1], 4, 9, 9)),
        (ValueError, "positive sizes", lambda: utils.PointToVoxel([1, 0, 1], UNIT[1], 4, 9, 9)),
        (ValueError, "lower bounds first", lambda: utils.PointToVoxel([1], [3, 1], 4, 9, 9)),
        (ValueError, "num_point_features is 2", lambda: utils.PointToVoxel(*UNIT, 2, 9, 9)),
        (ValueError, "max_num_voxels is -1", lambda: utils.PointToVoxel(*UNIT, 3, -1, 9)),
        (ValueError, "expected 2 sizes", lambda: utils.Point2VoxelCPU2d(*UNIT, 3, 9, 9)),
        (RuntimeError, "voxelizer's device", lambda: utils.PointToVoxel(*UNIT, 3, 9, 9, "cuda")(torch.ones(2, 3))),
        (TypeError, "from_numpy", lambda: utils.Point2VoxelCPU3d(*UNIT, 3, 9, 9).point_to_voxel(np.ones((2, 3)))),
        (IndexError, "value 3", lambda: utils.gather_features_by_pc_voxel_id(torch.ones(3, 1), torch.tensor([3]))),
    ],
)
def test_bad_input(error, message, call):
    with pytest.raises(error, match=message):
        call()
