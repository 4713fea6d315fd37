"""The engine's products and their derivatives. ``conv/entries.h`` says what each computes.

Each is called with its operands, a `NeighbourTable`, `outputs_first` and `tf32`. A weight is
``[taps, inputs, outputs]`` or, if `outputs_first`, ``[outputs, *kernel, inputs]``. One of a single tap may also be
``[inputs, outputs]``. `tf32` allows TF32 even where torch's own setting does not.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Size, Tensor
from torch.compiler import is_compiling

from .._runtime.native import native
from .._runtime.ops import Bundle, Gradients, op
from .._runtime.watchers import needs_gradient, takes_tf32
from . import table_ops
from .direction import Layer
from .table import NO_PARTS, NeighbourTable, Parts, for_backward, parts_of, table_from

_TABLE = "Tensor neighbours, Tensor? order, Tensor? plan, bool flipped"
# A registered product takes its table in both directions, since its gradient needs the other. That may be `NO_PARTS`.
_TABLES = f"{_TABLE}, Tensor? back_neighbours, Tensor? back_order, Tensor? back_plan, bool back_flipped"
_SETTINGS = "bool outputs_first=False, bool tf32=False"

Setup = tuple[NeighbourTable, bool, bool]  # the arguments that follow a product's operands


def _layer(features: Tensor, tf32: bool, inputs: int, outputs: int) -> Layer:
    # The compiler cannot follow the question, and gets only plans that are there already.
    return Layer(features.dtype, tf32 or (not is_compiling() and takes_tf32(features)), inputs, outputs)


def _way_ahead(table: NeighbourTable, features: Tensor, outputs: int, tf32: bool) -> Parts:
    if features.shape[0] != table.num_inputs:
        raise ValueError(f"features has shape {list(features.shape)}, expected [{table.num_inputs}, channels]")
    return parts_of(table, _layer(features, tf32, features.shape[1], outputs))


def _way_back(table: NeighbourTable, features: Tensor, outputs: int, tf32: bool) -> Parts:
    return parts_of(table.reversed(), _layer(features, tf32, outputs, features.shape[1]))


def _gather_tables(features: Tensor, second: Any, third: Any, *rest: Any) -> tuple[Any, ...]:
    return features, second, third, table_from(features.shape[0], rest[:4], rest[4:8]), *rest[8:]


def _spread_convolve(
    features: Tensor, weight: Tensor, bias: Tensor | None, table: NeighbourTable, outputs_first: bool, tf32: bool
) -> tuple[Any, ...]:
    layer = table, features, weight.shape[0 if outputs_first else -1], tf32
    tables = *_way_ahead(*layer), *(_way_back(*layer) if needs_gradient(features) else NO_PARTS)
    return features, weight, bias, *tables, outputs_first, tf32


def _run_convolve(
    features: Tensor, weight: Tensor, bias: Tensor | None, table: NeighbourTable, outputs_first: bool, tf32: bool
) -> Tensor:
    ahead, tf32 = table._ahead.ready(table._back), tf32 or takes_tf32(features)
    return native.convolve(features, weight, bias, ahead, table._flipped, outputs_first, tf32, table_ops.architecture)


@op(
    f"convolve(Tensor features, Tensor weight, Tensor? bias, {_TABLES}, {_SETTINGS}) -> Tensor",
    _run_convolve,
    Bundle(_spread_convolve, _gather_tables),
)
def convolve(features: Tensor, weight: Tensor, bias: Tensor | None, neighbours: Tensor, *rest: Any) -> Tensor:
    *_, outputs_first, _ = rest
    return features.new_empty(neighbours.shape[1], weight.shape[0 if outputs_first else -1])


def _spread_convolve_normalize(features: Tensor, weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    *epilogue, table, outputs_first, tf32 = rest
    ahead = _way_ahead(table, features, weight.shape[0 if outputs_first else -1], tf32)
    return features, weight, *epilogue, *ahead, outputs_first, tf32


def _gather_table(*args: Any) -> tuple[Any, ...]:
    return *args[:-6], table_from(args[0].shape[0], args[-6:-2]), *args[-2:]


def _run_convolve_normalize(*args: Any) -> Tensor:
    table, outputs_first, tf32 = args[-3:]
    ahead, tf32 = table._ahead.ready(table._back), tf32 or takes_tf32(args[0])
    return native.convolve_normalize(*args[:-3], ahead, table._flipped, outputs_first, tf32, table_ops.architecture)


# It has no derivative.
@op(
    "convolve_normalize(Tensor features, Tensor weight, Tensor? bias, Tensor? mean, Tensor? variance, Tensor? scale,"
    f" Tensor? shift, float eps, Tensor? residual, bool relu, {_TABLE}, {_SETTINGS}) -> Tensor",
    _run_convolve_normalize,
    Bundle(_spread_convolve_normalize, _gather_table),
)
def convolve_normalize(features: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    *_, neighbours, _, _, _, outputs_first, _ = rest
    return features.new_empty(neighbours.shape[1], weight.shape[0 if outputs_first else -1])


def _spread_weight_gradient(
    features: Tensor, grad: Tensor, wide: bool, table: NeighbourTable, outputs_first: bool, tf32: bool
) -> tuple[Any, ...]:
    back = _way_back(table, features, grad.shape[1], tf32) if needs_gradient(features) else NO_PARTS
    return features, grad, wide, *parts_of(table), *back, outputs_first, tf32


def _run_weight_gradient(
    features: Tensor, grad: Tensor, wide: bool, table: NeighbourTable, outputs_first: bool, tf32: bool
) -> Tensor:
    ahead, settings = table._ahead.ready(table._back), (outputs_first, tf32 or takes_tf32(features))
    return native.weight_gradient(features, grad, wide, ahead, table._flipped, *settings, table_ops.architecture)


@op(
    f"weight_gradient(Tensor features, Tensor grad, bool wide, {_TABLES}, {_SETTINGS}) -> Tensor",
    _run_weight_gradient,
    Bundle(_spread_weight_gradient, _gather_tables),
)
def weight_gradient(features: Tensor, grad: Tensor, wide: bool, neighbours: Tensor, *rest: Any) -> Tensor:
    (*_, outputs_first, _), taps, inputs, outputs = rest, neighbours.shape[0], features.shape[1], grad.shape[1]
    shape = (outputs, taps, inputs) if outputs_first else (taps, inputs, outputs)
    return features.new_empty(shape, dtype=torch.float32 if wide else features.dtype)


def _spread_both_gradients(
    features: Tensor, weight: Tensor, grad: Tensor, table: NeighbourTable, outputs_first: bool, tf32: bool, added: Any
) -> tuple[Any, ...]:
    tables = *parts_of(table), *_way_back(table, features, grad.shape[1], tf32)
    return features, weight, grad, *tables, outputs_first, tf32, added


def _run_both_gradients(
    features: Tensor, weight: Tensor, grad: Tensor, table: NeighbourTable, outputs_first: bool, tf32: bool, added: Any
) -> tuple[Tensor, Tensor]:
    ahead = table._ahead.ready(table._back)
    back = ahead if table._back is table._ahead else table._back.ready(ahead)
    tables, tf32 = (ahead, table._flipped, back, table._back_flipped), tf32 or takes_tf32(features)
    return native.both_gradients(features, weight, grad, added, *tables, outputs_first, tf32, table_ops.architecture)


# The gradients of `convolve` to the features and to the weight, in one native call. The first includes `added`, which
# only fused code gives.
@op(
    f"both_gradients(Tensor features, Tensor weight, Tensor grad, {_TABLES}, {_SETTINGS}, Tensor? added=None)"
    " -> (Tensor, Tensor)",
    _run_both_gradients,
    Bundle(_spread_both_gradients, _gather_tables),
)
def both_gradients(features: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    wide = weight.dtype is torch.float32
    return features.new_empty(features.shape), features.new_empty(weight.shape, dtype=weight.dtype if wide else None)


convolve.examine_only("features", "weight", "bias")
convolve_normalize.examine_only("features", "weight", "bias", "mean", "variance", "scale", "shift", "residual")
weight_gradient.examine_only("features", "grad")
both_gradients.examine_only("features", "weight", "grad")


# As for a dense convolution's padding, a tap counts whether or not its neighbour is there.
@convolve.count_flops_with
def _convolve_flops(features: Size, weight: Size, bias: Size | None, neighbours: Size, *_: object) -> int:
    return 2 * neighbours[1] * math.prod(weight)


@weight_gradient.count_flops_with
def _weight_gradient_flops(features: Size, grad: Size, wide: bool, neighbours: Size, *_: object) -> int:
    return 2 * math.prod(neighbours) * features[1] * grad[1]


@both_gradients.count_flops_with
def _both_gradients_flops(features: Size, weight: Size, grad: Size, *_: object) -> int:
    return 2 * (features[0] + grad[0]) * math.prod(weight)


def _features_gradient(grad: Tensor, weight: Tensor, table: NeighbourTable, outputs_first: bool, tf32: bool) -> Tensor:
    """The convolution of `grad` over the table back, with each tap's weights transposed."""
    transposed = weight.flatten(1, -2).transpose(0, 1) if outputs_first else weight.mT
    return convolve(grad, transposed, None, table.reversed(), False, tf32)


