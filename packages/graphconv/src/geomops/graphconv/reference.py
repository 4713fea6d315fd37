"""The ops of this package in plain PyTorch: slow and short, for reading and for checking results against.

No argument is checked. Sums run in the dtype of the input, so pass float64 where accuracy matters.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import linear

__all__ = ["gather_scatter", "graph_conv"]


def gather_scatter(
    input: Tensor, edges: Tensor, directed: bool = False, *, reduce: str = "sum", weights: Tensor | None = None
) -> Tensor:
    """Each edge ``(a, b)`` adds its weight times ``input[b]`` to row ``a``, and unless directed, the reverse too.

    A mean divides each row by the number of terms that it received.
    """
    if not directed:
        edges = torch.cat([edges, edges.flip(1)])
        weights = None if weights is None else weights.repeat(2)
    receivers, senders = edges.long().unbind(1)
    terms = input.index_select(0, senders)
    total = torch.zeros_like(input).index_add(0, receivers, terms if weights is None else terms * weights[:, None])
    if reduce == "mean":
        return total / receivers.bincount(minlength=len(input)).clamp(min=1)[:, None]
    return total


def graph_conv(verts: Tensor, edges: Tensor, state: Mapping[str, Tensor], directed: bool = False) -> Tensor:
    """The result of a ``GraphConv`` whose state dict is ``state``."""
    own, sent = (linear(verts, state[f"{name}.weight"], state[f"{name}.bias"]) for name in ("w0", "w1"))
    return own + gather_scatter(sent, edges, directed)
