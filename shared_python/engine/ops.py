"""The engine's ops and their derivatives. ``conv/entries.h`` says what each computes.

A weight is ``[taps, inputs, outputs]`` or, if `outputs_first`, ``[outputs, *kernel, inputs]``. `tf32` allows TF32 even
where torch's own setting does not.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor

from .._runtime.checks import FLOATING
from .._runtime.native import native
from .._runtime.ops import Gradients, op
from .._runtime.watchers import takes_tf32

# The newest architecture whose kernels may run. Tests lower it, to run those of older chips.
architecture = 1000

_PLAN_TILE, _PLAN_BAND = 256, 64


class Table(NamedTuple):
    """A neighbour table, read one way, as the ops take it. ``conv/problem.h`` describes its parts."""

    neighbours: Any
    order: Tensor | None = None
    plan: Tensor | None = None
    flipped: bool = False


NO_TABLE = Table(None)

_TABLE = "Tensor neighbours, Tensor? order, Tensor? plan, bool flipped"
# A product takes its table in both directions, since its gradient needs the other. That one may be `NO_TABLE`.
_TABLES = f"{_TABLE}, Tensor? back_neighbours, Tensor? back_order, Tensor? back_plan, bool back_flipped"
_SETTINGS = "bool outputs_first=False, bool tf32=False"
_NOT_DIFFERENTIABLE = (None,) * (2 * len(NO_TABLE) + 2)


class Setup(NamedTuple):
    """The arguments that follow a product's operands."""

    table: Table
    back: Table
    outputs_first: bool
    tf32: bool

    @classmethod
    def of(cls, arguments: tuple[Any, ...]) -> Setup:
        return cls(Table(*arguments[:4]), Table(*arguments[4:8]), *arguments[8:])

    def arguments(self) -> tuple[Any, ...]:
        return *self.table, *self.back, self.outputs_first, self.tf32


@op(
    "reverse_table(Tensor neighbours, Tensor? order, SymInt input_rows, Tensor? input_order) -> Tensor",
    native.reverse_table,
)
def reverse_table(neighbours: Tensor, order: Tensor | None, input_rows: int, input_order: Tensor | None) -> Tensor:
    return neighbours.new_empty(neighbours.shape[0], input_rows)


def _check_table(neighbours: Tensor, input_rows: int) -> tuple[Tensor, Tensor]:
    for entry in map(int, neighbours.aminmax()) if neighbours.numel() else ():
        if not -1 <= entry < input_rows:
            raise IndexError(f"neighbours has the value {entry}, expected at least -1 and below {input_rows}")
    own = neighbours.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
    back = native.reverse_table(own, None, input_rows, None)
    lost = (own >= 0).sum(1) != (back >= 0).sum(1)
    if lost.any():
        raise ValueError(f"neighbours names an input row twice under tap {int(lost.nonzero()[0])}, expected once")
    return own, back


# A user's entries as int32, and their reverse. As an op, the checks stay in a trace: the kernels trust their tables.
@op("check_table(Tensor neighbours, SymInt input_rows) -> (Tensor, Tensor)", _check_table)
def check_table(neighbours: Tensor, input_rows: int) -> tuple[Tensor, Tensor]:
    back = neighbours.new_empty(neighbours.shape[0], input_rows, dtype=torch.int32)
    return back.new_empty(neighbours.shape), back


@op("plan_table(Tensor neighbours, Tensor? order, int groups=1) -> Tensor", native.plan_table)
def plan_table(neighbours: Tensor, order: Tensor | None, groups: int) -> Tensor:
    taps, tiles = neighbours.shape[0], (neighbours.shape[1] + _PLAN_TILE - 1) // _PLAN_TILE
    size = tiles * (_PLAN_TILE * (taps + groups) + groups * _PLAN_TILE // _PLAN_BAND)
    return neighbours.new_empty(size if neighbours.is_cuda else 0)


def wanted_plan(neighbours: Tensor, dtype: torch.dtype, tf32: bool, inputs: int, outputs: int) -> tuple[int, int]:
    """The groups of taps in the plan that a layer gains from, or 0, and the calls that it should first make without."""
    return native.wanted_plan(neighbours, FLOATING.index(dtype), tf32, inputs, outputs, architecture)


def _run_convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    neighbours: Tensor,
    order: Tensor | None,
    plan: Tensor | None,
    flipped: bool,
    *rest: Any,
) -> Tensor:
    outputs_first, tf32 = rest[-2], rest[-1] or (features.dtype is torch.float32 and takes_tf32(features))
    return native.convolve(features, weight, bias, neighbours, order, plan, flipped, outputs_first, tf32, architecture)


