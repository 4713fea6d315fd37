"""From points to voxels, on tensors or, for data loaders, on NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from .._core.arguments import INT32_MAX, checked_channels
from .._core.groups import Groups
from .._core.voxels import fill_voxels
from .._runtime.checks import FLOATING, require_dtype, require_tensor
from . import tensorview

__all__ = [
    "Point2VoxelCPU1d",
    "Point2VoxelCPU2d",
    "Point2VoxelCPU3d",
    "Point2VoxelCPU4d",
    "PointToVoxel",
    "gather_features_by_pc_voxel_id",
]


class _Voxelizer:
    _NDIM: ClassVar[int | None] = None  # if the class fixes it

    def __init__(
        self,
        vsize_xyz: Iterable[float],
        coors_range_xyz: Iterable[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        self._size, self._range = [float(each) for each in vsize_xyz], [float(each) for each in coors_range_xyz]
        self.ndim = len(self._size)
        if self._NDIM not in (None, self.ndim):
            raise ValueError(f"vsize_xyz is {self._size}, expected {self._NDIM} sizes")
        self.grid_size = _count_cells(self._size, self._range)[::-1]
        self.num_point_features = checked_channels(num_point_features, "num_point_features")
        self.max_num_voxels = checked_channels(max_num_voxels, "max_num_voxels")
        self.max_num_points_per_voxel = checked_channels(max_num_points_per_voxel, "max_num_points_per_voxel")
        if num_point_features < self.ndim:
            raise ValueError(f"num_point_features is {num_point_features}, expected at least the {self.ndim} axes")

    def _fill(self, points: Tensor, with_means: bool, with_ids: bool, serial: bool) -> Any:
        if points.shape[1:] != (self.num_point_features,):
            expected = f"[N, {self.num_point_features}]"
            raise ValueError(f"the points have shape {list(points.shape)}, expected {expected} by num_point_features")
        limits = self.max_num_points_per_voxel, min(self.max_num_voxels, INT32_MAX)
        return fill_voxels(points, self._size, self._range, *limits, bool(with_means), with_ids, serial)


def _count_cells(size: list[float], bounds: list[float]) -> list[int]:
    """On each axis, in float32 as the kernel does."""
    if not 1 <= len(size) <= 4 or len(bounds) != 2 * len(size):
        raise ValueError(f"vsize_xyz is {size} and coors_range_xyz {bounds}, expected 1 to 4 sizes and twice as many")
    with np.errstate(all="ignore"):
        steps, (low, high) = np.array(size, np.float32), np.array(bounds, np.float32).reshape(2, -1)
        cells = (high - low) / steps
    if not np.all((steps > 0) & np.isfinite(steps) & (low < high) & (cells < 2**31)):
        raise ValueError(
            f"vsize_xyz is {size} and coors_range_xyz {bounds}, expected positive sizes, the lower bounds first, and "
            "fewer than 2^31 cells on each axis"
        )
    return [math.floor(each + 0.5) for each in cells.tolist()]


class PointToVoxel(_Voxelizer):
    """Puts the points of one scan in voxels. Points outside the grid, or NaN, are dropped.

    Voxels come in order of their first points, and each keeps its first points. The attribute `grid_size` and the
    indices list the axes in reverse: (z, y, x).

    Args:
        vsize_xyz: a voxel's size on each of D axes, which are the points' first D columns.
        coors_range_xyz: the D lower bounds, then the D upper.
        num_point_features: F, the number of the points' columns.
        max_num_voxels: how many voxels are kept.
        max_num_points_per_voxel: P, how many points a voxel keeps.
        device: where the points will be.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor.spconv as sp
        >>> voxelize = sp.utils.PointToVoxel([1, 1, 1], [0, 0, 0, 8, 8, 4], 3, 100, 5)
        >>> voxels, indices, counts = voxelize(torch.tensor([[6.5, 2.5, 0.5], [6.1, 2.0, 0.9]]))
        >>> list(voxels.shape), indices.tolist(), counts.tolist()
        ([1, 5, 3], [[0, 2, 6]], [2])
    """

    def __init__(
        self,
        vsize_xyz: Iterable[float],
        coors_range_xyz: Iterable[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(vsize_xyz, coors_range_xyz, num_point_features, max_num_voxels, max_num_points_per_voxel)
        self.device = torch.device(device)

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From ``[N, F]`` points to new float32 voxels ``[M, P, F]``, int32 indices ``[M, D]`` and int32 counts
        ``[M]``. Unused places hold 0 or, with `empty_mean`, the voxel's mean. `clear_voxels` has no effect."""
        return self._fill(self._checked(pc), empty_mean, False, False)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The results of a call, and int64 ``[N]``: each point's voxel, even if that was full, or -1."""
        return self._fill(self._checked(pc), empty_mean, True, False)

    def _checked(self, pc: Tensor) -> Tensor:
        require_dtype(pc, "pc", FLOATING)
        if pc.device.type != self.device.type:
            raise RuntimeError(f"pc is on {pc.device}, expected the voxelizer's device, {self.device}")
        return pc.detach().float()


