"""The reductions from torch's own ops, for the calls that our kernels cannot serve."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._call import Call, broadcast, is_traced
from ._rows import wide
from ._runtime.checks import MAX_COUNT
from ._runtime.watchers import in_forward_mode, is_intercepted, is_jit_tracing


def is_needed(src: Tensor) -> bool:
    """For complex values, devices other than the CPU and CUDA, forward-mode derivatives and ONNX."""
    return src.is_complex() or not (src.is_cuda or src.is_cpu or src.is_meta) or in_forward_mode() or _is_for_onnx()


def _is_for_onnx() -> bool:
    return (is_compiling() or is_jit_tracing()) and torch.onnx.is_in_onnx_export()


def refuse_onnx(what: str) -> None:
    if _is_for_onnx():
        raise RuntimeError(f"{what} cannot be exported to ONNX: only scatter, scatter_std and segment_coo can")


def _filled(call: Call, like: Tensor, value: float) -> Tensor:
    shape = list(like.shape)
    shape[call.dim] = call.size
    return like.new_full(shape, value)


def totals(call: Call, values: Tensor, index: Tensor) -> Tensor:
    """Each group's sum, in the dtype of `values`. On the CPU this is also what finds a bad index."""
    zeros = _filled(call, values, 0)
    add = zeros.scatter_add if is_intercepted((index,)) else zeros.scatter_add_  # vmap may map the index alone
    try:
        return add(call.dim, index, values)
    except RuntimeError as error:
        if "out of bounds" in str(error):
            raise IndexError(str(error)) from None
        raise


def counts(call: Call, index: Tensor) -> Tensor:
    return totals(call, torch.ones_like(index), index)


def sum(call: Call, mean: bool, rounding: str) -> Tensor:
    index = call.expanded_index()
    result = totals(call, wide(call.src), index)
    if call.out is not None:
        result = result + call.out
    if mean:
        is_whole = not (result.is_floating_point() or result.is_complex())
        result = result.div(counts(call, index).clamp(min=1), rounding_mode=rounding if is_whole else None)
    return result.to(call.src.dtype)


def product(call: Call) -> Tensor:
    """Each group's product, not yet rounded to the dtype of `src`."""
    factors, index, dim = wide(call.src), call.expanded_index(), call.dim
    if not factors.is_complex() and not in_forward_mode():
        return _filled(call, factors, 1).scatter_reduce(dim, index, factors, "prod")
    # torch's product serves neither of those. So sort, multiply over doubling distances, and take each group's last.
    sizes = counts(call, index)
    index, order = index.sort(dim=dim, stable=True)
    factors, positions, distance = factors.gather(dim, order), _positions(call), 1
    while distance < (MAX_COUNT if is_traced() else index.shape[dim]):
        joins = (positions >= distance) & (index.roll(distance, dim) == index)
        factors, distance = factors * factors.roll(distance, dim).where(joins, 1), 2 * distance
    return _select(call, factors, (sizes.cumsum(dim) - 1).masked_fill(sizes == 0, index.shape[dim]), 1)


def _positions(call: Call) -> Tensor:
    return broadcast(torch.arange(call.src.shape[call.dim], device=call.src.device), call.src, call.dim)


def _select(call: Call, values: Tensor, positions: Tensor, beyond: int) -> Tensor:
    """The values at these positions, and `beyond` for the position past the last."""
    shape = list(values.shape)
    shape[call.dim] = 1
    return torch.cat([values, values.new_full(shape, beyond)], call.dim).gather(call.dim, positions)


def extremum(call: Call, largest: bool) -> tuple[Tensor, Tensor]:
    """Each group's extreme value, and the position of the first entry that holds it."""
    values, index, dim = wide(call.src.detach()), call.expanded_index(), call.dim
    ends = (-torch.inf, torch.inf) if values.is_floating_point() else (-(2**63), 2**63 - 1)
    worst, length = ends[0 if largest else 1], values.shape[dim]
    entries = values.masked_fill(values != values, worst)
    best = _filled(call, values, worst).scatter_reduce(dim, index, entries, "amax" if largest else "amin")
    candidates = _positions(call).masked_fill(values != best.gather(dim, index), length)
    winners = (_filled(call, index, 0) + length).scatter_reduce(dim, index, candidates, "amin")
    return _select(call, call.src, winners, 0), winners


def squared_distances(call: Call) -> tuple[Tensor, Tensor]:
    """Each group's sum of squared distances from its mean, and its size."""
    values, index, dim = wide(call.src), call.expanded_index(), call.dim
    sizes = counts(call, index)
    # Measured from a member, equal values are exactly 0, and so is their mean.
    members = _filled(call, values, -torch.inf).scatter_reduce(dim, index, values.detach(), "amax")
    values = values - members.gather(dim, index)
    distances = values - (totals(call, values, index) / sizes.clamp(min=1)).gather(dim, index)
    return totals(call, distances * distances, index), sizes
