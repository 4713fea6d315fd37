"""Products with a sparse matrix: interpolation, splatting and `spmm`. ``csrc/products.h`` describes the ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import _native
from ._groups import Gradients
from ._runtime import FLOATING, Library, require_dtype, require_same_device, require_tensor

_library = Library("geomops_sparsetensor")


def weight_dtype(values: Tensor) -> torch.dtype:
    return torch.float64 if values.dtype == torch.float64 else torch.float32


@_library.op(
    "sparse_product(Tensor values, Tensor? targets, Tensor? sources, Tensor weights, SymInt size) -> Tensor",
    _native.sparse_product,
)
def sparse_product(
    values: Tensor, targets: Tensor | None, sources: Tensor | None, weights: Tensor, size: int
) -> Tensor:
    return values.new_empty(size, values.shape[1])


@_library.op("term_dots(Tensor left, Tensor right, Tensor? targets, Tensor? sources) -> Tensor", _native.term_dots)
def term_dots(left: Tensor, right: Tensor, targets: Any, sources: Any) -> Tensor:
    return left.new_empty((sources if targets is None else targets).shape, dtype=weight_dtype(left))


@sparse_product.differentiate_with
class SparseProduct(Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, targets: Tensor | None, sources: Tensor | None, weights: Tensor, size: int
    ) -> Tensor:
        ctx.save_for_backward(values if ctx.needs_input_grad[3] else None, targets, sources, weights)
        ctx.rows = values.shape[0]
        return sparse_product.rerun(ctx, values, targets, sources, weights, size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        values, targets, sources, weights = ctx.saved_tensors
        grad_values = sparse_product(grad, sources, targets, weights, ctx.rows) if ctx.needs_input_grad[0] else None
        grad_weights = term_dots(grad, values, targets, sources) if ctx.needs_input_grad[3] else None
        return grad_values, None, None, grad_weights, None


@term_dots.differentiate_with
class TermDots(Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, targets: Tensor | None, sources: Tensor | None) -> Tensor:
        ctx.save_for_backward(left, right, targets, sources)
        return term_dots.rerun(ctx, left, right, targets, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        left, right, targets, sources = ctx.saved_tensors
        grad_left = sparse_product(right, targets, sources, grad, left.shape[0])
        return grad_left, sparse_product(left, sources, targets, grad, right.shape[0]), None, None


def spmm(
    rows: Tensor,
    cols: Tensor,
    vals: Tensor,
    size: Sequence[int],
    mat: Tensor,
    is_sorted: bool = False,
    cuda_spmm_alg: int = 1,
) -> Tensor:
    """The product of a COO matrix of shape `size` and `mat`. Repeated entries add. The last two arguments are hints
    that change nothing.

    `rows`, `cols` and `vals` are ``[entries]``, `mat` is ``[size[1], C]`` and the result ``[size[0], C]``.
    """
    require_dtype(rows, "rows", (torch.int32, torch.int64))
    require_dtype(cols, "cols", (torch.int32, torch.int64))
    require_tensor(vals, "vals")
    require_dtype(mat, "mat", FLOATING)
    if rows.dim() != 1 or not rows.shape == cols.shape == vals.shape:
        shapes = [list(each.shape) for each in (rows, cols, vals)]
        raise ValueError(f"rows, cols and vals have shapes {shapes}, expected three vectors of one length")
    if len(size) != 2 or mat.dim() != 2 or size[0] < 0 or size[1] != mat.shape[0]:
        raise ValueError(f"size is {list(size)} and mat has shape {list(mat.shape)}, expected [M, N] and [N, C]")
    for each, name in ((rows, "rows"), (cols, "cols"), (vals, "vals")):
        require_same_device(each, name, mat, "mat")
    return sparse_product(mat, rows[:, None], cols[:, None], vals.to(weight_dtype(mat))[:, None], size[0])
