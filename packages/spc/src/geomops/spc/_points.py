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
    """Finds the cell that holds each position.

    Args:
        x: ``[..., 3]``, positions in ``[-1, 1]``. Others go to the nearest cell, and NaN goes to 0.
        level: the level, which has ``2**level`` cells along each axis.

    Returns:
        int16 ``[..., 3]``.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> spc.quantize_points(torch.tensor([[-1.0, 0.0, 0.9]]), level=2).tolist()
        [[0, 2, 3]]
    """
    require_dtype(x, "x", FLOATING + INTEGERS)
    size = 2 ** checked_level(level)
    x = x.detach() if x.dtype == torch.float64 else x.detach().float()
    return ((x + 1) * (size / 2)).nan_to_num_(0).clamp_(0, size - 1).to(torch.int16)


def points_to_morton(points: Tensor) -> Tensor:
    """Interleaves the bits of x, y and z into a Morton code, which is the order of the nodes within a level.

    Args:
        points: integer ``[..., 3]``, cells. The low 15 bits of each coordinate count.

    Returns:
        int64 ``[...]``.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> spc.points_to_morton(torch.tensor([[0, 0, 1], [1, 0, 0], [0, 0, 2]])).tolist()
        [1, 4, 8]
    """
    require_triples(points, "points", INTEGERS)
    return _points_to_morton(as_cells(points).reshape(-1, 3)).view(points.shape[:-1])


def morton_to_points(morton: Tensor) -> Tensor:
    """The inverse of `points_to_morton`.

    Args:
        morton: integer ``[...]``, Morton codes.

    Returns:
        The cells, int16 ``[..., 3]``.
    """
    require_dtype(morton, "morton", INTEGERS)
    return _morton_to_points(morton.long().reshape(-1)).view(*morton.shape, 3)


def _corner_offsets(device: torch.device) -> Tensor:
    """int16 ``[8, 3]``, made on the device, since a copy from the host would wait."""
    corners = torch.arange(8, dtype=torch.int16, device=device)
    return corners[:, None] >> torch.arange(2, -1, -1, dtype=torch.int16, device=device) & 1


def points_to_corners(points: Tensor) -> Tensor:
    """Lists the eight corners of each cell.

    Args:
        points: integer ``[..., 3]``, cells.

    Returns:
        int16 ``[..., 8, 3]``. Corner ``j`` is the cell plus ``(j >> 2, j >> 1 & 1, j & 1)``.
    """
    require_triples(points, "points", INTEGERS)
    return as_cells(points).unsqueeze(-2) + _corner_offsets(points.device)


def unbatched_get_level_points(point_hierarchy: Tensor, pyramid: Tensor, level: int) -> Tensor:
    """Picks the cells of one level out of a point hierarchy, or the corners out of a dual.

    Args:
        point_hierarchy: int16 ``[nodes, 3]``, the cells of one octree.
        pyramid: int32 ``[2, L + 2]``, on the CPU.
        level: the level.

    Returns:
        A view ``[n, 3]`` of that level's rows.
    """
    levels = read_pyramid(pyramid, dual=True)
    require_hierarchy(point_hierarchy, levels.num_nodes)
    level = checked_level(level, levels.depth)
    return point_hierarchy[levels.starts[level] : levels.starts[level + 1]]


def _places(device: torch.device) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=device)


def uint8_to_bits(uint8_t: Tensor) -> Tensor:
    """Unpacks bytes into bits.

    Args:
        uint8_t: uint8 ``[...]``.

    Returns:
        bool ``[..., 8]``, with the lowest bit first.
    """
    require_dtype(uint8_t, "uint8_t", (torch.uint8,))
    return (uint8_t.unsqueeze(-1) >> _places(uint8_t.device) & 1).bool()


def bits_to_uint8(bool_t: Tensor) -> Tensor:
    """Packs bits into bytes.

    Args:
        bool_t: ``[..., 8]``, 0 and 1 in any dtype, with the lowest bit first.

    Returns:
        uint8 ``[...]``.
    """
    require_tensor(bool_t, "bool_t")
    if bool_t.dim() == 0 or bool_t.shape[-1] != 8:
        raise ValueError(f"bool_t has shape {list(bool_t.shape)}, expected [..., 8]")
    return (bool_t.bool().to(torch.uint8) << _places(bool_t.device)).sum(-1, dtype=torch.uint8)


def uint8_bits_sum(uint8_t: Tensor) -> Tensor:
    """Counts the set bits of each byte, which are a node's children.

    Args:
        uint8_t: uint8 ``[...]``.

    Returns:
        int64 ``[...]``.
    """
    return uint8_to_bits(uint8_t).sum(-1)
