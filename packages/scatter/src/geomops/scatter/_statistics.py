"""Statistics of the groups of an index, with torch_scatter's names and arguments."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _ops, _portable
from ._call import Call
from ._rows import NUMBERS
from ._runtime.checks import FLOATING, require_dtype
from ._scripting import is_scripting, scriptable
from .groups import sizes_of_groups


def _checked_eps(eps: float) -> float:
    if not isinstance(eps, (int, float)) and not hasattr(eps, "__float__"):
        raise TypeError(f"eps is a {type(eps).__name__}, expected a float")
    if not eps >= 0:
        raise ValueError(f"eps is {eps}, expected 0 or more")
    return float(eps)


def _squared_distances(call: Call) -> tuple[Tensor, Tensor]:
    """Each group's sum of squared distances from its mean, and its size in a shape that broadcasts to that."""
    if _portable.is_needed(call.src):
        return _portable.squared_distances(call)
    rows, layout, count = call.sorted()
    matrix = rows.flatten(call.src)
    squares = _ops.squared_distances(matrix, layout, count)
    sizes = sizes_of_groups(layout, matrix.shape[0], count)
    return rows.restore(squares, call.size, squares.dtype), rows.restore_column(sizes, call.size)


@scriptable
def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Each group's standard deviation: ``sqrt(S / max(n - 1, 1))``, where S sums squared distances from its mean.

    Args:
        src: the values, ``[..., N, ...]`` with N along `dim`. Integers give a float32 result.
        index: their groups, as for `scatter`: ``[N]``, or any shape that broadcasts to `src`.
        dim: the axis to reduce.
        out: ``[..., M, ...]``, updated in place and returned. Its old values are added to S.
        dim_size: M, the number of groups. By default ``index.max() + 1``.
        unbiased: if false, the divisor is ``max(n, 1)``.

    Returns:
        ``[..., M, ...]``. Where S is 0, so are the result and its gradient.

    Example:
        >>> import torch
        >>> from geomops.scatter import scatter_std
        >>> scatter_std(torch.tensor([10001.0, 10003, 5]), torch.tensor([0, 0, 1]))
        tensor([1.4142, 0.0000])
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.scatter_std(src, index, dim, out, dim_size, unbiased)
    require_dtype(src, "src", NUMBERS)
    dtype = src.dtype if src.is_floating_point() else torch.float32
    call = Call(src, index, dim, out, dim_size, out_dtype=dtype)
    if not src.is_floating_point():
        call.src = src.double() if src.element_size() > 2 and (src.is_cpu or src.is_cuda) else src.float()
    squares, sizes = _squared_distances(call)
    if out is not None:
        squares = squares + out
    is_zero = squares == 0  # where the root has no derivative
    variance = squares.masked_fill(is_zero, 1) / (sizes - 1 if unbiased else sizes).clamp(min=1)
    return call.finish(variance.sqrt().masked_fill(is_zero, 0).to(dtype))


@scriptable
def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """Each group's ``m + log(sum(exp(x - m)) + eps)``, where m is its maximum. NaN counts as absent.

    Args:
        src: floating values, ``[..., N, ...]`` with N along `dim`.
        index: their groups, as for `scatter`: ``[N]``, or any shape that broadcasts to `src`.
        dim: the axis to reduce.
        out: ``[..., M, ...]``, updated in place and returned. An old value is one more member of its group, and stays
            as it is if there is no other.
        dim_size: M, the number of groups. By default ``index.max() + 1``.
        eps: added to the sum.

    Returns:
        ``[..., M, ...]``. An empty group gives 0.

    Example:
        >>> import torch
        >>> from geomops.scatter import scatter_logsumexp
        >>> scatter_logsumexp(torch.tensor([0.0, 0, 500]), torch.tensor([0, 0, 2]))
        tensor([  0.6931,   0.0000, 500.0000])
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.scatter_logsumexp(src, index, dim, out, dim_size, eps)
    call, eps = Call(src, index, dim, out, dim_size, FLOATING), _checked_eps(eps)
    _portable.refuse_onnx("scatter_logsumexp")
    if out is None:
        rows, layout, count = call.sorted()
        return rows.restore(_ops.log_sum_exp(rows.flatten(src), layout, count, eps), call.size, src.dtype)
    rows, groups = call.for_kernels()
    matrix, old, count = rows.flatten(src), rows.flatten(out), rows.groups(call.size)
    winners = _ops.extremum(matrix.detach(), groups, count, True, True, False)[1]
    layout = _ops.group_index(torch.cat([groups, torch.arange(count, device=src.device)]), count)
    result = _ops.log_sum_exp(torch.cat([matrix, old]), layout, count, eps)
    return out.copy_(rows.restore(old.where(winners == matrix.shape[0], result), call.size, src.dtype))


@scriptable
def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of `scatter_softmax`: ``x - m - log(sum(exp(x - m)) + eps)``, where m is the group's maximum.

    Args:
        src: floating values, ``[..., N, ...]`` with N along `dim`.
        index: their groups, as for `scatter`: ``[N]``, or any shape that broadcasts to `src`.
        dim: the axis that the groups lie along.
        eps: added to the sum.
        dim_size: the number of groups. By default ``index.max() + 1``, which waits for the device.

    Returns:
        A tensor with the shape of `src`. An entry of ``-inf`` stays so, and a NaN makes its whole group NaN.

    Example:
        >>> import torch
        >>> from geomops.scatter import scatter_log_softmax
        >>> scatter_log_softmax(torch.tensor([0.0, -200]), torch.tensor([0, 0]))
        tensor([   0., -200.])
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.scatter_log_softmax(src, index, dim, eps, dim_size)
    call, eps = Call(src, index, dim, None, dim_size, FLOATING), _checked_eps(eps)
    _portable.refuse_onnx("scatter_log_softmax")
    rows, layout, count = call.sorted()
    return rows.restore(_ops.log_softmax(rows.flatten(src), layout, count, eps), rows.length, src.dtype)