@op(f"convolve(Tensor features, Tensor weight, Tensor? bias, {_TABLES}, {_SETTINGS}) -> Tensor", _run_convolve)
def convolve(features: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    setup = Setup.of(rest)
    return features.new_empty(setup.table.neighbours.shape[1], weight.shape[0 if setup.outputs_first else 2])


def _run_convolve_normalize(*args: Any) -> Tensor:
    return native.convolve_normalize(*args[:-1], args[-1] or takes_tf32(args[0]), architecture)


# It has no derivative.
@op(
    "convolve_normalize(Tensor features, Tensor weight, Tensor? bias, Tensor? mean, Tensor? variance, Tensor? scale,"
    f" Tensor? shift, float eps, Tensor? residual, bool relu, {_TABLE}, {_SETTINGS}) -> Tensor",
    _run_convolve_normalize,
)
def convolve_normalize(features: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    *_, neighbours, _, _, _, outputs_first, _ = rest
    return features.new_empty(neighbours.shape[1], weight.shape[0 if outputs_first else 2])


def _run_weight_gradient(features: Tensor, grad: Tensor, wide: bool, *rest: Any) -> Tensor:
    (neighbours, order, _, flipped), _, outputs_first, tf32 = Setup.of(rest)
    tf32 = tf32 or takes_tf32(features)
    return native.weight_gradient(features, grad, neighbours, order, flipped, wide, outputs_first, tf32, architecture)


@op(f"weight_gradient(Tensor features, Tensor grad, bool wide, {_TABLES}, {_SETTINGS}) -> Tensor", _run_weight_gradient)
def weight_gradient(features: Tensor, grad: Tensor, wide: bool, *rest: Any) -> Tensor:
    setup, inputs, outputs = Setup.of(rest), features.shape[1], grad.shape[1]
    taps = setup.table.neighbours.shape[0]
    shape = (outputs, taps, inputs) if setup.outputs_first else (taps, inputs, outputs)
    return features.new_empty(shape, dtype=torch.float32 if wide else features.dtype)


def _run_both_gradients(features: Tensor, weight: Tensor, grad: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return native.both_gradients(features, weight, grad, *rest[:-1], rest[-1] or takes_tf32(features), architecture)


# The gradients of `convolve` to the features and to the weight, in one native call. It needs the table back.
@op(
    f"both_gradients(Tensor features, Tensor weight, Tensor grad, {_TABLES}, {_SETTINGS}) -> (Tensor, Tensor)",
    _run_both_gradients,
)
def both_gradients(features: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    wide = weight.dtype is torch.float32
    return features.new_empty(features.shape), features.new_empty(weight.shape, dtype=weight.dtype if wide else None)


convolve.examine_only("features", "weight", "bias")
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


def _features_gradient(grad: Tensor, weight: Tensor, input_rows: int, setup: Setup) -> Tensor:
    """The convolution of `grad` over the table back, with each tap's weights transposed."""
    table, back = setup.table, setup.back
    if back.neighbours is None:
        back = Table(reverse_table(table.neighbours, table.order, input_rows, None), flipped=table.flipped)
    transposed = weight.flatten(1, -2).transpose(0, 1) if setup.outputs_first else weight.mT
    return convolve(grad, transposed, None, *back, *table, False, setup.tf32)


@both_gradients.differentiate_as
def _each_gradient(features: Tensor, weight: Tensor, grad: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    by_weight = weight_gradient(features, grad, weight.dtype is torch.float32, *rest)
    return _features_gradient(grad, weight, features.shape[0], Setup.of(rest)), by_weight.view(weight.shape)


# What the gradients need of operands that may not be saved: the features' rows, and the weight's shape and dtype.
Operands = tuple[int, Size, torch.dtype]


def for_backward(rest: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments of a `Setup` without the forward plan. It is as large as the table, and no gradient reads it."""
    return rest and (*rest[:2], None, *rest[3:])


def gradients(
    grad: Tensor, features: Tensor | None, weight: Tensor | None, operands: Operands, rest: tuple[Any, ...]
) -> Gradients:
    """The gradient to the features if `weight` is given, and to the weight if `features` is. `rest` are the arguments
    of a `Setup`."""
    if features is not None and weight is not None and rest[len(NO_TABLE)] is not None:
        return both_gradients(features, weight, grad, *rest)
    input_rows, shape, dtype = operands
    return (
        None if weight is None else _features_gradient(grad, weight, input_rows, Setup.of(rest)),
        None if features is None else weight_gradient(features, grad, dtype is torch.float32, *rest).view(shape),
    )


@convolve.differentiate_with
class Convolve:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        features, weight, bias = inputs[:3]
        needs = ctx.needs_input_grad
        ctx.save_for_backward(features if needs[1] else None, weight if needs[0] else None)
        ctx.operands, ctx.rest = (features.shape[0], weight.shape, weight.dtype), for_backward(inputs[3:])
        ctx.bias = (bias.shape, bias.dtype) if needs[2] else None

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        features, weight = ctx.saved_tensors
        by_bias = ctx.bias and grad.sum(0, dtype=ctx.bias[1]).view(ctx.bias[0])
        return *gradients(grad, features, weight, ctx.operands, ctx.rest), by_bias, *_NOT_DIFFERENTIABLE


@weight_gradient.differentiate_with
class WeightGradient:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.setup = Setup.of(inputs[3:])

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> Gradients:
        features, grad = ctx.saved_tensors
        needs = ctx.needs_input_grad
        return (
            _features_gradient(grad, weight, features.shape[0], ctx.setup) if needs[0] else None,
            convolve(features, weight, None, *ctx.setup.arguments()) if needs[1] else None,
            None,
            *_NOT_DIFFERENTIABLE,
        )
