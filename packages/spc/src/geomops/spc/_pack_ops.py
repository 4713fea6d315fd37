"""The registered ops on packs, and their gradients, which are built from the same ops and so have any order.

``csrc/packs.h`` says what each computes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import _native
from ._runtime import Library

Gradients = tuple[Tensor | None, ...]

_library = Library("geomops_spc")


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


@_library.op("pack_diff(Tensor feats, Tensor boundaries, bool transposed) -> Tensor", _native.pack_diff)
def diff(feats: Tensor, *_: object) -> Tensor:
    return feats.new_empty(feats.shape)


@_library.op("pack_reduce(Tensor feats, Tensor boundaries, bool product) -> Tensor", _native.pack_reduce)
def reduce(feats: Tensor, *_: object) -> Tensor:
    packs: Any = torch.library.get_ctx().new_dynamic_size()
    return feats.new_empty((packs, feats.shape[1]))


@_library.op("pack_spread(Tensor totals, Tensor boundaries) -> Tensor", _native.pack_spread)
def spread(totals: Tensor, boundaries: Tensor) -> Tensor:
    return totals.new_empty((boundaries.shape[0], totals.shape[1]))


@_library.op(
    "pack_scan(Tensor feats, Tensor boundaries, bool product, bool exclusive, bool reverse) -> Tensor",
    _native.pack_scan,
)
def scan(feats: Tensor, *_: object) -> Tensor:
    return feats.new_empty(feats.shape)


@_library.op("pack_recur(Tensor scale, Tensor shift, Tensor boundaries, bool reverse) -> Tensor", _native.pack_recur)
def recur(scale: Tensor, *_: object) -> Tensor:
    return scale.new_empty(scale.shape)


@_library.op(
    "integrate(Tensor feats, Tensor tau, Tensor boundaries, bool exclusive) -> (Tensor, Tensor, Tensor)",
    _native.integrate,
)
def integrate(feats: Tensor, tau: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    packs: Any = torch.library.get_ctx().new_dynamic_size()
    totals = feats.new_empty((packs, feats.shape[1]))
    return totals, tau.new_empty(tau.shape), tau.new_empty(tau.shape, dtype=_wide(tau.dtype))


@_library.op(
    "integrate_backward(Tensor grad_totals, Tensor? grad_weights, Tensor feats, Tensor tau, Tensor transmittance,"
    " Tensor boundaries, bool exclusive) -> (Tensor, Tensor)",
    _native.integrate_backward,
)
def integrate_backward(
    grad_totals: Tensor, grad_weights: Tensor | None, feats: Tensor, tau: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    return feats.new_empty(feats.shape), tau.new_empty(tau.shape)


@diff.differentiate_with
class Diff(Function):
    @staticmethod
    def forward(ctx: Any, feats: Tensor, boundaries: Tensor, transposed: bool) -> Tensor:
        ctx.save_for_backward(boundaries)
        ctx.transposed = transposed
        return diff.rerun(ctx, feats, boundaries, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return diff(grad, *ctx.saved_tensors, not ctx.transposed), None, None


@reduce.differentiate_with
class Reduce(Function):
    @staticmethod
    def forward(ctx: Any, feats: Tensor, boundaries: Tensor, product: bool) -> Tensor:
        ctx.save_for_backward(feats if product else None, boundaries)
        return reduce.rerun(ctx, feats, boundaries, product)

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
class Spread(Function):
    @staticmethod
    def forward(ctx: Any, totals: Tensor, boundaries: Tensor) -> Tensor:
        ctx.save_for_backward(boundaries)
        return spread.rerun(ctx, totals, boundaries)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return reduce(grad, *ctx.saved_tensors, False), None


@scan.differentiate_with
class Scan(Function):
    @staticmethod
    def forward(ctx: Any, feats: Tensor, boundaries: Tensor, product: bool, exclusive: bool, reverse: bool) -> Tensor:
        ctx.save_for_backward(feats if product else None, boundaries)
        ctx.settings = exclusive, reverse
        return scan.rerun(ctx, feats, boundaries, product, exclusive, reverse)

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
class Recur(Function):
    @staticmethod
    def forward(ctx: Any, scale: Tensor, shift: Tensor, boundaries: Tensor, reverse: bool) -> Tensor:
        out: Tensor = recur.rerun(ctx, scale, shift, boundaries, reverse)
        ctx.save_for_backward(scale, out, boundaries)
        ctx.reverse = reverse
        return out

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
class Integrate(Function):
    @staticmethod
    def forward(
        ctx: Any, feats: Tensor, tau: Tensor, boundaries: Tensor, exclusive: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        totals, weights, transmittance = integrate.rerun(ctx, feats, tau, boundaries, exclusive)
        ctx.save_for_backward(feats, tau, transmittance, boundaries)
        ctx.mark_non_differentiable(transmittance)
        ctx.set_materialize_grads(False)
        ctx.exclusive = exclusive
        return totals, weights, transmittance

    @staticmethod
    def backward(ctx: Any, grad_totals: Tensor | None, grad_weights: Tensor | None, _: object) -> Gradients:
        feats, tau, transmittance, boundaries = ctx.saved_tensors
        if grad_totals is None or torch.is_grad_enabled():
            grads = _integration_gradients(grad_totals, grad_weights, feats, tau, boundaries, ctx.exclusive)
        else:
            grads = integrate_backward(grad_totals, grad_weights, feats, tau, transmittance, boundaries, ctx.exclusive)
        return *grads, None, None
