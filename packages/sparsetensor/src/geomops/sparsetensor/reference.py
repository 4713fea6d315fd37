"""The package's operations in plain PyTorch. They are slow, and meant for reading and for tests.

Coordinates are integer ``[N, 1 + D]`` matrices with the batch index first, and strides are lists of D ints.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

__all__ = [
    "cells",
    "convolve",
    "find",
    "global_pool",
    "instance_norm",
    "interpolate",
    "neighbours",
    "quantize",
    "reduce",
    "splat",
    "spmm",
]

_Reduction = Literal["sum", "mean", "max", "first"]


def find(coordinates: Tensor, queries: Tensor) -> Tensor:
    """The row of `coordinates` that equals each query, or -1."""
    rows = {tuple(each): row for row, each in enumerate(coordinates.tolist())}
    found = [rows.get(tuple(each), -1) for each in queries.tolist()]
    return torch.tensor(found, dtype=torch.int64, device=queries.device)


def cells(points: Tensor, stride: Sequence[int]) -> Tensor:
    """The least corner of the cell that holds each point."""
    steps = torch.tensor([1, *stride], device=points.device)
    return (points.double() / steps).floor().long() * steps


def neighbours(inputs: Tensor, outputs: Tensor, offsets: Sequence[Sequence[int]]) -> Tensor:
    """A neighbour table ``[K, N]``: the row of `inputs` at each offset from each of `outputs`, or -1."""
    return torch.stack([find(inputs, outputs + torch.tensor([0, *each], device=outputs.device)) for each in offsets])


def _rows_or_zeros(features: Tensor, rows: Tensor) -> Tensor:
    return torch.cat([features, features.new_zeros(1, features.shape[1])])[rows.long()]


def convolve(features: Tensor, weight: Tensor, neighbours: Tensor, bias: Tensor | None = None) -> Tensor:
    """``out[n] = bias + sum over k of features[neighbours[k, n]] @ weight[k]``, where -1 adds nothing."""
    out = torch.einsum("kni,kio->no", _rows_or_zeros(features, neighbours), weight)
    return out if bias is None else out + bias


def reduce(features: Tensor, index: Tensor, size: int, how: _Reduction) -> Tensor:
    """The "sum", "mean", "max" or "first" of the rows that `index` puts in each of `size` groups; 0 if there are none.
    A maximum's gradient goes to the first row that holds it."""

    def one(rows: Tensor) -> Tensor:
        if how == "sum" or not len(rows):
            return rows.sum(0)
        if how == "max":
            return rows.gather(0, rows.argmax(0, keepdim=True))[0]
        return rows.mean(0) if how == "mean" else rows[0]

    return torch.stack([one(features[index == group]) for group in range(size)]) if size else features[:0]


def quantize(coordinates: Tensor, features: Tensor, how: _Reduction) -> tuple[Tensor, Tensor]:
    """The distinct coordinates, in order of first appearance, and each one's features, merged as in `reduce`."""
    distinct = coordinates.new_tensor(list(dict.fromkeys(map(tuple, coordinates.tolist())))).view(
        -1, coordinates.shape[1]
    )
    return distinct, reduce(features, find(distinct, coordinates), len(distinct), how)


def global_pool(coordinates: Tensor, features: Tensor, how: _Reduction) -> Tensor:
    """A row for each batch index that is present, ascending."""
    samples, index = coordinates[:, 0].unique(return_inverse=True)
    return reduce(features, index, len(samples), how)


def instance_norm(coordinates: Tensor, features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Features ``[N, C]``, normalised in each sample and channel."""
    _, index = coordinates[:, 0].unique(return_inverse=True)
    centred = features - global_pool(coordinates, features, "mean")[index]
    return centred / (global_pool(coordinates, centred**2, "mean")[index] + 1e-8).sqrt() * weight + bias


def _corners(points: Tensor, stride: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The corners of every point's cell, ``[M, 2^D, 1 + D]``, and their weights, ``[M, 2^D]``."""
    steps = torch.tensor([1, *stride], device=points.device)
    highs = steps.new_tensor([[0, *reversed(each)] for each in itertools.product((0, 1), repeat=len(stride))])
    corners = cells(points, stride)[:, None] + highs * steps
    return corners, (1 - (points.double()[:, None] - corners).abs() / steps)[..., 1:].prod(2)


def interpolate(coordinates: Tensor, features: Tensor, stride: Sequence[int], query: Tensor) -> Tensor:
    """Multilinear interpolation, in which absent corners add 0."""
    corners, weights = _corners(query, stride)
    rows = find(coordinates, corners.flatten(0, 1)).view(weights.shape)
    return (_rows_or_zeros(features, rows) * weights[..., None].to(features.dtype)).sum(1)


def splat(points: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """The transpose of `interpolate` at stride 1: all the corners, and their features."""
    corners, weights = _corners(points, [1] * (points.shape[1] - 1))
    terms = features[:, None] * weights[..., None].to(features.dtype)
    return quantize(corners.flatten(0, 1), terms.flatten(0, 1), "sum")


def spmm(rows: Tensor, cols: Tensor, vals: Tensor, size: Sequence[int], mat: Tensor) -> Tensor:
    """The COO matrix of shape `size`, made dense, times `mat`."""
    return vals.new_zeros(*size).index_put((rows.long(), cols.long()), vals, accumulate=True) @ mat
