"""Reads layers of this API as stages for the core to fuse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.fused import Stage, are_plain_weights, product_dtype, run_stages
from .._core.norm import may_fuse, read_norm
from .._runtime.watchers import is_plain
from . import conv
from .tensor import SparseConvTensor, checked_features

_CONVOLUTIONS = frozenset(getattr(conv, name) for name in conv.__all__)


class Run(NamedTuple):
    """Stages that are placed on some features, and their result, which awaits its own. There are no `stages` if only
    placing them showed that they cannot be fused. The run then keeps their tables for the layers' own calls."""

    features: Tensor
    stages: list[Stage] | None
    output: SparseConvTensor
    dtype: torch.dtype

    def __call__(self, residual: Tensor | None = None) -> SparseConvTensor | None:
        """The result, or None, with nothing done, if the kernels cannot give it. `residual` is a matrix."""
        features, stages, output, dtype = self
        if stages is None:
            return None
        if residual is not None:
            shape = output._indices.current.shape[0], stages[-1].convolution.outputs
            if residual.dtype is not dtype or residual.shape != shape or not may_fuse(residual):
                return None
        out = run_stages(stages, features if features.dtype is dtype else features.to(dtype), residual)
        if out is None:
            return None
        output._features = out
        return output


def is_convolution(module: Any) -> bool:
    return type(module) in _CONVOLUTIONS and is_plain(module, type(module))


def place(input: Any, layers: Sequence[tuple[Any, Any, bool]]) -> Run | None:
    """The run of these (convolution, norm or None, whether a ReLU follows), or None if anything could tell it from
    calling them."""
    if not isinstance(input, SparseConvTensor) or not may_fuse(features := input._features):
        return None
    (dtype, casting), channels, output = product_dtype(features), checked_features(input).shape[1], input
    stages = []
    for layer, module, relu in layers:
        if not is_convolution(layer) or (layer.in_channels, layer.ndim) != (channels, len(input._spatial_shape)):
            return None
        weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
        if "bias" not in layer._parameters or not are_plain_weights(weight, bias, dtype, casting):
            return None
        output, convolution, merge, spread = layer._placed(output, weight, bias)
        rows, channels = output._indices.current.shape[0], convolution.outputs
        norm = None if module is None else read_norm(module, dtype, rows, channels)
        if merge or spread or (module is not None and norm is None):
            return Run(features, None, output, dtype)
        stages.append(Stage(convolution, norm, relu))
    return Run(features, stages, output, dtype)


def place_first(input: Any, modules: Sequence[Any], first: int) -> tuple[Run | None, int]:
    """The run of the convolution at `first` with the batch norm and ReLU that follow it, and where those end."""
    end, norm = first + 1, None
    if end < len(modules) and type(modules[end]) is nn.BatchNorm1d:
        norm, end = modules[end], end + 1
    relu = end < len(modules) and is_plain(modules[end], nn.ReLU)
    if norm is None and (not relu or torch.is_grad_enabled()):
        return None, first
    return place(input, [(modules[first], norm, relu)]), end + relu
