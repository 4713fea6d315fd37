"""A residual block as one step: convolution, norm and ReLU a few times over, with the residual before the last ReLU.

On a small scene a network waits for Python, not for the GPU. So a block whose children are as it made them calls the
kernels itself, and is one node of the autograd graph. Like `_fused_norm`, this is only ever a shortcut.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from . import _fused_norm, _native
from ._batch_norm import MinkowskiBatchNorm
from ._convolution import MinkowskiConvolution
from ._engine import NeighbourTable, bare_convolve, bare_weight_gradient, convolve
from ._fused_norm import can_fuse, is_plain, is_readable, is_watched
from ._nonlinearities import MinkowskiReLU
from ._sliding import SlidingLayer
from ._sparse_tensor import SparseTensor

_RECOMPUTED_BYTES = 8 << 20  # a smaller result is quicker to make than the call that would make it again

# A convolution's table (None for a matrix product), kernel and bias, and the BatchNorm1d after it (None if folded).
Stage = tuple[NeighbourTable | None, Tensor, Tensor | None, Any]


class Plan:
    """The stages of a block, for one input. `sites` is on the map of their result."""

    __slots__ = ("sites", "stages", "training")

    def __init__(self, stages: list[Stage], sites: SparseTensor, training: bool) -> None:
        self.stages, self.sites, self.training = stages, sites, training

    def run(self, features: Tensor, residual: SparseTensor) -> SparseTensor | None:
        """The block's result, or None if the kernels cannot add this residual."""
        sites, stages = self.sites, self.stages
        if type(residual) is not SparseTensor or residual._manager is not sites._manager:
            return None
        added = residual._features
        if not (
            (residual._key is sites._key or residual._key == sites._key)
            and added.dtype is features.dtype
            and added.shape[1] == stages[-1][1].shape[-1]
            and (added is features or is_readable(added))
        ):
            return None
        if self.training:
            parameters: list[Tensor] = []
            for _, kernel, _, bn in stages:
                parameters += kernel, bn._parameters["weight"], bn._parameters["bias"]
            return sites._like(_apply(stages, features, added, *parameters))
        if torch.is_grad_enabled() and _needs_gradient(stages, features, added):
            return None
        for number, (table, kernel, bias, bn) in enumerate(stages, 1):
            convolved = _convolve(features, kernel, bias, table)
            features = _fused_norm.evaluate(bn, convolved, added if number == len(stages) else None, True)
        return sites._like(features)


def plan(x: SparseTensor, layers: Sequence[tuple[Any, Any]], relu: Any, downsample: Any) -> Plan | None:
    """A plan for these (convolution, norm) pairs, or None if anything could tell it from calling them."""
    if is_watched() or type(x) is not SparseTensor or not _leaves_its_input(downsample):
        return None
    features = x._features
    if not (is_plain(relu, MinkowskiReLU) and is_plain(relu._modules.get("module"), nn.ReLU) and is_readable(features)):
        return None
    dtype, (rows, channels), kind = features.dtype, features.shape, "cuda" if features.is_cuda else "cpu"
    casting = dtype is not torch.float64 and torch.is_autocast_enabled(kind)
    if (casting and dtype is not torch.get_autocast_dtype(kind)) or not (features.is_cuda or features.is_cpu):
        return None
    stages: list[Stage] = []
    training = 0
    for convolution, norm in layers:
        if not is_plain(convolution, MinkowskiConvolution) or convolution.expand_coordinates:
            return None
        kernel, bias = convolution._parameters.get("kernel"), convolution._parameters.get("bias")
        if not (
            type(kernel) is nn.Parameter
            and (kernel.dtype is dtype or (casting and kernel.dtype is torch.float32))
            and (bias is None or (type(bias) is nn.Parameter and bias.dtype is kernel.dtype))
            and (convolution.in_channels, convolution.dimension) == (channels, x._manager.D)
            and convolution._is_product is (kernel.dim() == 2)
        ):
            return None
        table, channels = None, convolution.out_channels
        if not convolution._is_product:
            key, window = convolution._route(x, None)
            table, rows = window.table(), window.coarse.rows
            if key is not x._key:
                x = SparseTensor._on(features, key, x._manager)
        bn = norm._modules.get("bn") if is_plain(norm, MinkowskiBatchNorm) else None
        if not (is_plain(norm, nn.Identity) if bn is None else can_fuse(bn, dtype, rows, channels)):
            return None
        if bn is not None and bn.training:
            training += 1
            if bias is not None:
                return None
        stages.append((table, kernel, bias, bn))
    return Plan(stages, x, training > 0) if training in (0, len(stages)) else None


def _leaves_its_input(downsample: Any) -> bool:
    """Whether the shortcut is sure not to write to the block's input, so that it may run first."""
    if type(downsample) is nn.Sequential:
        downsample = next(iter(downsample._modules.values()), None)
    return downsample is None or isinstance(downsample, SlidingLayer)


