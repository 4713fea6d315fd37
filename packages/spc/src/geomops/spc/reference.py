"""Each op in plain PyTorch and Python, to read and to test against. They are slow, and check nothing.

An octree is described by its *levels*: a list that has each level's int64 cells ``[n, 3]``, in Morton order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

__all__ = [
    "convolve",
    "cumprod",
    "cumsum",
    "diff",
    "dual",
    "exponential_integration",
    "exsum",
    "interpolate_trilinear",
    "levels_of_octree",
    "levels_of_points",
    "nearest_weights",
    "neighbours",
    "octree",
    "points_to_morton",
    "prod_reduce",
    "pyramid",
    "query",
    "sum_reduce",
    "triangles_meet_cells",
    "trilinear_coeffs",
    "trinkets",
    "unbatched_raytrace",
]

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
    """The ``[bytes]`` that describe some levels."""
    bits = [_find(children, _corners(2 * parents)) >= 0 for parents, children in itertools.pairwise(levels)]
    rows = torch.cat([levels[0].new_zeros((0, 8)), *bits])
    return (rows << torch.arange(8, device=rows.device)).sum(1).to(torch.uint8)


def exsum(octree: Tensor) -> Tensor:
    """The inclusive running count of set bits, ``[bytes]``."""
    return (octree[:, None] >> torch.arange(8, device=octree.device) & 1).sum(1).cumsum(0).int()


def pyramid(levels: Sequence[Tensor]) -> Tensor:
    """``[2, L + 2]``: the levels' sizes, over their first point indices."""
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
    """Each level's distinct corners ``[m, 3]``."""
    return [_distinct(_corners(cells).flatten(0, 1)) for cells in levels]


