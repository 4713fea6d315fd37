"""From points to cells, and to voxels of fixed size."""

from math import inf, nan

import pytest
import torch

from geomops.scatter import Voxelization, VoxelizationByGridShape, reference, voxelization

UNIT = [1, 1, 1], [0, 0, 0, 4, 4, 4]
PILLARS = [0.16, 0.16, 4], [0, -39.68, -3, 69.12, 39.68, 1]
OUTSIDE = [-1, -1, -1]


def assert_agrees(points, *args):
    torch.testing.assert_close(voxelization(points, *args), reference.voxelization(points, *args), rtol=0, atol=0)


def cloud(rows, columns, device, dtype=torch.float32):
    return (torch.rand(rows, columns, device=device) * 5 - 0.5).to(dtype)


@pytest.mark.parametrize("limits", [(-1, 9), (9, -1), (1, 1), (3, 10), (5, 64), (35, 20000), (300, 7)], ids=str)
def test_limits(limits, float_dtype, device):
    assert_agrees(cloud(2000, 4, device, float_dtype), *UNIT, *limits)


@pytest.mark.parametrize("columns", [3, 5, 8, 64, 131])
def test_point_widths(columns, float_dtype, device):
    assert_agrees(cloud(500, columns, device, float_dtype), *UNIT, 4, 50)


@pytest.mark.parametrize("limits", [(-1, -1), (4, 50)], ids=["dynamic", "hard"])
def test_strides(limits, layout, device):
    assert_agrees(layout(cloud(500, 4, device)), *UNIT, *limits)


def test_voxel_sizes(shuffled_index, device):
    points = torch.rand(len(shuffled_index), 4, device=device) / 2
    points[:, 0] += shuffled_index % 200
    points[:, 2] += shuffled_index // 200
    assert_agrees(points, [1, 1, 1], [0, 0, 0, 200, 1, 200], 33, 2500)


@pytest.mark.parametrize("cells", [2**10, 2**11, 2**21, 2**22, 2**30])
def test_grids_with_many_cells(cells, device):
    points = torch.rand(200, 3, dtype=torch.float64, device=device).repeat(3, 1) * cells
    points[200:400, 2] = points[200:400, 2].roll(1)
    assert_agrees(points, [1, 1, 1], [0, 0, 0, cells, cells, cells], 2, 300)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_points_on_cell_faces(dtype, device):
    steps = torch.arange(-2, 500, dtype=dtype, device=device)
    faces = torch.stack([steps * 0.16, steps * 0.16 - 39.68, torch.zeros_like(steps)], 1)
    assert_agrees(torch.cat([faces, faces.nextafter(faces + 1), faces.nextafter(faces - 1)]), *PILLARS, -1, -1)


def test_cells_are_zyx_and_the_upper_bound_is_outside(device):
    points = torch.tensor([[0, 1.5, 3.9], [4, 0, 0], [1, 1, -0.01], [1, 9, 1], [-0.0, 0, 0]], device=device)
    cells = voxelization(points, *UNIT, -1)
    assert cells.dtype == torch.int32
    assert cells.tolist() == [[3, 1, 0], OUTSIDE, OUTSIDE, OUTSIDE, [0, 0, 0]]


@pytest.mark.parametrize("value", [nan, inf, -inf, 1e30, -1e30, 2.0**32])
def test_wild_coordinates_are_dropped(value, device):
    points = torch.ones(3, 3, device=device).fill_diagonal_(value)
    assert voxelization(points, *UNIT, -1).tolist() == [OUTSIDE] * 3
    assert len(voxelization(points, *UNIT)[0]) == 0


def test_nan_features_are_kept(device, assert_matches):
    voxels, _, _ = voxelization(torch.tensor([[1, 1, 1, nan]], device=device), *UNIT, 2)
    assert_matches(voxels, [[[1, 1, 1, nan], [0, 0, 0, 0]]])


def test_float64_quotients_are_not_rounded(device):
    points = torch.full([1, 3], 2 - 1e-12, dtype=torch.float64, device=device)
    assert voxelization(points, *UNIT, -1).tolist() == [[1, 1, 1]]
    assert voxelization(points, *UNIT)[1].tolist() == [[1, 1, 1]]


def test_half_a_cell_rounds_up_except_in_grid_size(device):
    module = Voxelization([1, 1, 1], [0, 0, 0, 2.5, 3.5, 4.4], -1)
    points = torch.tensor([[2.9, 3.9, 3.9], [0, 0, 4.2]], device=device)
    assert module(points).tolist() == [[3, 3, 2], OUTSIDE]
    assert module.grid_size.tolist() == [2, 4, 4]


