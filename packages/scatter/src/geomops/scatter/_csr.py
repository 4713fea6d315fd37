"""Reductions over consecutive entries, with torch_scatter's names and arguments."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _ops
from ._call import largest_entry, last_axis
from ._portable import refuse_onnx
from ._rows import NUMBERS, WITH_COMPLEX, Rows, check_out, expand, require_reduction, with_own_entries
from ._runtime.checks import require_dtype
from ._scripting import is_scripting, scriptable


def _checked(src: Tensor, indptr: Tensor, dtypes: tuple[torch.dtype, ...]) -> tuple[Tensor, int, int]:
    """The offsets, the axis of `src` that they divide, and the number of segments."""
    require_dtype(src, "src", dtypes)
    dim = last_axis(indptr, "indptr", src)
    refuse_onnx("a call with indptr")
    if indptr.shape[-1] == 0:
        indptr = indptr.new_zeros((*indptr.shape[:-1], 1))
    return indptr, dim, indptr.shape[-1] - 1


def _lay_out(src: Tensor, indptr: Tensor, dim: int, length: int) -> tuple[Rows, Tensor]:
    """The rows of a tensor like `src` with `length` along `dim`, and their layout."""
    if dim == 0:
        rows, offsets = Rows(src.shape, dim, length=length), indptr[None]
    else:
        indptr = expand(with_own_entries(indptr), "indptr", indptr, [*src.shape[:dim], indptr.shape[-1]], src, dim)
        rows = Rows(src.shape, dim, indptr, dim, length)
        offsets = rows.compact(indptr)[..., 0]
    return rows, _ops.group_csr(offsets, length)


def _extremum(src: Tensor, indptr: Tensor, out: Tensor | None, largest: bool) -> tuple[Tensor, Tensor]:
    indptr, dim, size = _checked(src, indptr, NUMBERS)
    if out is not None:
        check_out(out, src, dim, size)
    rows, layout = _lay_out(src, indptr, dim, src.shape[dim])
    values, arg = rows.extremum(src, layout, size, largest)
    return values if out is None else out.copy_(values), arg


@scriptable
def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduces the segments ``indptr[..., i] : indptr[..., i + 1]`` of axis ``indptr.dim() - 1``.

    Args:
        src: the values, ``[..., N, ...]``. Floating or integer, or complex except for min and max.
        indptr: ``[..., M + 1]`` offsets, int64 or int32, from 0 to N and never decreasing. Its leading axes broadcast
            to those of `src`.
        out: ``[..., M, ...]``, overwritten and returned.
        reduce: "sum" or "add", "mean" (an integer mean rounds toward zero), "min" or "max".

    Returns:
        ``[..., M, ...]``, in the dtype of `src`. An empty segment gives 0.

    Example:
        >>> import torch
        >>> from geomops.scatter import segment_csr
        >>> segment_csr(torch.tensor([5, 1, 7, 2]), torch.tensor([0, 2, 2, 4]), reduce="max")
        tensor([5, 0, 7])
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.segment_csr(src, indptr, out, reduce)
    require_reduction(reduce)
    is_extreme = reduce in ("min", "max")
    indptr, dim, size = _checked(src, indptr, NUMBERS if is_extreme else WITH_COMPLEX)
    if out is not None:
        check_out(out, src, dim, size)
    values = torch.view_as_real(src.resolve_conj()) if src.is_complex() else src
    rows, layout = _lay_out(values, indptr, dim, src.shape[dim])
    if is_extreme:
        result = rows.extremum_values(values, layout, size, reduce == "max")
    else:
        result = rows.sum(values, layout, size, reduce == "mean", "trunc")
    if src.is_complex():
        result = torch.view_as_complex(result)
    return result if out is None else out.copy_(result)


@scriptable
def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """`segment_csr` with ``reduce="sum"``. `segment_add_csr` is another name for it.

    Args:
        src: the values, ``[..., N, ...]``.
        indptr: ``[..., M + 1]`` offsets, from 0 to N and never decreasing.
        out: ``[..., M, ...]``, overwritten and returned.

    Returns:
        ``[..., M, ...]``.
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.segment_sum_csr(src, indptr, out)
    return segment_csr(src, indptr, out, "sum")


segment_add_csr = segment_sum_csr


@scriptable
def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """`segment_csr` with ``reduce="mean"``.

    Args:
        src: the values, ``[..., N, ...]``.
        indptr: ``[..., M + 1]`` offsets, from 0 to N and never decreasing.
        out: ``[..., M, ...]``, overwritten and returned.

    Returns:
        ``[..., M, ...]``.
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.segment_mean_csr(src, indptr, out)
    return segment_csr(src, indptr, out, "mean")


@scriptable
def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`segment_csr` with ``reduce="max"``, and the positions of the winners.

    Args:
        src: the values, ``[..., N, ...]``.
        indptr: ``[..., M + 1]`` offsets, from 0 to N and never decreasing.
        out: ``[..., M, ...]``, overwritten and returned.

    Returns:
        The ``[..., M, ...]`` values and their int64 positions, as from `scatter_max`.
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.segment_max_csr(src, indptr, out)
    return _extremum(src, indptr, out, True)


@scriptable
def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`segment_csr` with ``reduce="min"``, and the positions of the winners.

    Args:
        src: the values, ``[..., N, ...]``.
        indptr: ``[..., M + 1]`` offsets, from 0 to N and never decreasing.
        out: ``[..., M, ...]``, overwritten and returned.

    Returns:
        The ``[..., M, ...]`` values and their int64 positions, as from `scatter_min`.
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.segment_min_csr(src, indptr, out)
    return _extremum(src, indptr, out, False)


@scriptable
def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Fills each segment ``indptr[..., i] : indptr[..., i + 1]`` with entry i of `src`: the reverse of `segment_csr`.

    Args:
        src: the segments' values, ``[..., M, ...]`` with M along axis ``indptr.dim() - 1``. Floating or integer.
        indptr: ``[..., M + 1]`` offsets, as for `segment_csr`.
        out: ``[..., N, ...]``, written and returned. Without it N is ``indptr.max()``, which waits for the device.

    Returns:
        ``[..., N, ...]``, in the dtype of `src`. An entry outside every segment is 0, or keeps its value in `out`.

    Example:
        >>> import torch
        >>> from geomops.scatter import gather_csr
        >>> gather_csr(torch.tensor([5, 6]), torch.tensor([1, 3, 4]))
        tensor([0, 5, 5, 6])
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.gather_csr(src, indptr, out)
    offsets, dim, size = _checked(src, indptr, NUMBERS)
    if size != src.shape[dim]:
        raise ValueError(
            f"indptr has shape {list(indptr.shape)}, expected {src.shape[dim] + 1} offsets on its last axis for src, "
            f"of shape {list(src.shape)}"
        )
    if out is not None:
        check_out(out, src, dim)
    length = largest_entry(offsets, 0, "indptr", "out") if out is None else out.shape[dim]
    rows, layout = _lay_out(src, offsets, dim, length)
    result = rows.gather(src, layout)
    if out is None:
        return result
    positions = torch.arange(length, device=src.device)
    is_covered = (positions >= offsets[..., :1]) & (positions < offsets[..., -1:])
    return out.copy_(result.where(is_covered[(..., *[None] * (src.dim() - dim - 1))], out))
