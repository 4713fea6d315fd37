"""The rows of a tensor or a field, grouped by sample: for global pooling, broadcasts and instance norm."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.groups import Groups
from .._core.maps import cached
from .._runtime.watchers import eager, outside_tools
from .base import TensorBase
from .errors import AssertedValueError
from .field import TensorField
from .keys import CoordinateMapKey
from .tensor import SparseTensor


def _batch_column(input: TensorBase) -> Tensor:
    return input._points.batch if isinstance(input, TensorField) else input._sites().coordinates[:, 0]


def origin_of(input: TensorBase) -> CoordinateMapKey:
    """The key of the map that has a row for each sample, even for one whose rows were all pruned."""
    maps = input._manager._maps
    batch = input._points.batch if isinstance(input, TensorField) else maps[input._key].batch_indices
    return maps.origin([batch], input.D)


@eager
def group_by_sample(input: TensorBase, pooled: CoordinateMapKey | None = None) -> tuple[CoordinateMapKey, Groups]:
    """A key of global pooling's, by default the input's own, and the input's rows grouped by their row there."""
    cache = input._sites().cache
    key = cached(cache, "origin", lambda: origin_of(input)) if pooled is None else pooled

    def find() -> Groups:
        origins, batch = input._manager._maps[key], _batch_column(input)
        queries = batch.new_zeros(batch.shape[0], 1 + input.D)
        queries[:, 0] = batch
        index = origins.find(queries)
        if pooled is not None and (index < 0).any():
            raise AssertedValueError(f"the pooled tensor has no row for sample {batch[index < 0][0].item()}")
        return Groups(index, origins.rows)

    return key, cached(cache, ("samples", key), find)


@outside_tools
def group_by_batch_index(input: TensorBase, per_sample: SparseTensor) -> Groups:
    """The input's rows grouped by the row with their batch index in a tensor of any manager and tensor stride."""
    own, batch = _batch_column(per_sample), _batch_column(input)
    if len(own.unique()) < len(own):
        raise AssertedValueError(
            "input_glob has several rows for a sample, expected one for each, as a result of global pooling has"
        )
    if (missing := batch[~torch.isin(batch, own)]).numel():
        raise AssertedValueError(f"input_glob has no row for sample {missing[0].item()}")
    ascending, rows = own.sort()
    return Groups(rows[torch.searchsorted(ascending.contiguous(), batch.contiguous())], len(own))