@pytest.mark.parametrize("deterministic", [True, False])
def test_voxels_follow_their_first_points(deterministic, device):
    rows = [[3, 0, 0, 1], [9, 0, 0, 2], [1, 0, 0, 3], [0, 0, 0, 4], [3, 0, 0, 5], [3, 0, 0, 6]]
    voxels, coors, counts = voxelization(
        points=torch.tensor(rows, dtype=torch.float32, device=device),
        voxel_size=UNIT[0],
        coors_range=UNIT[1],
        max_points=2,
        max_voxels=2,
        deterministic=deterministic,
    )
    assert voxels.tolist() == [[rows[0], rows[4]], [rows[2], [0, 0, 0, 0]]]
    assert (coors.tolist(), counts.tolist()) == ([[0, 0, 3], [0, 0, 1]], [2, 1])
    assert coors.dtype == counts.dtype == torch.int32


def test_default_limits(device):
    points = torch.rand(30_000, 3, device=device) * 1000
    assert voxelization(points, [1, 1, 1], [0, 0, 0, 1000, 1000, 1000])[0].shape == (20000, 35, 3)


def test_empty_cloud(device):
    points = torch.zeros(0, 4, device=device)
    assert voxelization(points, *UNIT, -1).shape == (0, 3)
    assert [each.shape for each in voxelization(points, *UNIT, 7)] == [(0, 7, 4), (0, 3), (0,)]


def test_nothing_is_differentiable(device):
    points = cloud(20, 4, device).requires_grad_()
    assert not any(each.requires_grad for each in voxelization(points, *UNIT))


def test_a_million_points_in_one_cell(device):
    points = torch.rand(1_000_000, 4, device=device)
    voxels, coors, counts = voxelization(points, *UNIT, 32)
    assert torch.equal(voxels, points[None, :32])
    assert (coors.tolist(), counts.tolist()) == ([[0, 0, 0]], [32])


def test_a_million_points_in_a_million_cells(device):
    cell = torch.randperm(1_000_000, device=device)
    cells = torch.stack([cell % 100, cell // 100 % 100, cell // 10_000], 1)
    points = cells + 0.5
    voxels, coors, counts = voxelization(points, [1, 1, 1], [0, 0, 0, 100, 100, 100], 1, 999_000)
    assert torch.equal(voxels, points[:999_000, None])
    assert torch.equal(coors, cells[:999_000].flip(1).int())
    assert counts.eq(1).all()


def test_module_picks_its_limit_by_mode(device):
    points = cloud(2000, 4, device)
    module = Voxelization(*UNIT, 3, max_voxels=(10, 40))
    assert module(input=points)[0].shape == (10, 3, 4)
    assert module.eval()(points)[0].shape == (40, 3, 4)


def test_module_attributes():
    module = Voxelization(*PILLARS, 32, 100, deterministic=False)
    assert (module.voxel_size, module.point_cloud_range) == PILLARS
    assert (module.max_num_points, module.max_voxels, module.deterministic) == (32, (100, 100), False)
    assert (module.grid_size.tolist(), module.grid_size.dtype) == ([432, 496, 1], torch.int64)
    assert module.pcd_shape == [1, 496, 432]
    assert not module.state_dict()
    assert module.to("meta").grid_size.device.type == "cpu"
    assert Voxelization(*UNIT, 5, [1, 2]).max_voxels == (1, 2)
    assert repr(Voxelization(*UNIT, 5)) == (
        "Voxelization(voxel_size=[1, 1, 1], point_cloud_range=[0, 0, 0, 4, 4, 4], max_num_points=5,"
        " max_voxels=(20000, 20000), deterministic=True)"
    )


def test_by_grid_shape_given_a_voxel_size(device):
    module = VoxelizationByGridShape(PILLARS[1], 5, voxel_size=tuple(PILLARS[0]))
    assert (module.voxel_size, module.grid_shape) == (PILLARS[0], [432, 496, 1])
    points = cloud(100, 4, device)
    torch.testing.assert_close(module(points), reference.voxelization(points, *PILLARS, 5))


def test_by_grid_shape_given_a_shape(device):
    bounds = [0, 0, 0, 4, 1, 8]
    module = VoxelizationByGridShape(bounds, -1, grid_shape=(5, 4, 3))
    assert (module.voxel_size, module.grid_shape) == ([1, torch.tensor(1 / 3).item(), 4], [5, 4, 3])
    points = cloud(100, 4, device)
    assert torch.equal(module(points), reference.voxelization(points, [1, 1 / 3, 4], bounds, -1))


@pytest.mark.parametrize("given", [{}, {"voxel_size": [1, 1, 1], "grid_shape": [4, 4, 4]}], ids=["neither", "both"])
def test_by_grid_shape_needs_exactly_one(given):
    with pytest.raises(ValueError, match=r"voxel_size|grid_shape"):
        VoxelizationByGridShape(UNIT[1], 5, **given)
