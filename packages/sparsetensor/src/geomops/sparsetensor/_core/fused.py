"""A run of stages as one step. A stage is a convolution, a batch norm and a ReLU, or some of these, and a residual may
be added before the last ReLU.

On a small scene a network waits for Python, not for the GPU. So in inference a stage is one convolution with an
epilogue, and in training a whole run is one node of the autograd graph. Like `norm`, this is only ever a shortcut: the
caller has asked `may_fuse`, and has found each module plain.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from .._runtime.ops import Gradients
from .._runtime.watchers import bare_apply, is_intercepted
from ..engine import ops
from ..engine.table import for_backward
from .convolution import Convolution, convolve, row_by_row
from .norm import Norm, add_and_relu, batch_norm_gradients, normalize_again

_EPILOGUE_ROWS = 1 << 16  # with fewer, a second pass over a matrix product costs less than a table for it
_RECOMPUTED_BYTES = 8 << 20  # a smaller result is quicker to make than the call that would make it again

Stage = tuple[Convolution | None, Norm | None, bool]  # the last says whether a ReLU follows
_Step = tuple[ops.Setup | None, float, bool, bool]  # what backward needs of a stage: its setup, eps, frozen and relu
_PARAMETERS = 4  # of a stage: the kernel and its bias, and the norm's weight and bias


def run_stages(stages: Sequence[Stage], features: Tensor, residual: Tensor | None) -> Tensor | None:
    """The last stage's result. `features` and `residual` are in the product's type, and have the right shapes. It is
    None, with nothing done, if a stage without a norm needs a gradient."""
    if torch.is_grad_enabled():
        tensors, has_norms = [features, residual], True
        for convolution, norm, _ in stages:
            tensors += convolution[:2] if convolution else (None, None)
            tensors += norm[:2] if norm else (None, None)
            has_norms &= norm is not None
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return _train(stages, tensors) if has_norms else None
    for stage in stages[:-1]:
        features = _infer(stage, features, None)
    return _infer(stages[-1], features, residual)


def _train(stages: Sequence[Stage], tensors: list[Any]) -> Tensor:
    first, norm, relu = stages[0]
    if first and not first.weight.requires_grad:
        # The node keeps its input. A frozen convolution does not, and so the program may write to it later.
        tensors[:4] = convolve(tensors[0], first), tensors[1], None, None
        stages = [(None, norm, relu), *stages[1:]]
    return _record(stages, *tensors)


def _infer(stage: Stage, features: Tensor, residual: Tensor | None) -> Tensor:
    convolution, norm, relu = stage
    if convolution and convolution.setup is None and features.is_cuda and features.shape[0] >= _EPILOGUE_ROWS:
        convolution = convolution._replace(setup=row_by_row(features.shape[0], features.device))  # for an epilogue
    if convolution is None or convolution.setup is None or (norm and norm.batches is not None):
        convolved = _product(features, convolution) if convolution else features
        return norm.evaluate(convolved, residual, relu) if norm else add_and_relu(convolved, residual, relu)
    weight, bias, _, setup = convolution
    assert setup is not None
    line = (norm.mean, norm.variance, norm.weight, norm.bias, norm.eps) if norm else (None, None, None, None, 0.0)
    added = residual if residual is None else residual.contiguous()
    return ops.convolve_normalize.unintercepted(features, weight, bias, *line, added, relu, *setup)


def _product(features: Tensor, convolution: Convolution) -> Tensor:
    weight, bias, _, setup = convolution
    if setup:
        return ops.convolve.unintercepted(features, weight, bias, *setup)
    return features.mm(weight) if bias is None else torch.addmm(bias, features, weight)


class Stages(Function):
    """`parameters` are those of each stage in turn."""

    @staticmethod
    def forward(
        ctx: Any, stages: Sequence[Any], features: Tensor, residual: Tensor | None, *parameters: Tensor
    ) -> Tensor:
        kept: list[Tensor | None] = []  # each stage's input, product and statistics
        steps: list[_Step] = []
        for number, (convolution, norm, relu) in enumerate(stages, 1):
            convolved = _product(features, convolution) if convolution else features
            # A large result of the stage before is made again in backward, from what its norm keeps anyway.
            kept.append(features if number == 1 or features.nbytes < _RECOMPUTED_BYTES else None)
            features, statistics = norm.train(convolved, residual if number == len(stages) else None, relu)
            kept += convolved, statistics
            setup = convolution and convolution.setup
            steps.append((setup and (for_backward(setup[0]), *setup[1:]), norm.eps, norm.batches is None, relu))
        ctx.steps, ctx.adds, ctx.adds_input = steps, residual is not None, residual is kept[0]
        # Without a residual, the signs before the last ReLU can be worked out again.
        ctx.save_for_backward(*parameters, *kept, features if residual is not None and relu else None)
        return features

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        *kept, out = ctx.saved_tensors
        steps, needs = ctx.steps, ctx.needs_input_grad
        parameters = kept[: _PARAMETERS * len(steps)]
        del kept[: len(parameters)]
        if torch.is_grad_enabled() or is_intercepted((grad,)):
            return None, *_gradients_by_torch(steps, parameters, kept, grad, out, ctx.adds)
        ctx.maybe_clear_saved_tensors()  # so that each is freed as soon as it has been used

        by_residual: Any = grad if ctx.adds else None
        gradients: list[Tensor | None] = []
        for number in range(len(steps) - 1, -1, -1):
            (setup, eps, frozen, relu), first = steps[number], _PARAMETERS * number
            kernel, kernel_bias, weight, bias = parameters[first : first + _PARAMETERS]
            statistics, convolved, features = kept.pop(), kept.pop(), kept.pop()
            grad, passed, by_weight, by_bias = batch_norm_gradients.unintercepted(
                grad, convolved, statistics, weight, bias if relu and out is None else None, out, eps, frozen
            )
            by_residual = by_residual if passed is None else passed
            out = convolved = by_kernel = by_kernel_bias = None
            if needs[4 + first]:
                # A batch's own mean takes away whatever was added before the norm.
                by_kernel_bias = grad.sum(0).view_as(kernel_bias) if frozen else torch.zeros_like(kernel_bias)
            if not needs[3 + first]:
                features = None
            elif features is None:
                _, eps, _, relu = steps[number - 1]
                features = normalize_again(kept[-2], kept[-1], parameters[first - 2], parameters[first - 1], eps, relu)
            passes_on = number > 0 or needs[1]
            if setup and passes_on and features is not None:
                added = None
                if number == 0 and ctx.adds_input:  # which spares autograd a pass to add the input's two gradients
                    added, by_residual = by_residual.contiguous(), None
                grad, by_kernel = ops.both_gradients.unintercepted(features, kernel, grad, *setup, added)
            elif kernel is not None:
                grad, by_kernel = _product_gradients(grad, features, kernel, passes_on, setup)
            features = None
            gradients[:0] = by_kernel, by_kernel_bias, by_weight, by_bias
        return None, grad, by_residual, *gradients


_record = bare_apply(Stages)


def _product_gradients(
    grad: Tensor, features: Tensor | None, kernel: Tensor, passes_on: bool, setup: ops.Setup | None
) -> Any:
    if setup:
        return ops.gradients(grad, features, kernel if passes_on else None, (kernel.shape, kernel.dtype), setup)
    # Backward may be under an autocast that forward was not.
    by_features = grad.mm(kernel.to(grad.dtype).T).to(grad.dtype) if passes_on else None
    return by_features, None if features is None else features.T.mm(grad)


def _gradients_by_torch(
    steps: list[_Step], parameters: list[Any], kept: list[Tensor], grad: Tensor, out: Tensor | None, adds: bool
) -> Gradients:
    """For when the gradients are to be differentiated or mapped over. The stages run again, up to the add."""
    create_graph, grad = torch.is_grad_enabled(), grad if out is None else grad.masked_fill(out <= 0, 0)
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Views, so that a parameter is not also credited with what it did before these stages.
        views: list[Any] = [None if each is None else each.view_as(each) for each in (kept[0], *parameters)]
        result: Any = views[0]
        for number, (setup, eps, frozen, relu) in enumerate(steps):
            kernel, kernel_bias, weight, bias = views[1 + _PARAMETERS * number :][:_PARAMETERS]
            if setup:
                result = ops.convolve(result, kernel, kernel_bias, *setup)
            elif kernel is not None:
                result = result.mm(kernel.to(result.dtype)) + (
                    0 if kernel_bias is None else kernel_bias.to(result.dtype)
                )
            mean, variance = kept[3 * number + 2].to(weight.dtype).unbind() if frozen else (None, None)
            result = nn.functional.batch_norm(result, mean, variance, weight, bias, not frozen, 0.0, eps)
            if relu and not (adds and number == len(steps) - 1):
                result = result.relu()
    wanted = [each for each in views if each is not None and each.requires_grad]
    found = iter(torch.autograd.grad(result, wanted, grad, create_graph=create_graph) if wanted else ())
    by_features, *others = (next(found) if each is not None and each.requires_grad else None for each in views)
    return by_features, grad if adds else None, *others
