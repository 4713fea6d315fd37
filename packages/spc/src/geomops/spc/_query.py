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
    """The int64 point index of the node of `level` at each of `query_coords` ``[n, 3]``, or -1 where there is none.

    Integers are cells. Floats are positions, from -1 (inside the cube) up to 1 (outside). `with_parents` gives
    ``[n, level + 1]``, a column for each level.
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
