"""Shows this API's layers to the core, for it to fuse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.convolution import Convolution
from .._core.norm import BATCH_NORMS
from .._core.runs import Api, Link
from .._runtime.watchers import is_plain
from . import conv
from .tensor import SparseConvTensor

CONVOLUTIONS = frozenset(getattr(conv, name) for name in conv.__all__)
_RELUS = frozenset({nn.ReLU})
_KINDS: frozenset[Any] = CONVOLUTIONS | BATCH_NORMS | _RELUS
# Programs replace a class's forward, to profile or export a model or to keep it in float32.
_FORWARDS = {kind: kind.forward for kind in _KINDS}


def _accepts(input: Any) -> bool:
    if type(input) is not SparseConvTensor or not isinstance(features := input._features, Tensor):
        return False
    return features.dim() == 2 and input._indices.current.shape == (features.shape[0], 1 + len(input._spatial_shape))


def _place(layer: Any, sites: SparseConvTensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, Convolution | None]:
    if layer.ndim != len(sites._spatial_shape) or type(layer).forward is not _FORWARDS[type(layer)]:
        return sites, None
    output, convolution, merge, spread = layer._placed(sites, weight, bias)
    return output, None if merge or spread else convolution


def _addend(_: SparseConvTensor, other: Any) -> Tensor | None:
    return other._features if type(other) is SparseConvTensor else None


API = Api(_accepts, "weight", _place, _addend, SparseConvTensor.replace_feature)


def _is_stock(module: Any, kinds: frozenset[Any]) -> bool:
    kind = type(module)
    return kind in kinds and kind.forward is _FORWARDS[kind] and is_plain(module, kind)


def link_at(modules: Sequence[Any], first: int) -> tuple[Link | None, int]:
    """The link of the convolution, batch norm and ReLU from `first` on, if two of them are there, and its end."""
    end, convolution, norm = first, None, None
    if _is_stock(modules[end], CONVOLUTIONS):
        convolution, end = modules[end], end + 1
    if end < len(modules) and _is_stock(modules[end], BATCH_NORMS):
        norm, end = modules[end], end + 1
    relu = first < end < len(modules) and _is_stock(modules[end], _RELUS)
    is_worthwhile = end + relu - first > 1 and (norm is not None or not torch.is_grad_enabled())
    return Link(convolution, norm, relu) if is_worthwhile else None, end + relu
