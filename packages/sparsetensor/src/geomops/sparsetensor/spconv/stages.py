"""Shows this API's layers to the core, for it to fuse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.convolution import Convolution
from .._core.norm import is_batch_norm
from .._core.runs import Api, Link
from .._runtime.watchers import is_plain
from . import conv
from .tensor import SparseConvTensor

CONVOLUTIONS = frozenset(getattr(conv, name) for name in conv.__all__)


def _accepts(input: Any) -> bool:
    if type(input) is not SparseConvTensor or not isinstance(features := input._features, Tensor):
        return False
    return features.dim() == 2 and input._indices.current.shape == (features.shape[0], 1 + len(input._spatial_shape))


def _place(layer: Any, sites: SparseConvTensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, Convolution | None]:
    if layer.ndim != len(sites._spatial_shape):
        return sites, None
    output, convolution, merge, spread = layer._placed(sites, weight, bias)
    return output, None if merge or spread else convolution


def _addend(_: SparseConvTensor, other: Any) -> Tensor | None:
    return other._features if type(other) is SparseConvTensor else None


API = Api(_accepts, "weight", _place, _addend, SparseConvTensor.replace_feature)


def link_at(modules: Sequence[Any], first: int) -> tuple[Link | None, int]:
    """The link of the convolution, batch norm and ReLU from `first` on, if two of them are there, and its end."""
    end, convolution, norm = first, None, None
    if type(modules[end]) in CONVOLUTIONS and is_plain(modules[end], type(modules[end])):
        convolution, end = modules[end], end + 1
    if end < len(modules) and is_batch_norm(modules[end]):
        norm, end = modules[end], end + 1
    relu = first < end < len(modules) and is_plain(modules[end], nn.ReLU)
    is_worthwhile = end + relu - first > 1 and (norm is not None or not torch.is_grad_enabled())
    return Link(convolution, norm, relu) if is_worthwhile else None, end + relu
