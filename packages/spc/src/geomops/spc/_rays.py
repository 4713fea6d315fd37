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
    """Finds the nodes of `level` that each ray enters, grouped by ascending ray and nearest first.

    A node is hit when ``origin + t * direction`` meets its closed box, if only at an edge, and the entry is ``t > 0``.
    So a cell that holds or touches the origin is not reported. A ray that is not finite, or has no direction, hits
    nothing. There is no gradient.

    Args:
        octree, point_hierarchy, pyramid, exsum: One octree; `pyramid` is on the CPU.
        origin, direction: ``[rays, 3]``, float32 or float64. Directions are not normalised.
        level: The level whose nodes are reported.
        return_depth: Whether to return `depth`.
        with_exit: Whether `depth` also has each hit's exit.

    Returns:
        int32 `ray_index` and `point_index`, both ``[hits]``, and if asked `depth`: ``t`` at the entry, ``[hits, 1]``,
        or at the entry and the exit, ``[hits, 2]``.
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
