"""The registered ops and their gradients.

``settings`` is kernel_size, patch_size, stride, padding, dilation and dilation_patch, each as height then width.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Size, Tensor

from ._runtime.checks import FLOATING, require_dtype
from ._runtime.native import native
from ._runtime.ops import op
from ._runtime.watchers import takes_tf32

SETTING_NAMES = ("kernel_size", "patch_size", "stride", "padding", "dilation", "dilation_patch")


def _check_inputs(input1: Tensor, input2: Tensor) -> None:
    """The native code's checks, for tensors that will never reach it."""
    if input1.dim() != 4:
        raise ValueError(f"input1 has shape {list(input1.shape)}, expected 4 axes")
    if input2.shape != input1.shape:
        raise ValueError(f"input2 has shape {list(input2.shape)}, expected input1's, {list(input1.shape)}")
    if input2.dtype != input1.dtype:
        raise RuntimeError(f"input2 is {input2.dtype}, expected input1's dtype, {input1.dtype}")
    require_dtype(input1, "input1", FLOATING)


def _result_shape(images: Size, settings: Sequence[int]) -> tuple[int, ...]:
    windows = []
    for axis, side in enumerate(("height", "width")):
        for name, value in zip(SETTING_NAMES, settings[axis::2], strict=True):
            least = 0 if name == "padding" else 1
            if value < least:
                raise ValueError(f"{name} is {value} along the {side}, expected at least {least}")
        kernel, _, stride, padding, dilation, _ = settings[axis::2]
        padded, span = images[2 + axis] + 2 * padding, dilation * (kernel - 1) + 1
        if span > padded:
            raise ValueError(
                f"kernel_size and dilation span {span} pixels, expected at most the inputs' padded {side}, {padded}"
            )
        windows.append((padded - span) // stride + 1)
    return (images[0], *settings[2:4], *windows)


def _forward(input1: Tensor, input2: Tensor, settings: Sequence[int]) -> Tensor:
    return native.forward(input1, input2, settings, takes_tf32(input1))


@op("correlate(Tensor input1, Tensor input2, int[] settings) -> Tensor", _forward)
def correlate(input1: Tensor, input2: Tensor, settings: Sequence[int]) -> Tensor:
    _check_inputs(input1, input2)
    return input1.new_empty(_result_shape(input1.shape, settings))


def _backward(
    grad: Tensor, input1: Tensor, input2: Tensor, settings: Sequence[int], want1: bool, want2: bool
) -> tuple[Tensor, Tensor]:
    return native.backward(grad, input1, input2, settings, want1, want2, takes_tf32(grad))


@op(
    "correlate_backward(Tensor grad, Tensor input1, Tensor input2, int[] settings, bool want1, bool want2)"
    " -> (Tensor, Tensor)",
    _backward,
)
def correlate_backward(
    grad: Tensor, input1: Tensor, input2: Tensor, settings: Sequence[int], want1: bool, want2: bool
) -> tuple[Tensor, Tensor]:
    return input1.new_empty(input1.shape if want1 else 0), input2.new_empty(input2.shape if want2 else 0)


correlate.batch_along(0, "input1", "input2")
correlate_backward.batch_along(0, "grad", "input1", "input2")


@correlate.count_flops_with
def _flops(input1: Size, input2: Size, settings: Sequence[int]) -> int:
    """Those of the formula, terms outside the image included."""
    return 2 * math.prod(_result_shape(input1, settings)) * input1[1] * settings[0] * settings[1]


@correlate_backward.count_flops_with
def _backward_flops(grad: Size, input1: Size, input2: Size, settings: Sequence[int], want1: bool, want2: bool) -> int:
    return (want1 + want2) * 2 * math.prod(grad) * input1[1] * settings[0] * settings[1]


@correlate.differentiate_with
class Correlate:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        input1, input2, settings = inputs
        ctx.save_for_backward(input1, input2)
        ctx.settings = settings

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        want1, want2, _ = ctx.needs_input_grad
        grad1, grad2 = correlate_backward(grad, *ctx.saved_tensors, ctx.settings, want1, want2)
        return grad1 if want1 else None, grad2 if want2 else None, None


@correlate_backward.differentiate_with
class CorrelateBackward:
    """sum(grad * correlate(input1, input2)) is linear in each of the three, so the two ops are each other's
    derivatives. input1's gradient depends on input2 and not on input1, and the other way round."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        grad, input1, input2, settings, want1, want2 = inputs
        ctx.save_for_backward(grad, input1, input2)
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.wanted = settings, (want1, want2)

    @staticmethod
    def backward(ctx: Any, along1: Tensor | None, along2: Tensor | None) -> tuple[Tensor | None, ...]:
        grad, input1, input2 = ctx.saved_tensors
        want_grad, want1, want2 = ctx.needs_input_grad[:3]
        terms, grad1, grad2 = [], None, None
        if along1 is not None and ctx.wanted[0]:
            if want_grad:
                terms.append(correlate(along1, input2, ctx.settings))
            if want2:
                _, grad2 = correlate_backward(grad, along1, input2, ctx.settings, False, True)
        if along2 is not None and ctx.wanted[1]:
            if want_grad:
                terms.append(correlate(input1, along2, ctx.settings))
            if want1:
                grad1, _ = correlate_backward(grad, input1, along2, ctx.settings, True, False)
        return sum(terms[1:], terms[0]) if terms else None, grad1, grad2, None, None, None
