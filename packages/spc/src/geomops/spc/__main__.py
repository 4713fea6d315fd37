"""``python -m geomops.spc`` describes this build and checks it."""

import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from . import Spc, conv3d, cumsum, reference, unbatched_points_to_octree, unbatched_query, unbatched_raytrace
from ._runtime.selfcheck import Case, main

LEVEL = 3
VECTORS = torch.cartesian_prod(*[torch.tensor([-1, 0, 1], dtype=torch.int16)] * 3)
ORIGINS = torch.tensor([0.1, -0.2, 3.0]).expand(64, 3)


def _tree(cells: Tensor) -> Spc:
    octree = unbatched_points_to_octree(cells, LEVEL)
    return Spc(octree, torch.tensor([len(octree)], dtype=torch.int32))


def _query(cells: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    tree = _tree(cells)
    return tree.octrees, unbatched_query(tree.octrees, tree.exsum, queries, LEVEL, with_parents=True)


def _plain_query(cells: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    levels = reference.levels_of_points(cells, LEVEL)
    return reference.octree(levels), reference.query(levels, queries, LEVEL)


def _convolve(cells: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    tree = _tree(cells)
    vectors = VECTORS.to(cells.device)
    return conv3d(tree.octrees, tree.point_hierarchies, LEVEL, tree.pyramids, tree.exsum, input, weight, vectors)[0]


def _plain_convolve(cells: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    leaves = reference.levels_of_points(cells, LEVEL)[LEVEL]
    return reference.convolve(input, weight, reference.neighbours(leaves, leaves, VECTORS, 0))


def _rays(device: torch.device) -> tuple[Tensor, Tensor]:
    targets = torch.arange(ORIGINS.numel()).view(-1, 3).square().sin()
    return ORIGINS.to(device), (targets - ORIGINS).to(device)


def _trace(cells: Tensor) -> tuple[Tensor, ...]:
    tree = _tree(cells)
    structure = tree.octrees, tree.point_hierarchies, tree.pyramids[0], tree.exsum
    return unbatched_raytrace(*structure, *_rays(cells.device), LEVEL, with_exit=True)


def _plain_trace(cells: Tensor) -> tuple[Tensor, ...]:
    levels = reference.levels_of_points(cells, LEVEL)
    return reference.unbatched_raytrace(torch.cat(levels), reference.pyramid(levels), *_rays(cells.device), LEVEL)


def cases() -> Iterator[Case]:
    cells = (torch.rand([2**LEVEL] * 3) < 0.3).nonzero().short()
    yield Case("building and queries", _query, _plain_query, [cells, torch.randint(2**LEVEL, (500, 3)).short()])
    for width in (16, 64, 128):
        inputs = [cells, torch.randn(len(cells), width), torch.randn(len(VECTORS), width, width)]
        yield Case(f"a convolution of {width} channels", _convolve, _plain_convolve, inputs)
    yield Case("ray tracing", _trace, _plain_trace, [cells])
    yield Case("cumsum", cumsum, reference.cumsum, [torch.randn(500, 4), torch.arange(500) % 23 == 0])


if __name__ == "__main__":
    sys.exit(main("spc", cases))
