"""The table that a user or a layer holds, and the convolution over it."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._runtime.checks import (
    AUTOCAST,
    FLOATING,
    require_count,
    require_device,
    require_dtype,
    require_integer,
    require_tensor,
)
from .._runtime.storage import require_format
from .._runtime.watchers import is_ordinary, needs_gradient, outside_inference_mode, outside_tools, takes_tf32
from . import ops
from .ops import NO_TABLE, Table

_FORMAT_VERSION = 1
_WIDE_LAYER = 256  # channels


class _Direction:
    """A table read one way, whose parts are built on first use. Its opposite and it do not refer to each other."""

    __slots__ = ("is_ordinary", "layers", "neighbours", "order", "plans", "rows", "uses")

    def __init__(self, neighbours: Tensor | None, order: Tensor | None, rows: int, is_ordinary: bool) -> None:
        self.neighbours, self.order, self.rows, self.is_ordinary = neighbours, order, rows, is_ordinary
        self.plans: dict[int, Tensor] = {}  # by their number of groups of taps
        self.layers: dict[tuple[Any, ...], Table] = {}  # what `for_layer` has settled
        self.uses = 0  # calls made without a plan that they would gain from

    def entries(self, opposite: _Direction) -> Tensor:
        if self.neighbours is not None:
            return self.neighbours
        return ops.reverse_table(opposite.neighbours, opposite.order, self.rows, self.order)

    def plan(self, groups: int) -> Tensor:
        if groups not in self.plans:
            self.plans[groups] = ops.plan_table(self.neighbours, self.order, groups)
        return self.plans[groups]

    def for_layer(
        self, opposite: _Direction, flipped: bool, features: Tensor, inputs: int, outputs: int, tf32: bool
    ) -> Table:
        """The table for such a layer, with only what that gains from."""
        dtype = features.dtype
        if not is_dynamo_compiling():
            tf32 = tf32 or (dtype is torch.float32 and takes_tf32(features))
            if type(inputs) is type(outputs) is int and (  # and not a trace's sizes
                table := self.layers.get((flipped, dtype, tf32, inputs, outputs))
            ):
                return table
        # What is built from a traced table holds no values, and nor would a plan until a CUDA graph's first replay.
        if is_compiling() or not self.is_ordinary or (features.is_cuda and torch.cuda.is_current_stream_capturing()):
            plan = self.plans.get(2) if dtype is torch.float32 and 2 in self.plans else self.plans.get(1)
            return Table(self.entries(opposite), self.order, plan, flipped)
        return self._settle(opposite, flipped, dtype, tf32, int(inputs), int(outputs))

    @outside_tools
    def _settle(self, opposite: _Direction, flipped: bool, *layer: Any) -> Table:
        if (neighbours := self.neighbours) is None:
            neighbours = self.neighbours = self.entries(opposite)
        groups, patience = ops.wanted_plan(neighbours, *layer)
        if self.uses < patience and groups not in self.plans:
            self.uses += 1
            return Table(neighbours, self.order, None, flipped)
        table = Table(neighbours, self.order, self.plan(groups) if groups else None, flipped)
        return self.layers.setdefault((flipped, *layer), table)

    def prepare(self, opposite: _Direction) -> None:
        self.neighbours = self.entries(opposite)
        self.plan(1)
        if self.is_ordinary:
            self._settle(opposite, False, torch.float32, False, _WIDE_LAYER, _WIDE_LAYER)


class NeighbourTable:
    """Which input row lies under each kernel tap of each output row. Build it once and use it for every layer.

    Args:
        neighbours: int32 or int64 ``[K, N]``. Entry ``[k, n]`` is the input row under tap ``k`` of output row ``n``,
            or -1. As in any convolution, no input row occurs twice under one tap. It is copied and checked, which
            waits for the device. Kernels are fastest when nearby columns share inputs.
        num_inputs: the number of input rows.
    """

    __slots__ = ("__weakref__", "_ahead", "_back", "_back_flipped", "_device", "_flipped", "_num_taps")

    _ahead: _Direction
    _back: _Direction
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
        own, back = ops.check_table(neighbours, num_inputs)
        self._adopt(own, back.shape[1], None, None, mirrored=False, ordinary=is_ordinary(own))
        self._back.neighbours = back
        self._prepared()

    def _adopt(
        self,
        neighbours: Tensor,
        num_inputs: int,
        order: Tensor | None,
        input_order: Tensor | None,
        mirrored: bool,
        ordinary: bool,
    ) -> None:
        self._num_taps, rows = neighbours.shape
        self._device = neighbours.device
        self._ahead = _Direction(neighbours, order, rows, ordinary)
        self._back = self._ahead if mirrored else _Direction(None, input_order, num_inputs, ordinary)
        self._flipped, self._back_flipped = False, mirrored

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
        other = object.__new__(NeighbourTable)
        other._ahead, other._flipped = self._back, self._back_flipped
        other._back, other._back_flipped = self._ahead, self._flipped
        other._device, other._num_taps = self._device, self._num_taps
        return other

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
        NeighbourTable.__init__(self, state["neighbours"], state["num_inputs"])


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
    table = object.__new__(NeighbourTable)
    table._adopt(neighbours, num_inputs, order, input_order, mirrored, ordinary or is_ordinary(neighbours))
    return table


def table_for(table: NeighbourTable, features: Tensor, inputs: int, outputs: int, tf32: bool = False) -> Table:
    """The arguments that describe the table to the ops, for a layer of these widths."""
    return table._ahead.for_layer(table._back, table._flipped, features, inputs, outputs, tf32)


def tables_for(
    table: NeighbourTable, features: Tensor, inputs: int, outputs: int, back: bool, tf32: bool = False
) -> tuple[Any, ...]:
    """`table_for`, followed by the way `back` if that is asked for."""
    ahead = table._ahead.for_layer(table._back, table._flipped, features, inputs, outputs, tf32)
    if not back:
        return *ahead, *NO_TABLE
    return *ahead, *table._back.for_layer(table._ahead, table._back_flipped, features, outputs, inputs, tf32)


def cast_for_product(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The features in the type that the product runs in. The kernels round the weights as they repack them."""
    dtype, kind = features.dtype, "cuda" if features.is_cuda else "cpu"
    casting = torch.is_autocast_enabled(kind) and dtype in AUTOCAST
    expected = torch.float32 if casting else dtype
    if (
        weight.dtype is not expected
        or dtype not in FLOATING
        or not (bias is None or getattr(bias, "dtype", None) is expected)
    ):
        require_dtype(features, "features", FLOATING)
        for other, name in ((weight, "weight"), (bias, "bias")):
            if other is not None:
                require_dtype(other, name, AUTOCAST if casting else (dtype,))
    if casting and dtype is not (narrow := torch.get_autocast_dtype(kind)):
        return features.to(narrow)
    return features


