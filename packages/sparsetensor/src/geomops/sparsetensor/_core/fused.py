"""A run of stages as one step. A stage is a convolution, a batch norm and a ReLU, or some of these, and a residual may
be added before the last ReLU.

On a small scene a network waits for Python, not for the GPU. So in inference a stage is one convolution with an
epilogue, and in training a whole run is one node of the autograd graph. Like `norm`, this is only ever a shortcut: the
caller has asked `may_fuse`, and has found each module plain.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import Function

from .._runtime.ops import Gradients
from .._runtime.watchers import bare_apply, is_intercepted
from ..engine import ops
from ..engine.table import table_for, table_of
from .convolution import Convolution, convolve
from .norm import Norm, add_and_relu, batch_norm_gradients, normalize_again

_EPILOGUE_ROWS = 1 << 16  # with fewer, a second pass over a matrix product costs less than a table for it
_RECOMPUTED_BYTES = 8 << 20  # a smaller result is quicker to make than the call that would make it again


class Stage(NamedTuple):
    convolution: Convolution | None
    norm: Norm | None
    relu: bool


def run_stages(stages: Sequence[Stage], features: Tensor, residual: Tensor | None) -> Tensor | None:
    """The last stage's result. `features` and `residual` are in the product's type, and have the right shapes. It is
    None, with nothing done, if a stage without a norm needs a gradient."""
    if torch.is_grad_enabled():
        tensors = [features, residual]
        for convolution, norm, _ in stages:
            tensors += (convolution[:2] if convolution else (None, None)) + (norm[:2] if norm else (None, None))
        if any(each is not None and each.requires_grad for each in tensors):
            if not all(stage.norm for stage in stages):
                return None
            first = stages[0].convolution
            if first and not first.weight.requires_grad:
                # The node keeps its input. A frozen convolution does not, and so the program may write to it later.
                tensors[:4] = convolve(features, first), residual, None, None
                stages = [stages[0]._replace(convolution=None), *stages[1:]]
            return _record(stages, *tensors)
    for stage in stages[:-1]:
        features = _infer(stage, features, None)
    return _infer(stages[-1], features, residual)


def _infer(stage: Stage, features: Tensor, residual: Tensor | None) -> Tensor:
    convolution, norm, relu = stage
    if convolution and convolution.table is None and features.is_cuda and features.shape[0] >= _EPILOGUE_ROWS:
        convolution = _with_table(convolution, features)
    if convolution is None or convolution.table is None or (norm and norm.batches is not None):
        convolved = _product(features, convolution, False)[0]
        return norm.evaluate(convolved, residual, relu) if norm else add_and_relu(convolved, residual, relu)
    weight, bias, table, inputs, outputs, outputs_first, tf32 = convolution
    assert table is not None
    line = (norm.mean, norm.variance, norm.weight, norm.bias, norm.eps) if norm else (None, None, None, None, 0.0)
    added, ahead = (
        residual if residual is None else residual.contiguous(),
        table_for(table, features, inputs, outputs, tf32),
    )
    return ops.convolve_normalize.unintercepted(features, weight, bias, *line, added, relu, *ahead, outputs_first, tf32)


def _with_table(product: Convolution, features: Tensor) -> Convolution:
    """A matrix product as a convolution of one tap, which can have an epilogue."""
    rows = torch.arange(features.shape[0], dtype=torch.int32, device=features.device)
    return product._replace(weight=product.weight[None], table=table_of(rows[None], len(rows)), outputs_first=False)


def _product(features: Tensor, convolution: Convolution | None, back: bool) -> tuple[Tensor, tuple[Any, ...]]:
    """The convolved features, and the `Convolution.setup` that gave them."""
    if convolution is None:
        return features, ()
    (weight, bias), setup = convolution[:2], convolution.setup(features, back)
    if setup:
        return ops.convolve.unintercepted(features, weight, bias, *setup), setup
    return features.mm(weight) if bias is None else torch.addmm(bias, features, weight), setup


class _Step(NamedTuple):
    """What backward needs of a stage, other than tensors."""

    setup: tuple[Any, ...]
    eps: float
    frozen: bool
    relu: bool


class _Parameters(NamedTuple):
    kernel: Tensor | None
    kernel_bias: Tensor | None
    weight: Tensor
    bias: Tensor


def _by_stage(values: Sequence[Any]) -> list[_Parameters]:
    return [_Parameters(*values[first : first + 4]) for first in range(0, len(values), 4)]


class Stages(Function):
    """`parameters` are the `_Parameters` of each stage in turn."""

    @staticmethod
    def forward(
        ctx: Any, stages: Sequence[Any], features: Tensor, residual: Tensor | None, *parameters: Tensor
    ) -> Tensor:
        kept: list[Tensor | None] = []
        ctx.steps, ctx.adds = [], residual is not None
        for number, (convolution, norm, relu) in enumerate(stages):
            convolved, setup = _product(features, convolution, number > 0 or ctx.needs_input_grad[1])
            # A large result of the stage before is made again in backward, from what its norm keeps anyway.
            kept.append(features if number == 0 or features.nbytes < _RECOMPUTED_BYTES else None)
            features, statistics = norm.train(convolved, residual if number == len(stages) - 1 else None, relu)
            kept += convolved, statistics
            ctx.steps.append(_Step(ops.for_backward(setup), norm.eps, norm.batches is None, relu))
        # Without a residual, the signs before the last ReLU can be worked out again.
        ctx.save_for_backward(*parameters, *kept, features if ctx.adds and relu else None)
        return features

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        *kept, out = ctx.saved_tensors
        steps, needs = ctx.steps, ctx.needs_input_grad
        parameters = _by_stage(kept[: 4 * len(steps)])
        del kept[: 4 * len(steps)]
        if torch.is_grad_enabled() or is_intercepted((grad,)):
            return None, *_gradients_by_torch(steps, parameters, kept, grad, out, ctx.adds)
        ctx.maybe_clear_saved_tensors()  # so that each is freed as soon as it has been used

        by_residual = grad if ctx.adds else None
        gradients: list[Tensor | None] = []
        for number in reversed(range(len(steps))):
            (setup, eps, frozen, relu), (kernel, kernel_bias, weight, bias) = steps[number], parameters[number]
            statistics, convolved, features = kept.pop(), kept.pop(), kept.pop()
            grad, passed, by_weight, by_bias = batch_norm_gradients.unintercepted(
                grad, convolved, statistics, weight, bias if relu and out is None else None, out, eps, frozen
            )
            by_residual = by_residual if passed is None else passed
            out = convolved = by_kernel_bias = None
            if kernel_bias is not None and needs[4 + 4 * number]:
                # A batch's own mean takes away whatever was added before the norm.
                by_kernel_bias = grad.sum(0).view_as(kernel_bias) if frozen else torch.zeros_like(kernel_bias)
            if not needs[3 + 4 * number]:
                features = None
            elif features is None:
                before, affine = steps[number - 1], parameters[number - 1][2:]
                features = normalize_again(kept[-2], kept[-1], *affine, before.eps, before.relu)
            grad, by_kernel = _product_gradients(grad, features, kernel, number > 0 or needs[1], setup)
            features = None
            gradients[:0] = by_kernel, by_kernel_bias, by_weight, by_bias
        return None, grad, by_residual, *gradients


_record = bare_apply(Stages)


def _product_gradients(
    grad: Tensor, features: Tensor | None, kernel: Tensor | None, passes_on: bool, setup: tuple[Any, ...]
) -> Any:
    if kernel is None:
        return grad, None
    if setup:
        # The table back is there, so nothing needs the number of input rows.
        return ops.gradients(grad, features, kernel if passes_on else None, (0, kernel.shape, kernel.dtype), setup)
    # Backward may be under an autocast that forward was not.
    by_features = grad.mm(kernel.to(grad.dtype).T).to(grad.dtype) if passes_on else None
    return by_features, None if features is None else features.T.mm(grad)


def _gradients_by_torch(
    steps: list[_Step], parameters: list[_Parameters], kept: list[Tensor], grad: Tensor, out: Tensor | None, adds: bool
) -> Gradients:
    """For when the gradients are to be differentiated or mapped over. The stages run again, up to the add."""
    create_graph, grad = torch.is_grad_enabled(), grad if out is None else grad.masked_fill(out <= 0, 0)
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Views, so that a parameter is not also credited with what it did before these stages.
        views = [None if each is None else each.view_as(each) for each in (kept[0], *sum(parameters, ()))]
        result: Any = views[0]
        for step, (kernel, kernel_bias, weight, bias), statistics in zip(
            steps, _by_stage(views[1:]), kept[2::3], strict=True
        ):
            if step.setup:
                result = ops.convolve(result, kernel, kernel_bias, *step.setup)
            elif kernel is not None:
                result = result.mm(kernel.to(result.dtype)) + (
                    0 if kernel_bias is None else kernel_bias.to(result.dtype)
                )
            mean, variance = statistics.to(weight.dtype).unbind() if step.frozen else (None, None)
            result = nn.functional.batch_norm(result, mean, variance, weight, bias, not step.frozen, 0.0, step.eps)
            if step.relu and not (adds and step is steps[-1]):
                result = result.relu()
    wanted = [each for each in views if each is not None and each.requires_grad]
    found = iter(torch.autograd.grad(result, wanted, grad, create_graph=create_graph) if wanted else ())
    by_features, *others = (next(found) if each is not None and each.requires_grad else None for each in views)
    return by_features, grad if adds else None, *others