@both_gradients.differentiate_as
def _each_gradient(features: Tensor, weight: Tensor, grad: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *setup, added = rest
    by_weight = weight_gradient(features, grad, weight.dtype is torch.float32, *setup)
    by_features = _features_gradient(grad, weight, *setup)
    return by_features if added is None else by_features + added, by_weight.view(weight.shape)


def gradients(
    grad: Tensor, features: Tensor | None, weight: Tensor | None, like_weight: Any, setup: Setup
) -> Gradients:
    """The gradient to the features if `weight` is given, and to the weight if `features` is. Without `weight`, it reads
    that one's shape and dtype from `like_weight`."""
    if features is None:
        return None if weight is None else _features_gradient(grad, weight, *setup), None
    if weight is None:
        shape, dtype = like_weight
        return None, weight_gradient(features, grad, dtype is torch.float32, *setup).view(shape)
    return both_gradients(features, weight, grad, *setup, None)


@convolve.differentiate_with
class Convolve:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        (features, weight, bias, table, outputs_first, tf32), needs = inputs, ctx.needs_input_grad
        setup = for_backward(table), outputs_first, tf32
        ctx.save_for_backward(features if needs[1] else None, weight if needs[0] else None)
        ctx.kept = needs[0] or (weight.shape, weight.dtype), needs[2] and (bias.shape, bias.dtype), setup

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (features, weight), (like_weight, like_bias, setup) = ctx.saved_tensors, ctx.kept
        by_bias = grad.sum(0, dtype=like_bias[1]).view(like_bias[0]) if like_bias else None
        return *gradients(grad, features, weight, like_weight, setup), by_bias, None, None, None


@weight_gradient.differentiate_with
class WeightGradient:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.setup = inputs[3:]

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> Gradients:
        (features, grad), needs = ctx.saved_tensors, ctx.needs_input_grad
        by_features = _features_gradient(grad, weight, *ctx.setup) if needs[0] else None
        return by_features, convolve(features, weight, None, *ctx.setup) if needs[1] else None, None, None, None, None
