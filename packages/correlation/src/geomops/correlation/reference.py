"""The op in plain PyTorch: slow, and simple enough to check by eye."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["spatial_correlation_sample"]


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
