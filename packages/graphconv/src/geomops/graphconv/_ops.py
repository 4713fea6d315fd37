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


@_library.op("sort_edges(Tensor edges, SymInt verts, int direction, bool weighted) -> Tensor", _native.sort_edges)
def sort_edges(edges: Tensor, verts: int, direction: int, weighted: bool) -> Tensor:
    return edges.new_empty(2 * _terms(edges, direction) + verts + 1, dtype=torch.int32)


def layout_if_worthwhile(input: Tensor, edges: Tensor, direction: int, weighted: bool) -> Tensor | None:
    """Sorts the edges, unless the sum is too small or narrow to repay it. Symbolic sizes count as large."""
    verts, channels = input.shape
    terms = _terms(edges, direction)
    if type(terms) is type(verts) is type(channels) is int:
        deterministic = torch.are_deterministic_algorithms_enabled()
        if not _native.should_sort(input.get_device(), terms, verts, channels, deterministic):
            return None
    return sort_edges(edges, verts, direction, weighted)


def _neighbour_sum(
    input: Tensor,
    edges: Tensor,
    layout: Tensor | None,
    reversed_layout: Tensor | None,
    weights: Tensor | None,
    base: Tensor | None,
    direction: int,
    mean: bool,
) -> Tensor:
    if layout is None:
        layout = layout_if_worthwhile(input, edges, direction, weights is not None)
    return _native.neighbour_sum(input, edges, layout, weights, base, direction, mean)


# `reversed_layout` is only carried, for the gradient of a directed sum. `base` and `mean` exclude each other.
@_library.op(
    "neighbour_sum(Tensor input, Tensor edges, Tensor? layout, Tensor? reversed_layout, Tensor? weights, Tensor? base,"
    " int direction, bool mean) -> Tensor",
    _neighbour_sum,
)
def neighbour_sum(input: Tensor, *_: object) -> Tensor:
    return input.new_empty(input.shape)


@_library.op("edge_dots(Tensor receivers, Tensor senders, Tensor edges, int direction) -> Tensor", _native.edge_dots)
def edge_dots(receivers: Tensor, senders: Tensor, edges: Tensor, direction: int) -> Tensor:
    return receivers.new_empty(edges.shape[0])
