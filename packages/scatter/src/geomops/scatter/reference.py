"""The ops of this package in plain PyTorch: slow and short, for reading and for checking results against.

Each function takes the arguments of its namesake and checks none of them. Sums run in the dtype of the input,
so pass float64 where accuracy matters.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = [
    "dynamic_scatter",
    "gather_coo",
    "gather_csr",
    "scatter",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_min",
    "scatter_softmax",
    "scatter_std",
    "segment_coo",
    "segment_csr",
    "segment_max_csr",
    "segment_min_csr",
    "voxelization",
]


def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: str = "max", return_map: bool = False
) -> tuple[Tensor, ...]:
    """Pools the rows of ``feats`` that share a row of ``coors``. Rows with a negative coordinate are dropped."""
    kept = (coors >= 0).all(dim=1)
    voxel_coors, voxel = torch.unique(coors[kept], dim=0, return_inverse=True)
    if reduce_type == "max":
        pooled, winner = scatter_max(feats[kept], voxel, 0, dim_size=len(voxel_coors))
        pooled = pooled.masked_fill(winner == len(voxel), -math.inf)
    else:
        pooled = scatter(feats[kept], voxel, 0, dim_size=len(voxel_coors), reduce=reduce_type)
    if not return_map:
        return pooled, voxel_coors
    return pooled, voxel_coors, voxel.new_full([len(coors)], -1).masked_scatter(kept, voxel).int()


def voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int = 35,
    max_voxels: int = 20000,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Each point's ``(z, y, x)`` cell if a limit is -1, and otherwise ``(voxels, coors, num_points)``."""
    points = points.detach()
    size = torch.tensor(voxel_size, dtype=torch.float32, device=points.device)
    lower, upper = torch.tensor(coors_range, dtype=torch.float32, device=points.device).view(2, 3)
    grid = (((upper - lower) / size).double() + 0.5).floor()
    cells = ((points[:, :3] - lower) / size).floor()
    kept = ((cells >= 0) & (cells < grid)).all(dim=1)
    cells = cells.masked_fill(~kept[:, None], -1).flip(1).int()
    if -1 in (max_points, max_voxels):
        return cells

    members: dict[tuple[int, ...], list[int]] = {}
    for point, cell in enumerate(cells.tolist()):
        if cell[0] >= 0:
            members.setdefault(tuple(cell), []).append(point)
    stored = [rows[:max_points] for rows in members.values()][:max_voxels]
    padded = cells.new_tensor([rows + [len(points)] * (max_points - len(rows)) for rows in stored])
    voxels = _with_zeros(points, 0)[padded.view(len(stored), max_points)]
    coors = cells.new_tensor(list(members)[:max_voxels]).view(len(stored), 3)
    return voxels, coors, cells.new_tensor([len(rows) for rows in stored])


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduces the entries of ``src`` that share an index along ``dim``. The old values of ``out`` take part."""
    if reduce in ("min", "max"):
        return _extreme(src, index, dim, out, dim_size, reduce)[0]
    index, shape = _align(src, index, dim, out, dim_size)
    old = src.new_full(shape, 1 if reduce == "mul" else 0) if out is None else out.clone()
    result = old.scatter_reduce(dim, index, src, "prod") if reduce == "mul" else old.scatter_add(dim, index, src)
    if reduce == "mean":
        count = index.new_zeros(shape).scatter_add(dim, index, torch.ones_like(index)).clamp(min=1)
        result = result.div(count, rounding_mode="floor" if _is_whole(src) else None).to(src.dtype)
    return result if out is None else out.copy_(result)


def scatter_min(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each group's least value, and the position of the first entry that holds it."""
    return _extreme(src, index, dim, out, dim_size, "min")


