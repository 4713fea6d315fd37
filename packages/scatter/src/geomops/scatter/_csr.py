"""Reductions over consecutive entries, with torch_scatter's names and arguments."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _ops
from ._rows import NUMBERS, Rows, check_out, expand
from ._runtime.checks import require_dtype, require_same_device


def _segments(src: Tensor, indptr: Tensor, out: Tensor | None) -> tuple[Rows, Tensor, int]:
    """Checks the arguments, and returns the rows, their layout and the number of segments."""
    require_dtype(src, "src", NUMBERS)
    require_dtype(indptr, "indptr", (torch.int64,))
    require_same_device(indptr, "indptr", src, "src")
    dim = indptr.dim() - 1
    if not 0 <= dim < src.dim():
        raise ValueError(f"indptr has shape {list(indptr.shape)}, expected 1 to {src.dim()} axes, the number in src")
    if indptr.shape[-1] == 0:
        indptr = indptr.new_zeros((*indptr.shape[:-1], 1))
    size = indptr.shape[-1] - 1
    if out is not None:
        check_out(out, src, dim, size)
    if dim == 0 and src.dim() <= 2:
        rows, offsets = Rows(src.shape, dim), indptr[None]
    else:
        indptr = expand(indptr, "indptr", indptr, [*src.shape[:dim], size + 1], src)
        rows = Rows(src.shape, dim, indptr, dim)
        offsets = rows.compact(indptr)[..., 0]
    return rows, _ops.group_csr(offsets, rows.length), size


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduces the segments ``indptr[..., i] : indptr[..., i + 1]`` of axis ``indptr.dim() - 1``.

    Args:
        src: floating or integer, of any shape.
        indptr: int64 and non-decreasing. Its leading axes broadcast to those of `src`.
        out: overwritten and returned.
        reduce: "sum" or "add", "mean" (an integer mean rounds toward zero), "min" or "max".

    Returns:
        A tensor with the shape of `src`, but for the number of segments along that axis. An empty one gives 0.
    """
    if reduce not in ("sum", "add", "mean", "min", "max"):
        raise ValueError(f"reduce is {reduce!r}, expected 'sum', 'add', 'mean', 'min' or 'max'")
    rows, layout, size = _segments(src, indptr, out)
    if reduce in ("min", "max"):
        result = rows.extremum_values(src, layout, size, reduce == "max")
    else:
        result = rows.sum(src, layout, size, reduce == "mean", "trunc")
    return result if out is None else out.copy_(result)


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """`segment_csr` with ``reduce="sum"``."""
    return segment_csr(src, indptr, out, "sum")


segment_add_csr = segment_sum_csr


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """`segment_csr` with ``reduce="mean"``."""
    return segment_csr(src, indptr, out, "mean")


def _extremum(src: Tensor, indptr: Tensor, out: Tensor | None, largest: bool) -> tuple[Tensor, Tensor]:
    rows, layout, size = _segments(src, indptr, out)
    values, arg = rows.extremum(src, layout, size, largest)
    return values if out is None else out.copy_(values), arg


def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`segment_csr` with ``reduce="max"``, and the positions of the winners, as from `scatter_max`."""
    return _extremum(src, indptr, out, True)


def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`segment_csr` with ``reduce="min"``, and the positions of the winners, as from `scatter_min`."""
    return _extremum(src, indptr, out, False)
