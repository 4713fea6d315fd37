"""Batch norm, the residual add and ReLU in one kernel. ``csrc/batch_norm.h`` says what each entry computes.

This is only ever a faster way to do what torch's modules would. Wherever the difference could show (a hook, a
subclass, a compiler or mode, an uncommon setting, input that torch refuses), the modules themselves are called.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.compiler import is_compiling
from torch.nn.modules import module as _hooks
from torch.overrides import has_torch_function_unary

from . import _native
from ._runtime import FLOATING, _in_forward_mode, _is_lazy_zero, _is_tracing, _is_transforming, _is_wrapped

# Of the features, and of the module.
_DTYPES = {(each, each) for each in FLOATING} | {(torch.float16, torch.float32), (torch.bfloat16, torch.float32)}
_RECOMPUTED_BYTES = 8 << 20  # a smaller result is quicker to make than the calls that would make it again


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


def can_fuse(bn: Any, input: Tensor) -> bool:
    """Whether `batch_norm` may stand in for ``bn(input)``, if nothing `is_watched`."""
    if not is_plain(bn, nn.BatchNorm1d) or not is_readable(input):
        return False
    # A module's __getattr__ would take longer than all the rest.
    parameters, buffers = bn._parameters, bn._buffers
    weight, bias = parameters.get("weight"), parameters.get("bias")
    mean, variance = buffers.get("running_mean"), buffers.get("running_var")
    if not (type(weight) is type(bias) is nn.Parameter and type(mean) is type(variance) is Tensor):
        return False
    dtype, (rows, channels) = weight.dtype, input.shape
    if not (
        dtype is bias.dtype is mean.dtype is variance.dtype
        and (input.dtype, dtype) in _DTYPES
        and weight.numel() == channels
        and rows * channels > 0
        and (input.is_cuda or input.is_cpu)
        and bn.eps > 0
    ):
        return False
    if not bn.training:
        return not (torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad or bias.requires_grad))
    counted = type(buffers.get("num_batches_tracked")) is Tensor
    return counted and rows > 1 and bn.track_running_stats and bn.momentum is not None


def batch_norm(bn: Any, input: Tensor, relu: bool, residual: Tensor | None = None) -> Tensor:
    """``bn(input)``, ``relu(bn(input))`` or ``relu(bn(input) + residual)``, where `can_fuse` allows.

    In eval mode the result has no gradient, so the residual must need none.
    """
    weight, bias, buffers = bn._parameters["weight"], bn._parameters["bias"], bn._buffers
    if bn.training:
        return _apply(input, residual, weight, bias, bn, relu)
    return _native.normalize(
        input, residual, buffers["running_mean"], buffers["running_var"], weight, bias, bn.eps, relu
    )


def add_and_relu(input: Tensor, residual: Tensor) -> Tensor:
    """``relu(input + residual)``, without a gradient."""
    return _native.normalize(input, residual, None, None, None, None, 0.0, True)


class BatchNormTraining(Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, bn: Any, relu: bool
    ) -> Tensor:
        buffers, eps = bn._buffers, bn.eps
        mean, variance, batches = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
        out, statistics = _native.batch_norm(
            input, residual, weight, bias, mean, variance, batches, bn.momentum, eps, relu
        )
        # Of the three buffers, this is the one whose version torch's own batch norm raises.
        torch.autograd.graph.increment_version(batches)
        added = residual is not None
        ctx.save_for_backward(input, statistics, weight, bias if relu and not added else None, out if added else None)
        ctx.eps = eps
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plain = not torch.is_grad_enabled() and is_readable(grad)
        gradients = _native.batch_norm_gradients if plain else _gradients_by_torch
        return *gradients(grad, *ctx.saved_tensors, ctx.eps), None, None  # type: ignore[call-arg]


# Function.apply is a Python wrapper that serves torch.func, and costs as much as a launch.
_apply = super(Function, BatchNormTraining).apply  # type: ignore[misc]


def _normalize_again(input: Tensor, statistics: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return _native.normalize(input, None, statistics[0], statistics[1], weight, bias, eps, True)


def _gradients_by_torch(
    grad: Tensor, input: Tensor, statistics: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None, eps: float
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """As the kernel's, for when they are to be differentiated or mapped over."""
    result = out if bias is None else _normalize_again(input, statistics, weight, bias, eps)
    if result is not None:
        grad = grad.masked_fill(result <= 0, 0)
    wide = [each.to(statistics.dtype) for each in (grad, input, weight)]
    grad_input, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
        *wide, None, None, statistics[0], (statistics[1] + eps).rsqrt(), True, eps, [True] * 3
    )
    return grad_input, None if out is None else grad, grad_weight, grad_bias


def recompute_in_backward(hidden: Tensor, result: Tensor) -> None:
    """Frees `hidden`, a fused norm and ReLU that the op behind `result` has saved. Backward will make it again from
    what the norm keeps anyway, in one pass. Saved tensors that someone else packs, as checkpointing does, are left."""
    norm: Any = hidden.grad_fn
    if hidden.nbytes < _RECOMPUTED_BYTES or type(norm) is not BatchNormTraining._backward_cls:
        return
    slots = getattr(result.grad_fn, "_raw_saved_tensors", ())
    if not slots or _saves_through_hooks():
        return
    input, statistics, weight, bias, _ = norm.saved_tensors
    recipe = input.detach(), statistics, weight.detach(), bias.detach(), norm.eps
    for slot, saved in zip(slots, result.grad_fn.saved_tensors, strict=True):  # type: ignore[union-attr]
        if saved is hidden:
            slot.register_hooks(lambda _: recipe, lambda packed: _normalize_again(*packed))


def _saves_through_hooks() -> bool:
    with suppress(RuntimeError), torch.autograd.graph.disable_saved_tensors_hooks(""):
        return False
    return True
