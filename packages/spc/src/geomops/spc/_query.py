"""Finding the nodes that hold cells or positions."""

from __future__ import annotations

import torch
from torch import Tensor

from ._checks import INTEGERS, as_cells, checked_level, current_exsum, require_octree
from ._runtime.checks import FLOATING, require_dtype
from ._runtime.native import native
from ._runtime.ops import op

_COORDINATES = FLOATING + INTEGERS


@op("query(Tensor octree, Tensor exsum, Tensor query_coords, int level, bool with_parents) -> Tensor", native.query)
def _query(octree: Tensor, exsum: Tensor, query_coords: Tensor, level: int, with_parents: bool) -> Tensor:
    count = query_coords.shape[0]
    return octree.new_empty((count, level + 1) if with_parents else (count,), dtype=torch.int64)


def unbatched_query(
    octree: Tensor, exsum: Tensor, query_coords: Tensor, level: int, with_parents: bool = False
) -> Tensor:
    """Finds the node at each of some cells or positions.

    Args:
        octree: uint8 ``[bytes]``, one octree.
        exsum: int32 ``[bytes]``, its running count of set bits.
        query_coords: ``[n, 3]``. Integers are cells of `level`. Floats are positions, from -1 (inside the cube) up to 1
            (outside it).
        level: the level on which to look.
        with_parents: whether to report the node on every level up to `level`.

    Returns:
        The point indices, with -1 where there is no node: int64 ``[n]``, or ``[n, level + 1]`` with the parents.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> tree = spc.Spc.make_dense(level=1, device="cpu")
        >>> positions = torch.tensor([[-0.5, -0.5, 0.5], [2.0, 0.0, 0.0]])
        >>> spc.unbatched_query(tree.octrees, tree.exsum, positions, level=1).tolist()
        [2, -1]
    """
    require_octree(octree)
    exsum = current_exsum(exsum, octree.shape[0])
    require_dtype(query_coords, "query_coords", _COORDINATES)
    if query_coords.dim() != 2 or query_coords.shape[1] != 3:
        raise ValueError(f"query_coords has shape {list(query_coords.shape)}, expected [n, 3]")
    if not query_coords.is_floating_point():
        query_coords = as_cells(query_coords)
    elif query_coords.element_size() == 2:
        query_coords = query_coords.float()
    return _query(octree.contiguous(), exsum, query_coords, checked_level(level), bool(with_parents))
