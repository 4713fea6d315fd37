"""Residual blocks. Each norm shares a kernel with the add and the ReLU after it, unless the difference could show."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .. import _fused_norm
from .._batch_norm import MinkowskiBatchNorm
from .._convolution import MinkowskiConvolution
from .._fused_norm import can_fuse, is_plain, is_readable, is_watched
from .._nonlinearities import MinkowskiReLU
from .._sparse_tensor import SparseTensor

__all__ = ["BasicBlock", "Bottleneck"]


class BasicBlock(nn.Module):
    """Two size-3 convolutions from `inplanes` to `planes` channels, the first strided and both dilated. A batch norm
    and ReLU follow each, and ``downsample(x)``, or `x` itself, is added before the last ReLU."""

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
        steps = _Steps(self.relu)
        out = steps.norm_relu_convolve(self.conv1(x), self.norm1, self.conv2)
        return steps.norm_add_relu(out, self.norm2, x, self.downsample)


class Bottleneck(nn.Module):
    """Convolutions of sizes 1, 3 and 1 from `inplanes` to `planes`, `planes` and ``4 * planes`` channels, the middle
    one strided and dilated. The rest is as in `BasicBlock`."""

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
        steps = _Steps(self.relu)
        out = steps.norm_relu_convolve(self.conv1(x), self.norm1, self.conv2)
        out = steps.norm_relu_convolve(out, self.norm2, self.conv3)
        return steps.norm_add_relu(out, self.norm3, x, self.downsample)


class _Steps:
    """What lies between a block's convolutions, for one call of the block."""

    __slots__ = ("fusing", "relu")

    def __init__(self, relu: Any) -> None:
        self.relu = relu
        self.fusing = (
            not is_watched() and is_plain(relu, MinkowskiReLU) and is_plain(relu._modules.get("module"), nn.ReLU)
        )

    def _fusable_bn(self, input: SparseTensor, norm: Any) -> nn.Module | None:
        """The torch module in `norm`, if one kernel may stand in for it and for the ReLU."""
        if self.fusing and is_plain(norm, MinkowskiBatchNorm) and type(input) is SparseTensor:
            bn = norm._modules.get("bn")
            if can_fuse(bn, input._features):
                return bn
        return None

    def norm_relu_convolve(self, input: SparseTensor, norm: nn.Module, convolution: nn.Module) -> SparseTensor:
        bn = self._fusable_bn(input, norm)
        if bn is None:
            return convolution(self.relu(norm(input)))
        hidden = _fused_norm.batch_norm(bn, input._features, True)
        out = convolution(input._like(hidden))
        if hidden.requires_grad:
            _fused_norm.recompute_in_backward(hidden, out._features)
        return out

    def norm_add_relu(
        self, input: SparseTensor, norm: nn.Module, x: SparseTensor, downsample: nn.Module | None
    ) -> SparseTensor:
        bn = self._fusable_bn(input, norm)
        out = norm(input) if bn is None else input
        residual = x if downsample is None else downsample(x)
        if bn is not None:
            if _can_add(out, residual, bn.training):
                return out._like(_fused_norm.batch_norm(bn, out._features, True, residual._features))
            out = norm(out)
        elif (
            self.fusing and type(norm) is nn.Identity and _can_add(out, residual, False) and is_readable(out._features)
        ):
            return out._like(_fused_norm.add_and_relu(out._features, residual._features))  # the norm was folded
        out += residual
        return self.relu(out)


def _can_add(input: SparseTensor, residual: SparseTensor, with_gradient: bool) -> bool:
    if type(residual) is not SparseTensor or residual._manager is not input._manager:
        return False
    features, added = input._features, residual._features
    return (
        (residual._key is input._key or residual._key == input._key)
        and added.dtype is features.dtype
        and added.shape == features.shape
        and is_readable(added)
        and (with_gradient or not (torch.is_grad_enabled() and (added.requires_grad or features.requires_grad)))
    )
