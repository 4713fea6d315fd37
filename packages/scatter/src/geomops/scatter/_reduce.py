"""The reductions by an index, on checked arguments: which kernel serves each, and what becomes of ``out``."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _ops, _portable
from ._call import Call
from ._rows import wide


def _suits_scatter_add(call: Call) -> bool:
    """Whether torch's own kernel gives the right sum, and sorting has nothing to gain on it."""
    src, out = call.src, call.out
    if not src.is_floating_point():
        return True
    if src.element_size() == 2 or (src.is_cuda and torch.are_deterministic_algorithms_enabled()):
        return False
    if out is not None and src.is_cuda and src.numel() < 8 * out.numel():
        return True  # rewriting all of `out` would cost more than the additions
    return call.changes_along_last_axis()


def _scatter_add(call: Call) -> Tensor:
    src, out = call.src, call.out
    if out is not None and src.is_cuda and out is not src:
        return out.scatter_add_(call.dim, call.expanded_index(), src)
    # On the CPU a bad index is an exception, which must leave `out` as it was.
    total = _portable.totals(call, src, call.expanded_index())
    return total if out is None else out.add_(total)


def sum(call: Call, mean: bool, rounding: str = "floor") -> Tensor:
    """Each group's sum or mean. `rounding` is that of an integer mean."""
    src = call.src
    if _portable.is_needed(src):
        return call.finish(_portable.sum(call, mean, rounding))
    if call.is_plain and call.out is None and src.is_floating_point():
        return _ops.group_sum(src, call.index, None, call.size, mean)
    if not mean and _suits_scatter_add(call):
        return _scatter_add(call)
    rows, groups = call.for_kernels()
    return call.finish(rows.sum(src, groups, call.size, mean, rounding, call.out))


def product(call: Call) -> Tensor:
    src, out = call.src, call.out
    if _portable.is_needed(src):
        result = _portable.product(call)
    else:
        rows, groups = call.for_kernels()
        matrix = rows.flatten(src if out is None else wide(src))  # so that the product with `out` is rounded once
        result = rows.restore(_ops.product(matrix, groups, rows.groups(call.size)), call.size, matrix.dtype)
    return result.to(src.dtype) if out is None else out.copy_(out.clone() * result)


def extremum(call: Call, largest: bool) -> tuple[Tensor, Tensor]:
    src, out = call.src, call.out
    if _portable.is_needed(src):
        values, arg = _portable.extremum(call, largest)
    else:
        rows, groups = call.for_kernels()
        values, arg = rows.extremum(src, groups, call.size, largest)
    if out is None:
        return values, arg
    nobody = src.shape[call.dim]
    beaten = (arg != nobody) & (values > out if largest else values < out)
    return out.copy_(torch.where(beaten, values, out)), torch.where(beaten, arg, nobody)


def extremum_values(call: Call, largest: bool) -> Tensor:
    if call.out is not None or _portable.is_needed(call.src):
        return extremum(call, largest)[0]
    rows, groups = call.for_kernels()
    return rows.extremum_values(call.src, groups, call.size, largest)
