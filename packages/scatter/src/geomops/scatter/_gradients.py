"""The derivatives of the ops. Each is built from differentiable ops, so second derivatives follow."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _ops
from ._rows import wide
from ._runtime.ops import Gradients


@_ops.group_sum.differentiate_with
class GroupSum:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        src, groups, _, _, mean = inputs
        ctx.save_for_backward(groups)
        ctx.rows, ctx.mean = src.shape[0], mean

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (groups,) = ctx.saved_tensors
        grad_src = _ops.gather(grad, groups, ctx.rows, ctx.mean) if ctx.needs_input_grad[0] else None
        grad_initial = grad if ctx.needs_input_grad[2] else None
        if grad_initial is not None and ctx.mean:
            nothing = grad.new_zeros(()).expand(ctx.rows, *grad.shape[1:])
            grad_initial = _ops.group_sum(nothing, groups, grad, grad.shape[0], True)
        return grad_src, None, grad_initial, None, None


@_ops.gather.differentiate_with
class Gather:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        values, groups, _, mean = inputs
        ctx.save_for_backward(groups)
        ctx.size, ctx.mean = values.shape[0], mean

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return _ops.group_sum(grad, *ctx.saved_tensors, None, ctx.size, ctx.mean), None, None, None


@_ops.extremum.differentiate_with
class Extremum:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        (src, groups, *_), (_, winners) = inputs, output
        ctx.save_for_backward(groups, winners)
        ctx.set_materialize_grads(False)  # or every backward would fill a gradient for the winners
        ctx.rows = src.shape[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> Gradients:
        grad_src = None if grad is None else _ops.route(grad, *ctx.saved_tensors, ctx.rows)
        return grad_src, *[None] * (len(ctx.needs_input_grad) - 1)


@_ops.extremum_values.differentiate_as
def _values_with_winners(*args: Any) -> Tensor:
    """Finds the winners too, now that they are needed, and keeps them in 32 bits."""
    return _ops.extremum(*args, False)[0]


@_ops.route.differentiate_with
class Route:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, _, winners, _ = inputs
        ctx.save_for_backward(winners)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (winners,) = ctx.saved_tensors
        return _take(grad, winners, absent=0), None, None, None


def _take(src: Tensor, winners: Tensor, absent: int) -> Tensor:
    """The winners' values, and `absent` where there is no winner."""
    return torch.cat([src, src.new_full((1, *src.shape[1:]), absent)]).gather(0, winners.long())


def _products_of_others(src: Tensor, groups: Tensor, size: int) -> Tensor:
    """For each row, the product of the rest of its group.

    Dividing the whole product by the row fails for a factor that is 0 or not finite. So the two factors farthest
    from 1 are set aside, and multiplied in where they belong. Two make second derivatives right as well.
    """
    rows = src.shape[0]
    set_aside = torch.ones_like(src)
    for _ in range(2):
        distance = src.detach().abs().log().abs().nan_to_num(torch.inf)
        _, farthest = _ops.extremum(distance, groups, size, True, True, False)
        chosen = _ops.route(src.new_ones(farthest.shape), groups, farthest, rows).bool()
        factor = _ops.gather(_take(src, farthest, absent=1), groups, rows, False)
        set_aside = set_aside * factor.masked_fill(chosen, 1)
        src = src.masked_fill(chosen, 1)
    rest = _ops.gather(_ops.product(src, groups, size), groups, rows, False)
    return set_aside * (rest / torch.where(src.isfinite() & (src != 0), src, 1))


@_ops.product.differentiate_with
class Product:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        src, groups, _ = inputs
        ctx.save_for_backward(src, groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        src, groups = ctx.saved_tensors
        others = _products_of_others(wide(src), groups, grad.shape[0])
        return (others * _ops.gather(grad, groups, src.shape[0], False)).to(src.dtype), None, None


@_ops.softmax.differentiate_with
class Softmax:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, groups, size = inputs
        ctx.save_for_backward(output, groups)
        ctx.size = size

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return _ops.softmax_gradient(grad, *ctx.saved_tensors, ctx.size), None, None


@_ops.softmax_gradient.differentiate_with
class SoftmaxGradient:
    """The op is result * (grad - expected(grad)), where `result` weighs the rows of each group."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        grad, result, groups, size = inputs
        ctx.save_for_backward(grad, result, groups)
        ctx.size = size

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> Gradients:
        grad, result, groups = ctx.saved_tensors

        def expected(values: Tensor) -> Tensor:
            totals = _ops.group_sum(values * result, groups, None, ctx.size, False)
            return _ops.gather(totals, groups, result.shape[0], False)

        by_result = outer * (grad - expected(grad)) - grad * expected(outer)
        return _ops.softmax_gradient(outer, result, groups, ctx.size), by_result, None, None


class _FromSource:
    """For the ops whose gradient is worked out from `src`, since a rounded result would not tell enough."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        src, groups, *ctx.settings = inputs
        ctx.save_for_backward(src, groups)


@_ops.log_sum_exp.differentiate_with
class LogSumExp(_FromSource):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        _, eps = ctx.settings
        return _ops.log_sum_exp_gradient(wide(grad), *ctx.saved_tensors, None, eps, True), None, None, None


@_ops.log_softmax.differentiate_with
class LogSoftmax(_FromSource):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (src, groups), (size, eps) = ctx.saved_tensors, ctx.settings
        totals = _ops.group_sum(wide(grad), groups, None, size, False)
        return _ops.log_sum_exp_gradient(-totals, src, groups, grad, eps, False), None, None, None


@_ops.log_sum_exp_gradient.differentiate_with
class LogSumExpGradient:
    """The op is base + grad * shares, where the shares are a softmax of `src`."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        grad, src, groups, _, *ctx.settings = inputs
        ctx.save_for_backward(grad, src, groups)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> Gradients:
        grad, src, groups = ctx.saved_tensors
        size, wide_outer = grad.shape[0], wide(outer)
        shares = _ops.log_sum_exp_gradient(torch.ones_like(grad), wide(src), groups, None, *ctx.settings)
        by_grad = _ops.group_sum(wide_outer * shares, groups, None, size, False)
        by_src = _ops.softmax_gradient(wide_outer, shares, groups, size) * _ops.gather(
            grad, groups, src.shape[0], False
        )
        return by_grad, by_src.to(src.dtype), None, outer if ctx.needs_input_grad[3] else None, None, None


@_ops.squared_distances.differentiate_with
class SquaredDistances(_FromSource):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return _ops.centre(*ctx.saved_tensors, 2 * grad), None, None


@_ops.centre.differentiate_with
class Centre:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> Gradients:
        src, groups, scale = ctx.saved_tensors
        distances = _ops.centre(wide(src), groups, torch.ones_like(scale))
        by_scale = _ops.group_sum(outer * distances, groups, None, scale.shape[0], False)
        return _ops.centre(outer, groups, scale), None, by_scale
