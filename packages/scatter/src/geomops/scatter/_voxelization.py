"""From points to voxels, with mmcv's and mmdetection3d's names and arguments."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from . import _ops
from ._runtime.checks import FLOATING, require_dtype, require_integer


def checked_numbers(values: Sequence[float], name: str, count: int) -> list[float]:
    if not hasattr(values, "__len__") or len(values) != count:
        raise ValueError(f"{name} is {values}, expected {count} numbers")
    return [float(value) for value in values]


def voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int = 35,
    max_voxels: int = 20000,
    deterministic: bool = True,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Finds the grid cell of each point. Points outside the grid, or not finite, are dropped.

    Args:
        points: ``[N, F]``, floating, starting with x, y and z.
        voxel_size: ``(x, y, z)``.
        coors_range: the three lower bounds, then the three upper.
        max_points: how many points a voxel stores, or -1.
        max_voxels: how many voxels exist, or -1.
        deterministic: has no effect, since the result always repeats.

    Returns:
        If either limit is -1, the int32 ``[N, 3]`` cells as ``(z, y, x)``, all -1 for a dropped point. Otherwise
        the voxels in order of their first points: ``[M, max_points, F]`` points in input order and then zeros,
        int32 ``[M, 3]`` cells, and the int32 ``[M]`` number of points stored. No result is differentiable.

    Example:
        >>> import torch
        >>> from geomops.scatter import voxelization
        >>> points = torch.tensor([[2.5, 0.5, 1.5], [9, 0, 0]])
        >>> voxelization(points, [1, 1, 1], [0, 0, 0, 4, 4, 4], max_points=-1).tolist()
        [[1, 0, 2], [-1, -1, -1]]
    """
    require_dtype(points, "points", FLOATING)
    if points.dim() != 2 or points.shape[1] < 3:
        raise ValueError(f"points has shape {list(points.shape)}, expected [N, F] with F >= 3")
    grid = checked_numbers(voxel_size, "voxel_size", 3), checked_numbers(coors_range, "coors_range", 6)
    require_integer(max_points, "max_points")
    require_integer(max_voxels, "max_voxels")
    if max_points == -1 or max_voxels == -1:
        return _ops.find_cells(points, *grid)
    return _ops.fill_voxels(points, *grid, max_points, max_voxels)
