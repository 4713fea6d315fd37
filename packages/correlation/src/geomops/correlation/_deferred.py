"""Puts off the backward of a block's calls, so that one kernel can do them all.

A `LookUpBatch` is one node of the autograd graph with a blank output, a *ticket*, for each call to come. A call takes a
ticket and makes it its result, so it needs no node of its own. Autograd runs the batch's node once, with the gradients
of just those calls that the pass has reached. Nothing is kept from one pass to the next, so unused results, repeated
passes and checkpointing need no care.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ._lookup_ops import (
    MAX_CALLS,
    Operands,
    coords_gradient,
    look_up,
    look_ups_backward,
    result_shape,
    stand_in_gradients,
)
from ._runtime.watchers import bare_apply, is_intercepted


class LookUpBatch(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        # These are the block's own copies. Saving them as tensors would upset a checkpoint whose second run, unlike its
        # first, starts a new batch.
        _, _, ctx.operands, ctx.coords, shape = args
        ctx.set_materialize_grads(False)
        blank = ctx.operands.first.new_empty(()).expand(shape)
        return tuple([blank.data for _ in range(MAX_CALLS)])  # not views, so that each may be edited in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        operands, calls = ctx.operands, [(ctx.coords[i], grad) for i, grad in enumerate(grads) if grad is not None]
        if not calls:
            return (None,) * 5
        if torch.is_grad_enabled() or is_intercepted(grads):
            terms = zip(*(stand_in_gradients(operands, *call) for call in calls), strict=True)
            return *(None if first is None else sum(rest, first) for first, *rest in terms), None, None, None
        coords, used = zip(*calls, strict=True)
        want1, want2 = ctx.needs_input_grad[:2]
        grad1, grad2 = look_ups_backward.unintercepted(
            used, coords, operands.first, operands.pyramid, operands.settings, operands.scale, want1, want2
        )
        return grad1 if want1 else None, grad2 if want2 else None, None, None, None


class LookUpAtCoords(Function):
    """A call whose positions need a gradient cannot wait for the batch to give it one. It passes its own on."""

    @staticmethod
    def forward(ctx: Any, ticket: Tensor, coords: Tensor, operands: Operands) -> Tensor:
        # Saved as a tensor, the volume is freed by backward and by a checkpoint, even if the graph is kept.
        ctx.operands = operands._replace(volume=None)
        ctx.save_for_backward(coords, operands.volume)
        return look_up.unintercepted(*operands, coords, 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        coords, volume = ctx.saved_tensors
        return grad, coords_gradient(ctx.operands._replace(volume=volume), coords, grad), None


_start_batch, _look_up_at_coords = bare_apply(LookUpBatch), bare_apply(LookUpAtCoords)


class Deferred:
    """Makes a block's calls that need the maps' gradients, starting a new batch when the tickets run out."""

    def __init__(self) -> None:
        self._free: list[tuple[Tensor, int, dict[int, Tensor]]] = []

    def __call__(self, operands: Operands, coords: Tensor) -> Tensor:
        """`coords` must be a copy that nobody else will write to."""
        try:
            ticket, number, batch_coords = self._free.pop()
        except IndexError:
            batch_coords, shape = {}, result_shape(coords.shape, operands.settings)
            stand_ins = operands.first_stand_in, operands.pyramid_stand_in
            tickets = _start_batch(*stand_ins, operands._replace(volume=None), batch_coords, shape)
            *self._free, (ticket, number, _) = [(each, i, batch_coords) for i, each in enumerate(tickets)]
        if coords.requires_grad:
            batch_coords[number] = coords.detach()
            return _look_up_at_coords(ticket, coords, operands)
        batch_coords[number] = coords
        ticket.data = look_up.unintercepted(*operands, coords, 0)
        return ticket
