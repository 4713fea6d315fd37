"""Finding nodes."""

import pytest
import torch

from geomops import spc
from geomops.spc import reference


def query(tree, coords, level, **kwargs):
    return spc.unbatched_query(tree.octrees, tree.exsum, coords, level, **kwargs)


@pytest.mark.parametrize(("depth", "level"), [(1, 0), (1, 1), (5, 3), (5, 5), (15, 15)])
def test_positions(device, float_dtype, spc_of, strided, depth, level):
    inside = (torch.rand(150, 3) * 2 - 1).to(float_dtype)
    odd = torch.tensor([-1, 1, -1.01, 1 - 1e-7, -1e-8, 32768, -32768, 1e30, torch.inf, -torch.inf, torch.nan])
    edges = inside[: len(odd)].index_copy(1, torch.tensor([1]), odd[:, None].to(float_dtype))
    coords = torch.cat([inside, edges, torch.randn(150, 3).to(float_dtype)])
    cells = spc.quantize_points(torch.cat([inside, edges]), depth)
    wide = coords if float_dtype == torch.float64 else coords.float()
    expected = reference.query(reference.levels_of_points(cells, depth), wide, level)
    tree, coords = spc_of([cells], depth, device), strided(coords.to(device))
    assert torch.equal(query(tree, coords, level, with_parents=True).cpu(), expected)
    assert torch.equal(query(tree, coords, level).cpu(), expected[:, -1])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_cells(device, spc_of, shell, dtype):
    cells = shell(4, 400)
    far = torch.iinfo(dtype).max // 2 + 1
    coords = torch.cat([torch.randint(-2, 18, (500, 3)), cells[:9].long() + far, cells[:9].long() - far]).to(dtype)
    expected = reference.query(reference.levels_of_points(cells, 4), coords, 4)
    assert torch.equal(query(spc_of([cells], 4, device), coords.to(device), 4, with_parents=True).cpu(), expected)


@pytest.mark.parametrize(("depth", "level"), [(1, 1), (4, 2), (9, 5), (9, 9)])
def test_many_queries_take_the_shortcut_to_the_same_nodes(device, spc_of, shell, depth, level):
    cells = shell(depth, 5000).to(device)
    tree = spc_of([cells], depth, device)
    coords = (cells >> depth - level).repeat(14, 1) + torch.randint(-1, 2, (70_000, 3), device=device)
    expected = query(tree, coords, level, with_parents=True)[:, -1]
    assert (expected >= 0).sum() > 1000
    assert torch.equal(query(tree, coords, level), expected)


@pytest.mark.parametrize("count", [0, 2, 40_000])
def test_empty_octrees(device, count):
    coords = torch.zeros(count, 3, device=device)
    childless = spc.Spc.from_list([torch.zeros(1, dtype=torch.uint8, device=device)])
    assert query(childless, coords, 7).tolist() == [-1] * count
    assert query(childless, coords, 2, with_parents=True).tolist() == [[0, -1, -1]] * count
    no_bytes = spc.Spc.make_dense(0, device)
    assert query(no_bytes, coords, 0).tolist() == [-1] * count
    assert query(no_bytes, coords, 1, with_parents=True).tolist() == [[-1, -1]] * count


@pytest.mark.parametrize("count", [0, 2, 40_000])
def test_a_level_beyond_the_last_is_refused_whatever_is_found(count):
    with pytest.raises(ValueError, match="level"):
        query(spc.Spc.make_dense(2, "cpu"), torch.full((count, 3), 9.0), 3)


def test_the_old_layout_of_exsum(device):
    tree = spc.Spc.make_dense(2, device)
    old = torch.nn.functional.pad(tree.exsum, (1, 0))
    with pytest.warns(DeprecationWarning, match="exsum"):
        assert spc.unbatched_query(tree.octrees, old, torch.tensor([[3, 3, 3]], device=device), 2).tolist() == [72]


def test_a_query_finds_the_points_that_its_octree_was_built_from(device):
    point = torch.tensor([[0.3, -0.6, -1e-8]], device=device)
    tree = spc.unbatched_pointcloud_to_spc(point, 7)
    assert query(tree, point, 7).tolist() == [7]
    assert query(tree, point, 7, with_parents=True).tolist() == [list(range(8))]


def test_point_indices_count_the_coarser_levels(device):
    tree = spc.Spc.make_dense(2, device)
    index = query(tree, torch.tensor([[3, 3, 3]], device=device), 2).item()
    assert (index, index - tree.pyramids[0, 1, 2]) == (72, 63)
