"""The table that a user or a layer holds."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import require_count, require_device, require_dtype, require_integer
from .._runtime.storage import rebuild, require_format
from .._runtime.watchers import is_ordinary, outside_inference_mode
from .direction import Direction, Layer
from .table_ops import check_table

_FORMAT_VERSION = 1


class NeighbourTable:
    """Which input row lies under each kernel tap of each output row. Build it once and use it for every layer.

    Args:
        neighbours: int32 or int64 ``[K, N]``. Entry ``[k, n]`` is the input row under tap ``k`` of output row ``n``,
            or -1. As in any convolution, no input row occurs twice under one tap. It is copied and checked, which
            waits for the device. Kernels are fastest when nearby columns share inputs.
        num_inputs: the number of input rows.
    """

    __slots__ = ("__weakref__", "_ahead", "_back", "_back_flipped", "_device", "_flipped", "_num_taps")

    _ahead: Direction
    _back: Direction
    _flipped: bool
    _back_flipped: bool
    _device: torch.device
    _num_taps: int

    @outside_inference_mode
    def __init__(self, neighbours: Tensor, num_inputs: int) -> None:
        require_dtype(neighbours, "neighbours", (torch.int32, torch.int64))
        require_integer(num_inputs, "num_inputs")
        if not isinstance(num_inputs, Tensor | torch.SymInt):  # those are a trace's sizes
            num_inputs = operator.index(num_inputs)
        if neighbours.dim() != 2:
            raise ValueError(f"neighbours has shape {list(neighbours.shape)}, expected [taps, output rows]")
        if num_inputs < 0:
            raise ValueError(f"num_inputs is {num_inputs}, expected 0 or more")
        require_count(neighbours.shape[0], "taps")
        require_count(neighbours.shape[1], "output rows")
        require_count(num_inputs, "input rows")
        own, back = check_table(neighbours, num_inputs)
        table = table_of(own, back.shape[1])
        self._num_taps, self._device, self._ahead, self._back = table._num_taps, own.device, table._ahead, table._back
        self._flipped = self._back_flipped = False
        self._back.neighbours = back
        self._prepared()

    @property
    def num_taps(self) -> int:
        """K, the number of the kernel's taps."""
        return self._num_taps

    @property
    def num_inputs(self) -> int:
        """The number of input rows."""
        return self._back.rows

    @property
    def num_outputs(self) -> int:
        """N, the number of output rows."""
        return self._ahead.rows

    @property
    def device(self) -> torch.device:
        """The device of the entries."""
        return self._device

    @property
    def neighbours(self) -> Tensor:
        """A copy of the entries, as int32 ``[K, N]``."""
        entries, order = self._ahead.entries(self._back), self._ahead.order
        entries = entries.flip(0) if self._flipped else entries.clone()
        return entries if order is None else entries[:, order.argsort()]

    def reversed(self) -> NeighbourTable:
        """The table of the transposed convolution: inputs and outputs are swapped under each tap."""
        return _joined(self._num_taps, self._device, self._back, self._back_flipped, self._ahead, self._flipped)

    def _prepared(self) -> NeighbourTable:
        """Builds now whatever a later call would build, and returns this table."""
        self._ahead.prepare(self._back)
        self._back.prepare(self._ahead)
        return self

    @outside_inference_mode
    def to(self, device: torch.device | str | int) -> NeighbourTable:
        """The same table on `device`."""
        require_device(device)
        if torch.empty(0, device=device).device == self._device:
            return self
        return table_of(self.neighbours.to(device), self.num_inputs)._prepared()

    def __repr__(self) -> str:
        size = f"{self.num_taps} taps, {self.num_inputs} inputs, {self.num_outputs} outputs"
        return f"NeighbourTable({size}, device={self.device})"

    def __getstate__(self) -> dict[str, Any]:
        """Only the arguments, so that the layout is free to change."""
        return {"version": _FORMAT_VERSION, "neighbours": self.neighbours, "num_inputs": self.num_inputs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(self, state.get("version"), _FORMAT_VERSION)
        rebuild(self, NeighbourTable.__init__, state["neighbours"], state["num_inputs"])


def _joined(
    taps: int, device: torch.device, ahead: Direction, flipped: bool, back: Direction, back_flipped: bool
) -> NeighbourTable:
    table = object.__new__(NeighbourTable)
    table._num_taps, table._device = taps, device
    table._ahead, table._flipped, table._back, table._back_flipped = ahead, flipped, back, back_flipped
    return table


def table_of(
    neighbours: Tensor,
    num_inputs: int,
    order: Tensor | None = None,
    *,
    input_order: Tensor | None = None,
    mirrored: bool = False,
    ordinary: bool = False,
) -> NeighbourTable:
    """Wraps contiguous int32 entries that are known to be valid, and builds nothing yet.

    Column ``p`` belongs to output row ``order[p]``, and `input_order` is the like for the reversed table. `mirrored`
    promises that inputs and outputs are the same rows, and that tap ``K - 1 - k`` is the reverse of tap ``k``.
    `ordinary` promises that the entries were made `outside_tools`, which spares a look at them.
    """
    (taps, rows), keeps = neighbours.shape, ordinary or is_ordinary(neighbours)
    ahead = Direction(neighbours, order, rows, num_inputs, neighbours.is_cuda, keeps)
    back = ahead if mirrored else Direction(None, input_order, num_inputs, rows, ahead.is_cuda, keeps)
    return _joined(taps, neighbours.device, ahead, False, back, mirrored)


def passing_table(
    build: Callable[[], Tensor], taps: int, rows: int, order: Tensor | None, device: torch.device
) -> NeighbourTable:
    """A mirrored table that is too large to keep for a single layer. `build` makes its entries `outside_tools`, for
    that layer's forward pass and again for its backward pass. They are kept only if they are needed once more."""
    direction = Direction(None, order, rows, rows, device.type == "cuda", True)
    direction.build, direction.passes = build, 2
    return _joined(taps, device, direction, False, direction, True)


def for_backward(table: NeighbourTable) -> NeighbourTable:
    """The table without the plans of its way ahead. Each is as large as the entries, and no gradient reads it."""
    ahead = table._ahead
    if ahead is table._back or not ahead.plans:
        return table
    bare = Direction(ahead.neighbours, ahead.order, ahead.rows, ahead.input_rows, ahead.is_cuda, ahead.keeps)
    return _joined(table._num_taps, table._device, bare, table._flipped, table._back, table._back_flipped)


# Torch's tools must see every tensor, so a registered op takes a table in parts: these four, for each direction.
Parts = tuple[Any, Tensor | None, Tensor | None, bool]  # neighbours, order, plan, flipped
NO_PARTS: Parts = None, None, None, False


def parts_of(table: NeighbourTable, layer: Layer | None = None) -> Parts:
    """The way ahead, with the plan that `layer` gains from."""
    ahead = table._ahead.ready(table._back)
    return ahead.neighbours, ahead.order, layer and ahead.plan_for_layer(layer), table._flipped


def table_from(num_inputs: int, ahead: Sequence[Any], back: Sequence[Any] = NO_PARTS) -> NeighbourTable:
    """The table of these `Parts`. They may be a trace's, so it keeps nothing that it builds."""
    neighbours, flipped = ahead[0], ahead[3]
    taps, rows = neighbours.shape
    there = Direction(neighbours, ahead[1], rows, num_inputs, neighbours.is_cuda, False)
    here = Direction(back[0], back[1], num_inputs, rows, there.is_cuda, False)
    for direction, plan in ((there, ahead[2]), (here, back[2])):
        if plan is not None:
            direction.plans = {1: plan, 2: plan}  # the kernels tell from its size which it is
    return _joined(taps, neighbours.device, there, flipped, here, flipped if back[0] is None else back[3])
