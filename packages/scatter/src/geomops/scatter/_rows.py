"""Shows a tensor of any shape to the ops, which know only rows and channels."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _ops
from ._runtime.checks import FLOATING, require_dtype, require_same_device
from ._runtime.watchers import checks_strides, is_constant, is_jit_tracing

NUMBERS = (*FLOATING, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
WITH_COMPLEX = (*NUMBERS, torch.complex64, torch.complex128)
INTEGERS = (torch.int32, torch.int64)  # those that an index may be


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums and products run in."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.float32 if dtype.itemsize == 2 else dtype
    return torch.int64


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor.dtype))


def with_own_entries(index: Tensor) -> Tensor:
    """A stride of 0 is taken to mean that an index does not change along that axis, but an exported program may be run
    on one that does. Under `torch.jit.trace`, `Rows` does not ask."""
    if index.dim() <= 1 or checks_strides():
        return index
    if not is_dynamo_compiling() and (0 not in index.stride() or is_jit_tracing() or is_constant(index)):
        return index
    return index.contiguous()


def _product(sizes: list[int]) -> int:
    total = 1
    for size in sizes:
        total *= size
    return total


class Rows:
    """The axes of `shape` along which `index` changes, and `dim`, become rows. The rest become channels.

    Rows are numbered as [outer, length, inner] and groups as [outer, size, inner], where `length` is along `dim`.
    `index` has been expanded, so a stride of 0 shows where it does not change. It may lack trailing axes. The
    user's own index had the first `own_axes`. Without an `index`, `dim` is 0 and the other axes are channels. For a
    gather, `shape` is that of the groups and `length` is given.
    """

    def __init__(
        self, shape: torch.Size, dim: int, index: Tensor | None = None, own_axes: int = 0, length: int | None = None
    ) -> None:
        self._shape, self._dim = shape, dim
        self.length = shape[dim] if length is None else length
        self.outer = self.inner = 1
        # None stands for the usual case, in which no axis need move.
        self._order: list[int] | None = None
        if index is None:
            return
        # A trace may be run on an index that changes along an axis where this one does not.
        uncertain = own_axes if own_axes and not is_dynamo_compiling() and is_jit_tracing() else 0
        varying = [
            axis
            for axis in range(index.dim())
            if axis == dim or axis < uncertain or shape[axis] == 0 or (shape[axis] > 1 and index.stride(axis) != 0)
        ]
        shared = [axis for axis in range(len(shape)) if axis not in varying]
        self._order = varying + shared
        self._varying = varying
        self._channels = _product([shape[axis] for axis in shared])
        self.outer = _product([shape[axis] for axis in varying if axis < dim])
        self.inner = _product([shape[axis] for axis in varying if axis > dim])

    @property
    def is_one_list(self) -> bool:
        """Whether a single list of groups along `dim` serves the whole tensor."""
        return self._order is None or len(self._varying) == 1

    def groups(self, size: int) -> int:
        return self.outer * size * self.inner

    def compact(self, index: Tensor) -> Tensor:
        """The index as [outer, its length along dim, inner], with no repeats."""
        once = index[tuple([slice(None) if axis in self._varying else 0 for axis in range(index.dim())])]
        return once.reshape(self.outer, index.shape[self._dim], self.inner)

    def flatten(self, tensor: Tensor) -> Tensor:
        """A source or a result as rows by channels. Integers become int64."""
        if self._order is not None:
            tensor = tensor.permute(self._order).reshape(self.groups(tensor.shape[self._dim]), self._channels)
        elif len(self._shape) > 2:
            tensor = tensor.flatten(1)
        return tensor if tensor.is_floating_point() else tensor.long()

    def restore(self, matrix: Tensor, size: int, dtype: torch.dtype) -> Tensor:
        """Undoes flatten(), for a tensor of `size` along `dim`."""
        if self._order is not None:
            order = self._order
            matrix = matrix.reshape([size if axis == self._dim else self._shape[axis] for axis in order])
            matrix = matrix.permute([order.index(axis) for axis in range(len(order))]).contiguous()
        elif len(self._shape) > 2:
            matrix = matrix.reshape(size, *self._shape[1:])
        return matrix if matrix.dtype == dtype else matrix.to(dtype)

    def restore_column(self, column: Tensor, size: int) -> Tensor:
        """One number for each group, in a shape that broadcasts to a restored result."""
        varying = [0] if self._order is None else self._varying
        sizes = [size if axis == self._dim else each for axis, each in enumerate(self._shape)]
        return column.reshape([each if axis in varying else 1 for axis, each in enumerate(sizes)])

    def gather(self, values: Tensor, groups: Tensor) -> Tensor:
        """Each row's copy of its group's values."""
        matrix = _ops.gather(self.flatten(values), groups, self.groups(self.length), False)
        return self.restore(matrix, self.length, values.dtype)

    def extremum(self, src: Tensor, groups: Tensor, size: int, largest: bool) -> tuple[Tensor, Tensor]:
        """Each group's extreme value, and its position along `dim`."""
        values, winners = _ops.extremum(self.flatten(src), groups, self.groups(size), largest, True, True)
        if not self.is_one_list:
            length = self.length  # a tensor under `torch.jit.trace`
            period = length.clamp(min=1) if isinstance(length, Tensor) else max(length, 1)
            winners = torch.where(winners == self.groups(length), length, winners // self.inner % period)
        return self.restore(values, size, src.dtype), self.restore(winners, size, torch.int64)

    def extremum_values(self, src: Tensor, groups: Tensor, size: int, largest: bool) -> Tensor:
        values = _ops.extremum_values(self.flatten(src), groups, self.groups(size), largest, True)
        return self.restore(values, size, src.dtype)

    def sum(
        self, src: Tensor, groups: Tensor, size: int, mean: bool, rounding: str, initial: Tensor | None = None
    ) -> Tensor:
        """Each group's sum or mean. `rounding` is that of an integer mean."""
        matrix, count = self.flatten(src), self.groups(size)
        initial = None if initial is None else self.flatten(initial)
        floating = matrix.is_floating_point()
        result = _ops.group_sum(matrix, groups, initial, count, mean and floating)
        if mean and not floating:
            ones = matrix.new_ones((matrix.shape[0], 1)[: matrix.dim()])
            result = result.div(_ops.group_sum(ones, groups, None, count, False).clamp(min=1), rounding_mode=rounding)
        return self.restore(result, size, src.dtype)


def require_reduction(reduce: str, names: tuple[str, ...] = ("sum", "add", "mean", "min", "max")) -> None:
    if reduce not in names:
        raise ValueError(f"reduce is {reduce!r}, expected {', '.join(map(repr, names[:-1]))} or {names[-1]!r}")


def check_out(out: Tensor, src: Tensor, dim: int, size: int | None = None, dtype: torch.dtype | None = None) -> None:
    """`out` is like `src` but for its size along `dim`, which is `size` if that is given, and perhaps its dtype."""
    require_dtype(out, "out", (dtype or src.dtype,))
    require_same_device(out, "out", src, "src")
    expected = list(src.shape)
    if out.dim() == src.dim():
        expected[dim] = out.shape[dim] if size is None else size
    if list(out.shape) != expected:
        raise ValueError(f"out has shape {list(out.shape)}, expected {expected}")


def expand(
    index: Tensor, name: str, given: Tensor, shape: list[int], src: Tensor, dim: int, src_name: str = "src"
) -> Tensor:
    """`index`, which is the argument `given` with its axes in place, expanded to `shape`."""
    fits = index.dim() == len(shape)
    for size, wanted in zip(index.shape, shape, strict=False):
        fits = fits and (size == wanted) | (size == 1)  # `or` would ask an exporter about a size that it cannot know
    if not fits:
        raise ValueError(
            f"{name} has shape {list(given.shape)}, which does not fit {src_name}, of shape {list(src.shape)}, when "
            f"its groups lie along axis {dim}"
        )
    return index.expand(shape)
