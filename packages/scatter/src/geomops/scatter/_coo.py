"""Reductions along the last axis of an index, which is usually sorted, with torch_scatter's names and arguments."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _reduce
from ._call import Call, flat_groups, last_axis
from ._portable import refuse_onnx
from ._rows import NUMBERS, WITH_COMPLEX, Rows, check_out, expand, require_reduction, with_own_entries
from ._runtime.checks import require_dtype
from ._scripting import is_scripting, scriptable


@scriptable
def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """`scatter` along axis ``index.dim() - 1``, so that an ``[N]`` index groups the rows of `src`.

    The index may be in any order. One that ascends is not sorted again, and so is quicker.

    Args:
        src: the values, ``[..., N, ...]``. Floating or integer, or complex except for min and max.
        index: their groups, ``[..., N]``, int64 or int32. Its axes of size 1 broadcast to those of `src`.
        out: ``[..., M, ...]``, updated in place and returned. Its old values take part.
        dim_size: M, the number of groups, if there is no `out`. Without either it is ``index.max() + 1``, which
            waits for the device.
        reduce: "sum" or "add", "mean" (an integer mean rounds toward zero), "min" or "max".

    Returns:
        ``[..., M, ...]``, in the dtype of `src`. An empty group gives 0.

    Example:
        >>> import torch
        >>> from geomops.scatter import segment_coo
        >>> segment_coo(torch.tensor([[1, 2], [3, 4], [5, 6]]), torch.tensor([0, 0, 1]))
        tensor([[4, 6],
                [5, 6]])
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.segment_coo(src, index, out, dim_size, reduce)
    require_reduction(reduce)
    dim = last_axis(index, "index", src)
    if reduce in ("min", "max"):
        return _reduce.extremum_values(Call(src, index, dim, out, dim_size), reduce == "max")
    return _reduce.sum(Call(src, index, dim, out, dim_size, WITH_COMPLEX), reduce == "mean", "trunc")


@scriptable
def segment_sum_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """`segment_coo` with ``reduce="sum"``. `segment_add_coo` is another name for it.

    Args:
        src: the values, ``[..., N, ...]``.
        index: their groups, ``[..., N]``.
        out: ``[..., M, ...]``, updated in place and returned. Its old values take part.
        dim_size: M, the number of groups. By default ``index.max() + 1``.

    Returns:
        ``[..., M, ...]``.
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.segment_sum_coo(src, index, out, dim_size)
    return segment_coo(src, index, out, dim_size, "sum")


segment_add_coo = segment_sum_coo


@scriptable
def segment_mean_coo(src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None) -> Tensor:
    """`segment_coo` with ``reduce="mean"``.

    Args:
        src: the values, ``[..., N, ...]``.
        index: their groups, ``[..., N]``.
        out: ``[..., M, ...]``, updated in place and returned. Its old values take part.
        dim_size: M, the number of groups. By default ``index.max() + 1``.

    Returns:
        ``[..., M, ...]``.
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.segment_mean_coo(src, index, out, dim_size)
    return segment_coo(src, index, out, dim_size, "mean")


@scriptable
def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`segment_coo` with ``reduce="max"``, and the positions of the winners.

    Args:
        src: the values, ``[..., N, ...]``.
        index: their groups, ``[..., N]``.
        out: ``[..., M, ...]``, updated in place and returned. Its old values take part.
        dim_size: M, the number of groups. By default ``index.max() + 1``.

    Returns:
        The ``[..., M, ...]`` values and their int64 positions, as from `scatter_max`.
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.segment_max_coo(src, index, out, dim_size)
    return _reduce.extremum(Call(src, index, last_axis(index, "index", src), out, dim_size), True)


@scriptable
def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """`segment_coo` with ``reduce="min"``, and the positions of the winners.

    Args:
        src: the values, ``[..., N, ...]``.
        index: their groups, ``[..., N]``.
        out: ``[..., M, ...]``, updated in place and returned. Its old values take part.
        dim_size: M, the number of groups. By default ``index.max() + 1``.

    Returns:
        The ``[..., M, ...]`` values and their int64 positions, as from `scatter_min`.
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.segment_min_coo(src, index, out, dim_size)
    return _reduce.extremum(Call(src, index, last_axis(index, "index", src), out, dim_size), False)


@scriptable
def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Gives each entry of `index` its group's value: the reverse of `segment_coo`.

    Args:
        src: the groups' values, ``[..., M, ...]`` with M along axis ``index.dim() - 1``. Floating or integer.
        index: ``[..., N]``, int64 or int32, in any order and below M. Its leading axes broadcast to those of `src`.
        out: ``[..., N, ...]``, overwritten and returned.

    Returns:
        ``[..., N, ...]``, in the dtype of `src`.

    Example:
        >>> import torch
        >>> from geomops.scatter import gather_coo
        >>> gather_coo(torch.tensor([5, 6]), torch.tensor([0, 0, 1]))
        tensor([5, 5, 6])
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.gather_coo(src, index, out)
    require_dtype(src, "src", NUMBERS)
    dim = last_axis(index, "index", src)
    refuse_onnx("gather_coo")
    size, length = src.shape[dim], index.shape[dim]
    if out is not None:
        check_out(out, src, dim, length)
    if dim == 0:
        rows, groups = Rows(src.shape, dim, length=length), index
    else:
        index = expand(with_own_entries(index), "index", index, [*src.shape[:dim], length], src, dim)
        rows = Rows(src.shape, dim, index, dim, length)
        groups = flat_groups(rows, index, size)
    result = rows.gather(src, groups)
    return result if out is None else out.copy_(result)