def trinkets(levels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each node's corners in its level of the dual, and its parent's point index."""
    corners = [_find(corners, _corners(cells)) for cells, corners in zip(levels, dual(levels), strict=True)]
    starts = pyramid(levels)[1].tolist()
    parents = [_find(levels[i], cells >> 1) + starts[i] for i, cells in enumerate(levels[1:])]
    return torch.cat(corners), torch.cat([levels[0].new_full((1,), -1), *parents])


def trilinear_coeffs(coords: Tensor, points: Tensor, level: int) -> Tensor:
    """The weights ``[..., 8]`` of the corners of cells `points`."""
    t = (2**level * (coords / 2 + 0.5) - points)[..., None, :]
    x, y, z = torch.where(_CORNERS.to(coords.device) == 1, t, 1 - t).unbind(-1)
    return x * y * z


def interpolate_trilinear(
    coords: Tensor, pidx: Tensor, point_hierarchy: Tensor, trinkets: Tensor, feats: Tensor, level: int
) -> Tensor:
    """Corner features at positions ``[n, S, 3]``, giving ``[n, S, C]``."""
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
    """``[N, Cout]``, from `input` ``[n, Cin]``, `weight` ``[K, Cin, Cout]`` and a table ``[K, N]``."""
    padded = torch.cat([input, input.new_zeros((1, input.shape[1]))])
    out = torch.einsum("kni,kio->no", padded[neighbours], weight)
    return out if bias is None else out + bias


def unbatched_raytrace(
    point_hierarchy: Tensor, pyramid: Tensor, origin: Tensor, direction: Tensor, level: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Tests every ray against every node of `level`, in float64. The depths are entries and exits."""
    first, end = pyramid[1, level : level + 2].tolist()
    cells, side = point_hierarchy[first:end].long(), 2.0 ** (1 - level)
    origin, direction = origin.double(), direction.double()
    low, start, step = cells.double() * side - 1, origin[:, None], direction[:, None]
    times = torch.stack([(low - start) / step, (low + side - start) / step])
    still = torch.where((low <= start) & (start <= low + side), -math.inf, math.inf)
    enter = torch.where(step == 0, still, times.amin(0)).amax(2)
    leave = torch.where(step == 0, -still, times.amax(0)).amin(2)
    ray, node = ((enter > 0) & (enter <= leave) & enter.isfinite()).nonzero().unbind(1)

    order = torch.arange(len(ray), device=ray.device)
    for above in range(level):  # a stable sort for each ancestor, the root last
        child = cells[node] >> above
        upper, nearest = child & 1, origin[ray] > ((child | 1).double() * 2**above * side - 1)
        rank = 8 * (upper != nearest).sum(1) + 4 * upper[:, 0] + 2 * upper[:, 1] + upper[:, 2]
        order = order[rank[order].argsort(stable=True)]
    order = order[ray[order].argsort(stable=True)]
    ray, node = ray[order], node[order]
    return ray.int(), (first + node).int(), torch.stack([enter[ray, node], leave[ray, node]], 1)


def triangles_meet_cells(face_vertices: Tensor, cells: Tensor, level: int) -> Tensor:
    """Bool ``[F, n]``: whether none of 13 axes separates a triangle from a cell's closed box, in float64."""
    vertices, half = face_vertices.double(), 2.0**-level
    edges, walls = vertices.roll(-1, 1) - vertices, torch.eye(3).to(vertices).expand_as(vertices)
    across = torch.linalg.cross(edges[:, :, None], walls[:, None]).flatten(1, 2)
    axes = torch.cat([walls, across, torch.linalg.cross(edges[:, :1], edges[:, 1:2])], 1)
    spans, centres = axes @ vertices.mT, axes @ ((2 * cells.double() + 1) * half - 1).T
    radius = half * axes.abs().sum(2, keepdim=True)
    return ((spans.amin(2, True) <= centres + radius) & (spans.amax(2, True) >= centres - radius)).all(1)


def nearest_weights(face_vertices: Tensor, points: Tensor) -> Tensor:
    """``[n, 3]``: the barycentric weights of the point of triangle i that is nearest to point i, in float64."""
    vertices = face_vertices.double() - points.double()[:, None]
    edges, corners = vertices.roll(-1, 1) - vertices, torch.eye(3).to(vertices)
    along = (-(vertices * edges).sum(2) / edges.square().sum(2)).nan_to_num().clamp(0, 1)[..., None]
    on_edges = (1 - along) * corners + along * corners.roll(-1, 0)
    on_edge = on_edges.take_along_dim((on_edges @ vertices).norm(dim=2, keepdim=True).argmin(1, True), 1)[:, 0]
    normal = torch.linalg.cross(edges[:, :1], edges[:, 1:2])
    areas = (torch.linalg.cross(vertices.roll(-1, 1), edges.roll(-1, 1)) * normal).sum(2)
    return torch.where((areas > 0).all(1, True), areas / areas.sum(1, keepdim=True), on_edge)


def _each_pack(call: Callable[[Tensor], Tensor], feats: Tensor, boundaries: Tensor) -> Tensor:
    packs = feats.tensor_split(boundaries.nonzero()[1:, 0].tolist())
    return torch.cat([call(pack) for pack in packs]) if len(feats) else feats.clone()


def diff(feats: Tensor, boundaries: Tensor) -> Tensor:
    """The next row of ``[n, C]`` minus this one, and 0 in a pack's last."""
    return _each_pack(lambda pack: torch.cat([pack.diff(dim=0), torch.zeros_like(pack[:1])]), feats, boundaries)


def sum_reduce(feats: Tensor, boundaries: Tensor) -> Tensor:
    """Each pack's sum, ``[packs, C]``."""
    return _each_pack(lambda pack: pack.sum(0, keepdim=True), feats, boundaries)


def prod_reduce(feats: Tensor, boundaries: Tensor) -> Tensor:
    """Each pack's product, ``[packs, C]``."""
    return _each_pack(lambda pack: pack.prod(0, keepdim=True), feats, boundaries)


def _scan(feats: Tensor, boundaries: Tensor, product: bool, exclusive: bool, reverse: bool) -> Tensor:
    def scan(pack: Tensor) -> Tensor:
        pack = pack.flip(0) if reverse else pack
        pack = torch.cat([torch.full_like(pack[:1], int(product)), pack[:-1]]) if exclusive else pack
        pack = pack.cumprod(0) if product else pack.cumsum(0)
        return pack.flip(0) if reverse else pack

    return _each_pack(scan, feats, boundaries)


def cumsum(feats: Tensor, boundaries: Tensor, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running sums within each pack of ``[n, C]``."""
    return _scan(feats, boundaries, False, exclusive, reverse)


def cumprod(feats: Tensor, boundaries: Tensor, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running products within each pack of ``[n, C]``."""
    return _scan(feats, boundaries, True, exclusive, reverse)


def exponential_integration(
    feats: Tensor, tau: Tensor, boundaries: Tensor, exclusive: bool = True
) -> tuple[Tensor, Tensor]:
    """Each pack's weighted sum ``[packs, C]``, and the weights ``[n, 1]``."""
    weights = torch.exp(-cumsum(tau, boundaries, exclusive)) * (1 - torch.exp(-tau))
    return sum_reduce(weights * feats, boundaries), weights
