"""Layers that act on the features of a tensor or a field, row by row, and leave its coordinates alone."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import nn

from .base import Kind, require_channels, require_tensor_or_field
from .network import MinkowskiModuleBase


class _Wrapper(MinkowskiModuleBase):
    """Applies `module`, a `torch.nn` layer that is given all of the arguments, to the features."""

    MODULE: ClassVar[type[nn.Module]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: Kind) -> Kind:
        require_tensor_or_field(input)
        module: Any = self._modules["module"]  # quicker than the attribute
        return input._like(module(input._features))


class MinkowskiReLU(_Wrapper):
    """`nn.ReLU` on the ``[N, C]`` features."""

    MODULE = nn.ReLU


class MinkowskiReLU6(_Wrapper):
    """`nn.ReLU6` on the ``[N, C]`` features."""

    MODULE = nn.ReLU6


class MinkowskiLeakyReLU(_Wrapper):
    """`nn.LeakyReLU` on the ``[N, C]`` features."""

    MODULE = nn.LeakyReLU


class MinkowskiPReLU(_Wrapper):
    """`nn.PReLU` on the ``[N, C]`` features."""

    MODULE = nn.PReLU


class MinkowskiRReLU(_Wrapper):
    """`nn.RReLU` on the ``[N, C]`` features."""

    MODULE = nn.RReLU


class MinkowskiELU(_Wrapper):
    """`nn.ELU` on the ``[N, C]`` features."""

    MODULE = nn.ELU


class MinkowskiSELU(_Wrapper):
    """`nn.SELU` on the ``[N, C]`` features."""

    MODULE = nn.SELU


class MinkowskiCELU(_Wrapper):
    """`nn.CELU` on the ``[N, C]`` features."""

    MODULE = nn.CELU


class MinkowskiGELU(_Wrapper):
    """`nn.GELU` on the ``[N, C]`` features."""

    MODULE = nn.GELU


class MinkowskiSiLU(_Wrapper):
    """`nn.SiLU` on the ``[N, C]`` features."""

    MODULE = nn.SiLU


class MinkowskiSigmoid(_Wrapper):
    """`nn.Sigmoid` on the ``[N, C]`` features."""

    MODULE = nn.Sigmoid


class MinkowskiLogSigmoid(_Wrapper):
    """`nn.LogSigmoid` on the ``[N, C]`` features."""

    MODULE = nn.LogSigmoid


class MinkowskiTanh(_Wrapper):
    """`nn.Tanh` on the ``[N, C]`` features."""

    MODULE = nn.Tanh


class MinkowskiTanhshrink(_Wrapper):
    """`nn.Tanhshrink` on the ``[N, C]`` features."""

    MODULE = nn.Tanhshrink


class MinkowskiHardshrink(_Wrapper):
    """`nn.Hardshrink` on the ``[N, C]`` features."""

    MODULE = nn.Hardshrink


class MinkowskiHardsigmoid(_Wrapper):
    """`nn.Hardsigmoid` on the ``[N, C]`` features."""

    MODULE = nn.Hardsigmoid


class MinkowskiHardtanh(_Wrapper):
    """`nn.Hardtanh` on the ``[N, C]`` features."""

    MODULE = nn.Hardtanh


class MinkowskiHardswish(_Wrapper):
    """`nn.Hardswish` on the ``[N, C]`` features."""

    MODULE = nn.Hardswish


class MinkowskiSoftplus(_Wrapper):
    """`nn.Softplus` on the ``[N, C]`` features."""

    MODULE = nn.Softplus


class MinkowskiSoftshrink(_Wrapper):
    """`nn.Softshrink` on the ``[N, C]`` features."""

    MODULE = nn.Softshrink


class MinkowskiSoftsign(_Wrapper):
    """`nn.Softsign` on the ``[N, C]`` features."""

    MODULE = nn.Softsign


class MinkowskiThreshold(_Wrapper):
    """`nn.Threshold` on the ``[N, C]`` features."""

    MODULE = nn.Threshold


class MinkowskiSoftmin(_Wrapper):
    """`nn.Softmin` on the ``[N, C]`` features."""

    MODULE = nn.Softmin


class MinkowskiSoftmax(_Wrapper):
    """`nn.Softmax` on the ``[N, C]`` features."""

    MODULE = nn.Softmax


class MinkowskiLogSoftmax(_Wrapper):
    """`nn.LogSoftmax` on the ``[N, C]`` features."""

    MODULE = nn.LogSoftmax


class MinkowskiDropout(_Wrapper):
    """`nn.Dropout` on the ``[N, C]`` features."""

    MODULE = nn.Dropout


class MinkowskiAlphaDropout(_Wrapper):
    """`nn.AlphaDropout` on the ``[N, C]`` features."""

    MODULE = nn.AlphaDropout


class MinkowskiLinear(MinkowskiModuleBase):
    """Applies `linear`, an `nn.Linear`, to the features: ``[N, in_features]`` to ``[N, out_features]``."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias=bias)

    def forward(self, input: Kind) -> Kind:
        linear = self.linear
        if type(linear) is nn.Linear:  # and not something that a model put in its place
            require_channels(input, linear.in_features)
        return input._like(linear(input._features))


class MinkowskiSinusoidal(MinkowskiModuleBase):
    """``sin(F @ kernel + bias) * coef``: features ``[N, in_channel]`` to ``[N, out_channel]``."""

    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel = nn.Parameter(torch.rand(in_channel, out_channel))
        self.bias = nn.Parameter(torch.rand(1, out_channel))
        self.coef = nn.Parameter(torch.rand(1, out_channel))

    def forward(self, input: Kind) -> Kind:
        require_channels(input, self.kernel.shape[0])
        return input._like(torch.addmm(self.bias, input._features, self.kernel).sin() * self.coef)

    def extra_repr(self) -> str:
        return f"in_channel={self.in_channel}, out_channel={self.out_channel}"
