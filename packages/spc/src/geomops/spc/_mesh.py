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
    """Builds the octree of the cells that a mesh's triangles pass through or touch.

    Parts outside the cube ``[-1, 1]^3`` are ignored, and so are faces that are not finite. A face of no area counts as
    the segment or point that it is. There is no gradient.

    Args:
        face_vertices: float32 or float64 ``[F, 3, 3]``, the three vertices of each face.
        level: the octree's depth.

    Returns:
        Three tensors, all empty if there is no cell. The octree is uint8 ``[bytes]``. The face indices, int64
        ``[leaves]``, name the lowest face that meets each leaf. The weights ``[leaves, 2]`` are the barycentric weights
        of that face's vertices 0 and 1, at its point nearest the leaf's centre.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> triangle = torch.tensor([[[-0.5, -0.5, -0.5], [0.5, -0.5, -0.5], [0.5, -0.4, -0.5]]])
        >>> octree, faces, weights = spc.unbatched_mesh_to_spc(triangle, level=1)
        >>> octree.tolist(), faces.tolist()
        ([17], [0, 0])
    """
    require_dtype(face_vertices, "face_vertices", (torch.float32, torch.float64))
    if face_vertices.shape[1:] != (3, 3):
        raise ValueError(f"face_vertices has shape {list(face_vertices.shape)}, expected [F, 3, 3]")
    return _mesh_to_octree(face_vertices, checked_level(level))