def scatter_max(
    src: Tensor, index: Tensor, dim: int = -1, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each group's greatest value, and the position of the first entry that holds it."""
    return _extreme(src, index, dim, out, dim_size, "max")


def scatter_softmax(src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None) -> Tensor:
    """A softmax within each group."""
    index, shape = _align(src, index, dim, None, dim_size)
    shift = src.new_full(shape, -math.inf).scatter_reduce(dim, index, src.detach(), "amax")
    powers = (src - shift.gather(dim, index)).exp()
    return powers / src.new_zeros(shape).scatter_add(dim, index, powers).gather(dim, index)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """The logarithm of a softmax within each group, with ``eps`` added to its divisor."""
    index, shape = _align(src, index, dim, None, dim_size)
    peak = scatter_max(src, index, dim, dim_size=shape[dim])[0].gather(dim, index)
    shifted = (src - peak).masked_fill(src == -math.inf, -math.inf)
    logarithm = (scatter(shifted.exp(), index, dim, dim_size=shape[dim]) + eps).log().gather(dim, index)
    return shifted - logarithm.masked_fill(logarithm == -math.inf, 0)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """Each group's ``log(sum(exp(x)))``, without its NaNs. An old value of ``out`` is one more member."""
    index, shape = _align(src, index, dim, out, dim_size)
    is_empty = scatter(src.isnan().logical_not().long(), index, dim, dim_size=shape[dim]) == 0
    old = src.new_zeros(shape) if out is None else out.clone()
    if out is not None:
        own_groups = _align(old, torch.arange(shape[dim], device=src.device), dim, None, 0)[0]
        src, index = torch.cat([src, old], dim), torch.cat([index, own_groups], dim)
    peak = scatter_max(src, index, dim, dim_size=shape[dim])[0]
    powers = (src - peak.gather(dim, index)).nan_to_num(-math.inf, math.inf, -math.inf).exp()
    total = scatter(powers, index, dim, dim_size=shape[dim]) + eps
    result = old.where(is_empty, peak + total.masked_fill(is_empty | peak.isinf(), 1).log())
    return result if out is None else out.copy_(result)


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Each group's standard deviation. The old values of ``out`` are added to its sum of squared distances."""
    values = src if src.is_floating_point() else src.double()
    index, shape = _align(src, index, dim, out, dim_size)
    count = scatter(torch.ones_like(index), index, dim, dim_size=shape[dim])
    distances = values - scatter(values, index, dim, dim_size=shape[dim], reduce="mean").gather(dim, index)
    squares = scatter(distances**2, index, dim, dim_size=shape[dim]) + (0 if out is None else out)
    variance = squares / (count - int(unbiased)).clamp(min=1)
    result = variance.masked_fill(squares == 0, 1).sqrt().masked_fill(squares == 0, 0)
    return result if out is None else out.copy_(result)


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None, reduce: str = "sum"
) -> Tensor:
    """``scatter`` along the last axis of ``index``. An integer mean rounds toward zero."""
    dim = index.dim() - 1
    if reduce != "mean" or not _is_whole(src):
        return scatter(src, index, dim, out, dim_size, reduce)
    total = scatter(src.long(), index, dim, None if out is None else out.long(), dim_size)
    count = scatter(torch.ones_like(src, dtype=torch.int64), index, dim, dim_size=total.shape[dim]).clamp(min=1)
    result = total.div(count, rounding_mode="trunc").to(src.dtype)
    return result if out is None else out.copy_(result)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """The entries of ``src`` that ``index`` names along its last axis. ``out`` is overwritten."""
    dim = index.dim() - 1
    index = index.long()[(..., *[None] * (src.dim() - index.dim()))]
    result = src.gather(dim, index.expand(*src.shape[:dim], -1, *src.shape[dim + 1 :]))
    return result if out is None else out.copy_(result)


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Fills each range ``indptr[..., i] : indptr[..., i + 1]`` with entry i. The rest is 0, or stays in ``out``."""
    dim = indptr.dim() - 1
    length = int(indptr.max()) if indptr.numel() else 0
    old = src.new_zeros(*src.shape[:dim], length, *src.shape[dim + 1 :]) if out is None else out
    index, _, groups = _segment_index(old, indptr)
    result = old.where(_align(old, index, dim, None, 0)[0] == groups, gather_coo(_with_zeros(src, dim), index))
    return result if out is None else out.copy_(result)


def segment_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum") -> Tensor:
    """Reduces each range ``indptr[..., i] : indptr[..., i + 1]`` of ``src``. ``out`` is overwritten."""
    index, dim, groups = _segment_index(src, indptr)
    result = segment_coo(src, index, None, groups + 1, reduce).narrow(dim, 0, groups)
    return result if out is None else out.copy_(result)


def segment_min_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each range's least value, and the position of the first entry that holds it."""
    return _segment_extreme(src, indptr, out, "min")


def segment_max_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each range's greatest value, and the position of the first entry that holds it."""
    return _segment_extreme(src, indptr, out, "max")


def _is_whole(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _align(src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None) -> tuple[Tensor, list[int]]:
    """The index expanded to the shape of ``src``, and the shape of the result."""
    if dim_size is None:
        dim_size = int(index.max()) + 1 if index.numel() else 0
    shape = list(src.shape)
    shape[dim] = dim_size if out is None else out.shape[dim]
    axes = [1] * (dim % src.dim() if index.dim() == 1 else 0) + list(index.shape)
    return index.long().reshape(axes + [1] * (src.dim() - len(axes))).expand_as(src), shape


def _with_zeros(src: Tensor, dim: int) -> Tensor:
    """``src`` with one more slice along ``dim``, for a position that means "nothing" to select."""
    shape = list(src.shape)
    shape[dim] = 1
    return torch.cat([src, src.new_zeros(shape)], dim)


def _extreme(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: int | None, which: str
) -> tuple[Tensor, Tensor]:
    index, shape = _align(src, index, dim, out, dim_size)
    nobody = src.shape[dim]
    entries = src.detach().nan_to_num(math.inf if which == "min" else -math.inf, math.inf, -math.inf)
    best = src.new_zeros(shape).scatter_reduce(dim, index, entries, f"a{which}", include_self=False)
    position = _align(src, torch.arange(nobody, device=src.device), dim, None, 0)[0]
    candidates = position.masked_fill(src != best.gather(dim, index), nobody)
    winner = index.new_full(shape, nobody).scatter_reduce(dim, index, candidates, "amin")
    values = _with_zeros(src, dim).gather(dim, winner)
    if out is None:
        return values, winner
    beaten = (winner != nobody) & (values < out if which == "min" else values > out)
    return out.copy_(values.where(beaten, out)), winner.masked_fill(~beaten, nobody)


def _segment_index(src: Tensor, indptr: Tensor) -> tuple[Tensor, int, int]:
    """Each row's range, the reduced axis and the number of ranges. Rows outside them all join one extra range."""
    dim, groups = indptr.dim() - 1, max(indptr.shape[-1] - 1, 0)
    bounds = indptr.long().expand(*src.shape[:dim], -1).contiguous()
    rows = torch.arange(src.shape[dim], device=src.device).expand(src.shape[: dim + 1]).contiguous()
    return (torch.searchsorted(bounds, rows, right=True) - 1) % (groups + 1), dim, groups


def _segment_extreme(src: Tensor, indptr: Tensor, out: Tensor | None, which: str) -> tuple[Tensor, Tensor]:
    index, dim, groups = _segment_index(src, indptr)
    values, winner = (each.narrow(dim, 0, groups) for each in _extreme(src, index, dim, None, groups + 1, which))
    return values if out is None else out.copy_(values), winner
