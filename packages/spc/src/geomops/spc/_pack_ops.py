"""The registered ops on packs, and their gradients, which are built from the same ops and so have any order.

``csrc/packs.h`` says what each computes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._runtime.native import native
from ._runtime.ops import Gradients, op, unknown_size


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


@op("pack_diff(Tensor feats, Tensor boundaries, bool transposed) -> Tensor", native.pack_diff)
def diff(feats: Tensor, *_: object) -> Tensor:
    return feats.new_empty(feats.shape)


@op("pack_reduce(Tensor feats, Tensor boundaries, bool product) -> Tensor", native.pack_reduce)
def reduce(feats: Tensor, *_: object) -> Tensor:
    packs = unknown_size()
    return feats.new_empty((packs, feats.shape[1]))


@op("pack_spread(Tensor totals, Tensor boundaries) -> Tensor", native.pack_spread)
def spread(totals: Tensor, boundaries: Tensor) -> Tensor:
    return totals.new_empty((boundaries.shape[0], totals.shape[1]))


@op(
    "pack_scan(Tensor feats, Tensor boundaries, bool product, bool exclusive, bool reverse) -> Tensor",
    native.pack_scan,
)
def scan(feats: Tensor, *_: object) -> Tensor:
    return feats.new_empty(feats.shape)


@op("pack_recur(Tensor scale, Tensor shift, Tensor boundaries, bool reverse) -> Tensor", native.pack_recur)
def recur(scale: Tensor, *_: object) -> Tensor:
    return scale.new_empty(scale.shape)


@op(
    "integrate(Tensor feats, Tensor tau, Tensor boundaries, bool exclusive) -> (Tensor, Tensor, Tensor)",
    native.integrate,
)
def integrate(feats: Tensor, tau: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    packs = unknown_size()
    totals = feats.new_empty((packs, feats.shape[1]))
    return totals, tau.new_empty(tau.shape), tau.new_empty(tau.shape, dtype=_wide(tau.dtype))


@op(
    "integrate_backward(Tensor grad_totals, Tensor? grad_weights, Tensor feats, Tensor tau, Tensor transmittance,"
    " Tensor boundaries, bool exclusive) -> (Tensor, Tensor)",
    native.integrate_backward,
)
def integrate_backward(
    grad_totals: Tensor, grad_weights: Tensor | None, feats: Tensor, tau: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    return feats.new_empty(feats.shape), tau.new_empty(tau.shape)


@diff.differentiate_with
class Diff:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, boundaries, transposed = inputs
        ctx.save_for_backward(boundaries)
        ctx.transposed = transposed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return diff(grad, *ctx.saved_tensors, not ctx.transposed), None, None


@reduce.differentiate_with
class Reduce:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        feats, boundaries, product = inputs
        ctx.save_for_backward(feats if product else None, boundaries)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        factors, boundaries = ctx.saved_tensors
        rows = spread(grad, boundaries)
        if factors is not None:
            factors = factors.to(_wide(grad.dtype))
            before, after = (scan(factors, boundaries, True, True, reverse) for reverse in (False, True))
            rows = (rows * (before * after)).to(grad.dtype)
        return rows, None, None


@spread.differentiate_with
class Spread:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, boundaries = inputs
        ctx.save_for_backward(boundaries)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return reduce(grad, *ctx.saved_tensors, False), None


@scan.differentiate_with
class Scan:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        feats, boundaries, product, exclusive, reverse = inputs
        ctx.save_for_backward(feats if product else None, boundaries)
        ctx.settings = exclusive, reverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        factors, boundaries = ctx.saved_tensors
        exclusive, reverse = ctx.settings
        if factors is None:
            return scan(grad, boundaries, False, exclusive, not reverse), None, None, None, None
        # The product of the factors before a row, times what the results from that row on make of the others.
        factors, wide = factors.to(_wide(grad.dtype)), grad.to(_wide(grad.dtype))
        if exclusive:
            onward = recur(factors, wide, boundaries, not reverse)
        else:
            onward = wide + recur(factors, factors * wide, boundaries, not reverse)
        return (scan(factors, boundaries, True, True, reverse) * onward).to(grad.dtype), None, None, None, None


@recur.differentiate_with
class Recur:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        scale, _, boundaries, reverse = inputs
        ctx.save_for_backward(scale, output, boundaries)
        ctx.reverse = reverse

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        scale, out, boundaries = ctx.saved_tensors
        grad_shift = recur(scale, grad, boundaries, not ctx.reverse)
        return grad_shift * out, grad_shift, None, None


def _integration_gradients(
    grad_totals: Tensor | None,
    grad_weights: Tensor | None,
    feats: Tensor,
    tau: Tensor,
    boundaries: Tensor,
    exclusive: bool,
) -> tuple[Tensor | None, Tensor]:
    """What `integrate_backward` computes, in steps that can be differentiated."""
    dtype, tau = tau.dtype, tau.to(_wide(tau.dtype))
    transmittance = torch.exp(-scan(tau, boundaries, False, exclusive, False))
    weights = -transmittance * torch.expm1(-tau)
    grad_feats, pull = None, torch.zeros_like(tau) if grad_weights is None else grad_weights.to(tau.dtype)
    if grad_totals is not None:
        rows = spread(grad_totals, boundaries).to(tau.dtype)
        grad_feats, pull = (weights * rows).to(dtype), pull + (rows * feats).sum(1, keepdim=True, dtype=tau.dtype)
    grad_tau = pull * transmittance * torch.exp(-tau) - scan(pull * weights, boundaries, False, exclusive, True)
    return grad_feats, grad_tau.to(dtype)


@integrate.differentiate_with
class Integrate:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        feats, tau, boundaries, exclusive = inputs
        _, _, transmittance = output
        ctx.save_for_backward(feats, tau, transmittance, boundaries)
        ctx.mark_non_differentiable(transmittance)
        ctx.set_materialize_grads(False)
        ctx.exclusive = exclusive

    @staticmethod
    def backward(ctx: Any, grad_totals: Tensor | None, grad_weights: Tensor | None, _: object) -> Gradients:
        feats, tau, transmittance, boundaries = ctx.saved_tensors
        if grad_totals is None or torch.is_grad_enabled():
            grads = _integration_gradients(grad_totals, grad_weights, feats, tau, boundaries, ctx.exclusive)
        else:
            grads = integrate_backward(grad_totals, grad_weights, feats, tau, transmittance, boundaries, ctx.exclusive)
        return *grads, None, None
