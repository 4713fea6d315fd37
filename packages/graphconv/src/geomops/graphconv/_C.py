"""The stand-in for ``pytorch3d._C``. Despite its name, it is public."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _ops
from ._gather_scatter import read_graph

__all__ = ["gather_scatter"]


def gather_scatter(input: Tensor, edges: Tensor, directed: bool, backward: bool) -> Tensor:
    """The neighbour sum of ``[V, D]`` rows over ``[E, 2]`` edges, without autograd. `backward` swaps their columns."""
    pairs, _, _, direction, _ = read_graph(input, edges, directed)
    with torch.no_grad():
        return _ops.neighbour_sum(
            input, pairs, None, None, None, None, _ops.REVERSED[direction] if backward else direction, None, False
        )
