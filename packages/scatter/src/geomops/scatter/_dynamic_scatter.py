"""Pooling points into voxels, with mmcv's and mmdetection3d's names and arguments."""

from __future__ import annotations

from typing import Literal, overload

from torch import Tensor

from . import _ops
from ._rows import INTEGERS
from ._runtime.checks import FLOATING, require_dtype, require_same_device
from .groups import group_of_rows, reduce_rows


@overload
def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: str = ..., return_map: Literal[False] = ...
) -> tuple[Tensor, Tensor]: ...
@overload
def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: str = ..., return_map: bool = ...
) -> tuple[Tensor, ...]: ...
def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: str = "max", return_map: bool = False
) -> tuple[Tensor, ...]:
    """Pools the points that share a row of `coors`. `dynamic_scatter_3d` is another name for it.

    Args:
        feats: ``[N, C]``, floating.
        coors: ``[N, D]``, int32 or int64. A point with a negative entry is dropped.
        reduce_type: "sum", "mean" or "max". Max skips NaN, and its gradient goes to the first point that wins.
        return_map: also return the int32 ``[N]`` voxel of each point, -1 where it was dropped.

    Returns:
        ``[M, C]`` voxel features, and their ``[M, D]`` coordinates in lexicographic order.

    Example:
        >>> import torch
        >>> from geomops.scatter import dynamic_scatter
        >>> feats, coors = torch.tensor([[1.0], [3], [8]]), torch.tensor([[0, 4], [0, 4], [-1, 2]])
        >>> dynamic_scatter(feats, coors, "mean")
        (tensor([[2.]]), tensor([[0, 4]]))
    """
    if reduce_type not in ("sum", "mean", "max"):
        raise RuntimeError(f"do not support reduce type {reduce_type}: expected sum, mean or max")
    require_dtype(feats, "feats", FLOATING)
    require_dtype(coors, "coors", INTEGERS)
    require_same_device(coors, "coors", feats, "feats")
    if feats.dim() != 2 or coors.dim() != 2 or feats.shape[0] != coors.shape[0]:
        raise ValueError(
            f"feats has shape {list(feats.shape)} and coors {list(coors.shape)}, expected [N, C] and [N, D]"
        )
    voxel_coors, layout = _ops.group_rows(coors)
    voxel_feats = reduce_rows(feats, layout, reduce_type)
    if return_map:
        return voxel_feats, voxel_coors, group_of_rows(layout, coors.shape[0], voxel_coors.shape[0])
    return voxel_feats, voxel_coors


dynamic_scatter_3d = dynamic_scatter
