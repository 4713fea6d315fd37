"""The cost volume as a module, under the names of both originals."""

from __future__ import annotations

from torch import Tensor, nn

from ._correlation import IntOrPair, checked_integer, spatial_correlation_sample
from ._ops import SETTING_NAMES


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
