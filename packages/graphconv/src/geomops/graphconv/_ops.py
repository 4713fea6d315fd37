"""The registered ops: their schemas and the shapes of their results. Their gradients are in ``_gradients``.

``csrc/graph.h`` says what each computes.
"""

from __future__ import annotations

import torch
from torch import Tensor

from . import _native
from ._runtime import Library

# Which column of an edge receives.
TO_FIRST, TO_SECOND, TO_BOTH = range(3)
REVERSED = (TO_SECOND, TO_FIRST, TO_BOTH)

_library = Library("geomops_graphconv")


def _terms(edges: Tensor, direction: int) -> int:
    return edges.shape[0] * (2 if direction == TO_BOTH else 1)


@_library.op(
    "sort_edges(Tensor edges, SymInt verts, int direction, bool weighted, int hops) -> Tensor", _native.sort_edges
)
def sort_edges(edges: Tensor, verts: int, direction: int, weighted: bool, hops: int) -> Tensor:
    return edges.new_empty(2 * _terms(edges, direction) + verts * (2 if hops > 0 else 1) + 1, dtype=torch.int32)


def layout_if_worthwhile(input: Tensor, edges: Tensor, direction: int, weighted: bool) -> Tensor | None:
    """The layout that `neighbour_sum` would make for itself, for keeping. Symbolic sizes count as worth sorting."""
    verts, channels = input.shape
    terms, device = _terms(edges, direction), input.get_device()
    if not type(terms) is type(verts) is type(channels) is int:
        return sort_edges(edges, verts, direction, weighted, 0)
    if not _native.should_sort(device, terms, verts, channels):
        return None
    hops = _native.cluster_hops(device, verts, channels * input.element_size())
    return sort_edges(edges, verts, direction, weighted, hops)


# `base` and `mean` exclude each other.
@_library.op(
    "neighbour_sum(Tensor input, Tensor edges, Tensor? layout, Tensor? reversed_layout, Tensor? weights, Tensor? base,"
    " int direction, int? longest, bool mean) -> Tensor",
    _native.neighbour_sum,
)
def neighbour_sum(input: Tensor, *_: object) -> Tensor:
    return input.new_empty(input.shape)


@_library.op("edge_dots(Tensor receivers, Tensor senders, Tensor edges, int direction) -> Tensor", _native.edge_dots)
def edge_dots(receivers: Tensor, senders: Tensor, edges: Tensor, direction: int) -> Tensor:
    return receivers.new_empty(edges.shape[0])
