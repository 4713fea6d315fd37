"""The arguments that every reduction by an index shares: their checks, their broadcasting and the result's size."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _ops
from ._rows import INTEGERS, NUMBERS, Rows, check_out, expand, with_own_entries
from ._runtime.checks import require_count, require_dtype, require_integer, require_same_device, require_tensor
from ._runtime.watchers import is_constant, is_jit_tracing
from ._scripting import is_scripting


def size_of(index: Tensor, dim_size: int | None) -> Any:
    """The number of groups. Without `dim_size` this waits for the device. Under `torch.jit.trace`, whose sizes are
    tensors, it stays one."""
    if dim_size is None:
        require_count(index.shape[0] if index.dim() == 1 else 0, "rows")
        return largest_entry(index, 1, "index", "dim_size as an int")
    if type(dim_size) is not int:
        if isinstance(dim_size, Tensor) and not is_traced():
            dim_size = _value_of(dim_size, "dim_size", "dim_size as an int")
        require_integer(dim_size, "dim_size")
        if isinstance(dim_size, (Tensor, torch.SymInt)):
            return dim_size
        dim_size = int(dim_size)
    # To the compiler, a number that comes from the data is an int too, but one that it cannot compare.
    if not is_dynamo_compiling() and dim_size < 0:
        raise ValueError(f"dim_size is {dim_size}, expected 0 or more")
    return dim_size


def is_traced() -> bool:
    return not torch.compiler.is_compiling() and is_jit_tracing()


def largest_entry(tensor: Tensor, more: int, name: str, instead: str) -> Any:
    """``tensor.max() + more``, or 0 if it is empty. A negative entry counts as 0, for a kernel to report."""
    count = tensor.numel()
    if type(count) is int:
        return torch.sym_max(_value_of(tensor.max(), name, instead), 0) + more if count else 0
    # Whether it is empty is known only when the traced or exported program runs.
    entries = tensor.flatten().long()
    largest = torch.cat([entries.clamp(min=0) + more, entries.new_zeros(1)]).max()
    return largest if is_traced() else torch.sym_max(_value_of(largest, name, instead), 0)


def _value_of(number: Tensor, name: str, instead: str) -> Any:
    try:
        return number.item()
    except RuntimeError as error:
        if is_constant(number):
            raise
        raise RuntimeError(
            f"the size of the result depends on the data in {name}, which vmap, tracing without symbolic shapes and "
            f"fake or meta tensors cannot read: pass {instead}"
        ) from error


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expands an index to the shape of the values, as every reduction here does.

    Args:
        src: the index. If it is 1-D it lies along `dim`. It then gains trailing axes, and its axes of size 1 stretch.
        other: the values, of any shape.
        dim: an axis of `other`.

    Returns:
        A view of `src`, with the shape of `other`.

    Example:
        >>> import torch
        >>> from geomops.scatter import broadcast
        >>> broadcast(torch.tensor([0, 1]), torch.ones(2, 3), 0)
        tensor([[0, 0, 0],
                [1, 1, 1]])
    """
    if not is_scripting():
        require_tensor(src, "src")
        require_tensor(other, "other")
        dim = _checked_axis(dim, other, "other")
        require_count(other.shape[dim], "rows")
        return expand(_aligned(src, dim, other.dim()), "src", src, list(other.shape), other, dim, "other")
    return _aligned(src, dim + other.dim() if dim < 0 else dim, other.dim()).expand_as(other)


def _checked_axis(dim: int, tensor: Tensor, name: str) -> int:
    require_integer(dim, "dim")
    axes = tensor.dim()
    if not -axes <= dim < axes:
        raise IndexError(f"dim is {dim}, expected an axis of {name}, which has shape {list(tensor.shape)}")
    return dim % axes


