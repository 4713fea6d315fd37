"""The cost volume as a function."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._ops import SETTING_NAMES, correlate
from ._runtime.checks import AUTOCAST, require_tensor
from ._runtime.watchers import is_jit_tracing

IntOrPair = int | Sequence[int]


def checked_integer(value: Any, name: str, expected: str) -> Any:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} has a {type(value).__name__}, expected {expected}")
    if isinstance(value, Tensor) and is_jit_tracing():
        return value  # a size, which the trace follows
    integer = operator.index(value)
    if abs(integer) >= 1 << 62:
        raise ValueError(f"{name} is {integer}, which is too large")
    return integer


def promoted(maps: list[Tensor]) -> list[Tensor]:
    """Autocast leaves maps of one dtype alone, and makes mixed ones float32."""
    mixed = any(each.dtype != maps[0].dtype for each in maps) and all(each.dtype in AUTOCAST for each in maps)
    if mixed and torch.is_autocast_enabled("cuda" if maps[0].is_cuda else "cpu"):
        return [each.float() for each in maps]
    return maps


def _pair(value: Any, name: str) -> list[int]:
    expected = "an int or a (height, width) pair of ints"
    if not isinstance(value, Sequence):
        return [checked_integer(value, name, expected)] * 2
    if len(value) != 2:
        raise ValueError(f"{name} has {len(value)} entries, expected {expected}")
    return [checked_integer(each, name, expected) for each in value]


def spatial_correlation_sample(
    input1: Tensor,
    input2: Tensor,
    kernel_size: IntOrPair = 1,
    patch_size: IntOrPair = 1,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    dilation_patch: IntOrPair = 1,
) -> Tensor:
    """The cost volume of two ``[N, C, H, W]`` feature maps, as a contiguous ``[N, Ph, Pw, Ho, Wo]`` tensor.

    Entry ``[n, i, j, y, x]`` is the dot product of ``input1``'s window ``(y, x)`` with the same window of ``input2``
    moved down by ``(i - (Ph - 1) // 2) * dilation_patch`` pixels, and right likewise by ``j``. Terms outside the
    image are left out, and nothing is normalised. Each setting is an int or a ``(height, width)`` pair.

    Args:
        input1: ``[N, C, H, W]``, the features of the first image.
        input2: ``[N, C, H, W]``, those of the second.
        kernel_size: the extent of the windows that are compared.
        patch_size: the number of shifts, ``(Ph, Pw)``.
        stride: the step between the windows of neighbouring outputs.
        padding: the zeros that are added on each side of both maps.
        dilation: the distance between a window's pixels.
        dilation_patch: the pixels from one shift to the next.

    Example:
        >>> import torch
        >>> from geomops.correlation import spatial_correlation_sample
        >>> first, second = torch.randn(2, 1, 16, 24, 32)
        >>> spatial_correlation_sample(first, second, patch_size=5, stride=2).shape
        torch.Size([1, 5, 5, 12, 16])
    """
    require_tensor(input1, "input1")
    require_tensor(input2, "input2")
    if input1.dtype != input2.dtype:
        input1, input2 = promoted([input1, input2])
    settings: list[int] = []
    for value in (kernel_size, patch_size, stride, padding, dilation, dilation_patch):
        if type(value) is int and 0 <= value < 1 << 30:
            settings += (value, value)
        else:
            settings += _pair(value, SETTING_NAMES[len(settings) // 2])
    return correlate(input1, input2, settings)
