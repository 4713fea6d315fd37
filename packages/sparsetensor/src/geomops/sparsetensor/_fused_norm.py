"""Batch norm, the residual add and ReLU in one kernel. ``csrc/batch_norm.h`` says what each entry computes.

This is only ever a faster way to do what torch's modules would. Wherever the difference could show (a hook, a
subclass, a compiler or mode, an uncommon setting, input that torch refuses), the modules themselves are called.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling
from torch.nn.modules import module as _hooks
from torch.overrides import has_torch_function_unary

from . import _native
from ._runtime import FLOATING, _in_forward_mode, _is_lazy_zero, _is_tracing, _is_transforming, _is_wrapped

# Of the features, and of the module.
_DTYPES = {(each, each) for each in FLOATING} | {(torch.float16, torch.float32), (torch.bfloat16, torch.float32)}


def is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """Whether calling `module` does nothing but run ``kind.forward``."""
    return (
        type(module) is kind
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and "forward" not in module.__dict__
    )


def is_watched() -> bool:
    """Whether a compiler, tracer, transform or hook on all modules would notice a call that was left out."""
    return bool(
        is_compiling()
        or _is_tracing()
        or _is_transforming()
        or _in_forward_mode()
        or _hooks._global_forward_hooks
        or _hooks._global_forward_pre_hooks
        or _hooks._global_backward_hooks
        or _hooks._global_backward_pre_hooks
    )


def is_readable(tensor: Tensor) -> bool:
    """Whether a kernel may read the tensor's memory behind the dispatcher's back."""
    return not (has_torch_function_unary(tensor) or _is_wrapped(tensor) or tensor.is_neg() or _is_lazy_zero(tensor))


def can_fuse(bn: Any, dtype: torch.dtype, rows: int, channels: int) -> bool:
    """Whether `train` or `evaluate`, whichever suits its mode, may stand in for `bn` on such features."""
    if not is_plain(bn, nn.BatchNorm1d):
        return False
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
        return False
    if not bn.training:
        return True
    counted = type(buffers.get("num_batches_tracked")) is Tensor
    return counted and rows > 1 and bn.track_running_stats and bn.momentum is not None


def evaluate(bn: Any, input: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """``relu(bn(input) + residual)`` in eval mode, without a gradient. Each of the three steps is optional."""
    if bn is None:
        return _native.normalize(input, residual, None, None, None, None, 0.0, relu)
    parameters, buffers = bn._parameters, bn._buffers
    mean, variance = buffers["running_mean"], buffers["running_var"]
    return _native.normalize(input, residual, mean, variance, parameters["weight"], parameters["bias"], bn.eps, relu)


def train(bn: Any, input: Tensor, residual: Tensor | None, relu: bool) -> tuple[Tensor, Tensor]:
    """The same in training mode, and the batch's statistics."""
    weight, bias, buffers = bn._parameters["weight"], bn._parameters["bias"], bn._buffers
    mean, variance, batches = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
    # Of the three buffers, this is the one whose version torch's own batch norm raises.
    increment_version(batches)
    return _native.batch_norm(input, residual, weight, bias, mean, variance, batches, bn.momentum, bn.eps, relu)


def batch_norm(bn: Any, input: Tensor) -> Tensor | None:
    """``bn(input)`` by our kernels, or None if torch's must do it."""
    if is_watched() or not is_readable(input) or not can_fuse(bn, input.dtype, *input.shape):
        return None
    weight, bias = bn._parameters["weight"], bn._parameters["bias"]
    if bn.training:
        return _apply(input, weight, bias, bn)
    if torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad or bias.requires_grad):
        return None
    return evaluate(bn, input, None, False)


class BatchNormTraining(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, bn: Any) -> Tensor:
        out, statistics = train(bn, input, None, False)
        ctx.save_for_backward(input, statistics, weight)
        ctx.eps = bn.eps
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, statistics, weight = ctx.saved_tensors
        if not torch.is_grad_enabled() and is_readable(grad):
            grad, _, *others = _native.batch_norm_gradients(grad, input, statistics, weight, None, None, ctx.eps)
            return grad, *others, None
        # torch's formula can be differentiated and mapped over.
        wide, (mean, variance) = [each.to(statistics.dtype) for each in (grad, input, weight)], statistics
        gradients = torch.ops.aten.native_batch_norm_backward(
            *wide, None, None, mean, (variance + ctx.eps).rsqrt(), True, ctx.eps, [True] * 3
        )
        return *gradients, None


# Function.apply is a Python wrapper that serves torch.func, and costs as much as a launch.
_apply = super(Function, BatchNormTraining).apply
