"""Shows this API's layers to the core, for it to fuse."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .._core.convolution import Convolution
from .._core.norm import is_batch_norm
from .._core.runs import Api, Link
from .._runtime.watchers import is_plain
from .convolution import MinkowskiConvolution, MinkowskiConvolutionTranspose
from .normalization import MinkowskiBatchNorm, MinkowskiSyncBatchNorm
from .pointwise import MinkowskiReLU
from .tensor import SparseTensor

CONVOLUTIONS = frozenset({MinkowskiConvolution, MinkowskiConvolutionTranspose})
NORMS = frozenset({MinkowskiBatchNorm, MinkowskiSyncBatchNorm})


def _place(layer: Any, sites: SparseTensor, kernel: Tensor, bias: Tensor | None) -> tuple[Any, Convolution | None]:
    # Placing a layer that generates a map would leave that map behind if the run were given up.
    if layer.expand_coordinates or layer.dimension != sites._manager.D:
        return sites, None
    key, convolution = layer._placed(sites, None, kernel, bias)
    return sites if key is sites._key else SparseTensor._on(sites._features, key, sites._manager), convolution


def _addend(sites: SparseTensor, other: Any) -> Tensor | None:
    is_beside = type(other) is SparseTensor and other._manager is sites._manager
    return other._features if is_beside and (other._key is sites._key or other._key == sites._key) else None


API = Api(lambda input: type(input) is SparseTensor, "kernel", _place, _addend, SparseTensor._like)


def is_relu(module: Any) -> bool:
    return is_plain(module, MinkowskiReLU) and is_plain(module._modules.get("module"), nn.ReLU)


def link(convolution: Any, norm: Any) -> Link | None:
    """The link of these two modules and a ReLU, if both are plain. The norm may have been folded away."""
    if not (type(convolution) in CONVOLUTIONS and is_plain(convolution, type(convolution))):
        return None
    if type(norm) in NORMS and is_plain(norm, type(norm)) and is_batch_norm(bn := norm._modules.get("bn")):
        return Link(convolution, bn, True)
    return Link(convolution, None, True) if is_plain(norm, nn.Identity) else None
