"""A convolution layer's arithmetic, whichever API it has."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.checks import AUTOCAST, require_dtype
from ..engine import ops
from ..engine.convolution import cast_for_product
from ..engine.table import table_of


class Convolution(NamedTuple):
    """A layer, placed on its input. Without a `setup` it is a matrix product, whose weight is ``[inputs, outputs]``."""

    weight: Tensor
    bias: Tensor | None
    outputs: int
    setup: ops.Setup | None = None


def row_by_row(rows: int, device: torch.device) -> ops.Setup:
    """Makes a matrix product a convolution of one tap."""
    return table_of(torch.arange(rows, dtype=torch.int32, device=device)[None], rows), False, False


def convolve(features: Tensor, layer: Convolution) -> Tensor:
    """Follows autocast, and has gradients. The caller has checked the features' channels."""
    weight, bias, _, setup = layer
    if setup is None:
        return _matrix_product(features, weight, bias)
    return ops.convolve(cast_for_product(features, weight, bias), weight, bias, *setup)


def _matrix_product(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if features.dtype is not weight.dtype:
        casting = torch.is_autocast_enabled("cuda" if features.is_cuda else "cpu") and weight.dtype in AUTOCAST
        require_dtype(features, "features", AUTOCAST if casting else (weight.dtype,))
    return torch.mm(features, weight) if bias is None else torch.addmm(bias, features, weight)
