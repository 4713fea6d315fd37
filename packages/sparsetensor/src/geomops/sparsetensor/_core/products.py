"""Products with a sparse matrix: interpolation, splatting and `spmm`. ``csrc/products.h`` describes the ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._runtime.native import native
from .._runtime.ops import Gradients, op


def weight_dtype(values: Tensor) -> torch.dtype:
    return torch.float64 if values.dtype == torch.float64 else torch.float32


@op(
    "sparse_product(Tensor values, Tensor? targets, Tensor? sources, Tensor weights, SymInt size) -> Tensor",
    native.sparse_product,
)
def sparse_product(
    values: Tensor, targets: Tensor | None, sources: Tensor | None, weights: Tensor, size: int
) -> Tensor:
    return values.new_empty(size, values.shape[1])


@op("term_dots(Tensor left, Tensor right, Tensor? targets, Tensor? sources) -> Tensor", native.term_dots)
def term_dots(left: Tensor, right: Tensor, targets: Any, sources: Any) -> Tensor:
    return left.new_empty((sources if targets is None else targets).shape, dtype=weight_dtype(left))


@sparse_product.differentiate_with
class SparseProduct:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        values, targets, sources, weights, _ = inputs
        ctx.save_for_backward(values if ctx.needs_input_grad[3] else None, targets, sources, weights)
        ctx.rows = values.shape[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        values, targets, sources, weights = ctx.saved_tensors
        grad_values = sparse_product(grad, sources, targets, weights, ctx.rows) if ctx.needs_input_grad[0] else None
        grad_weights = term_dots(grad, values, targets, sources) if ctx.needs_input_grad[3] else None
        return grad_values, None, None, grad_weights, None


@term_dots.differentiate_with
class TermDots:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        left, right, targets, sources = inputs
        ctx.save_for_backward(left, right, targets, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        left, right, targets, sources = ctx.saved_tensors
        grad_left = sparse_product(right, targets, sources, grad, left.shape[0])
        return grad_left, sparse_product(left, sources, targets, grad, right.shape[0]), None, None
