"""Each op in plain PyTorch and Python, to read and to test against. They are slow, and check nothing.

An octree is described by its *levels*: a list that has each level's int64 cells ``[n, 3]``, in Morton order.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

_CORNERS = torch.tensor(list(itertools.product((0, 1), repeat=3)))


def points_to_morton(points: Tensor) -> Tensor:
    """Of the low 16 bits of each coordinate."""
    bits = torch.arange(16, device=points.device)
    axes = torch.tensor([[2], [1], [0]], device=points.device)
    return ((points.long()[..., None] >> bits & 1) << 3 * bits + axes).sum((-1, -2))


def _distinct(cells: Tensor) -> Tensor:
    cells = cells.long().unique(dim=0) if len(cells) else cells.long()
    return cells[points_to_morton(cells).argsort()]


def _corners(cells: Tensor) -> Tensor:
    return cells[..., None, :] + _CORNERS.to(cells.device)


def _find(cells: Tensor, wanted: Tensor) -> Tensor:
    """The row of `cells` that equals each of `wanted` ``[..., 3]``, or -1."""
    rows = {tuple(cell): row for row, cell in enumerate(cells.tolist())}
    found = [rows.get(tuple(cell), -1) for cell in wanted.reshape(-1, 3).tolist()]
    return torch.tensor(found, dtype=torch.int64, device=wanted.device).view(wanted.shape[:-1])


def levels_of_points(points: Tensor, level: int) -> list[Tensor]:
    """The octree whose leaves are `points`."""
    root = torch.zeros((1, 3), dtype=torch.int64, device=points.device)
    return [root] + [_distinct(points.long() >> level - each) for each in range(1, level + 1)]


def levels_of_octree(octree: Tensor, depth: int) -> list[Tensor]:
    """The octree that some bytes describe."""
    levels = [torch.zeros((1, 3), dtype=torch.int64, device=octree.device)]
    for _ in range(depth):
        mine, octree = octree[: len(levels[-1])], octree[len(levels[-1]) :]
        levels.append(_corners(2 * levels[-1])[mine[:, None] >> torch.arange(8, device=mine.device) & 1 == 1])
    return levels


def octree(levels: Sequence[Tensor]) -> Tensor:
    bits = [_find(children, _corners(2 * parents)) >= 0 for parents, children in itertools.pairwise(levels)]
    rows = torch.cat([levels[0].new_zeros((0, 8)), *bits])
    return (rows << torch.arange(8, device=rows.device)).sum(1).to(torch.uint8)


def exsum(octree: Tensor) -> Tensor:
    return (octree[:, None] >> torch.arange(8, device=octree.device) & 1).sum(1).cumsum(0).int()


def pyramid(levels: Sequence[Tensor]) -> Tensor:
    sizes = [len(cells) for cells in levels]
    return torch.tensor([[*sizes, 0], [0, *itertools.accumulate(sizes)]], dtype=torch.int32)


def query(levels: Sequence[Tensor], coords: Tensor, level: int) -> Tensor:
    """The point indices ``[n, level + 1]`` of the nodes that hold cells or positions, on every level."""
    if coords.is_floating_point():
        coords = (2**level * (coords + 1) / 2).floor().nan_to_num(-1).clamp(-1, 2**level)
    starts, columns = pyramid(levels)[1].tolist(), []
    for each in range(level + 1):
        rows = _find(levels[each], coords.long() >> level - each)
        columns.append(torch.where(rows < 0, -1, rows + starts[each]))
    return torch.stack(columns, 1)


def dual(levels: Sequence[Tensor]) -> list[Tensor]:
    return [_distinct(_corners(cells).flatten(0, 1)) for cells in levels]


def trinkets(levels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each node's corners in its level of the dual, and its parent's point index."""
    corners = [_find(corners, _corners(cells)) for cells, corners in zip(levels, dual(levels), strict=True)]
    starts = pyramid(levels)[1].tolist()
    parents = [_find(levels[i], cells >> 1) + starts[i] for i, cells in enumerate(levels[1:])]
    return torch.cat(corners), torch.cat([levels[0].new_full((1,), -1), *parents])


def trilinear_coeffs(coords: Tensor, points: Tensor, level: int) -> Tensor:
    t = (2**level * (coords / 2 + 0.5) - points)[..., None, :]
    return torch.where(_CORNERS.to(coords.device) == 1, t, 1 - t).prod(-1)


def interpolate_trilinear(
    coords: Tensor, pidx: Tensor, point_hierarchy: Tensor, trinkets: Tensor, feats: Tensor, level: int
) -> Tensor:
    hit = pidx >= 0
    weights = trilinear_coeffs(coords[hit], point_hierarchy[pidx[hit], None], level)
    out = feats.new_zeros((*coords.shape[:2], feats.shape[1]))
    return out.index_put((hit,), weights.to(feats.dtype) @ feats[trinkets[pidx[hit]].long()])


def neighbours(inputs: Tensor, outputs: Tensor, kernel_vectors: Tensor, jump: int, transposed: bool = False) -> Tensor:
    """``[K, outputs]``: the row of the cells `inputs` that lies under each tap of the cells `outputs`, or -1."""
    vectors = kernel_vectors.long()[:, None]
    if not transposed:
        return _find(inputs, 2**jump * outputs + vectors)
    exact = ((outputs - vectors) % 2**jump == 0).all(-1)
    return torch.where(exact, _find(inputs, (outputs - vectors) // 2**jump), -1)


def convolve(input: Tensor, weight: Tensor, neighbours: Tensor, bias: Tensor | None = None) -> Tensor:
    padded = torch.cat([input, input.new_zeros((1, input.shape[1]))])
    out = torch.einsum("kni,kio->no", padded[neighbours], weight)
    return out if bias is None else out + bias
