"""The ops in plain PyTorch: slow, and simple enough to check by eye."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["correlation_lookup", "pooled_levels", "spatial_correlation_sample"]


def _pair(value: int | Sequence[int]) -> Sequence[int]:
    return (value, value) if isinstance(value, int) else value


def _overlap(size: int, shift: int) -> slice:
    """The positions that are still inside the image after the shift."""
    return slice(min(size, max(0, -shift)), max(0, min(size, size - shift)))


def spatial_correlation_sample(
    input1: Tensor,
    input2: Tensor,
    kernel_size: int | Sequence[int] = 1,
    patch_size: int | Sequence[int] = 1,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    dilation_patch: int | Sequence[int] = 1,
) -> Tensor:
    """For each shift, the products of the pixels that overlap, summed over channels and then over windows."""
    height, width = input1.shape[2:]
    kernel, patch, steps, pads, gaps, spacing = map(
        _pair, (kernel_size, patch_size, stride, padding, dilation, dilation_patch)
    )
    shifts = [[(i - (patch[axis] - 1) // 2) * spacing[axis] for i in range(patch[axis])] for axis in (0, 1)]

    def sum_windows(planes: Tensor) -> Tensor:
        planes = F.pad(planes, (pads[1], pads[1], pads[0], pads[0]))
        for axis in (0, 1):
            span = gaps[axis] * (kernel[axis] - 1) + 1
            planes = planes.unfold(axis - 2, span, steps[axis])[..., :: gaps[axis]].sum(-1)
        return planes

    def is_covered(axis: int) -> Tensor:
        padded = torch.arange(-pads[axis], input1.shape[2 + axis] + pads[axis], device=input1.device)
        taps = padded.unfold(0, gaps[axis] * (kernel[axis] - 1) + 1, steps[axis])[:, :: gaps[axis]]
        return torch.isin(torch.arange(input1.shape[2 + axis], device=input1.device), taps.flatten())

    # A pixel in no window is in no term, so even an infinite one must not meet a zero gradient.
    covered = is_covered(0)[:, None] & is_covered(1)
    planes = []
    for dy, dx in product(*shifts):
        rows, columns = _overlap(height, dy), _overlap(width, dx)
        first = input1[..., rows, columns].where(covered[rows, columns], 0)
        second = input2[..., _overlap(height, -dy), _overlap(width, -dx)].where(covered[rows, columns], 0)
        margins = (columns.start, width - columns.stop, rows.start, height - rows.stop)
        planes.append(F.pad((first * second).sum(1), margins))
    return sum_windows(torch.stack(planes, 1).unflatten(1, tuple(patch)))


def pooled_levels(fmap2: Tensor, num_levels: int = 4, rows_only: bool = False) -> list[Tensor]:
    """The levels of a `CorrBlock`, or with `rows_only` of a `CorrBlock1D`."""
    levels = [fmap2]
    while len(levels) < num_levels:
        levels.append(F.avg_pool2d(levels[-1], (1, 2) if rows_only else 2))
    return levels


def correlation_lookup(
    fmap1: Tensor, levels: Sequence[Tensor], coords: Tensor, radius: int = 4, scale: float | None = None
) -> Tensor:
    """For each level, the products of all pairs of pixels, interpolated from four corners (two in 1-D)."""
    channels, is_flat = fmap1.shape[1], coords.shape[1] == 1
    steps = torch.arange(-radius, radius + 1, device=coords.device)

    def corners(position: Tensor, size: int) -> list[tuple[Tensor, Tensor, Tensor]]:
        """The index, the weight and whether it is inside, for the two neighbours of each step: ``[N, H, W, K]``."""
        position = position[..., None].to(torch.promote_types(position.dtype, fmap1.dtype))
        below = position.detach().floor()
        pairs = (below + steps, 1 - (position - below)), (below + steps + 1, position - below)
        return [(at.nan_to_num().clamp(0, size - 1).long(), weight, (at >= 0) & (at < size)) for at, weight in pairs]

    windows = []
    for number, level in enumerate(levels):
        xs = corners(coords[:, 0] / 2**number, level.shape[3])
        if is_flat:
            volume = torch.einsum("ncyx,ncyu->nyxu", fmap1, level)
            terms = [volume.gather(3, u).where(inside, 0) * weight for u, weight, inside in xs]
        else:
            volume, terms = torch.einsum("ncyx,ncvu->nyxvu", fmap1, level).flatten(3), []
            for x, y in product(xs, corners(coords[:, 1] / 2**number, level.shape[2])):
                (u, across, in_x), (v, down, in_y) = [each[..., None] for each in x], [each[..., None, :] for each in y]
                taps = volume.gather(3, (v * level.shape[3] + u).flatten(3)).where((in_x & in_y).flatten(3), 0)
                terms.append(taps * (across * down).flatten(3))
        windows.append(torch.stack(terms).sum(0))
    scale = max(channels, 1) ** -0.5 if scale is None else scale
    return (scale * torch.cat(windows, 3)).permute(0, 3, 1, 2).contiguous().to(fmap1.dtype)
