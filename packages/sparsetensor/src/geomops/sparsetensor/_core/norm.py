"""Batch norm, the residual add and ReLU in one kernel. ``csrc/batch_norm.h`` says what each op computes.

This is only ever a faster way to do what torch's modules would. Wherever the difference could show (a hook, a
subclass, a compiler or mode, an uncommon setting, input that torch refuses), the modules themselves are called.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.graph import increment_version

from .._runtime.checks import FLOATING
from .._runtime.native import native
from .._runtime.ops import Gradients, op
from .._runtime.watchers import bare_apply, has_global_hooks, is_intercepted, is_plain
from .sync_norm import SynchronisedBatchNorm, is_shared

BATCH_NORMS = frozenset({nn.BatchNorm1d, nn.SyncBatchNorm, SynchronisedBatchNorm})

# Of the features, and of the module.
_DTYPES = {(each, each) for each in FLOATING} | {(torch.float16, torch.float32), (torch.bfloat16, torch.float32)}


def _statistics_like(input: Tensor, *shape: int) -> Tensor:
    return input.new_empty(shape, dtype=torch.promote_types(input.dtype, torch.float32))


@op(
    "normalize(Tensor input, Tensor? residual, Tensor? mean, Tensor? variance, Tensor? weight, Tensor? bias, float eps,"
    " bool relu) -> Tensor",
    native.normalize,
)
def _normalize(input: Tensor, *_: object) -> Tensor:
    return input.new_empty(input.shape)


@op(
    "batch_norm(Tensor input, Tensor? residual, Tensor weight, Tensor bias, Tensor(a!) running_mean,"
    " Tensor(b!) running_variance, Tensor(c!) batches, float momentum, float eps, bool relu) -> (Tensor, Tensor)",
    native.batch_norm,
)
def _batch_norm(input: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return input.new_empty(input.shape), _statistics_like(input, 2, input.shape[1])


@op(
    "batch_norm_gradients(Tensor grad, Tensor input, Tensor statistics, Tensor weight, Tensor? bias, Tensor? out,"
    " float eps, bool frozen) -> (Tensor, Tensor?, Tensor, Tensor)",
    native.batch_norm_gradients,
)
def batch_norm_gradients(
    grad: Tensor, input: Tensor, _: object, weight: Tensor, bias: object, out: object, *__: object
) -> Gradients:
    passed = None if out is None else input.new_empty(input.shape)
    return input.new_empty(input.shape), passed, *(_statistics_like(input, *weight.shape) for _ in range(2))


class Norm(NamedTuple):
    """What the kernels need of a batch norm module. It has no `batches` in eval mode."""

    weight: Tensor
    bias: Tensor
    mean: Tensor
    variance: Tensor
    eps: float
    batches: Tensor | None = None
    momentum: float = 0

    def evaluate(self, input: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
        """``relu(norm(input) + residual)``, without a gradient."""
        weight, bias, mean, variance, eps, batches, _ = self
        if batches is not None:
            return self.train(input, residual, relu)[0]
        return _normalize.unintercepted(input, residual, mean, variance, weight, bias, eps, relu)

    def train(self, input: Tensor, residual: Tensor | None, relu: bool) -> tuple[Tensor, Tensor]:
        """The same, and the ``[2, C]`` statistics that it used, for backward."""
        weight, bias, mean, variance, eps, batches, momentum = self
        if batches is None:
            statistics = torch.stack([mean, variance]).to(torch.promote_types(input.dtype, torch.float32))
            return self.evaluate(input, residual, relu), statistics
        # Of the three buffers, this is the one whose version torch's own batch norm raises.
        increment_version(batches)
        return _batch_norm.unintercepted(input, residual, weight, bias, mean, variance, batches, momentum, eps, relu)


def add_and_relu(input: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """`Norm.evaluate` without the norm."""
    return _normalize.unintercepted(input, residual, None, None, None, None, 0.0, relu)


def normalize_again(input: Tensor, statistics: Tensor, weight: Tensor, bias: Tensor, eps: float, relu: bool) -> Tensor:
    """What `Norm.train` gave, without a residual."""
    return _normalize.unintercepted(input, None, *statistics.unbind(), weight, bias, eps, relu)


def may_fuse(*tensors: Tensor | None) -> bool:
    """Whether nothing would notice that calls of modules, on these tensors, were left out."""
    return not (is_intercepted(tensors) or has_global_hooks())


def is_batch_norm(module: Any) -> bool:
    """Whether it is a batch norm that `read_norm` may read."""
    return type(module) in BATCH_NORMS and is_plain(module, type(module))


def read_norm(bn: Any, dtype: torch.dtype, rows: int, channels: int) -> Norm | None:
    """The state of a plain batch norm, if the kernels can stand in for it on such features."""
    # A module's __getattr__ would take longer than all the rest.
    parameters, buffers = bn._parameters, bn._buffers
    weight, bias = parameters.get("weight"), parameters.get("bias")
    mean, variance = buffers.get("running_mean"), buffers.get("running_var")
    if not (
        type(weight) is type(bias) is nn.Parameter
        and type(mean) is type(variance) is Tensor
        and weight.dtype is bias.dtype is mean.dtype is variance.dtype
        and (dtype, weight.dtype) in _DTYPES
        and weight.numel() == channels
        and bn.eps > 0
    ):
        return None
    if not bn.training:
        return Norm(weight, bias, mean, variance, bn.eps) if rows > 0 or not torch.is_grad_enabled() else None
    batches = buffers.get("num_batches_tracked")
    counted = type(batches) is Tensor and batches.dtype is torch.int64 and batches.dim() == 0
    if counted and rows > 1 and bn.track_running_stats and bn.momentum is not None and not is_shared(bn):
        return Norm(weight, bias, mean, variance, bn.eps, batches, bn.momentum)
    return None


def batch_norm(bn: Any, input: Tensor) -> Tensor | None:
    """``bn(input)`` by our kernels, or None if torch's must do it."""
    if is_intercepted((input,)) or has_global_hooks() or type(bn) not in BATCH_NORMS or not is_plain(bn, type(bn)):
        return None
    rows, channels = input.shape
    norm = read_norm(bn, input.dtype, rows, channels)
    if norm is None:
        return None
    if torch.is_grad_enabled() and (input.requires_grad or norm.weight.requires_grad or norm.bias.requires_grad):
        return None if norm.batches is None else _record(input, norm.weight, norm.bias, norm)
    return norm.evaluate(input, None, False)


class BatchNorm(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, norm: Norm) -> Tensor:
        out, statistics = norm.train(input, None, False)
        ctx.save_for_backward(input, statistics, weight)
        ctx.eps = norm.eps
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        input, statistics, weight = ctx.saved_tensors
        if not torch.is_grad_enabled() and not is_intercepted((grad,)):
            grad, _, by_weight, by_bias = batch_norm_gradients.unintercepted(
                grad, input, statistics, weight, None, None, ctx.eps, False
            )
            return grad, by_weight, by_bias, None
        # torch's formula can be differentiated and mapped over.
        wide, (mean, variance) = [each.to(statistics.dtype) for each in (grad, input, weight)], statistics
        gradients = torch.ops.aten.native_batch_norm_backward(
            *wide, None, None, mean, (variance + ctx.eps).rsqrt(), True, ctx.eps, [True] * 3
        )
        return *gradients, None


_record = bare_apply(BatchNorm)
