"""Octrees from triangle meshes."""

from __future__ import annotations

import torch
from torch import Tensor

from ._checks import checked_level
from ._runtime.checks import require_dtype
from ._runtime.native import native
from ._runtime.ops import op, unknown_size


@op("mesh_to_octree(Tensor face_vertices, int level) -> (Tensor, Tensor, Tensor)", native.mesh_to_octree)
def _mesh_to_octree(face_vertices: Tensor, level: int) -> tuple[Tensor, Tensor, Tensor]:
    num_bytes = unknown_size()
    leaves = unknown_size()
    return (
        face_vertices.new_empty(num_bytes, dtype=torch.uint8),
        face_vertices.new_empty(leaves, dtype=torch.int64),
        face_vertices.new_empty((leaves, 2)),
    )


def unbatched_mesh_to_spc(face_vertices: Tensor, level: int) -> tuple[Tensor, Tensor, Tensor]:
    """Builds the octree of the cells of `level` whose closed boxes meet a triangle. Touching counts.

    Parts outside the cube ``[-1, 1]^3`` are ignored, and so are faces that are not finite. A face of no area counts as
    the segment or point that it is. There is no gradient.

    Args:
        face_vertices: ``[F, 3, 3]``, float32 or float64: each face's three vertices.
        level: The octree's depth.

    Returns:
        The `octree`; int64 `face_idx` ``[leaves]``, the lowest face that meets each leaf; and `weights`
        ``[leaves, 2]``, the barycentric weights of vertices 0 and 1 in that face's point nearest the leaf's centre.
        With no cell, all three are empty.
    """
    require_dtype(face_vertices, "face_vertices", (torch.float32, torch.float64))
    if face_vertices.shape[1:] != (3, 3):
        raise ValueError(f"face_vertices has shape {list(face_vertices.shape)}, expected [F, 3, 3]")
    return _mesh_to_octree(face_vertices, checked_level(level))
