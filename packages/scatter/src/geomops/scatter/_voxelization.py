"""From points to voxels, with mmcv's and mmdetection3d's names and arguments."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from . import _ops
from ._runtime import FLOATING, require_dtype, require_integer


def _numbers(values: Sequence[float], name: str, count: int) -> list[float]:
    if not hasattr(values, "__len__") or len(values) != count:
        raise ValueError(f"{name} is {values}, expected {count} numbers")
    return [float(value) for value in values]


def _float32(values: Sequence[float], name: str, count: int) -> Tensor:
    return torch.tensor(_numbers(values, name, count), dtype=torch.float32, device="cpu")


def _extent(point_cloud_range: Sequence[float]) -> Tensor:
    bounds = _float32(point_cloud_range, "point_cloud_range", 6)
    return bounds[3:] - bounds[:3]


def _grid_size(voxel_size: Sequence[float], point_cloud_range: Sequence[float]) -> Tensor:
    return (_extent(point_cloud_range) / _float32(voxel_size, "voxel_size", 3)).round().long()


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
    """
    require_dtype(points, "points", FLOATING)
    if points.dim() != 2 or points.shape[1] < 3:
        raise ValueError(f"points has shape {list(points.shape)}, expected [N, F] with F >= 3")
    grid = _numbers(voxel_size, "voxel_size", 3), _numbers(coors_range, "coors_range", 6)
    require_integer(max_points, "max_points")
    require_integer(max_voxels, "max_voxels")
    if max_points == -1 or max_voxels == -1:
        return _ops.find_cells(points, *grid)
    return _ops.fill_voxels(points, *grid, max_points, max_voxels)


class Voxelization(nn.Module):
    """`voxelization` as a layer. `max_voxels` is one number, or a pair for training and for evaluation.

    Attributes:
        grid_size: the int64 number of cells along x, y and z, on the CPU.
        pcd_shape: ``[1, cells along y, cells along x]``.
    """

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int | Sequence[int] = 20000,
        deterministic: bool = True,
    ) -> None:
        super().__init__()
        self.voxel_size = voxel_size
        self.point_cloud_range = point_cloud_range
        self.max_num_points = max_num_points
        self.max_voxels = tuple(max_voxels) if isinstance(max_voxels, Sequence) else (max_voxels, max_voxels)
        if len(self.max_voxels) != 2:
            raise ValueError(f"max_voxels is {max_voxels}, expected one number, or a pair for training and evaluation")
        self.deterministic = deterministic
        self.grid_size = _grid_size(voxel_size, point_cloud_range)
        self.pcd_shape = [1, int(self.grid_size[1]), int(self.grid_size[0])]

    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        """The result of `voxelization` for ``[N, F]`` points."""
        max_voxels = self.max_voxels[0 if self.training else 1]
        return voxelization(input, self.voxel_size, self.point_cloud_range, self.max_num_points, max_voxels)

    def extra_repr(self) -> str:
        return (
            f"voxel_size={self.voxel_size}, point_cloud_range={self.point_cloud_range}, "
            f"max_num_points={self.max_num_points}, max_voxels={self.max_voxels}, deterministic={self.deterministic}"
        )


class VoxelizationByGridShape(Voxelization):
    """`Voxelization` given exactly one of `voxel_size` and `grid_shape`, both ``(x, y, z)`` and kept as lists.

    The other is worked out in float32: ``grid_shape = round(extent / voxel_size)``, or
    ``voxel_size = extent / (grid_shape - 1)``.
    """

    def __init__(
        self,
        point_cloud_range: Sequence[float],
        max_num_points: int,
        voxel_size: Sequence[float] = (),
        grid_shape: Sequence[int] = (),
        max_voxels: int | Sequence[int] = 20000,
        deterministic: bool = True,
    ) -> None:
        if (len(voxel_size) == 0) == (len(grid_shape) == 0):
            raise ValueError(f"voxel_size is {voxel_size} and grid_shape is {grid_shape}, expected exactly one of them")
        if len(voxel_size) == 0:
            voxel_size = (_extent(point_cloud_range) / (_float32(grid_shape, "grid_shape", 3) - 1)).tolist()
        super().__init__(list(voxel_size), point_cloud_range, max_num_points, max_voxels, deterministic)
        self.grid_shape = list(grid_shape) or self.grid_size.tolist()
