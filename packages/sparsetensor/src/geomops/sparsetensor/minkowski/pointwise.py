"""Layers that act on the features of a tensor or a field, row by row, and leave its coordinates alone."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .._runtime.watchers import has_global_hooks, is_plain
from .base import Kind, TensorBase, require_channels, require_tensor_or_field
from .network import MinkowskiModuleBase


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    """Applies `module` to the ``[N, C]`` features of a tensor or a field, and keeps the key.

    A subclass sets `MODULE` to a `torch.nn` class, which is given all of the arguments to make `module`.
    """

    MODULE: ClassVar[type[nn.Module]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: Kind) -> Kind:
        require_tensor_or_field(input)
        module: Any = self._modules["module"]  # quicker than the attribute
        return input._like(module(input._features))


class MinkowskiReLU(MinkowskiNonlinearityBase):
    """`torch.nn.ReLU` on the ``[N, C]`` features of a tensor or a field.

    Args:
        inplace: whether to write into the input's features.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [0, 3]])  # one sample, at 0, 1 and 3 on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), coordinates)
        >>> ME.MinkowskiReLU()(x - 2).F.tolist()
        [[0.0], [0.0], [2.0]]
    """

    MODULE = nn.ReLU

    def forward(self, input: Kind) -> Kind:
        module: Any = self._modules["module"]
        if (
            is_dynamo_compiling()
            or has_global_hooks()
            or not (isinstance(input, TensorBase) and is_plain(module, nn.ReLU))
        ):
            return super().forward(input)
        # On a small scene, the inner module's call would take a third of the time.
        return input._like(input._features.relu_() if module.inplace else input._features.relu())


class MinkowskiReLU6(MinkowskiNonlinearityBase):
    """`torch.nn.ReLU6`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.ReLU6


class MinkowskiLeakyReLU(MinkowskiNonlinearityBase):
    """`torch.nn.LeakyReLU`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.LeakyReLU


class MinkowskiPReLU(MinkowskiNonlinearityBase):
    """`torch.nn.PReLU`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.PReLU


class MinkowskiRReLU(MinkowskiNonlinearityBase):
    """`torch.nn.RReLU`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.RReLU


class MinkowskiELU(MinkowskiNonlinearityBase):
    """`torch.nn.ELU`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.ELU


class MinkowskiSELU(MinkowskiNonlinearityBase):
    """`torch.nn.SELU`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.SELU


class MinkowskiCELU(MinkowskiNonlinearityBase):
    """`torch.nn.CELU`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.CELU


class MinkowskiGELU(MinkowskiNonlinearityBase):
    """`torch.nn.GELU`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.GELU


class MinkowskiSiLU(MinkowskiNonlinearityBase):
    """`torch.nn.SiLU`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.SiLU


class MinkowskiSigmoid(MinkowskiNonlinearityBase):
    """`torch.nn.Sigmoid`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.Sigmoid


class MinkowskiLogSigmoid(MinkowskiNonlinearityBase):
    """`torch.nn.LogSigmoid`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.LogSigmoid


class MinkowskiTanh(MinkowskiNonlinearityBase):
    """`torch.nn.Tanh`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.Tanh


class MinkowskiTanhshrink(MinkowskiNonlinearityBase):
    """`torch.nn.Tanhshrink`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.Tanhshrink


class MinkowskiHardshrink(MinkowskiNonlinearityBase):
    """`torch.nn.Hardshrink`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.Hardshrink


class MinkowskiHardsigmoid(MinkowskiNonlinearityBase):
    """`torch.nn.Hardsigmoid`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.Hardsigmoid


class MinkowskiHardtanh(MinkowskiNonlinearityBase):
    """`torch.nn.Hardtanh`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.Hardtanh


class MinkowskiHardswish(MinkowskiNonlinearityBase):
    """`torch.nn.Hardswish`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.Hardswish


class MinkowskiSoftplus(MinkowskiNonlinearityBase):
    """`torch.nn.Softplus`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.Softplus


class MinkowskiSoftshrink(MinkowskiNonlinearityBase):
    """`torch.nn.Softshrink`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.Softshrink


class MinkowskiSoftsign(MinkowskiNonlinearityBase):
    """`torch.nn.Softsign`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.Softsign


class MinkowskiThreshold(MinkowskiNonlinearityBase):
    """`torch.nn.Threshold`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.Threshold


class MinkowskiSoftmin(MinkowskiNonlinearityBase):
    """`torch.nn.Softmin`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.Softmin


class MinkowskiSoftmax(MinkowskiNonlinearityBase):
    """`torch.nn.Softmax`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.Softmax


class MinkowskiLogSoftmax(MinkowskiNonlinearityBase):
    """`torch.nn.LogSoftmax`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.LogSoftmax


class MinkowskiDropout(MinkowskiNonlinearityBase):
    """`torch.nn.Dropout`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.Dropout


class MinkowskiAlphaDropout(MinkowskiNonlinearityBase):
    """`torch.nn.AlphaDropout`, with its arguments, on the ``[N, C]`` features of a tensor or a field."""

    MODULE = nn.AlphaDropout


class MinkowskiLinear(MinkowskiModuleBase):
    """A linear layer on each row of a tensor or a field: features ``[N, in_features]`` to ``[N, out_features]``.

    Args:
        in_features: the number of the input's channels.
        out_features: the number of the output's channels.
        bias: whether to add a learnt bias.

    Attributes:
        linear: the ``torch.nn.Linear`` that holds the parameters.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [0, 3]])  # one sample, at 0, 1 and 3 on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), coordinates)
        >>> ME.MinkowskiLinear(1, 16)(x).shape
        torch.Size([3, 16])
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias=bias)

    def forward(self, input: Kind) -> Kind:
        linear = self.linear
        if type(linear) is nn.Linear:  # and not something that a model put in its place
            require_channels(input, linear.in_features)
        return input._like(linear(input._features))


class MinkowskiSinusoidal(MinkowskiModuleBase):
    """``sin(F @ kernel + bias) * coef``: features ``[N, in_channel]`` to ``[N, out_channel]``.

    Args:
        in_channel: the number of the input's channels.
        out_channel: the number of the output's channels.

    Attributes:
        kernel: ``[in_channel, out_channel]``. All three start uniform between 0 and 1.
        bias: ``[1, out_channel]``.
        coef: ``[1, out_channel]``.
    """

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
