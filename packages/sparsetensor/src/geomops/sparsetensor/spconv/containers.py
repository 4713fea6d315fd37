"""Lets torch find a sparse tensor's features among a module's arguments and results, which it searches in two ways."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .indices import IndiceData, Indices


@dataclass(init=False, repr=False, eq=False)
class Fields:
    """`DistributedDataParallel` looks into dataclasses, to see which parameters were used. Others rebuild one from its
    fields, so these are the constructor's arguments."""

    features: Tensor
    indices: Tensor
    spatial_shape: list[int]
    batch_size: int
    grid: Tensor | None
    voxel_num: Tensor | None
    indice_dict: dict[Any, IndiceData]


@dataclass(frozen=True)
class _Rows:
    """A tensor without its features. Two are equal if they share their indices."""

    indices: Indices
    shape: tuple[int, ...]
    rest: Any = field(compare=False)


def flatten(tensor: Any) -> tuple[list[Tensor], _Rows]:
    """Checkpointing looks into pytrees, to see on which device to restore the random state."""
    shape = tensor._batch_size, *tensor._spatial_shape
    return [tensor._features], _Rows(tensor._indices, shape, _holding(tensor, None))


def unflatten(leaves: Any, rows: _Rows) -> Any:
    return _holding(rows.rest, *leaves)


def _holding(tensor: Any, features: Tensor | None) -> Any:
    """Unlike `replace_feature`, it keeps a program's attributes, which a wrapper of its model must not lose."""
    other = copy.copy(tensor)
    other._features = features
    return other