def _aligned(index: Tensor, dim: int, axes: int) -> Tensor:
    for _ in range(dim if index.dim() == 1 else 0):
        index = index.unsqueeze(0)
    for _ in range(axes - index.dim()):
        index = index.unsqueeze(-1)
    return index


def last_axis(index: Tensor, name: str, src: Tensor) -> int:
    """The axis of `src` along which a sorted index or a list of offsets lies."""
    require_tensor(src, "src")
    require_dtype(index, name, INTEGERS)
    require_same_device(index, name, src, "src")
    if not 0 < index.dim() <= src.dim():
        raise ValueError(f"{name} has shape {list(index.shape)}, expected 1 to {src.dim()} axes, the number in src")
    return index.dim() - 1


def flat_groups(rows: Rows, expanded: Tensor, size: int) -> Tensor:
    """The group of each row, from the index that `rows` was made for."""
    index = rows.compact(expanded)
    return index.flatten() if rows.is_one_list else _ops.flatten_index(index.long(), size)


class Call:
    """The arguments of one reduction, checked. It `is_plain` if `src` is rows by channels, with an index a row."""

    __slots__ = "_expanded", "dim", "index", "is_plain", "out", "size", "src"

    def __init__(
        self,
        src: Tensor,
        index: Tensor,
        dim: int,
        out: Tensor | None,
        dim_size: int | None,
        dtypes: tuple[torch.dtype, ...] = NUMBERS,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        # One test first, since a small call's time is all in Python.
        are_tensors = isinstance(src, Tensor) and isinstance(index, Tensor)
        if not (are_tensors and src.dtype in dtypes and index.dtype in INTEGERS and src.device == index.device):
            require_dtype(src, "src", dtypes)
            require_dtype(index, "index", INTEGERS)
            require_same_device(index, "index", src, "src")
        self.src, self.index, self.out = src, index, out
        shape = src.shape
        self.dim = dim = 0 if type(dim) is int and dim == 0 and shape else _checked_axis(dim, src, "src")
        self.is_plain = dim == 0 and len(shape) <= 2 and index.shape == (shape[0],)
        self._expanded = None if self.is_plain else self._expand(index)
        if out is not None:
            check_out(out, src, dim, None, out_dtype)
        require_count(shape[dim], "rows")
        self.size = size_of(index, dim_size) if out is None else out.shape[dim]

    def _expand(self, index: Tensor) -> Tensor:
        src, dim = self.src, self.dim
        return expand(_aligned(with_own_entries(index), dim, src.dim()), "index", index, list(src.shape), src, dim)

    def expanded_index(self) -> Tensor:
        """The index with the shape of `src`, in int64, for torch's own ops."""
        if self.index.dtype != torch.int64:
            return self._expand(self.index.long())
        return self._expand(self.index) if self._expanded is None else self._expanded

    def changes_along_last_axis(self) -> bool:
        """Whether neighbours in `src` may belong to different groups, although it has channels."""
        if self._expanded is None:
            return False
        axes = self.src.dim()
        return self.dim == axes - 1 or self._expanded.stride(-1) != 0 or (self.index.dim() == axes and is_traced())

    def for_kernels(self) -> tuple[Rows, Tensor]:
        """How to see `src` as rows by channels, and the group of each row."""
        if self._expanded is None or (self.dim == 0 and self.index.shape == (self.src.shape[0],)):
            return Rows(self.src.shape, 0), self.index
        own_axes = self.index.dim()
        rows = Rows(self.src.shape, self.dim, self._expanded, 0 if own_axes == 1 else own_axes)
        return rows, flat_groups(rows, self._expanded, self.size)

    def sorted(self) -> tuple[Rows, Tensor, int]:
        """The rows, their layout and the number of groups in it. With a layout, backward need not sort again."""
        rows, groups = self.for_kernels()
        count = rows.groups(self.size)
        return rows, _ops.group_index(groups, count), count

    def finish(self, result: Tensor) -> Tensor:
        return result if self.out is None else self.out.copy_(result)
