"""Sums of sparse tensors by coordinate."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .._core.grids import Sites
from .._runtime.checks import require_dtype, require_same_device
from .._runtime.watchers import constant, eager
from .indices import Indices
from .tensor import SparseConvTensor, checked_features

__all__ = ["sparse_add", "sparse_add_hash_based"]


def require_alike(tensors: Sequence[SparseConvTensor], *, rows: bool, channels: bool) -> None:
    """Requires one grid and batch size and, where asked, one number of rows or channels."""
    if not isinstance(tensors, Sequence):
        raise TypeError(f"input is a {type(tensors).__name__}, expected a list of SparseConvTensor")
    if not tensors:
        raise ValueError("there are no tensors, expected at least one")
    first = tensors[0]
    for number, each in enumerate(tensors):
        shape, expected = checked_features(each).shape, first._features.shape
        for name, one, other, is_needed in (
            ("spatial_shape", each._spatial_shape, first._spatial_shape, True),
            ("batch_size", each._batch_size, first._batch_size, True),
            ("number of rows", shape[0], expected[0], rows),
            ("number of channels", shape[1], expected[1], channels),
        ):
            if is_needed and one != other:
                raise ValueError(f"the {name} of tensor {number} is {one}, expected the first one's, {other}")


@eager
def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """Sums the rows that share a cell.

    Args:
        *tens: tensors on one grid, with features ``[N, C]`` for any ``N``.

    Returns:
        ``[M, C]`` features on the union of their cells, in ascending order. If an operand has just those rows in that
        order, the result has its `indice_dict`.
    """
    require_alike(tens, rows=False, channels=True)
    lists = [constant(each._indices.current, "indices") for each in tens]
    for indices in lists:
        require_dtype(indices, "indices", (torch.int32,))
        require_same_device(indices, "indices", tens[0]._features, "the first features")
    sites, groups = Sites.union(lists)
    features = groups.sum(torch.cat([each._features for each in tens]))
    whole = [each for each, indices in zip(tens, lists, strict=True) if sites.equal(indices)]
    output = tens[0].replace_feature(features)
    output._indices, output._kept = Indices(sites), None
    output.indice_dict = max((each.indice_dict for each in whole), key=len, default={})
    return output


def sparse_add_hash_based(*tens: SparseConvTensor) -> SparseConvTensor:
    """The same as `sparse_add`."""
    return sparse_add(*tens)
