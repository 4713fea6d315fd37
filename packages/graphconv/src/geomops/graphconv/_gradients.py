"""The derivatives of the ops. Each is built from the ops themselves, so derivatives of any order follow."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _ops
from ._runtime.ops import Gradients


def _over_degree(grad: Tensor, edges: Tensor, layout: Tensor | None, weighted: bool, direction: int) -> Tensor:
    """Each row over the number of terms that its vertex receives."""
    one = grad.new_ones((), dtype=torch.promote_types(grad.dtype, torch.float32))
    ones, weights = one.expand(grad.shape[0], 1), one.expand(edges.shape[0]) if weighted else None
    degree = _ops.neighbour_sum(ones, edges, layout, None, weights, None, direction, None, False)
    return (grad / degree.clamp(min=1)).to(grad.dtype)


@_ops.neighbour_sum.differentiate_with
class NeighbourSum:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        input, edges, layout, reversed_layout, weights, _, *ctx.settings = inputs
        ctx.save_for_backward(edges, layout, reversed_layout, weights, input if ctx.needs_input_grad[4] else None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        edges, layout, reversed_layout, weights, input = ctx.saved_tensors
        direction, longest, mean = ctx.settings
        needs = ctx.needs_input_grad
        if mean:
            grad = _over_degree(grad, edges, layout, weights is not None, direction)
        grad_input = None
        if needs[0]:
            layouts = (layout, None) if direction == _ops.TO_BOTH else (reversed_layout, layout)
            grad_input = _ops.neighbour_sum(
                grad, edges, *layouts, weights, None, _ops.REVERSED[direction], longest, False
            )
        grad_weights = _ops.edge_dots(grad, input, edges, direction) if needs[4] else None
        return grad_input, None, None, None, grad_weights, grad if needs[5] else None, None, None, None


@_ops.edge_sum.differentiate_with
class EdgeSum:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, edges, ctx.direction = inputs
        ctx.save_for_backward(edges)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return _ops.edge_sum(grad, ctx.saved_tensors[0], _ops.REVERSED[ctx.direction]), None, None


@_ops.edge_dots.differentiate_with
class EdgeDots:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        receivers, senders, edges, direction = inputs
        ctx.save_for_backward(receivers, senders, edges)
        ctx.direction = direction

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        receivers, senders, edges = ctx.saved_tensors

        def send(rows: Tensor, direction: int) -> Tensor:
            return _ops.neighbour_sum(rows, edges, None, None, grad, None, direction, None, False)

        return send(senders, ctx.direction), send(receivers, _ops.REVERSED[ctx.direction]), None, None
