"""From point clouds to octrees."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._checks import INTEGERS, checked_level
from ._octrees import concatenate, unbatched_points_to_octree
from ._points import quantize_points
from ._query import unbatched_query
from ._runtime.checks import FLOATING, require_count, require_dtype, require_same_device
from ._runtime.native import native
from ._runtime.ops import op
from ._runtime.watchers import constant, host_values, outside_tools
from .batch import Spc


@op("sum_rows(Tensor values, Tensor index, SymInt groups) -> Tensor", native.sum_rows)
def _sum_rows(values: Tensor, index: Tensor, groups: int) -> Tensor:
    return values.new_empty((groups, values.shape[1]), dtype=torch.float64)


@_sum_rows.differentiate_with
class SumRows:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        values, index, _ = inputs
        ctx.save_for_backward(index)
        ctx.dtype = values.dtype

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.to(ctx.dtype)[ctx.saved_tensors[0]], None, None


def _means(features: Tensor, leaf_of: Tensor, num_leaves: int) -> Tensor:
    counts = leaf_of.new_zeros(num_leaves).scatter_add_(0, leaf_of, leaf_of.new_ones(()).expand_as(leaf_of))
    readable = features.double() if features.dtype in (torch.uint16, torch.uint32, torch.uint64) else features
    means = _sum_rows(readable, leaf_of, num_leaves) / counts[:, None]
    return (means if features.is_floating_point() else means.round_()).to(features.dtype)


@outside_tools
def _octree_of(pointcloud: Tensor, level: int) -> tuple[Tensor, Spc]:
    cells = quantize_points(pointcloud, level)
    return cells, Spc(*concatenate([unbatched_points_to_octree(cells, level)], cells.device))


def unbatched_pointcloud_to_spc(pointcloud: Tensor, level: int, features: Tensor | None = None) -> Spc:
    """Builds the octree of the cells that hold some points, and averages the points' features in each cell.

    Args:
        pointcloud: ``[n, 3]``, positions in ``[-1, 1]``. They go to cells as in `quantize_points`.
        level: the octree's depth.
        features: ``[n, C]``, or None. Means are taken in float64, and those of integers round half to even.

    Returns:
        An `Spc` of one octree. Its `features` are ``[leaves, C]``, if any were given.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> points = torch.tensor([[-0.9, -0.9, -0.9], [-0.8, -0.8, -0.8], [0.5, 0.5, 0.5]])
        >>> tree = spc.unbatched_pointcloud_to_spc(points, 1, features=torch.tensor([[1.0], [3.0], [7.0]]))
        >>> tree.features.tolist()
        [[2.0], [7.0]]
    """
    require_dtype(pointcloud, "pointcloud", FLOATING + INTEGERS)
    if pointcloud.dim() != 2 or pointcloud.shape[1] != 3:
        raise ValueError(f"pointcloud has shape {list(pointcloud.shape)}, expected [n, 3]")
    if features is not None:
        require_dtype(features, "features", (*FLOATING, *INTEGERS, torch.bool))
        require_same_device(features, "features", pointcloud, "pointcloud")
        if features.dim() != 2 or features.shape[0] != pointcloud.shape[0]:
            raise ValueError(f"features has shape {list(features.shape)}, expected [{pointcloud.shape[0]}, C]")

    require_count(pointcloud.shape[0], "points")
    cells, spc = _octree_of(constant(pointcloud, "pointcloud"), checked_level(level))
    if features is not None:
        num_leaves, first_leaf = host_values(spc.pyramids[0, :, spc.max_level], "pointcloud")
        leaf_of = unbatched_query(spc.octrees, spc.exsum, cells, level) - first_leaf
        # At level 0 the root is the leaf, and there are no bytes in which to find it.
        spc.features = _means(features, leaf_of.clamp_(min=0), num_leaves)
    return spc
