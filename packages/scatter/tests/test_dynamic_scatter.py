"""Pooling points by voxel."""

from math import inf, nan

import pytest
import torch

from geomops.scatter import DynamicScatter, DynamicScatter3D, dynamic_scatter, dynamic_scatter_3d

GRID = [1, 1, 1], [0, 0, 0, 4, 4, 4]

every_reduction = pytest.mark.parametrize("how", ["sum", "mean", "max"])


def pooling(coors, how):
    return lambda ops, feats: ops.dynamic_scatter(feats, coors, how, return_map=True)


def random_coors(rows, device, dtype=torch.int32):
    return torch.randint(-1, 5, [rows, 3], dtype=dtype, device=device)


@every_reduction
@pytest.mark.parametrize("lowest", [0, -1], ids=["none_dropped", "some_dropped"])
def test_200_000_random_points(how, lowest, device, assert_matches):
    # Distinct values, since torch shares the gradient of a tie.
    feats = (torch.randperm(600_000, device=device).view(-1, 3) / 6000 - 50).requires_grad_()
    coors = torch.randint(lowest, 20, [200_000, 3], dtype=torch.int32, device=device)
    pooled, voxels = dynamic_scatter(feats, coors, how)

    # Every cell of the grid is hit, so the voxels are the grid in order.
    assert_matches(voxels, torch.cartesian_prod(*[torch.arange(20)] * 3))
    kept = (coors >= 0).all(1)
    cell = (coors[kept].long() * torch.tensor([400, 20, 1], device=device)).sum(1, keepdim=True).expand(-1, 3)
    wide = feats.detach().double().requires_grad_()
    name = "amax" if how == "max" else how
    expected = wide.new_zeros(8000, 3).scatter_reduce(0, cell, wide[kept], name, include_self=False)
    assert_matches(pooled, expected)

    grad = torch.randn_like(pooled)
    pooled.backward(grad)
    expected.backward(grad.double())
    assert_matches(feats.grad, wide.grad)


@every_reduction
def test_dtypes_and_widths(how, float_dtype, width, device, values, agree):
    coors = random_coors(300, device)
    coors[100:200] = 2
    agree(pooling(coors, how), values(300, width, how=how, dtype=float_dtype))


@every_reduction
def test_voxel_sizes(how, shuffled_index, values, agree):
    agree(pooling(shuffled_index[:, None].int() * 3, how), values(len(shuffled_index), 4, how=how))


@every_reduction
def test_strides(how, layout, device, values, agree):
    coors = random_coors(300, device)
    coors[0] = 3
    agree(pooling(layout(coors), how), layout(values(300, 8, how=how)), grad_layout=layout)


@pytest.mark.parametrize(
    "bits",
    [[1], [8, 8], [31], [16, 16], [11, 11, 11], [1, 31, 1], [31, 31, 2], [31, 31, 3], [31] * 5, [3] * 22, [1] * 70],
    ids=lambda bits: f"{sum(bits)}_bits_in_{len(bits)}",
)
@pytest.mark.parametrize("dropped", [False, True])
def test_int32_keys_of_any_length(bits, dropped, device, values, agree):
    coors = spanning_coors(bits, dropped).int().to(device)
    agree(pooling(coors, "sum"), values(len(coors), 2))


@pytest.mark.parametrize(
    "bits",
    [[32], [33], [63], [32, 32], [1, 63], [63, 2], [40, 40], [63, 63], [63, 1, 63, 5]],
    ids=lambda bits: "_".join(map(str, bits)),
)
@pytest.mark.parametrize("dropped", [False, True])
def test_int64_keys_of_any_length(bits, dropped, device, values, agree):
    coors = spanning_coors(bits, dropped).to(device)
    agree(pooling(coors, "sum"), values(len(coors), 2))


