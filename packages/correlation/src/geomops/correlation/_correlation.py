"""The function and the two modules."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._ops import SETTING_NAMES, correlate
from ._runtime import FLOATING, require_tensor

IntOrPair = int | Sequence[int]


def _integer(value: Any, name: str, expected: str) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} has a {type(value).__name__}, expected {expected}")
    integer = operator.index(value)
    if abs(integer) >= 1 << 62:
        raise ValueError(f"{name} is {integer}, which is too large")
    return integer


def _pair(value: Any, name: str) -> list[int]:
    expected = "an int or a (height, width) pair of ints"
    if not isinstance(value, Sequence):
        return [_integer(value, name, expected)] * 2
    if len(value) != 2:
        raise ValueError(f"{name} has {len(value)} entries, expected {expected}")
    return [_integer(each, name, expected) for each in value]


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
        kernel_size, stride, padding, dilation: the windows, as for a convolution.
        patch_size: the number of shifts, ``(Ph, Pw)``.
        dilation_patch: the pixels from one shift to the next.
    """
    require_tensor(input1, "input1")
    require_tensor(input2, "input2")
    mixed = input1.dtype != input2.dtype and input1.dtype in FLOATING[:3] and input2.dtype in FLOATING[:3]
    if mixed and torch.is_autocast_enabled("cuda" if input1.is_cuda else "cpu"):
        input1, input2 = input1.float(), input2.float()
    settings: list[int] = []
    for value in (kernel_size, patch_size, stride, padding, dilation, dilation_patch):
        if type(value) is int and 0 <= value < 1 << 30:
            settings += (value, value)
        else:
            settings += _pair(value, SETTING_NAMES[len(settings) // 2])
    return correlate(input1, input2, settings)


class SpatialCorrelationSampler(nn.Module):
    """`spatial_correlation_sample` as a module. The settings are attributes, read at every call."""

    def __init__(
        self,
        kernel_size: IntOrPair = 1,
        patch_size: IntOrPair = 1,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        dilation_patch: IntOrPair = 1,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.patch_size = patch_size
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.dilation_patch = dilation_patch

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return spatial_correlation_sample(
            input1,
            input2,
            self.kernel_size,
            self.patch_size,
            self.stride,
            self.padding,
            self.dilation,
            self.dilation_patch,
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in SETTING_NAMES)


class Correlation(nn.Module):
    """`spatial_correlation_sample` with ``patch_size = 2 * max_displacement + 1``.

    ``max_displacement`` counts steps of ``dilation_patch`` pixels. The settings are attributes, read at every call.
    """

    def __init__(
        self,
        kernel_size: IntOrPair = 1,
        max_displacement: int = 1,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        dilation_patch: IntOrPair = 1,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.max_displacement = max_displacement
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.dilation_patch = dilation_patch

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        steps = self.max_displacement
        if type(steps) is not int:
            steps = _integer(steps, "max_displacement", "an int")
        if steps < 0:
            raise ValueError(f"max_displacement is {steps}, expected at least 0")
        return spatial_correlation_sample(
            input1,
            input2,
            self.kernel_size,
            2 * steps + 1,
            self.stride,
            self.padding,
            self.dilation,
            self.dilation_patch,
        )

    def extra_repr(self) -> str:
        names = [name.replace("patch_size", "max_displacement") for name in SETTING_NAMES]
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
