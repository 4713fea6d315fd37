"""The convolution over a table, as users and layers call it."""

from __future__ import annotations

import torch
from torch import Tensor

from .._runtime.checks import AUTOCAST, FLOATING, require_dtype, require_tensor
from . import ops
from .table import NeighbourTable


def cast_for_product(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The features in the type that the product runs in. The kernels round the weights as they repack them."""
    dtype, kind = features.dtype, "cuda" if features.is_cuda else "cpu"
    casting = torch.is_autocast_enabled(kind) and dtype in AUTOCAST
    expected = torch.float32 if casting else dtype
    if (
        weight.dtype is not expected
        or dtype not in FLOATING
        or not (bias is None or getattr(bias, "dtype", None) is expected)
    ):
        require_dtype(features, "features", FLOATING)
        for other, name in ((weight, "weight"), (bias, "bias")):
            if other is not None:
                require_dtype(other, name, AUTOCAST if casting else (dtype,))
    if casting and dtype is not (narrow := torch.get_autocast_dtype(kind)):
        return features.to(narrow)
    return features


def _refuse_arguments(features: Tensor, weight: Tensor, table: NeighbourTable) -> None:
    require_tensor(features, "features")
    require_tensor(weight, "weight")
    if not isinstance(table, NeighbourTable):
        raise TypeError(f"table is a {type(table).__name__}, expected a NeighbourTable")
    if features.dim() != 2 or features.shape[0] != table.num_inputs:
        raise ValueError(f"features has shape {list(features.shape)}, expected [{table.num_inputs}, channels]")
    raise ValueError(
        f"weight has shape {list(weight.shape)}, expected [{table.num_taps}, {features.shape[1]}, outputs]: "
        "the table's taps and the features' channels"
    )


def convolve(features: Tensor, weight: Tensor, table: NeighbourTable, bias: Tensor | None = None) -> Tensor:
    """``out[n] = bias + sum(features[table.neighbours[k, n]] @ weight[k])`` over the taps ``k`` that have a row.

    Args:
        features: ``[table.num_inputs, in]``.
        weight: ``[table.num_taps, in, out]``, in the features' dtype unless autocast is on.
        table: the neighbours.
        bias: ``[out]`` or ``[1, out]``.

    Returns:
        ``[table.num_outputs, out]``, with the same bits on every run and derivatives of any order. Autocast and TF32
        apply as they do to ``nn.Linear``.
    """
    if not (isinstance(features, Tensor) and isinstance(weight, Tensor) and isinstance(table, NeighbourTable)):
        _refuse_arguments(features, weight, table)
    shape = weight.shape
    if len(shape) != 3 or shape[0] != table._num_taps or features.shape != (table._back.rows, shape[1]):
        _refuse_arguments(features, weight, table)
    return ops.convolve(cast_for_product(features, weight, bias), weight, bias, table, False, False)
