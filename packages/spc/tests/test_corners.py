"""The dual and the trinkets."""

import pytest
import torch

from geomops import spc
from geomops.spc import reference


def corners(hierarchy, pyramid):
    dual = spc.unbatched_make_dual(hierarchy, pyramid)
    return *dual, *spc.unbatched_make_trinkets(hierarchy, pyramid, *dual)


@pytest.mark.parametrize(
    ("level", "count"), [(0, 1), (3, 0), (1, 3), (3, 2000), (6, 500), (10, 40), (11, 40), (14, 40)]
)
def test_against_the_reference(device, strided, level, count):
    cells = torch.randint(2**level, (count, 3))
    cells[:1], cells[1:2] = 2**level - 1, 0
    levels = reference.levels_of_points(torch.cat([cells, (cells[::2] + 1) % 2**level]), level)
    dual, dual_pyramid, trinkets, parents = corners(strided(torch.cat(levels).to(device)), reference.pyramid(levels))
    expected_trinkets, expected_parents = reference.trinkets(levels)
    assert torch.equal(dual.cpu(), torch.cat(reference.dual(levels)).short())
    assert torch.equal(dual_pyramid, reference.pyramid(reference.dual(levels)))
    assert torch.equal(trinkets.cpu(), expected_trinkets.int())
    assert torch.equal(parents.cpu(), expected_parents.int())


def test_a_large_surface(device, spc_of, shell):
    tree = spc_of([shell(8, 100_000)], 8, device)
    dual, dual_pyramid, trinkets, parents = corners(tree.point_hierarchies, tree.pyramids[0])
    first = tree.pyramids[0, 1, 8]
    leaves, leaf_corners = tree.point_hierarchies[first:], spc.unbatched_get_level_points(dual, dual_pyramid, 8)
    assert torch.equal(spc.points_to_morton(leaf_corners), spc.points_to_morton(spc.points_to_corners(leaves)).unique())
    assert torch.equal(leaf_corners[trinkets[first:]], spc.points_to_corners(leaves))
    assert torch.equal(tree.point_hierarchies[parents[1:]], tree.point_hierarchies[1:] >> 1)


def test_two_cells(device, spc_of):
    tree = spc_of([torch.tensor([[0, 0, 0], [0, 0, 1]])], 1, device)
    dual, dual_pyramid, trinkets, parents = corners(tree.point_hierarchies, tree.pyramids[0])
    assert {each.device.type for each in (dual, trinkets, parents)} == {device.type}
    assert dual_pyramid.tolist() == [[8, 12, 0], [0, 8, 20]]
    assert parents.tolist() == [-1, 0, 0]
    assert trinkets[-1].tolist() == [1, 8, 3, 9, 5, 10, 7, 11]


def test_depth_fifteen_overflows(device, spc_of):
    tree = spc_of([torch.tensor([[0, 0, 0]])], 15, device)
    with pytest.raises(ValueError, match="int16"):
        spc.unbatched_make_dual(tree.point_hierarchies, tree.pyramids[0])
