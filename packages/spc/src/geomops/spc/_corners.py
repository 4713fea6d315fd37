"""The corners of an octree's cells, which interpolation reads."""

from __future__ import annotations

import torch
from torch import Tensor

from ._checks import MAX_LEVEL, Pyramid, as_cells, read_pyramid, require_hierarchy
from ._runtime.native import native
from ._runtime.ops import op, unknown_size


@op("make_dual(Tensor point_hierarchy, SymInt[] starts) -> (Tensor, Tensor)", native.make_dual)
def _make_dual(point_hierarchy: Tensor, starts: list[int]) -> tuple[Tensor, Tensor]:
    return (
        point_hierarchy.new_empty((unknown_size(), 3), dtype=torch.int16),
        point_hierarchy.new_empty((2, len(starts)), dtype=torch.int32, device="cpu"),
    )


@op(
    "make_trinkets(Tensor point_hierarchy, Tensor point_hierarchy_dual, SymInt[] starts, SymInt[] dual_starts)"
    " -> (Tensor, Tensor)",
    native.make_trinkets,
)
def _make_trinkets(point_hierarchy: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    nodes = point_hierarchy.shape[0]
    return point_hierarchy.new_empty((nodes, 8), dtype=torch.int32), point_hierarchy.new_empty(nodes, dtype=torch.int32)


def _read_levels(point_hierarchy: Tensor, pyramid: Tensor) -> Pyramid:
    levels = read_pyramid(pyramid)
    require_hierarchy(point_hierarchy, levels.num_nodes)
    if levels.depth == MAX_LEVEL:
        raise ValueError(
            f"the octree has depth {MAX_LEVEL}, whose corners overflow int16; expected at most {MAX_LEVEL - 1}"
        )
    return levels


def unbatched_make_dual(point_hierarchy: Tensor, pyramid: Tensor) -> tuple[Tensor, Tensor]:
    """Finds the dual of one octree: the distinct corners of each level's cells.

    Args:
        point_hierarchy: int16 ``[nodes, 3]``, the cells of one octree.
        pyramid: int32 ``[2, L + 2]``, on the CPU.

    Returns:
        The corners, int16 ``[corners, 3]``, level by level in Morton order, and their pyramid ``[2, L + 2]``.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> tree = spc.Spc.make_dense(level=1, device="cpu")
        >>> corners, pyramid = spc.unbatched_make_dual(tree.point_hierarchies, tree.pyramids[0])
        >>> pyramid[0].tolist()
        [8, 27, 0]
    """
    levels = _read_levels(point_hierarchy, pyramid)
    return _make_dual(as_cells(point_hierarchy), levels.starts)


def unbatched_make_trinkets(
    point_hierarchy: Tensor, pyramid: Tensor, point_hierarchy_dual: Tensor, pyramid_dual: Tensor
) -> tuple[Tensor, Tensor]:
    """Finds each node's eight corners in the dual, and its parent.

    Args:
        point_hierarchy: int16 ``[nodes, 3]``, the cells of one octree.
        pyramid: int32 ``[2, L + 2]``, on the CPU.
        point_hierarchy_dual: int16 ``[corners, 3]``, from `unbatched_make_dual`.
        pyramid_dual: int32 ``[2, L + 2]``, from the same call.

    Returns:
        The trinkets, int32 ``[nodes, 8]``, which count from the first corner of the node's own level. Then each node's
        parent, int32 ``[nodes]``, as a point index, with -1 for the root.
    """
    levels, dual_levels = _read_levels(point_hierarchy, pyramid), read_pyramid(pyramid_dual, "pyramid_dual", dual=True)
    require_hierarchy(point_hierarchy_dual, dual_levels.num_nodes, "point_hierarchy_dual")
    return _make_trinkets(as_cells(point_hierarchy), as_cells(point_hierarchy_dual), levels.starts, dual_levels.starts)
