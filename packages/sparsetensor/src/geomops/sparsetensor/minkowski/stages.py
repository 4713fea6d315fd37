"""Reads layers of this API as stages for the core to fuse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.fused import Stage, are_plain_weights, product_dtype, run_stages
from .._core.norm import may_fuse, read_norm
from .._runtime.watchers import is_plain
from .convolution import MinkowskiConvolution, MinkowskiConvolutionTranspose
from .keys import CoordinateMapKey
from .normalization import MinkowskiBatchNorm
from .pointwise import MinkowskiReLU
from .tensor import SparseTensor


class Run(NamedTuple):
    """Stages that are placed on one input, and the key of their result."""

    input: SparseTensor
    stages: list[Stage]
    key: CoordinateMapKey
    dtype: torch.dtype

    def __call__(self, residual: Any = None) -> SparseTensor | None:
        """The result, or None, with nothing done, if the kernels cannot give it."""
        input, stages, key, dtype = self
        added: Tensor | None = None
        if residual is not None:
            if type(residual) is not SparseTensor or residual._manager is not input._manager or residual._key != key:
                return None
            added = residual._features
            if added.dtype is not dtype or added.shape[1] != stages[-1].convolution.outputs or not may_fuse(added):
                return None
        features = input._features
        out = run_stages(stages, features if features.dtype is dtype else features.to(dtype), added)
        return None if out is None else SparseTensor._on(out, key, input._manager)


def is_relu(module: Any) -> bool:
    return is_plain(module, MinkowskiReLU) and is_plain(module._modules.get("module"), nn.ReLU)


def place(input: Any, layers: Sequence[tuple[Any, Any, bool]]) -> Run | None:
    """The run of these (convolution, norm, whether a ReLU follows), or None if anything could tell it from calling
    them. A norm may be an ``nn.Identity``."""
    if type(input) is not SparseTensor or not may_fuse(features := input._features):
        return None
    (dtype, casting), (rows, channels), sites = product_dtype(features), features.shape, input
    stages = []
    for layer, module, relu in layers:
        if not (is_plain(layer, MinkowskiConvolution) or is_plain(layer, MinkowskiConvolutionTranspose)):
            return None
        kernel, bias = layer._parameters.get("kernel"), layer._parameters.get("bias")
        if not (
            are_plain_weights(kernel, bias, dtype, casting)
            and (layer.in_channels, layer.dimension) == (channels, input._manager.D)
            and not layer.expand_coordinates
        ):
            return None
        key, convolution = layer._placed(sites, None, kernel, bias)
        if convolution.table is not None:
            if convolution.table.num_inputs != rows:
                return None
            rows = convolution.table.num_outputs
        if key is not sites._key:
            sites = SparseTensor._on(features, key, input._manager)
        channels = convolution.outputs
        norm = (
            read_norm(module._modules.get("bn"), dtype, rows, channels)
            if is_plain(module, MinkowskiBatchNorm)
            else None
        )
        if norm is None and not is_plain(module, nn.Identity):
            return None
        stages.append(Stage(convolution, norm, relu))
    return Run(input, stages, sites._key, dtype)