def spanning_coors(bits, dropped):
    """Rows that reach both ends of each column's range, and that differ from others in a single column."""
    columns = []
    for count in bits:
        top = 2**count - 1
        choices = torch.tensor([0, 1, top // 2, top // 2 + 1, top - 1, top, *torch.randint(top, [4]).tolist()])
        columns.append(torch.cat([torch.tensor([0, top]), choices[torch.randint(10, [150])]]))
    rows = torch.stack(columns, 1)
    edited = torch.arange(len(rows)), torch.randint(len(bits), [len(rows)])
    parts = [rows, rows, rows.index_put(edited, rows[edited] ^ 1)]
    if dropped:
        parts.append(rows.index_put(edited, -1 - rows[edited].clamp(max=2**31 - 1)))
    coors = torch.cat(parts)
    return coors[torch.randperm(len(coors))]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_small_cloud_far_from_the_origin(dtype, device, values, agree):
    coors = torch.iinfo(dtype).max - torch.randint(3, [200, 4], dtype=dtype, device=device)
    coors[::7, 2] = torch.iinfo(dtype).min
    agree(pooling(coors, "mean"), values(200, 3))


@pytest.mark.parametrize("rows", [1, 31, 32, 33, 255, 257, 1023, 1025, 2047, 2048, 2049, 7167, 7168, 7169, 14_337])
def test_point_counts_around_tile_edges(rows, device, values, agree):
    coors = torch.randint(-1, 40, [rows, 2], dtype=torch.int32, device=device)
    agree(pooling(coors, "max"), values(rows, 3, how="max"))


@every_reduction
@pytest.mark.parametrize("rows", [0, 5])
def test_nothing_kept(how, rows, device):
    feats = torch.ones(rows, 2, device=device, requires_grad=True)
    coors = torch.tensor([3, -1, 3, 0], device=device).repeat(rows, 1)
    pooled, voxels, voxel_of = dynamic_scatter(feats, coors, how, True)
    assert (pooled.shape, voxels.shape, voxels.dtype) == ((0, 2), (0, 4), torch.int64)
    assert voxel_of.tolist() == [-1] * rows
    pooled.sum().backward()
    assert torch.equal(feats.grad, torch.zeros_like(feats))


@every_reduction
def test_no_channels(how, device, values, agree):
    agree(pooling(random_coors(50, device), how), values(50, 0))


@every_reduction
def test_dropped_points_neither_give_nor_take_nan(how, device, assert_matches):
    feats = torch.tensor([[nan], [2.0], [inf]], device=device, requires_grad=True)
    pooled, _ = dynamic_scatter(feats, torch.tensor([[-1], [0], [-5]], device=device), how)
    assert pooled.tolist() == [[2]]
    pooled.backward(torch.full_like(pooled, nan))
    assert_matches(feats.grad, [[0], [nan], [0]])


def test_max_skips_nan_and_gives_ties_to_the_first_point(device):
    rows = [[nan, 5, nan, nan], [1, 5, nan, -inf], [1, 4, nan, -inf]]
    feats = torch.tensor(rows, device=device, requires_grad=True)
    pooled, _ = dynamic_scatter(feats, torch.zeros(3, 3, dtype=torch.int32, device=device))
    assert pooled.tolist() == [[1, 5, -inf, -inf]]
    pooled.sum().backward()
    assert feats.grad.tolist() == [[0, 1, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0]]


def test_max_over_only_nan_passes_no_gradient(float_dtype, device):
    feats = torch.full([2, 1], nan, dtype=float_dtype, device=device, requires_grad=True)
    pooled, _ = dynamic_scatter(feats, torch.zeros(2, 3, dtype=torch.int32, device=device), "max")
    assert pooled.tolist() == [[-inf]]
    pooled.sum().backward()
    assert feats.grad.tolist() == [[0], [0]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_means_are_summed_in_float32(dtype, device):
    feats = torch.full([5000, 2], 3.0, dtype=dtype, device=device)
    pooled, _ = dynamic_scatter(feats, torch.ones(5000, 3, dtype=torch.int32, device=device), "mean")
    assert pooled.tolist() == [[3, 3]]


def test_keywords_and_results(device):
    feats = torch.tensor([[1.0], [2], [3], [4]], device=device, requires_grad=True)
    coors = torch.tensor([[1, 0], [0, 9], [0, -1], [1, 0]], device=device)
    assert len(dynamic_scatter(feats=feats, coors=coors)) == 2
    pooled, voxels, voxel_of = dynamic_scatter(feats=feats, coors=coors, reduce_type="sum", return_map=True)
    assert (pooled.tolist(), voxels.tolist(), voxel_of.tolist()) == ([[2], [5]], [[0, 9], [1, 0]], [1, 0, -1, 1])
    assert voxel_of.dtype == torch.int32


def test_two_points_in_one_voxel(device):
    module = DynamicScatter([0.32, 0.32, 6], [-74.88, -74.88, -2, 74.88, 74.88, 4], True)
    coors = torch.tensor([[0, 0, 332, 449]] * 2, dtype=torch.int32, device=device)
    pooled, voxels = module(torch.tensor([[1.0], [3.0]], device=device), coors)
    assert (pooled.tolist(), voxels.tolist()) == ([[2]], [[0, 0, 332, 449]])


@pytest.mark.parametrize("method", ["forward", "forward_single"])
@pytest.mark.parametrize(("average", "expected"), [(True, [[8], [2], [4]]), (False, [[8], [3], [4]])])
def test_module_takes_unsorted_batches_and_ignores_its_grid(method, average, expected, device):
    points = torch.tensor([[4.0], [1], [3], [8]], device=device)
    coors = torch.tensor([[5, 0, 0, 0], [2, 900, 0, 0], [2, 900, 0, 0], [0, 1, 1, 1]], device=device)
    pooled, voxels = getattr(DynamicScatter(*GRID, average), method)(points=points, coors=coors)
    assert pooled.tolist() == expected
    assert voxels.tolist() == [[0, 1, 1, 1], [2, 900, 0, 0], [5, 0, 0, 0]]


def test_module_takes_an_empty_batch(device):
    coors = torch.zeros(0, 4, dtype=torch.int32, device=device)
    pooled, voxels = DynamicScatter(*GRID, True)(torch.zeros(0, 5, device=device), coors)
    assert (pooled.shape, voxels.shape) == ((0, 5), (0, 4))


def test_module_attributes():
    module = DynamicScatter(voxel_size=GRID[0], point_cloud_range=GRID[1], average_points=True)
    assert module.voxel_size is GRID[0]
    assert module.point_cloud_range is GRID[1]
    assert module.average_points is True
    assert not module.state_dict()
    assert repr(module) == (
        "DynamicScatter(voxel_size=[1, 1, 1], point_cloud_range=[0, 0, 0, 4, 4, 4], average_points=True)"
    )


def test_mmdetection3d_names():
    assert dynamic_scatter_3d is dynamic_scatter
    assert DynamicScatter3D is DynamicScatter
