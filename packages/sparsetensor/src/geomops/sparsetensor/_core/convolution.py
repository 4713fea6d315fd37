"""A convolution layer's arithmetic, whichever API it has."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.checks import AUTOCAST, require_dtype
from ..engine.table import NeighbourTable, convolve_over, tables_for


class Convolution(NamedTuple):
    """A layer, placed on its input. Without a `table` it is a matrix product, whose weight is ``[inputs, outputs]``.
    `engine.ops` describes the last two."""

    weight: Tensor
    bias: Tensor | None
    table: NeighbourTable | None
    inputs: int
    outputs: int
    outputs_first: bool = False
    tf32: bool = False

    def setup(self, features: Tensor, back: bool) -> tuple[Any, ...]:
        """The engine's arguments after the operands, or none for a matrix product."""
        _, _, table, inputs, outputs, outputs_first, tf32 = self
        return () if table is None else (*tables_for(table, features, inputs, outputs, back, tf32), outputs_first, tf32)


def convolve(features: Tensor, layer: Convolution) -> Tensor:
    """Follows autocast, and has gradients. The caller has checked the features' channels."""
    weight, bias, table, inputs, outputs, outputs_first, tf32 = layer
    if table is None:
        return _matrix_product(features, weight, bias)
    return convolve_over(table, features, weight, bias, inputs, outputs, outputs_first, tf32)


def _matrix_product(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if features.dtype is not weight.dtype:
        casting = torch.is_autocast_enabled("cuda" if features.is_cuda else "cpu") and weight.dtype in AUTOCAST
        require_dtype(features, "features", AUTOCAST if casting else (weight.dtype,))
    return torch.mm(features, weight) if bias is None else torch.addmm(bias, features, weight)
