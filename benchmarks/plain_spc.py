"""Octree operations as one would write them in plain PyTorch, a level at a time: the baselines of bench_spc.py."""

from __future__ import annotations

from itertools import pairwise, product

import torch
from torch import Tensor

SPREAD = ((16, 0x0000FF0000FF), (8, 0x00F00F00F00F), (4, 0x0C30C30C30C3), (2, 0x249249249249))


def _corners(like: Tensor) -> Tensor:
    return torch.tensor(list(product((0, 1), repeat=3))).to(like)


def _bits(octree: Tensor) -> Tensor:
    return octree[:, None] >> torch.arange(8, dtype=torch.uint8, device=octree.device) & 1


def _morton(cells: Tensor) -> Tensor:
    bits = cells.long()
    for shift, mask in SPREAD:
        bits = (bits | bits << shift) & mask
    return bits[..., 0] << 2 | bits[..., 1] << 1 | bits[..., 2]


def build(cells: Tensor, level: int) -> Tensor:
    codes, levels = _morton(cells).unique(), []
    for _ in range(level):
        parents, parent_of = (codes >> 3).unique_consecutive(return_inverse=True)
        levels.append(torch.zeros_like(parents).index_add_(0, parent_of, 1 << (codes & 7)))
        codes = parents
    return torch.cat(levels[::-1]).to(torch.uint8)


def decode(octree: Tensor, level: int) -> tuple[Tensor, Tensor]:
    """The point hierarchy and exsum."""
    bits, levels, first = _bits(octree), [octree.new_zeros((1, 3), dtype=torch.int16)], 0
    corners = _corners(levels[0])
    for _ in range(level):
        parent, child = bits[first : first + len(levels[-1])].nonzero().unbind(1)
        first += len(levels[-1])
        levels.append(2 * levels[-1][parent] + corners[child])
    return torch.cat(levels), bits.sum(1).cumsum(0, dtype=torch.int32)


def _children(octree: Tensor) -> Tensor:
    """[bytes, 8] point indices, or -1."""
    bits = _bits(octree)
    return torch.where(bits > 0, bits.flatten().cumsum(0).view(-1, 8), -1)


def query(octree: Tensor, positions: Tensor, level: int) -> Tensor:
    children, codes = _children(octree), _morton(((positions + 1) * 2 ** (level - 1)).floor())
    node = torch.where(((positions >= -1) & (positions < 1)).all(1), 0, -1)
    for above in reversed(range(level)):
        node = torch.where(node < 0, -1, children[node, codes >> 3 * above & 7])
    return node


def trinkets(points: Tensor, pyramid: Tensor) -> Tensor:
    corners = _corners(points)
    levels = (points[first:end, None] + corners for first, end in pairwise(pyramid[1].tolist()))
    return torch.cat([_morton(each).unique(return_inverse=True)[1] for each in levels]).int()


def interpolate(feats: Tensor, coords: Tensor, pidx: Tensor, points: Tensor, trinkets: Tensor, level: int) -> Tensor:
    """For one position a row, every one of which lies in a cell."""
    t = (coords + 1) * 2 ** (level - 1) - points[pidx, None]
    weights = torch.where(_corners(points) == 1, t, 1 - t).prod(2)
    return weights[:, None] @ feats.index_select(0, trinkets[pidx].flatten()).view(len(pidx), 8, -1)


def mesh(faces: Tensor, level: int) -> tuple[Tensor, Tensor]:
    """The octree and each leaf's lowest face. It leaves out the weights."""
    edges, walls = faces.roll(-1, 1) - faces, torch.eye(3).to(faces).expand_as(faces)
    across = torch.linalg.cross(edges[:, :, None], walls[:, None]).flatten(1, 2)
    axes = torch.cat([walls, across, torch.linalg.cross(edges[:, :1], edges[:, 1:2])], 1)
    (low, high), reach = (axes @ faces.mT).aminmax(dim=2, keepdim=True), axes.abs().sum(2, keepdim=True)
    face = torch.arange(len(faces), device=faces.device)
    cells, corners = face.new_zeros((len(face), 3)), _corners(face)
    for half in (0.5**below for below in range(1, level + 1)):
        cells = 2 * cells[:, None] + corners
        centres, radius = axes[face] @ ((2 * cells + 1).to(faces) * half - 1).mT, reach[face] * half
        pair, child = ((low[face] <= centres + radius) & (high[face] >= centres - radius)).all(1).nonzero().unbind(1)
        face, cells = face[pair], cells[pair, child]
    leaves, leaf_of = _morton(cells).unique(return_inverse=True)
    return build(cells, level), leaves.scatter_reduce(0, leaf_of, face, "amin", include_self=False)


def raytrace(octree: Tensor, points: Tensor, origin: Tensor, direction: Tensor, level: int) -> tuple[Tensor, ...]:
    """For rays from outside the cube that lie in no wall."""
    children, ray = _children(octree), torch.arange(len(origin), device=origin.device)
    node, order = torch.zeros_like(ray), torch.arange(8, device=ray.device)
    backwards = _morton(direction < 0)
    for side in (0.5**above for above in range(level)):
        node = children[node[:, None], order ^ backwards[ray, None]]
        pair, child = (node >= 0).nonzero().unbind(1)
        ray, node = ray[pair], node[pair, child]
        low, step = points[node].to(origin) * side - 1 - origin[ray], direction[ray]
        first, second = low / step, (low + side) / step
        entry, leave = first.minimum(second).amax(1), first.maximum(second).amin(1)
        hit = ((entry > 0) & (entry <= leave)).nonzero()[:, 0]
        ray, node, entry = ray[hit], node[hit], entry[hit]
    return ray.int(), node.int(), entry[:, None]


def integrate(feats: Tensor, tau: Tensor, boundaries: Tensor) -> tuple[Tensor, Tensor]:
    """One running sum serves all the packs, in float64 so that the later ones keep some digits."""
    pack, starts = boundaries.cumsum(0) - 1, boundaries.nonzero()[:, 0]
    before = tau[:, 0].double().cumsum(0) - tau[:, 0]
    weights = torch.exp(before[starts].index_select(0, pack) - before).to(tau.dtype)[:, None] * -torch.expm1(-tau)
    return feats.new_zeros((len(starts), feats.shape[1])).index_add_(0, pack, weights * feats), weights


def conv3d(feats: Tensor, weight: Tensor, cells: Tensor, kernel_vectors: Tensor) -> Tensor:
    """A search, a gather, a product and an index_add_ for each tap."""
    codes, out = _morton(cells), feats.new_zeros((len(feats), weight.shape[2]))
    for vector, matrix in zip(kernel_vectors, weight, strict=True):
        wanted = _morton(cells + vector)
        found = torch.searchsorted(codes, wanted).clamp(max=len(codes) - 1)
        rows = (codes[found] == wanted).nonzero()[:, 0]
        out.index_add_(0, rows, feats.index_select(0, found[rows]) @ matrix)
    return out
