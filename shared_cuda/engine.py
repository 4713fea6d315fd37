"""Convolution over a neighbour table. Each package that convolves ships its own copy of this file, as ``_engine``."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import _native
from ._runtime import FLOATING, Library, require_device, require_dtype, require_integer, require_tensor, takes_tf32

_PACKAGE = __name__.rpartition(".")[0]
_FORMAT_VERSION = 1
_PLAN_TILE, _PLAN_BAND = 256, 64

_library = Library(_PACKAGE.replace(".", "_"))

# The newest architecture whose kernels may run. Tests lower it, to run those of older chips.
architecture = 90


@_library.op(
    "reverse_table(Tensor neighbours, Tensor? order, SymInt input_rows, Tensor? input_order) -> Tensor",
    _native.reverse_table,
)
def _reverse_table(neighbours: Tensor, order: Tensor | None, input_rows: int, input_order: Tensor | None) -> Tensor:
    return neighbours.new_empty(neighbours.shape[0], input_rows)


@_library.op("plan_table(Tensor neighbours, Tensor? order) -> Tensor", _native.plan_table)
def _plan_table(neighbours: Tensor, order: Tensor | None) -> Tensor:
    taps, tiles = neighbours.shape[0], (neighbours.shape[1] + _PLAN_TILE - 1) // _PLAN_TILE
    size = tiles * (_PLAN_TILE * (taps + 1) + _PLAN_TILE // _PLAN_BAND)
    return neighbours.new_empty(size if neighbours.is_cuda else 0)


# Both products take the table in both directions, since each one's gradient needs the other direction.
_TABLES = (
    "Tensor neighbours, Tensor? order, Tensor? plan, bool flipped, "
    "Tensor? back_neighbours, Tensor? back_order, Tensor? back_plan, bool back_flipped"
)
_NO_TABLE = None, None, None, False


def _run_convolve(features: Tensor, weight: Tensor, bias: Tensor | None, *tables: Any) -> Tensor:
    neighbours, order, plan, flipped = tables[:4]
    return _native.convolve(
        features, weight, bias, neighbours, order, plan, flipped, takes_tf32(features), architecture
    )


@_library.op(f"convolve(Tensor features, Tensor weight, Tensor? bias, {_TABLES}) -> Tensor", _run_convolve)
def _convolve(features: Tensor, weight: Tensor, bias: Tensor | None, neighbours: Tensor, *_: object) -> Tensor:
    return features.new_empty(neighbours.shape[1], weight.shape[2])


_convolve.examine_only("features", "weight", "bias")


def _run_weight_gradient(features: Tensor, grad: Tensor, wide: bool, *tables: Any) -> Tensor:
    neighbours, order, _, flipped = tables[:4]
    return _native.weight_gradient(features, grad, neighbours, order, flipped, wide, takes_tf32(features), architecture)


@_library.op(f"weight_gradient(Tensor features, Tensor grad, bool wide, {_TABLES}) -> Tensor", _run_weight_gradient)
def _weight_gradient(features: Tensor, grad: Tensor, wide: bool, neighbours: Tensor, *_: object) -> Tensor:
    shape = neighbours.shape[0], features.shape[1], grad.shape[1]
    return features.new_empty(shape, dtype=torch.float32 if wide else features.dtype)


def _reversed(tables: tuple[Any, ...], input_rows: int) -> tuple[Any, ...]:
    if tables[4] is None:
        return _reverse_table(tables[0], tables[1], input_rows, None), None, None, tables[3], *tables[:4]
    return tables[4:] + tables[:4]


# The tables are kept as attributes: one made under inference_mode could not go through save_for_backward.
@_convolve.differentiate_with
class _Convolve(Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, *tables: Any) -> Tensor:
        needs = ctx.needs_input_grad
        ctx.save_for_backward(features if needs[1] else None, weight if needs[0] else None)
        ctx.kept = tables, features.shape[0], weight.dtype, None if bias is None else (bias.shape, bias.dtype)
        out: Tensor = _convolve.rerun(ctx, features, weight, bias, *tables)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = ctx.saved_tensors
        tables, input_rows, weight_dtype, bias = ctx.kept
        needs = ctx.needs_input_grad
        plain = _convolve.goes_back_plainly(ctx, grad)
        gradients: list[Tensor | None] = [None] * len(needs)
        if needs[0]:
            gradients[0] = (_run_convolve if plain else _convolve)(
                grad, weight.mT, None, *_reversed(tables, input_rows)
            )
        if needs[1]:
            wide = weight_dtype is torch.float32
            gradients[1] = (_run_weight_gradient if plain else _weight_gradient)(features, grad, wide, *tables)
        if needs[2]:
            gradients[2] = grad.sum(0, dtype=bias[1]).view(bias[0])
        return tuple(gradients)


@_weight_gradient.differentiate_with
class _WeightGradient(Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, grad: Tensor, wide: bool, *tables: Any) -> Tensor:
        ctx.save_for_backward(features, grad)
        ctx.tables = tables
        out: Tensor = _weight_gradient.rerun(ctx, features, grad, wide, *tables)
        return out

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        features, grad = ctx.saved_tensors
        needs = ctx.needs_input_grad
        return (
            _convolve(grad, weight.mT, None, *_reversed(ctx.tables, features.shape[0])) if needs[0] else None,
            _convolve(features, weight, None, *ctx.tables) if needs[1] else None,
            *(None,) * (1 + len(ctx.tables)),
        )


class _Direction:
    """A table read one way, whose parts are built on first use. Its opposite and it do not refer to each other."""

    __slots__ = ("neighbours", "order", "plan", "rows", "uses")

    def __init__(self, neighbours: Tensor | None, order: Tensor | None, rows: int) -> None:
        self.neighbours, self.order, self.rows = neighbours, order, rows
        self.plan: Tensor | None = None
        self.uses = 0  # calls made without a plan

    def filled(self, opposite: _Direction) -> Tensor:
        if self.neighbours is None:
            self.neighbours = _reverse_table(opposite.neighbours, opposite.order, self.rows, self.order)
        return self.neighbours

    def prepare(self, opposite: _Direction) -> None:
        if self.plan is None:
            self.plan = _plan_table(self.filled(opposite), self.order)

    def prepare_for(self, opposite: _Direction, features: Tensor, taps: int, inputs: int, outputs: int) -> None:
        """Builds only what such a layer gains from."""
        if torch.compiler.is_compiling():  # which can trace ops, but not the question
            self.prepare(opposite)
            return
        self.filled(opposite)
        wanted = _native.wants_plan(features.element_size(), self.rows, taps, inputs, outputs, self.uses)
        # A plan made while a CUDA graph is captured would hold nothing until the graph's first replay.
        if wanted and not (features.is_cuda and torch.cuda.is_current_stream_capturing()):
            self.prepare(opposite)
        self.uses += 1


class NeighbourTable:
    """Which input row lies under each kernel tap of each output row. Build it once and use it for every layer.

    Args:
        neighbours: int32 or int64 ``[K, N]``. Entry ``[k, n]`` is the input row under tap ``k`` of output row ``n``,
            or -1. As in any convolution, no input row occurs twice under one tap. It is copied and checked, which
            waits for the device. Kernels are fastest when nearby columns share inputs.
        num_inputs: the number of input rows.
    """

    __module__ = _PACKAGE
    __slots__ = ("__weakref__", "_ahead", "_back", "_back_flipped", "_device", "_flipped", "_num_taps")

    _ahead: _Direction
    _back: _Direction
    _flipped: bool
    _back_flipped: bool
    _device: torch.device
    _num_taps: int

    def __init__(self, neighbours: Tensor, num_inputs: int) -> None:
        require_dtype(neighbours, "neighbours", (torch.int32, torch.int64))
        require_integer(num_inputs, "num_inputs")
        num_inputs = operator.index(num_inputs)
        if neighbours.dim() != 2:
            raise ValueError(f"neighbours has shape {list(neighbours.shape)}, expected [taps, output rows]")
        if num_inputs < 0:
            raise ValueError(f"num_inputs is {num_inputs}, expected 0 or more")
        for entry in map(int, neighbours.aminmax()) if neighbours.numel() else ():
            if not -1 <= entry < num_inputs:
                raise IndexError(f"neighbours has the value {entry}, expected at least -1 and below {num_inputs}")
        own = neighbours.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
        self._adopt(own, num_inputs, None, None, mirrored=False)
        lost = (own >= 0).sum(1) != (self._back.filled(self._ahead) >= 0).sum(1)
        if lost.any():
            raise ValueError(f"neighbours names an input row twice under tap {int(lost.nonzero()[0])}, expected once")
        self._prepared()

    def _adopt(
        self, neighbours: Tensor, num_inputs: int, order: Tensor | None, input_order: Tensor | None, mirrored: bool
    ) -> None:
        self._num_taps, rows = neighbours.shape
        self._device = neighbours.device
        self._ahead = _Direction(neighbours, order, rows)
        self._back = self._ahead if mirrored else _Direction(None, input_order, num_inputs)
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
        entries, order = self._ahead.filled(self._back), self._ahead.order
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
        if state.get("version") != _FORMAT_VERSION:
            raise ValueError(
                f"this NeighbourTable was saved in format version {state.get('version')}, "
                f"expected {_FORMAT_VERSION}: upgrade {_PACKAGE.replace('.', '-')}"
            )
        NeighbourTable.__init__(self, state["neighbours"], state["num_inputs"])


def table_of(
    neighbours: Tensor,
    num_inputs: int,
    order: Tensor | None = None,
    *,
    input_order: Tensor | None = None,
    mirrored: bool = False,
) -> NeighbourTable:
    """Wraps contiguous int32 entries that are known to be valid, and builds nothing yet.

    Column ``p`` belongs to output row ``order[p]``, and `input_order` is the like for the reversed table. `mirrored`
    promises that inputs and outputs are the same rows, and that tap ``K - 1 - k`` is the reverse of tap ``k``.
    """
    table = object.__new__(NeighbourTable)
    table._adopt(neighbours, num_inputs, order, input_order, mirrored)
    return table


def bare_convolve(features: Tensor, weight: Tensor, table: NeighbourTable, bias: Tensor | None) -> Tensor:
    """`convolve` with no checks, autocast or gradient, for callers that are their own node of the autograd graph."""
    ahead = table._ahead
    if ahead.plan is None:
        ahead.prepare_for(table._back, features, *weight.shape)
    return _run_convolve(features, weight, bias, ahead.neighbours, ahead.order, ahead.plan, table._flipped)


def bare_weight_gradient(features: Tensor, grad: Tensor, table: NeighbourTable, wide: bool) -> Tensor:
    """The weight gradient of an earlier `bare_convolve`, in float32 if `wide`."""
    ahead = table._ahead
    return _run_weight_gradient(features, grad, wide, ahead.neighbours, ahead.order, ahead.plan, table._flipped)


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


def _require_types(features: Tensor, others: dict[str, Tensor | None], casting: bool) -> None:
    require_dtype(features, "features", FLOATING)
    for name, other in others.items():
        if other is not None:
            require_dtype(other, name, FLOATING[:3] if casting else (features.dtype,))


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
    ahead, back, shape = table._ahead, table._back, weight.shape
    if len(shape) != 3 or shape[0] != table._num_taps or features.shape != (back.rows, shape[1]):
        _refuse_arguments(features, weight, table)

    dtype, kind = features.dtype, "cuda" if features.is_cuda else "cpu"
    casting = torch.is_autocast_enabled(kind) and dtype in FLOATING[:3]
    if bias is not None or weight.dtype is not (torch.float32 if casting else dtype):
        _require_types(features, {"weight": weight, "bias": bias}, casting)
    # The kernels round the weights as they repack them.
    if casting and dtype is not torch.get_autocast_dtype(kind):
        features = features.to(torch.get_autocast_dtype(kind))

    if ahead.plan is None:
        ahead.prepare_for(back, features, *shape)
    behind: tuple[Any, ...] = _NO_TABLE
    if features.requires_grad and torch.is_grad_enabled():
        if back.plan is None:
            back.prepare_for(ahead, features, shape[0], shape[2], shape[1])
        behind = back.neighbours, back.order, back.plan, table._back_flipped
    out: Tensor = _convolve(features, weight, bias, ahead.neighbours, ahead.order, ahead.plan, table._flipped, *behind)
    return out
