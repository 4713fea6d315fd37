"""Cells, Morton codes and the bits of a byte."""

from __future__ import annotations

import torch
from torch import Tensor

from ._checks import INTEGERS, as_cells, checked_level, read_pyramid, require_hierarchy, require_triples
from ._runtime.checks import FLOATING, require_dtype, require_tensor
from ._runtime.native import native
from ._runtime.ops import op


@op("points_to_morton(Tensor points) -> Tensor", native.points_to_morton)
def _points_to_morton(points: Tensor) -> Tensor:
    return points.new_empty(points.shape[0], dtype=torch.int64)


@op("morton_to_points(Tensor morton) -> Tensor", native.morton_to_points)
def _morton_to_points(morton: Tensor) -> Tensor:
    return morton.new_empty((morton.shape[0], 3), dtype=torch.int16)


def quantize_points(x: Tensor, level: int) -> Tensor:
    """The int16 cells of `level` that hold positions in [-1, 1]. Others go to the nearest cell, and NaN to 0."""
    require_dtype(x, "x", FLOATING + INTEGERS)
    size = 2 ** checked_level(level)
    x = x.detach() if x.dtype == torch.float64 else x.detach().float()
    return ((x + 1) * (size / 2)).nan_to_num_(0).clamp_(0, size - 1).to(torch.int16)


def points_to_morton(points: Tensor) -> Tensor:
    """The int64 Morton codes ``[...]`` of cells ``[..., 3]``, from the low 15 bits of each coordinate."""
    require_triples(points, "points", INTEGERS)
    return _points_to_morton(as_cells(points).reshape(-1, 3)).view(points.shape[:-1])


def morton_to_points(morton: Tensor) -> Tensor:
    """The int16 cells ``[..., 3]`` of Morton codes ``[...]``."""
    require_dtype(morton, "morton", INTEGERS)
    return _morton_to_points(morton.long().reshape(-1)).view(*morton.shape, 3)


def _corner_offsets(device: torch.device) -> Tensor:
    """int16 ``[8, 3]``, made on the device, since a copy from the host would wait."""
    corners = torch.arange(8, dtype=torch.int16, device=device)
    return corners[:, None] >> torch.arange(2, -1, -1, dtype=torch.int16, device=device) & 1


def points_to_corners(points: Tensor) -> Tensor:
    """The corners ``[..., 8, 3]`` of cells ``[..., 3]``. Corner ``j`` is at ``(j >> 2, j >> 1 & 1, j & 1)``."""
    require_triples(points, "points", INTEGERS)
    return as_cells(points).unsqueeze(-2) + _corner_offsets(points.device)


def unbatched_get_level_points(point_hierarchy: Tensor, pyramid: Tensor, level: int) -> Tensor:
    """A view ``[n, 3]`` of one level's rows of a hierarchy ``[nodes, 3]``, or of its dual."""
    levels = read_pyramid(pyramid, dual=True)
    require_hierarchy(point_hierarchy, levels.num_nodes)
    level = checked_level(level, levels.depth)
    return point_hierarchy[levels.starts[level] : levels.starts[level + 1]]


def _places(device: torch.device) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=device)


def uint8_to_bits(uint8_t: Tensor) -> Tensor:
    """The bits of each byte as bool ``[..., 8]``, lowest first."""
    require_dtype(uint8_t, "uint8_t", (torch.uint8,))
    return (uint8_t.unsqueeze(-1) >> _places(uint8_t.device) & 1).bool()


def bits_to_uint8(bool_t: Tensor) -> Tensor:
    """The bytes of bits ``[..., 8]``, lowest first, which are 0 and 1 in any dtype."""
    require_tensor(bool_t, "bool_t")
    if bool_t.dim() == 0 or bool_t.shape[-1] != 8:
        raise ValueError(f"bool_t has shape {list(bool_t.shape)}, expected [..., 8]")
    return (bool_t.bool().to(torch.uint8) << _places(bool_t.device)).sum(-1, dtype=torch.uint8)


def uint8_bits_sum(uint8_t: Tensor) -> Tensor:
    """The number of set bits in each of the bytes ``[...]``, as int64 ``[...]``."""
    return uint8_to_bits(uint8_t).sum(-1)
