"""Folds batch norm into the convolution before it, for inference."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import nn

from .._core.norm import is_batch_norm
from .._runtime.watchers import is_plain
from ..minkowski.convolution import (
    MinkowskiConvolution,
    MinkowskiConvolutionTranspose,
    MinkowskiGenerativeConvolutionTranspose,
)
from ..minkowski.normalization import MinkowskiBatchNorm, MinkowskiSyncBatchNorm
from ..modules.resnet_block import BasicBlock, Bottleneck
from .fusing import FusedForward

_Model = TypeVar("_Model", bound=nn.Module)

_CONVOLUTIONS = (MinkowskiConvolution, MinkowskiConvolutionTranspose, MinkowskiGenerativeConvolutionTranspose)
_BLOCK_DEPTHS: dict[object, int] = {BasicBlock.forward: 2, Bottleneck.forward: 3}


def fold_batch_norm(model: _Model, pairs: Iterable[tuple[str, str]] = ()) -> _Model:
    """A copy of `model` for inference, in which batch norms are folded into the convolutions before them.

    Each such convolution gets a scaled kernel and a bias, and its norm becomes ``nn.Identity``. So the copy gives the
    same results, up to rounding, but has another state dict: load a checkpoint first. Norms are found in our residual
    blocks and right after a convolution in an ``nn.Sequential``. One that cannot be folded, because of a hook, a
    subclass or a lack of running statistics, is left in place.

    Args:
        model: a module in eval mode. It is not changed.
        pairs: further ``(convolution, norm)`` names, as in ``model.named_modules()``, for layers that the model's own
            ``forward`` joins. The convolution's results must go to that norm alone, and nothing else may.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    if model.training:
        raise ValueError("model is in training mode, expected eval mode: call model.eval() first")
    folded = copy.deepcopy(model)
    for pair in pairs:
        if isinstance(pair, str) or len(pair) != 2:
            raise ValueError(f"pairs holds {pair!r}, expected (convolution name, norm name)")
        places = [_place(folded, name) for name in pair]
        if reason := _obstacle(*(parent._modules[name] for parent, name in places)):
            raise ValueError(f"cannot fold {pair[1]!r} into {pair[0]!r}: {reason}")
        _fold(*places)
    for parent in list(folded.modules()):
        for first, second in _neighbours(parent):
            if not _obstacle(parent._modules.get(first), parent._modules.get(second)):
                _fold((parent, first), (parent, second))
    return folded


def _place(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    """A module's parent, and its name there."""
    if not path or path not in dict(model.named_modules(remove_duplicate=False)):
        raise ValueError(f"pairs names {path!r}, expected a name from model.named_modules()")
    parent, _, name = path.rpartition(".")
    return model.get_submodule(parent), name


def _neighbours(parent: nn.Module) -> Iterator[tuple[str, str]]:
    """The names of children of which the first is known to feed only the second."""
    own = parent.forward.__wrapped__ if isinstance(parent.forward, FusedForward) else parent.forward
    forward = getattr(own, "__func__", None)
    if forward is nn.Sequential.forward:
        yield from pairwise(list(parent._modules))
    for number in range(1, 1 + _BLOCK_DEPTHS.get(forward, 0)):
        yield f"conv{number}", f"norm{number}"


def _obstacle(convolution: Any, norm: Any) -> str | None:
    if not any(is_plain(convolution, kind) for kind in _CONVOLUTIONS):
        return f"the first is a {type(convolution).__name__}, expected one of our convolutions, without hooks"
    if not any(is_plain(norm, kind) for kind in (MinkowskiBatchNorm, MinkowskiSyncBatchNorm)):
        return f"the second is a {type(norm).__name__}, expected a MinkowskiBatchNorm without hooks"
    bn = norm.bn
    if not is_batch_norm(bn):
        return f"the norm holds a {type(bn).__name__}, expected a BatchNorm1d without hooks"
    if bn.training or bn.running_mean is None or bn.running_var is None:
        return "the norm uses each batch's statistics, expected running ones"
    if bn.num_features != convolution.out_channels:
        return f"the norm has {bn.num_features} channels, expected the convolution's {convolution.out_channels}"
    return None


@torch.no_grad()
def _fold(first: tuple[Any, str], second: tuple[Any, str]) -> None:
    # A copy, since the convolution or its kernel may be used elsewhere too.
    convolution, bn = copy.deepcopy(getattr(*first)), getattr(*second).bn
    kernel, bias = convolution.kernel, convolution.bias
    scale = (bn.running_var.double() + bn.eps).rsqrt() * (1 if bn.weight is None else bn.weight)
    shift = ((0 if bias is None else bias.double()) - bn.running_mean.double()) * scale
    shift += 0 if bn.bias is None else bn.bias
    kernel.copy_(kernel * scale)
    convolution.bias = nn.Parameter(shift.view(1, -1).to(kernel.dtype), kernel.requires_grad)
    setattr(*first, convolution)
    setattr(*second, nn.Identity().eval())