def _needs_gradient(stages: list[Stage], *tensors: Tensor | None) -> bool:
    for _, kernel, bias, bn in stages:
        tensors += (kernel, bias) if bn is None else (kernel, bias, bn.weight, bn.bias)
    return any(each is not None and each.requires_grad for each in tensors)


def _convolve(features: Tensor, kernel: Tensor, bias: Tensor | None, table: NeighbourTable | None) -> Tensor:
    """Without checks or a gradient. The kernel may be wider than the features."""
    if table is None:
        kernel = kernel.to(features.dtype)
        out = features.mm(kernel) if bias is None else torch.addmm(bias, features, kernel)
        return out.to(features.dtype)  # backward may be under an autocast that forward was not
    return bare_convolve(features, kernel, table, bias)


def _kernel_gradient(features: Tensor, grad: Tensor, kernel: Tensor, table: NeighbourTable | None) -> Tensor:
    if table is None:
        return features.T.mm(grad)
    return bare_weight_gradient(features, grad, table, kernel.dtype is torch.float32)


class BlockTraining(Function):
    """`parameters` are each stage's kernel, and its norm's weight and bias."""

    @staticmethod
    def forward(ctx: Any, stages: list[Stage], features: Tensor, residual: Tensor, *parameters: Tensor) -> Tensor:
        kept: list[Tensor | None] = []
        for number, (table, kernel, _, bn) in enumerate(stages, 1):
            convolved = _convolve(features, kernel, None, table)
            # A large result of the stage before is made again in backward, from what its norm keeps anyway.
            kept.append(features if number == 1 or features.nbytes < _RECOMPUTED_BYTES else None)
            features, statistics = _fused_norm.train(bn, convolved, residual if number == len(stages) else None, True)
            kept += convolved, statistics
        ctx.save_for_backward(*parameters, *kept, features)
        ctx.stages = [(table, bn.eps) for table, _, _, bn in stages]
        return features

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *saved, out = ctx.saved_tensors
        stages, needs = ctx.stages, ctx.needs_input_grad
        parameters, kept = saved[: 3 * len(stages)], saved[3 * len(stages) :]
        if torch.is_grad_enabled() or not is_readable(grad):
            passed = grad.masked_fill(out <= 0, 0)
            grad_features, *others = _gradients_by_torch(stages, passed, kept[0], *parameters)
            return None, grad_features, passed, *others
        del saved
        ctx.maybe_clear_saved_tensors()  # so that each is freed as soon as it has been used

        gradients: list[Tensor | None] = []
        for number in reversed(range(len(stages))):
            (table, eps), (kernel, weight, bias) = stages[number], parameters[3 * number : 3 * number + 3]
            statistics, convolved, features = kept.pop(), kept.pop(), kept.pop()
            grad, passed_here, grad_weight, grad_bias = _native.batch_norm_gradients(
                grad, convolved, statistics, weight, bias if out is None else None, out, eps
            )
            if passed_here is not None:
                passed = passed_here
            out = convolved = grad_kernel = None
            if needs[3 + 3 * number]:
                if features is None:
                    affine = parameters[3 * number - 2 : 3 * number]
                    features = _normalize_again(kept[-2], kept[-1], affine, stages[number - 1][1])
                grad_kernel = _kernel_gradient(features, grad, kernel, table)
            features = None
            gradients[:0] = grad_kernel, grad_weight, grad_bias
            if number > 0 or needs[1]:
                grad = _convolve(grad, kernel.mT, None, table and table.reversed())
        return None, grad if needs[1] else None, passed, *gradients


# Function.apply is a Python wrapper that serves torch.func, and costs as much as a launch.
_apply = super(Function, BlockTraining).apply


def _normalize_again(convolved: Tensor, statistics: Tensor, affine: Sequence[Tensor], eps: float) -> Tensor:
    return _native.normalize(convolved, None, statistics[0], statistics[1], affine[0], affine[1], eps, True)


def _gradients_by_torch(
    stages: list[tuple[NeighbourTable | None, float]], grad: Tensor, *inputs: Tensor
) -> list[Tensor | None]:
    """The gradients of the features and the parameters, for when they are to be differentiated or mapped over. The
    block runs again, up to the add."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Views, so that a parameter is not also credited with what it did before the block.
        out, *parameters = views = [each.view_as(each) for each in inputs]
        for number, (table, eps) in enumerate(stages):
            kernel, weight, bias = parameters[3 * number : 3 * number + 3]
            out, kernel = out.relu() if number else out, kernel.to(out.dtype)
            out = out.mm(kernel) if table is None else convolve(out, kernel, table)
            out = nn.functional.batch_norm(out, None, None, weight, bias, True, 0.0, eps)
    wanted = [each for each in views if each.requires_grad]
    found = iter(torch.autograd.grad(out, wanted, grad, create_graph=create_graph) if wanted else ())
    return [next(found) if each.requires_grad else None for each in views]
