"""A convolution layer's arithmetic, whichever API it has."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.checks import AUTOCAST, require_dtype
from .._runtime.watchers import needs_gradient
from ..engine import ops
from ..engine.table import NeighbourTable, cast_for_product, tables_for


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
    weight, bias, table = layer[:3]
    if table is None:
        return _matrix_product(features, weight, bias)
    if features.shape[0] != table.num_inputs:
        raise ValueError(f"features has shape {list(features.shape)}, expected [{table.num_inputs}, channels]")
    features = cast_for_product(features, weight, bias)
    return ops.convolve(features, weight, bias, *layer.setup(features, needs_gradient(features)))


def _matrix_product(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if features.dtype is not weight.dtype:
        casting = torch.is_autocast_enabled("cuda" if features.is_cuda else "cpu") and weight.dtype in AUTOCAST
        require_dtype(features, "features", AUTOCAST if casting else (weight.dtype,))
    return torch.mm(features, weight) if bias is None else torch.addmm(bias, features, weight)
