"""Reads modules of either API as stages for `fused` to run. Our blocks, `SparseSequential` and `fuse` all come here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._runtime.checks import AUTOCAST
from .convolution import Convolution
from .fused import Stage, run_stages
from .norm import may_fuse, read_norm


class Link(NamedTuple):
    """The modules of one stage, which the caller has found plain. `norm` is torch's own. Only a link that runs alone
    may lack its convolution."""

    convolution: Any
    norm: Any
    relu: bool


class Api(NamedTuple):
    """What a run needs to know of an API, whose tensors hold their features as ``_features``. Where such a tensor is
    called `sites`, only its coordinates count."""

    accepts: Callable[[Any], bool]  # a value, as a run's input
    weight_name: str
    # (layer, sites, weight, bias) to the output's sites, and the arithmetic unless that cannot be fused
    place: Callable[[Any, Any, Tensor, Tensor | None], tuple[Any, Convolution | None]]
    addend: Callable[[Any, Any], Tensor | None]  # (sites, value) to its features, if they add row by row
    holding: Callable[[Any, Tensor], Any]  # (sites, features) to a tensor


class Run(NamedTuple):
    """Stages that are placed on some features. There are none if they cannot be fused after all: the run then only
    keeps their tables alive for the modules' own calls."""

    api: Api
    stages: list[Stage] | None
    features: Tensor
    sites: Any
    shape: tuple[int, int]
    dtype: torch.dtype

    def __call__(self, residual: Any = None) -> Any:
        """The result, or None, with nothing done, if the kernels cannot give it."""
        api, stages, features, sites, shape, dtype = self
        if stages is None:
            return None
        if residual is not None:
            residual = residual if type(residual) is Tensor else api.addend(sites, residual)
            if residual is None or not (residual is features or may_fuse(residual)):
                return None
            if residual.dtype is not dtype or residual.shape != shape:
                return None
        out = run_stages(stages, features if features.dtype is dtype else features.to(dtype), residual)
        return None if out is None else api.holding(sites, out)


def place(api: Api, input: Any, links: Sequence[Link]) -> Run | None:
    """The run of these links on `input`, or None if anything could tell it from calling their modules."""
    if not api.accepts(input) or not may_fuse(features := input._features):
        return None
    (rows, channels), sites, dtype = features.shape, input, features.dtype
    weight_dtype = dtype
    kind = "cuda" if features.is_cuda else "cpu"
    if links[0].convolution is not None and torch.is_autocast_enabled(kind) and dtype in AUTOCAST:
        dtype, weight_dtype = torch.get_autocast_dtype(kind), torch.float32
    stages: list[Stage] = []
    for layer, module, relu in links:
        convolution = None
        if layer is not None:
            # A module's __getattr__ would take longer than all the rest.
            parameters = layer._parameters
            weight, bias = parameters.get(api.weight_name), parameters.get("bias", layer.__dict__.get("bias", False))
            if not (
                type(weight) is nn.Parameter
                and (weight.dtype is weight_dtype or weight.dtype is dtype)
                and (bias is None or (type(bias) is nn.Parameter and bias.dtype is weight.dtype))
                and layer.in_channels == channels
            ):
                break
            sites, convolution = api.place(layer, sites, weight, bias)
            if convolution is None:
                break
            _, _, channels, setup = convolution
            if setup is not None:
                table = setup[0]
                if table.num_inputs != rows:
                    break
                rows = table.num_outputs
        norm = None if module is None else read_norm(module, dtype, rows, channels)
        if norm is None and module is not None:
            break
        stages.append((convolution, norm, relu))
    return Run(api, stages if len(stages) == len(links) else None, features, sites, (rows, channels), dtype)
