"""The layers, with mmcv's and mmdetection3d's names and arguments."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ._dynamic_scatter import dynamic_scatter
from ._voxelization import checked_numbers, voxelization


class DynamicScatter(nn.Module):
    """`dynamic_scatter` as a layer: the mean if `average_points`, otherwise the maximum.

    `voxel_size` and `point_cloud_range` are kept as attributes and never affect the result.
    """

    def __init__(self, voxel_size: Sequence[float], point_cloud_range: Sequence[float], average_points: bool) -> None:
        super().__init__()
        self.voxel_size = voxel_size
        self.point_cloud_range = point_cloud_range
        self.average_points = average_points

    def forward(self, points: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        """Pools ``[N, C]`` points by ``(z, y, x)`` or ``(batch, z, y, x)`` rows, in any order."""
        return self.forward_single(points, coors)

    def forward_single(self, points: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        """The same as `forward`: a batch index is one more column."""
        return dynamic_scatter(points, coors, "mean" if self.average_points else "max")

    def extra_repr(self) -> str:
        return (
            f"voxel_size={self.voxel_size}, point_cloud_range={self.point_cloud_range}, "
            f"average_points={self.average_points}"
        )


DynamicScatter3D = DynamicScatter


def _float32(values: Sequence[float], name: str, count: int) -> Tensor:
    return torch.tensor(checked_numbers(values, name, count), dtype=torch.float32, device="cpu")


def _extent(point_cloud_range: Sequence[float]) -> Tensor:
    bounds = _float32(point_cloud_range, "point_cloud_range", 6)
    return bounds[3:] - bounds[:3]


def _grid_size(voxel_size: Sequence[float], point_cloud_range: Sequence[float]) -> Tensor:
    return (_extent(point_cloud_range) / _float32(voxel_size, "voxel_size", 3)).round().long()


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
