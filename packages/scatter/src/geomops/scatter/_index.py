"""Reductions by an index in any order, with torch_scatter's names and arguments."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _ops, _reduce
from ._call import Call
from ._portable import refuse_onnx
from ._rows import WITH_COMPLEX, require_reduction
from ._runtime.checks import FLOATING
from ._scripting import is_scripting, scriptable


@scriptable
def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduces the entries of `src` that share an `index` along `dim`.

    For a vector and a sum, ``result[g]`` adds up every ``src[i]`` with ``index[i] == g``.

    Args:
        src: the values, ``[..., N, ...]`` with N along `dim`. Floating or integer, or complex except for min and max.
        index: their groups, int64 or int32, in any order. An ``[N]`` index lies along `dim`. Any index gains the
            trailing axes that it lacks, and is then expanded to the shape of `src`.
        dim: the axis to reduce.
        out: ``[..., M, ...]``, updated in place and returned. Its old values take part.
        dim_size: M, the number of groups, if there is no `out`. Without either it is ``index.max() + 1``, which
            waits for the device.
        reduce: "sum" or "add", "mean", "mul", "min" or "max", as in `scatter_sum` and its siblings.

    Returns:
        ``[..., M, ...]``, in the dtype of `src`. An empty group gives 0, or 1 for "mul".

    Example:
        >>> import torch
        >>> from geomops.scatter import scatter
        >>> src = torch.tensor([[1.0, 2], [3, 4], [5, 6]])
        >>> scatter(src, torch.tensor([0, 0, 2]), dim=0, reduce="mean")
        tensor([[2., 3.],
                [0., 0.],
                [5., 6.]])
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.scatter(src, index, dim, out, dim_size, reduce)
    if reduce in ("sum", "add", "mean"):
        return _reduce.sum(Call(src, index, dim, out, dim_size, WITH_COMPLEX), reduce == "mean")
    if reduce in ("min", "max"):
        return _reduce.extremum_values(Call(src, index, dim, out, dim_size), reduce == "max")
    require_reduction(reduce, ("sum", "add", "mean", "mul", "min", "max"))
    return scatter_mul(src, index, dim, out, dim_size)


@scriptable
def scatter_sum(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Sums the entries of `src` that share an `index` along `dim`. `scatter_add` is another name for it.

    Args:
        src: the values, ``[..., N, ...]`` with N along `dim`.
        index: their groups, as for `scatter`: ``[N]``, or any shape that broadcasts to `src`.
        dim: the axis to reduce.
        out: ``[..., M, ...]``, updated in place and returned. Its old values take part.
        dim_size: M, the number of groups. By default ``index.max() + 1``.

    Returns:
        ``[..., M, ...]``. An empty group gives 0.

    Example:
        >>> import torch
        >>> from geomops.scatter import scatter_sum
        >>> scatter_sum(torch.tensor([5, 1, 7, 2]), torch.tensor([0, 0, 1, 0]), dim_size=3)
        tensor([8, 7, 0])
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.scatter_sum(src, index, dim, out, dim_size)
    return _reduce.sum(Call(src, index, dim, out, dim_size, WITH_COMPLEX), False)


scatter_add = scatter_sum


@scriptable
def scatter_mean(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Averages the entries of `src` that share an `index` along `dim`. An integer mean rounds down.

    Args:
        src: the values, ``[..., N, ...]`` with N along `dim`.
        index: their groups, as for `scatter`: ``[N]``, or any shape that broadcasts to `src`.
        dim: the axis to reduce.
        out: ``[..., M, ...]``, updated in place and returned. Its old values are added before the division.
        dim_size: M, the number of groups. By default ``index.max() + 1``.

    Returns:
        ``[..., M, ...]``. An empty group gives 0.

    Example:
        >>> import torch
        >>> from geomops.scatter import scatter_mean
        >>> scatter_mean(torch.tensor([5.0, 1, 7]), torch.tensor([0, 0, 1]))
        tensor([3., 7.])
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.scatter_mean(src, index, dim, out, dim_size)
    return _reduce.sum(Call(src, index, dim, out, dim_size, WITH_COMPLEX), True)


@scriptable
def scatter_mul(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Multiplies the entries of `src` that share an `index` along `dim`.

    Args:
        src: the values, ``[..., N, ...]`` with N along `dim`.
        index: their groups, as for `scatter`: ``[N]``, or any shape that broadcasts to `src`.
        dim: the axis to reduce.
        out: ``[..., M, ...]``, updated in place and returned. Its old values take part.
        dim_size: M, the number of groups. By default ``index.max() + 1``.

    Returns:
        ``[..., M, ...]``. An empty group gives 1.
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.scatter_mul(src, index, dim, out, dim_size)
    return _reduce.product(Call(src, index, dim, out, dim_size, WITH_COMPLEX))


@scriptable
def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Finds each group's largest value. The first entry that holds it takes the whole gradient.

    Args:
        src: the values, ``[..., N, ...]`` with N along `dim`.
        index: their groups, as for `scatter`: ``[N]``, or any shape that broadcasts to `src`.
        dim: the axis to reduce.
        out: ``[..., M, ...]``, updated in place and returned. An old value that is not beaten stays.
        dim_size: M, the number of groups. By default ``index.max() + 1``.

    Returns:
        The ``[..., M, ...]`` values, and their int64 positions along `dim`, or N where no entry won. NaN counts as
        absent, and an empty group gives 0.

    Example:
        >>> import torch
        >>> from geomops.scatter import scatter_max
        >>> scatter_max(torch.tensor([-1.0, -2, 4]), torch.tensor([0, 2, 0]))
        (tensor([ 4.,  0., -2.]), tensor([2, 3, 1]))
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.scatter_max(src, index, dim, out, dim_size)
    return _reduce.extremum(Call(src, index, dim, out, dim_size), True)


@scriptable
def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Finds each group's smallest value. The first entry that holds it takes the whole gradient.

    Args:
        src: the values, ``[..., N, ...]`` with N along `dim`.
        index: their groups, as for `scatter`: ``[N]``, or any shape that broadcasts to `src`.
        dim: the axis to reduce.
        out: ``[..., M, ...]``, updated in place and returned. An old value that is not beaten stays.
        dim_size: M, the number of groups. By default ``index.max() + 1``.

    Returns:
        The ``[..., M, ...]`` values, and their int64 positions along `dim`, or N where no entry won. NaN counts as
        absent, and an empty group gives 0.
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.scatter_min(src, index, dim, out, dim_size)
    return _reduce.extremum(Call(src, index, dim, out, dim_size), False)


@scriptable
def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """A softmax within each group: ``exp(x - m) / sum(exp(x - m))``, where m is the group's maximum.

    Args:
        src: floating values, ``[..., N, ...]`` with N along `dim`.
        index: their groups, as for `scatter`: ``[N]``, or any shape that broadcasts to `src`.
        dim: the axis that the groups lie along.
        dim_size: the number of groups. By default ``index.max() + 1``, which waits for the device.

    Returns:
        A tensor with the shape of `src`. An entry of ``-inf`` gives 0, or NaN if its group has nothing else.

    Example:
        >>> import torch
        >>> from geomops.scatter import scatter_softmax
        >>> scatter_softmax(torch.tensor([3.0, 3, 9]), torch.tensor([0, 0, 1]))
        tensor([0.5000, 0.5000, 1.0000])
    """
    if is_scripting():
        return torch.ops.geomops_scatter_scripted.scatter_softmax(src, index, dim, dim_size)
    call = Call(src, index, dim, None, dim_size, FLOATING)
    refuse_onnx("scatter_softmax")
    rows, layout, count = call.sorted()
    return rows.restore(_ops.softmax(rows.flatten(src), layout, count), rows.length, src.dtype)
