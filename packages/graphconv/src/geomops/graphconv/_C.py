"""The stand-in for ``pytorch3d._C``. Despite its name, it is public."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _ops
from ._gather_scatter import read_graph

__all__ = ["gather_scatter"]


def gather_scatter(input: Tensor, edges: Tensor, directed: bool, backward: bool) -> Tensor:
    """The neighbour sum, without autograd.

    Args:
        input: ``[V, D]``, floating.
        edges: ``[E, 2]``, int64 or int32.
        directed: whether only column 0 of an edge receives.
        backward: swaps the two columns, which makes this the gradient of the sum.

    Returns:
        ``[V, D]``.
    """
    pairs, _, _, direction, _ = read_graph(input, edges, directed)
    with torch.no_grad():
        return _ops.edge_sum(input, pairs, _ops.REVERSED[direction] if backward else direction)