def convolve_over(
    table: NeighbourTable,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    inputs: int,
    outputs: int,
    outputs_first: bool = False,
    tf32: bool = False,
) -> Tensor:
    """`convolve`, for a caller that has checked the channels. Every layer comes here, so it makes few Python calls."""
    ahead, back = table._ahead, table._back
    if features.shape[0] != back.rows:
        raise ValueError(f"features has shape {list(features.shape)}, expected [{back.rows}, channels]")
    features = cast_for_product(features, weight, bias)
    there, here = ahead.for_layer(back, table._flipped, features, inputs, outputs, tf32), NO_TABLE
    if needs_gradient(features):
        here = back.for_layer(ahead, table._back_flipped, features, outputs, inputs, tf32)
    return ops.convolve(features, weight, bias, *there, *here, outputs_first, tf32)


def _refuse_arguments(features: Tensor, weight: Tensor, table: NeighbourTable) -> None:
    require_tensor(features, "features")
    require_tensor(weight, "weight")
    if not isinstance(table, NeighbourTable):
        raise TypeError(f"table is a {type(table).__name__}, expected a NeighbourTable")
    if features.dim() != 2 or features.shape[0] != table.num_inputs:
        raise ValueError(f"features has shape {list(features.shape)}, expected [{table.num_inputs}, channels]")
    raise ValueError(
        f"weight has shape {list(weight.shape)}, expected [{table.num_taps}, {features.shape[1]}, outputs]: "
        "the table's taps and the features' channels"
    )


def convolve(features: Tensor, weight: Tensor, table: NeighbourTable, bias: Tensor | None = None) -> Tensor:
    """``out[n] = bias + sum(features[table.neighbours[k, n]] @ weight[k])`` over the taps ``k`` that have a row.

    Args:
        features: ``[table.num_inputs, in]``.
        weight: ``[table.num_taps, in, out]``, in the features' dtype unless autocast is on.
        table: the neighbours.
        bias: ``[out]`` or ``[1, out]``.

    Returns:
        ``[table.num_outputs, out]``, with the same bits on every run and derivatives of any order. Autocast and TF32
        apply as they do to ``nn.Linear``.
    """
    if not (isinstance(features, Tensor) and isinstance(weight, Tensor) and isinstance(table, NeighbourTable)):
        _refuse_arguments(features, weight, table)
    shape = weight.shape
    if len(shape) != 3 or shape[0] != table._num_taps or features.shape != (table._back.rows, shape[1]):
        _refuse_arguments(features, weight, table)
    return convolve_over(table, features, weight, bias, shape[1], shape[2])
