"""Reductions by an index in any order, with torch_scatter's names and arguments."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _ops
from ._rows import NUMBERS, Rows, check_out, expand
from ._runtime.checks import FLOATING, require_count, require_dtype, require_integer, require_same_device
from ._runtime.watchers import is_constant, is_jit_tracing

_INDEX = (torch.int64,)


def size_of(index: Tensor, dim_size: int | None) -> Any:
    """The number of groups. Without `dim_size` this waits for the device. Under `torch.jit.trace`, whose sizes are
    tensors, it stays one."""
    traced = not torch.compiler.is_compiling() and is_jit_tracing()
    if dim_size is not None:
        require_integer(dim_size, "dim_size")
        if type(dim_size) is int and dim_size < 0:
            raise ValueError(f"dim_size is {dim_size}, expected 0 or more")
        return _value_of(dim_size, "dim_size") if isinstance(dim_size, Tensor) and not traced else dim_size
    # An index that is all negative still needs a group, to be reported as outside it.
    if traced:
        return torch.cat([index.flatten().clamp(min=0) + 1, index.new_zeros(1)]).max()
    require_count(index.shape[0] if index.dim() == 1 else 0, "rows")
    return torch.sym_max(_value_of(index.max(), "index"), 0) + 1 if index.numel() else 0


def _value_of(number: Tensor, name: str) -> Any:
    try:
        return number.item()
    except RuntimeError as error:
        if is_constant(number):
            raise
        raise RuntimeError(
            f"the number of groups comes from the values of {name}, which vmap, tracing without symbolic shapes and "
            "fake or meta tensors cannot read: pass dim_size as an int"
        ) from error


class _Call:
    """The arguments of one reduction, checked."""

    def __init__(self, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None) -> None:
        require_dtype(src, "src", NUMBERS)
        require_dtype(index, "index", _INDEX)
        require_same_device(index, "index", src, "src")
        require_integer(dim, "dim")
        axes = src.dim()
        if not -axes <= dim < axes:
            raise IndexError(f"dim is {dim}, expected an axis of src, which has shape {list(src.shape)}")
        self.dim = dim = dim % axes
        self.is_plain = dim == 0 and axes <= 2 and index.shape == src.shape[:1]
        self._index, self._src = index, src
        if not self.is_plain:
            self._index = self.expanded_index()
        if out is not None:
            check_out(out, src, dim)
        require_count(src.shape[dim], "rows")
        self.size = size_of(index, dim_size) if out is None else out.shape[dim]
        if self.is_plain:
            self.rows = Rows(src.shape, dim)
        else:
            self.rows = Rows(src.shape, dim, self._index, 0 if index.dim() == 1 else index.dim())

    def expanded_index(self) -> Tensor:
        index, axes = self._index, self._src.dim()
        if index.dim() < axes:
            leading = [1] * self.dim if index.dim() == 1 else []
            index = index.reshape([*leading, *index.shape, *[1] * (axes - len(leading) - index.dim())])
        return expand(index, "index", self._index, list(self._src.shape), self._src)

    def groups(self) -> Tensor:
        if self.is_plain:
            return self._index
        index = self.rows.compact(self._index)
        return index.flatten() if self.rows.is_one_list else _ops.flatten_index(index, self.size)


def _suits_scatter_add(src: Tensor, call: _Call, out: Tensor | None) -> bool:
    """Whether torch's own kernel gives the right sum, and sorting has nothing to gain on it."""
    if not src.is_floating_point():
        return True
    if call.is_plain and out is None:
        return False
    if src.element_size() == 2 or (src.is_cuda and torch.are_deterministic_algorithms_enabled()):
        return False
    if out is not None and src.is_cuda and src.numel() < 8 * out.numel():
        return True  # rewriting all of `out` would cost more than the additions
    return not call.is_plain and (call.dim == src.dim() - 1 or call.expanded_index().stride(-1) != 0)


