"""Residual blocks. Each runs as one fused step, unless the difference could show: see ``_core.runs``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from .._core.runs import place
from ..minkowski.convolution import MinkowskiConvolution
from ..minkowski.normalization import MinkowskiBatchNorm
from ..minkowski.pointwise import MinkowskiReLU
from ..minkowski.sliding import SlidingLayer
from ..minkowski.stages import API, is_relu, link
from ..minkowski.tensor import SparseTensor

__all__ = ["BasicBlock", "Bottleneck"]


class BasicBlock(nn.Module):
    """ResNet's block of two size-3 convolutions: features ``[N, inplanes]`` to ``[M, planes]``.

    A batch norm and ReLU follow each convolution, and ``downsample(x)``, or ``x`` itself, is added before the last
    ReLU. The block fuses these steps by itself.

    Args:
        inplanes: the number of input channels.
        planes: the number of output channels.
        stride: the stride of the first convolution.
        dilation: the dilation of both.
        downsample: a module that brings the input to the output's channels and stride before the add, or None.
        bn_momentum: the momentum of the batch norms.
        dimension: the number of spatial axes, which must be given.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> x = ME.SparseTensor(torch.randn(3, 8), torch.IntTensor([[0, 0, 0], [0, 0, 1], [0, 5, 5]]))
        >>> ME.modules.resnet_block.BasicBlock(8, 8, dimension=2)(x).F.shape
        torch.Size([3, 8])
    """

    expansion = 1

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float | None = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        self.conv1 = MinkowskiConvolution(inplanes, planes, 3, stride, dilation, dimension=dimension)
        self.norm1 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.conv2 = MinkowskiConvolution(planes, planes, 3, 1, dilation, dimension=dimension)
        self.norm2 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.relu = MinkowskiReLU(inplace=True)
        self.downsample = downsample

    def forward(self, x: SparseTensor) -> SparseTensor:
        """Features ``[N, inplanes]`` to ``[M, planes]``."""
        return _forward(x, ((self.conv1, self.norm1), (self.conv2, self.norm2)), self.relu, self.downsample)


class Bottleneck(nn.Module):
    """ResNet's block of convolutions of sizes 1, 3 and 1: features ``[N, inplanes]`` to ``[M, 4 * planes]``.

    The norms, ReLUs and add are as in `BasicBlock`.

    Args:
        inplanes: the number of input channels.
        planes: the number of channels inside the block.
        stride: the stride of the middle convolution.
        dilation: its dilation.
        downsample: a module that brings the input to the output's channels and stride before the add, or None.
        bn_momentum: the momentum of the batch norms.
        dimension: the number of spatial axes, which must be given.
    """

    expansion = 4

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float | None = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        self.conv1 = MinkowskiConvolution(inplanes, planes, 1, dimension=dimension)
        self.norm1 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.conv2 = MinkowskiConvolution(planes, planes, 3, stride, dilation, dimension=dimension)
        self.norm2 = MinkowskiBatchNorm(planes, momentum=bn_momentum)
        self.conv3 = MinkowskiConvolution(planes, planes * self.expansion, 1, dimension=dimension)
        self.norm3 = MinkowskiBatchNorm(planes * self.expansion, momentum=bn_momentum)
        self.relu = MinkowskiReLU(inplace=True)
        self.downsample = downsample

    def forward(self, x: SparseTensor) -> SparseTensor:
        """Features ``[N, inplanes]`` to ``[M, 4 * planes]``."""
        layers = (self.conv1, self.norm1), (self.conv2, self.norm2), (self.conv3, self.norm3)
        return _forward(x, layers, self.relu, self.downsample)


def _forward(
    x: SparseTensor, layers: Sequence[tuple[nn.Module, nn.Module]], relu: nn.Module, downsample: nn.Module | None
) -> SparseTensor:
    residual = None
    links: list[Any] = [link(convolution, norm) for convolution, norm in layers]
    if all(links) and is_relu(relu) and _leaves_its_input(downsample) and (run := place(API, x, links)):
        residual = x if downsample is None else downsample(x)
        if (result := run(residual)) is not None:
            return result
    out = x
    for number, (convolution, norm) in enumerate(layers):
        out = norm(convolution(relu(out) if number else out))
    if residual is None:
        residual = x if downsample is None else downsample(x)
    out += residual
    return relu(out)


def _leaves_its_input(downsample: Any) -> bool:
    """Whether the shortcut is sure not to write to the block's input, so that it may run first."""
    if type(downsample) is nn.Sequential:
        downsample = next(iter(downsample), None)
    return downsample is None or isinstance(downsample, SlidingLayer)
