"""Ray tracing through one octree."""

from __future__ import annotations

import torch
from torch import Tensor

from ._checks import checked_level, current_exsum, read_pyramid, require_hierarchy, require_octree, stored_lengths
from ._runtime.checks import require_dtype
from ._runtime.native import native
from ._runtime.ops import op, unknown_size


@op(
    "raytrace(Tensor octree, Tensor hierarchy, Tensor exsum, Tensor origin, Tensor direction, int level, int depths)"
    " -> (Tensor, Tensor, Tensor)",
    native.raytrace,
)
def _raytrace(
    octree: Tensor, hierarchy: Tensor, exsum: Tensor, origin: Tensor, direction: Tensor, level: int, depths: int
) -> tuple[Tensor, Tensor, Tensor]:
    hits = unknown_size()
    return exsum.new_empty(hits), exsum.new_empty(hits), origin.new_empty((hits, depths))


def unbatched_raytrace(
    octree: Tensor,
    point_hierarchy: Tensor,
    pyramid: Tensor,
    exsum: Tensor,
    origin: Tensor,
    direction: Tensor,
    level: int,
    return_depth: bool = True,
    with_exit: bool = False,
) -> tuple[Tensor, ...]:
    """Finds the nodes that each ray enters. The hits are grouped by ascending ray, and nearest first.

    A node is hit when ``origin + t * direction`` meets its box, if only at an edge or a corner, and enters it at
    ``t > 0``. So a cell that holds or touches the origin is not reported. A ray that is not finite, or has no
    direction, hits nothing. There is no gradient.

    Args:
        octree: uint8 ``[bytes]``, one octree.
        point_hierarchy: int16 ``[nodes, 3]``, the cells of one octree.
        pyramid: int32 ``[2, L + 2]``, on the CPU.
        exsum: int32 ``[bytes]``, the octree's running count of set bits.
        origin: float32 or float64 ``[rays, 3]``.
        direction: ``[rays, 3]``. It is not normalised, so depths are in units of its length.
        level: the level whose nodes are reported.
        return_depth: whether to return the depths.
        with_exit: whether the depths also say where each hit ends.

    Returns:
        Each hit's ray and point index, both int32 ``[hits]``. Then, if asked, the depths: ``t`` at the entry,
        ``[hits, 1]``, or at the entry and the exit, ``[hits, 2]``.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> tree = spc.Spc.make_dense(level=1, device="cpu")
        >>> origin, direction = torch.tensor([[0.5, 0.5, 3.0]]), torch.tensor([[0.0, 0.0, -1.0]])
        >>> octree = tree.octrees, tree.point_hierarchies, tree.pyramids[0], tree.exsum
        >>> [each.tolist() for each in spc.unbatched_raytrace(*octree, origin, direction, level=1)]
        [[0, 0], [8, 7], [[2.0], [3.0]]]
    """
    require_octree(octree)
    levels = read_pyramid(pyramid)
    level = checked_level(level, levels.depth)
    stored_lengths([levels], octree.shape[0])
    require_hierarchy(point_hierarchy, levels.num_nodes)
    exsum = current_exsum(exsum, octree.shape[0])
    for name, rays in (("origin", origin), ("direction", direction)):
        require_dtype(rays, name, (torch.float32, torch.float64))
        if rays.dim() != 2 or rays.shape != (origin.shape[0], 3):
            raise ValueError(f"{name} has shape {list(rays.shape)}, expected [rays, 3] for both origin and direction")
    if origin.dtype != direction.dtype:
        origin, direction = origin.double(), direction.double()
    depths = (2 if with_exit else 1) if return_depth else 0
    hits = _raytrace(octree.contiguous(), point_hierarchy.short(), exsum, origin, direction, level, depths)
    return hits if return_depth else hits[:2]