def _scatter_add(src: Tensor, call: _Call, out: Tensor | None) -> Tensor:
    if out is not None and src.is_cuda and out is not src:
        return out.scatter_add_(call.dim, call.expanded_index(), src)
    # On the CPU a bad index is an exception, which must leave `out` as it was.
    shape = list(src.shape)
    shape[call.dim] = call.size
    try:
        total = src.new_zeros(shape).scatter_add_(call.dim, call.expanded_index(), src)
    except RuntimeError as error:
        if "out of bounds" in str(error):
            raise IndexError(str(error)) from None
        raise
    return total if out is None else out.add_(total)


def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Sums the entries of `src` that share an `index` along `dim`. An empty group gives 0.

    Args:
        src: floating or integer, of any shape.
        index: int64, in any order. A 1-D index lies along `dim`; a shorter one gains trailing axes; then it is
            expanded to the shape of `src`.
        dim: the axis to reduce.
        out: updated in place and returned. Its old values take part.
        dim_size: the number of groups, if there is no `out`. Without either it is ``index.max() + 1``, which
            waits for the device.

    Returns:
        A tensor with the shape of `src`, but for the number of groups along `dim`.
    """
    call = _Call(src, index, dim, out, dim_size)
    if _suits_scatter_add(src, call, out):
        return _scatter_add(src, call, out)
    result = call.rows.sum(src, call.groups(), call.size, False, "floor", out)
    return result if out is None else out.copy_(result)


scatter_add = scatter_sum


def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """As `scatter_sum`, divided by each group's size. An integer mean rounds down."""
    call = _Call(src, index, dim, out, dim_size)
    result = call.rows.sum(src, call.groups(), call.size, True, "floor", out)
    return result if out is None else out.copy_(result)


def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """As `scatter_sum`, for products. An empty group gives 1."""
    call = _Call(src, index, dim, out, dim_size)
    rows, matrix = call.rows, call.rows.flatten(src)
    if out is not None and matrix.element_size() == 2:
        matrix = matrix.float()  # so that the product with the old values is rounded once
    product = _ops.product(matrix, call.groups(), rows.groups(call.size))
    if out is None:
        return rows.restore(product, call.size, src.dtype)
    return out.copy_(out.clone() * rows.restore(product, call.size, product.dtype))


def _extremum(src: Tensor, call: _Call, out: Tensor | None, largest: bool) -> tuple[Tensor, Tensor]:
    values, arg = call.rows.extremum(src, call.groups(), call.size, largest)
    if out is None:
        return values, arg
    beaten = (arg != call.rows.length) & (values > out if largest else values < out)
    return out.copy_(torch.where(beaten, values, out)), torch.where(beaten, arg, call.rows.length)


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each group's largest value, and the int64 position along `dim` of the first entry that holds it.

    That entry takes the whole gradient, and NaN counts as absent. An empty group gives 0 and ``src.size(dim)``; so
    does an old value of `out` that is not beaten, except that it stays. The arguments are `scatter_sum`'s.
    """
    return _extremum(src, _Call(src, index, dim, out, dim_size), out, True)


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """As `scatter_max`, for the smallest value."""
    return _extremum(src, _Call(src, index, dim, out, dim_size), out, False)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """The values of `scatter_sum` ("sum" or "add"), `scatter_mean`, `scatter_mul`, `scatter_min` or `scatter_max`."""
    if reduce in ("sum", "add"):
        return scatter_sum(src, index, dim, out, dim_size)
    if reduce == "mean":
        return scatter_mean(src, index, dim, out, dim_size)
    if reduce == "mul":
        return scatter_mul(src, index, dim, out, dim_size)
    if reduce not in ("min", "max"):
        raise ValueError(f"reduce is {reduce!r}, expected 'sum', 'add', 'mean', 'mul', 'min' or 'max'")
    call = _Call(src, index, dim, out, dim_size)
    if out is not None:
        return _extremum(src, call, out, reduce == "max")[0]
    return call.rows.extremum_values(src, call.groups(), call.size, reduce == "max")


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """A softmax within each group, with the shape of the floating `src`. The arguments are `scatter_sum`'s."""
    require_dtype(src, "src", FLOATING)
    call = _Call(src, index, dim, None, dim_size)
    rows, count = call.rows, call.rows.groups(call.size)
    layout = _ops.group_index(call.groups(), count)  # sorted here, so that backward need not sort again
    return rows.restore(_ops.softmax(rows.flatten(src), layout, count), rows.length, src.dtype)
