"""The registered ops: their schemas and the shapes of their results. Their gradients are in ``_gradients``.

``csrc/graph.h`` says what each computes.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._runtime.native import native
from ._runtime.ops import op

# Which column of an edge receives.
TO_FIRST, TO_SECOND, TO_BOTH = range(3)
REVERSED = (TO_SECOND, TO_FIRST, TO_BOTH)


def _terms(edges: Tensor, direction: int) -> int:
    return edges.shape[0] * (2 if direction == TO_BOTH else 1)


@op("sort_edges(Tensor edges, SymInt verts, int direction, bool weighted, int hops) -> Tensor", native.sort_edges)
def sort_edges(edges: Tensor, verts: int, direction: int, weighted: bool, hops: int) -> Tensor:
    return edges.new_empty(2 * _terms(edges, direction) + verts * (2 if hops > 0 else 1) + 1, dtype=torch.int32)


def layout_if_worthwhile(input: Tensor, edges: Tensor, direction: int, weighted: bool) -> Tensor | None:
    """The layout that `neighbour_sum` would make for itself, for backward to use too. Symbolic sizes count as worth
    sorting."""
    (verts, channels), terms = input.shape, _terms(edges, direction)
    if is_compiling() or not type(terms) is type(verts) is type(channels) is int:
        return sort_edges(edges, verts, direction, weighted, 0)
    device = input.get_device()
    if not native.should_sort(device, terms, verts, channels):
        return None
    hops = native.cluster_hops(device, verts, channels * input.element_size())
    return sort_edges(edges, verts, direction, weighted, hops)


# `base` and `mean` exclude each other.
@op(
    "neighbour_sum(Tensor input, Tensor edges, Tensor? layout, Tensor? reversed_layout, Tensor? weights, Tensor? base,"
    " int direction, int? longest, bool mean) -> Tensor",
    native.neighbour_sum,
)
def neighbour_sum(input: Tensor, *_: object) -> Tensor:
    return input.new_empty(input.shape)


def _edge_sum(input: Tensor, edges: Tensor, direction: int) -> Tensor:
    return native.neighbour_sum(input, edges, None, None, None, None, direction, None, False)


# `neighbour_sum` with none of its options. In a small training step, autograd's work on them would show.
@op("edge_sum(Tensor input, Tensor edges, int direction) -> Tensor", _edge_sum)
def edge_sum(input: Tensor, *_: object) -> Tensor:
    return input.new_empty(input.shape)


@op("edge_dots(Tensor receivers, Tensor senders, Tensor edges, int direction) -> Tensor", native.edge_dots)
def edge_dots(receivers: Tensor, senders: Tensor, edges: Tensor, direction: int) -> Tensor:
    return receivers.new_empty(edges.shape[0])


neighbour_sum.batch_along(1, "input", "base")
neighbour_sum.examine_only("input", "edges", "weights", "base")
edge_sum.batch_along(1, "input")
