"""Building octrees from cells, and decoding their bytes."""

import pytest
import torch

from geomops import spc
from geomops.spc import reference


def from_bytes(items, device):
    octrees = torch.tensor([byte for item in items for byte in item], dtype=torch.uint8, device=device)
    return octrees, torch.tensor([len(item) for item in items], dtype=torch.int32)


def test_small_example(device):
    cells = torch.tensor([[3, 2, 0], [3, 1, 1], [3, 3, 3]], dtype=torch.int16, device=device)
    octree = spc.unbatched_points_to_octree(cells, 2)
    depth, pyramids, exsum = spc.scan_octrees(octree, torch.tensor([4], dtype=torch.int32))
    assert octree.tolist() == [208, 128, 16, 128]
    assert (depth, pyramids.tolist(), exsum.tolist()) == (2, [[[1, 3, 3, 0], [0, 1, 4, 7]]], [3, 4, 5, 6])
    assert spc.generate_points(octree, pyramids, exsum)[5].tolist() == [3, 2, 0]


# Codes of levels past 10 take two sorts, and cells are marked 32 at a time.
@pytest.mark.parametrize(
    ("level", "count"), [(0, 3), (1, 1), (2, 500), (5, 32), (5, 33), (6, 3000), (10, 300), (11, 300), (15, 200)]
)
def test_build_and_decode(device, strided, level, count):
    cells = torch.randint(2**level, (count, 3))
    cells = torch.cat([cells, cells[: count // 4] ^ min(level, 1)])
    levels = reference.levels_of_points(cells, level)
    octree = spc.unbatched_points_to_octree(strided(cells.to(device)), level)
    assert torch.equal(octree.cpu(), reference.octree(levels))
    assert torch.equal(spc.unbatched_points_to_octree(levels[-1].to(device).short(), level, sorted=True), octree)

    depth, pyramids, exsum = spc.scan_octrees(strided(octree), torch.tensor([len(octree)]))
    assert depth == level
    assert torch.equal(pyramids[0], reference.pyramid(levels))
    assert torch.equal(exsum, reference.exsum(octree))
    points = spc.generate_points(strided(octree), strided(pyramids), strided(exsum))
    assert torch.equal(points.cpu(), torch.cat(levels).short())


@pytest.mark.parametrize("level", [7, 12])
def test_many_cells_come_back(device, level):
    cells = torch.randint(2**level, (150_000, 3), dtype=torch.int16, device=device)
    tree = spc.Spc.from_list([spc.unbatched_points_to_octree(cells, level)])
    leaves = spc.unbatched_get_level_points(tree.point_hierarchies, tree.pyramids[0], level)
    assert torch.equal(spc.points_to_morton(leaves), spc.points_to_morton(cells).unique())
    assert torch.equal(tree.exsum, reference.exsum(tree.octrees))


# The larger batch takes several uploads, and more than a mailbox to read back.
@pytest.mark.parametrize("batch_size", [3, 300])
def test_batches(device, batch_size):
    octrees, lengths = spc.random_spc_octrees(batch_size, 3)
    items = octrees.split(lengths.tolist())
    levels = [reference.levels_of_octree(item, 3) for item in items]
    depth, pyramids, exsum = spc.scan_octrees(octrees.to(device), lengths)
    assert depth == 3
    assert torch.equal(pyramids, torch.stack([reference.pyramid(item) for item in levels]))
    assert torch.equal(exsum.cpu(), torch.cat([reference.exsum(item) for item in items]))
    points = spc.generate_points(octrees.to(device), pyramids, exsum)
    assert torch.equal(points.cpu(), torch.cat([cells for item in levels for cells in item]).short())


@pytest.mark.parametrize(
    ("items", "depth", "sizes"),
    [
        ([], 0, []),
        ([[]], 0, [[1]]),
        ([[], []], 0, [[1], [1]]),
        ([[0]], 1, [[1, 0]]),
        ([[0], [1, 3], [0]], 2, [[1, 0, 0], [1, 1, 2], [1, 0, 0]]),
        ([[3, 0, 5]], 2, [[1, 2, 2]]),
    ],
)
def test_items_and_nodes_without_children(device, items, depth, sizes):
    octrees, lengths = from_bytes(items, device)
    found, pyramids, exsum = spc.scan_octrees(octrees, lengths)
    assert found == depth
    assert pyramids.shape == (len(items), 2, depth + 2)
    assert pyramids[:, 0, :-1].tolist() == sizes
    levels = [reference.levels_of_octree(torch.tensor(item, dtype=torch.uint8), depth) for item in items]
    expected = [cell for item in levels for cells in item for cell in cells.tolist()]
    assert spc.generate_points(octrees, pyramids, exsum).tolist() == expected


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([[3, 1]], "do not end with a level"),
        ([[0, 1]], "do not end with a level"),
        ([[1] * 16], "at most 15"),
        ([[1], [1, 1]], "octree 1 has depth 2"),
        ([[], [1]], "octree 1 has depth 1"),
        ([[0], []], "others have depth 0"),
    ],
)
def test_bytes_that_are_no_batch(device, items, message):
    with pytest.raises(ValueError, match=message):
        spc.scan_octrees(*from_bytes(items, device))


def test_no_cells_give_the_byte_zero(device):
    assert spc.unbatched_points_to_octree(torch.zeros((0, 3), dtype=torch.int16, device=device), 5).tolist() == [0]


@pytest.mark.parametrize("value", [-1, 8, 2**16, 2**32, -(2**63)])
def test_a_cell_outside_the_grid(device, value):
    with pytest.raises(ValueError, match="outside the grid"):
        spc.unbatched_points_to_octree(torch.tensor([[1, 2, 3], [0, value, 0]], device=device), 3)


def test_a_broken_promise_of_order(device):
    with pytest.raises(ValueError, match="not in Morton order"):
        spc.unbatched_points_to_octree(torch.tensor([[1, 0, 0], [0, 0, 1]], device=device), 3, sorted=True)


def test_the_old_layout_of_exsum(device):
    octrees, lengths = from_bytes([[3, 1, 7], [0], [1, 3]], device)
    with pytest.warns(DeprecationWarning, match="exsum") as caught:
        _, pyramids, old = spc.scan_octrees(octrees, lengths, legacy_exsum=True)
    assert old.tolist() == [0, 2, 3, 6, 0, 0, 0, 1, 3]
    with pytest.warns(DeprecationWarning, match="exsum") as also_caught:
        points = spc.generate_points(octrees, pyramids, old)
    assert [warning.filename for warning in (*caught, *also_caught)] == [__file__] * 2
    assert torch.equal(points, spc.Spc(octrees, lengths).point_hierarchies)
    with pytest.raises(ValueError, match="exsum has 8 entries"):
        spc.generate_points(octrees, pyramids, old[1:])


@pytest.mark.parametrize("level", [0, 1, 3])
def test_dense_octrees(device, level):
    tree = spc.Spc(*spc.create_dense_spc(level, device))
    assert tree.pyramids[0, 0].tolist() == [8**each for each in range(level + 1)] + [0]


def test_random_octrees_follow_the_stream(device):
    torch.manual_seed(3)
    octrees, lengths = spc.random_spc_octrees(2, 2, device)
    torch.manual_seed(3)
    expected = []
    for _ in range(2):
        expected += torch.randint(1, 256, (1,), dtype=torch.uint8, device=device).tolist()
        expected += torch.randint(1, 256, (expected[-1].bit_count(),), dtype=torch.uint8, device=device).tolist()
    assert octrees.tolist() == expected
    assert spc.Spc(octrees, lengths).max_level == 2
    assert spc.random_spc_octrees(0, 2, device)[1].shape == (0,)
    assert spc.random_spc_octrees(2, 0, device)[1].tolist() == [0, 0]
