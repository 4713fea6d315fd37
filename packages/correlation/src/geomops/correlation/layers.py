"""The cost volume as a module, under the names of both originals."""

from __future__ import annotations

from torch import Tensor, nn

from ._correlation import IntOrPair, checked_integer, spatial_correlation_sample
from ._ops import SETTING_NAMES


class SpatialCorrelationSampler(nn.Module):
    """`spatial_correlation_sample` as a module: two ``[N, C, H, W]`` maps to a cost volume ``[N, Ph, Pw, Ho, Wo]``.

    Each setting is an int or a ``(height, width)`` pair. They are attributes, and are read at every call.

    Args:
        kernel_size: the extent of the windows that are compared.
        patch_size: the number of shifts, ``(Ph, Pw)``.
        stride: the step between the windows of neighbouring outputs.
        padding: the zeros that are added on each side of both maps.
        dilation: the distance between a window's pixels.
        dilation_patch: the pixels from one shift to the next.

    Example:
        >>> import torch
        >>> from geomops.correlation import SpatialCorrelationSampler
        >>> first, second = torch.randn(2, 1, 16, 24, 32)
        >>> SpatialCorrelationSampler(patch_size=(1, 7))(first, second).shape
        torch.Size([1, 1, 7, 24, 32])
    """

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
    """mmcv's cost volume, from two ``[N, C, H, W]`` maps to ``[N, P, P, Ho, Wo]``.

    It is `spatial_correlation_sample` with a ``patch_size`` of ``P = 2 * max_displacement + 1``. The other settings are
    an int or a ``(height, width)`` pair. All are attributes, and are read at every call.

    Args:
        kernel_size: the extent of the windows that are compared.
        max_displacement: the number of shifts in each direction. It counts steps of `dilation_patch`, not pixels.
        stride: the step between the windows of neighbouring outputs.
        padding: the zeros that are added on each side of both maps.
        dilation: the distance between a window's pixels.
        dilation_patch: the pixels from one shift to the next.

    Example:
        >>> import torch
        >>> from geomops.correlation import Correlation
        >>> first, second = torch.randn(2, 1, 16, 24, 32)
        >>> Correlation(max_displacement=4)(first, second).shape
        torch.Size([1, 9, 9, 24, 32])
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
            steps = checked_integer(steps, "max_displacement", "an int")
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
