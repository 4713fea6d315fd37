"""The layers, with mmcv's and mmdetection3d's names and arguments."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ._dynamic_scatter import dynamic_scatter
from ._voxelization import checked_numbers, voxelization


class DynamicScatter(nn.Module):
    """`dynamic_scatter` as a layer. `DynamicScatter3D` is another name for it.

    Args:
        voxel_size: kept as an attribute. It never affects the result.
        point_cloud_range: likewise.
        average_points: true for the mean of each voxel's points, and false for their maximum.

    Example:
        >>> import torch
        >>> from geomops.scatter import DynamicScatter
        >>> pool = DynamicScatter([1, 1, 1], [0, 0, 0, 4, 4, 4], average_points=False)
        >>> pool(torch.tensor([[1.0], [3]]), torch.tensor([[0, 1, 2], [0, 1, 2]]))
        (tensor([[3.]]), tensor([[0, 1, 2]]))
    """

    def __init__(self, voxel_size: Sequence[float], point_cloud_range: Sequence[float], average_points: bool) -> None:
        super().__init__()
        self.voxel_size = voxel_size
        self.point_cloud_range = point_cloud_range
        self.average_points = average_points

    def forward(self, points: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        """Pools the points of each voxel.

        Args:
            points: ``[N, C]``, floating.
            coors: ``[N, 3]`` rows of ``(z, y, x)``, or ``[N, 4]`` of ``(batch, z, y, x)``, in any order.

        Returns:
            ``[M, C]`` voxel features, and their ``[M, 3]`` or ``[M, 4]`` coordinates.
        """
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
    """`voxelization` as a layer, which takes ``[N, F]`` points.

    Args:
        voxel_size: ``(x, y, z)``.
        point_cloud_range: the three lower bounds, then the three upper.
        max_num_points: how many points a voxel stores, or -1 for only the cell of each point.
        max_voxels: how many voxels exist: one number, or a pair for training and for evaluation.
        deterministic: has no effect, since the result always repeats.

    Attributes:
        grid_size: the int64 number of cells along x, y and z, on the CPU.
        pcd_shape: ``[1, cells along y, cells along x]``.

    Example:
        >>> import torch
        >>> from geomops.scatter import Voxelization
        >>> voxelize = Voxelization([1, 1, 1], [0, 0, 0, 4, 4, 4], max_num_points=5)
        >>> voxels, coors, num_points = voxelize(torch.tensor([[2.5, 0, 1], [2.1, 0, 1], [0, 0, 0]]))
        >>> voxels.shape, coors.tolist(), num_points.tolist()
        (torch.Size([2, 5, 3]), [[1, 0, 2], [0, 0, 0]], [2, 1])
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

    Args:
        point_cloud_range: the three lower bounds, then the three upper.
        max_num_points: how many points a voxel stores, or -1 for only the cell of each point.
        voxel_size: the size of a cell.
        grid_shape: the number of cells.
        max_voxels: how many voxels exist: one number, or a pair for training and for evaluation.
        deterministic: has no effect, since the result always repeats.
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
