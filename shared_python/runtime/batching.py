"""How an op runs under `torch.func.vmap`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Fold(NamedTuple):
    """An axis along which some arguments, and all results, have independent entries."""

    axis: int
    positions: frozenset[int]


def mapped(
    op: Callable[..., Any], args: Sequence[Any], batched: dict[int, int], size: int, fold: Fold | None
) -> tuple[Any, Any]:
    """The op's results for a batch, and the axis that the batch has in each. `batched` has that of the arguments."""
    args = [each.movedim(batched[i], 0) if i in batched else each for i, each in enumerate(args)]
    if size > 0 and fold and fold.positions >= batched.keys():
        return _folded(op, args, batched, size, fold)
    if size == 0:  # a batch of one gives the shapes
        args = [each.new_zeros(1, *each.shape[1:]) if i in batched else each for i, each in enumerate(args)]
    results = [
        op(*(_item(each, n) if i in batched else each for i, each in enumerate(args))) for n in range(max(size, 1))
    ]

    def stacked(items: Sequence[Tensor]) -> Tensor:
        if any(each.shape != items[0].shape for each in items):
            raise RuntimeError(f"vmap cannot map {op} over these inputs: the size of its result depends on the data")
        return torch.stack(list(items))[:size]

    return (stacked(results) if isinstance(results[0], Tensor) else tuple(map(stacked, zip(*results, strict=True)))), 0


def _item(batch: Tensor, number: int) -> Tensor:
    """Integers may be a structure that an op made, whose kernels count on an allocation's alignment."""
    item = batch[number]
    return item if item.is_floating_point() else item.clone(memory_format=torch.contiguous_format)


def _folded(op: Callable[..., Any], args: list[Any], batched: dict[int, int], size: int, fold: Fold) -> tuple[Any, int]:
    axis, has_axis = fold.axis, True
    for position in fold.positions:
        if (tensor := args[position]) is not None:
            tensor = (tensor if position in batched else tensor.expand(size, *tensor.shape)).movedim(0, axis)
            has_axis = tensor.dim() > axis + 1  # a vector stands for a matrix of one column
            args[position] = tensor.flatten(axis, axis + 1) if has_axis else tensor

    def split(result: Tensor) -> Tensor:
        return result.unflatten(axis, (size, result.shape[axis] // size)) if has_axis else result

    results = op(*args)
    return (split(results) if isinstance(results, Tensor) else tuple(map(split, results))), axis