def gather_features_by_pc_voxel_id(seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0) -> Tensor:
    """Gives each point the features of its voxel.

    Args:
        seg_res_features: ``[M, ...]``.
        pc_voxel_id: ``[N]``, from `PointToVoxel.generate_voxel_with_id`.
        invalid_value: for the points whose voxel is -1.

    Returns:
        ``[N, ...]``, differentiable.
    """
    require_tensor(seg_res_features, "seg_res_features")
    require_dtype(pc_voxel_id, "pc_voxel_id", (torch.int32, torch.int64))
    if pc_voxel_id.dim() != 1 or seg_res_features.dim() == 0:
        shapes = f"{list(seg_res_features.shape)} and pc_voxel_id {list(pc_voxel_id.shape)}"
        raise ValueError(f"seg_res_features has shape {shapes}, expected [voxels, ...] and [points]")
    ids, (voxels, *rest) = pc_voxel_id.to(seg_res_features.device), seg_res_features.shape
    rows = Groups(ids, voxels).gather(seg_res_features.reshape(voxels, math.prod(rest)))
    return rows.masked_fill((ids < 0)[:, None], invalid_value).view(ids.shape[0], *rest)


_Arrays = tuple[tensorview.Tensor, tensorview.Tensor, tensorview.Tensor]


class _ArrayVoxelizer(_Voxelizer):
    def point_to_voxel(self, points: tensorview.Tensor, clear_voxels: bool = True) -> _Arrays:
        """From `tensorview.from_numpy` of ``[N, F]`` points to the voxels ``[M, P, F]``, indices ``[M, D]`` and counts
        ``[M]``, each of which has ``numpy()``. `clear_voxels` has no effect."""
        return self._fill_arrays(points, False)

    def point_to_voxel_empty_mean(self, points: tensorview.Tensor, clear_voxels: bool = True) -> _Arrays:
        """`point_to_voxel`, with each voxel's mean in its unused places."""
        return self._fill_arrays(points, True)

    def _fill_arrays(self, points: tensorview.Tensor, with_means: bool) -> _Arrays:
        if not hasattr(points, "numpy_view"):
            raise TypeError(f"points is a {type(points).__name__}, expected the result of tensorview.from_numpy")
        # NumPy converts and the kernel is serial, since a forked process cannot use its parent's OpenMP threads.
        array = np.array(points.numpy_view(), np.float32, order="C")
        voxels, indices, counts, _ = self._fill(torch.from_numpy(array), with_means, False, True)
        return tensorview.Tensor(voxels.numpy()), tensorview.Tensor(indices.numpy()), tensorview.Tensor(counts.numpy())


class Point2VoxelCPU3d(_ArrayVoxelizer):
    """`PointToVoxel` for NumPy arrays. It runs on one thread, and so in the forked workers of a data loader."""

    _NDIM = 3


class Point2VoxelCPU1d(_ArrayVoxelizer):
    """`Point2VoxelCPU3d` on one axis."""

    _NDIM = 1


class Point2VoxelCPU2d(_ArrayVoxelizer):
    """`Point2VoxelCPU3d` on two axes."""

    _NDIM = 2


class Point2VoxelCPU4d(_ArrayVoxelizer):
    """`Point2VoxelCPU3d` on four axes."""

    _NDIM = 4
