"""The ops that check a table and derive from it. ``conv/entries.h`` says what each computes."""

from __future__ import annotations

import torch
from torch import Tensor

from .._runtime.checks import FLOATING
from .._runtime.native import native
from .._runtime.ops import op

# The newest architecture whose kernels may run. Tests lower it, to run those of older chips.
architecture = 1000

_PLAN_TILE, _PLAN_BAND = 256, 64


@op(
    "reverse_table(Tensor neighbours, Tensor? order, SymInt input_rows, Tensor? input_order) -> Tensor",
    native.reverse_table,
)
def reverse_table(neighbours: Tensor, order: Tensor | None, input_rows: int, input_order: Tensor | None) -> Tensor:
    return neighbours.new_empty(neighbours.shape[0], input_rows)


def _check_table(neighbours: Tensor, input_rows: int) -> tuple[Tensor, Tensor]:
    for entry in map(int, neighbours.aminmax()) if neighbours.numel() else ():
        if not -1 <= entry < input_rows:
            raise IndexError(f"neighbours has the value {entry}, expected at least -1 and below {input_rows}")
    own = neighbours.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
    back = native.reverse_table(own, None, input_rows, None)
    lost = (own >= 0).sum(1) != (back >= 0).sum(1)
    if lost.any():
        raise ValueError(f"neighbours names an input row twice under tap {int(lost.nonzero()[0])}, expected once")
    return own, back


# A user's entries as int32, and their reverse. As an op, the checks stay in a trace: the kernels trust their tables.
@op("check_table(Tensor neighbours, SymInt input_rows) -> (Tensor, Tensor)", _check_table)
def check_table(neighbours: Tensor, input_rows: int) -> tuple[Tensor, Tensor]:
    back = neighbours.new_empty(neighbours.shape[0], input_rows, dtype=torch.int32)
    return back.new_empty(neighbours.shape), back


@op("plan_table(Tensor neighbours, Tensor? order, int groups=1) -> Tensor", native.plan_table)
def plan_table(neighbours: Tensor, order: Tensor | None, groups: int) -> Tensor:
    taps, tiles = neighbours.shape[0], (neighbours.shape[1] + _PLAN_TILE - 1) // _PLAN_TILE
    size = tiles * (_PLAN_TILE * (taps + groups) + groups * _PLAN_TILE // _PLAN_BAND)
    return neighbours.new_empty(size if neighbours.is_cuda else 0)


def wanted_plan(neighbours: Tensor, dtype: torch.dtype, tf32: bool, inputs: int, outputs: int) -> tuple[int, int]:
    """The groups of taps in the plan that a layer gains from, or 0, and the calls that it should first make without."""
    return native.wanted_plan(neighbours, FLOATING.index(dtype), tf32, inputs, outputs, architecture)
