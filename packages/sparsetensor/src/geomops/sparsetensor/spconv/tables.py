"""Layers that make a list of sparse tensors, or one tensor of a list."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .base import SparseModule
from .functional import require_alike, sparse_add
from .tensor import SparseConvTensor

__all__ = ["AddTable", "AddTableMisaligned", "ConcatTable", "JoinTable"]


class ConcatTable(SparseModule):
    """Lists the results of its children for one input, as ``[child(input) for child in children]``."""

    def add(self, module: nn.Module) -> ConcatTable:
        """Appends a child under its position, and returns this table."""
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]


class AddTable(SparseModule):
    """Sums the ``[N, C]`` features of a list row by row, on the first tensor's indices."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        require_alike(input, rows=True, channels=True)
        return input[0].replace_feature(functools.reduce(operator.add, [each._features for each in input]))


class JoinTable(SparseModule):
    """Joins the features of a list into ``[N, all their channels]``, on the first tensor's indices."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        require_alike(input, rows=True, channels=False)
        return input[0].replace_feature(torch.cat([each._features for each in input], 1))


class AddTableMisaligned(SparseModule):
    """`sparse_add` of a list: from features ``[N, C]``, for any ``N``, to ``[M, C]`` on the union of their cells."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)
