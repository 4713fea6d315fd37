"""Several tensors or fields into one, and one into fewer rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._core.groups import Groups, as_floating
from .._runtime.watchers import constant, eager, outside_tools
from .base import Kind, require_tensor_or_field
from .errors import AssertedValueError, require_dtype
from .network import MinkowskiModuleBase
from .tensor import SparseTensor, require_sparse_tensor

Item = TypeVar("Item")


def _listed(arguments: tuple[Item | Sequence[Item], ...]) -> Sequence[Item]:
    """The tensors of a call that takes either several, or one list of them."""
    items: Any = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], list | tuple) else arguments
    if not items:
        raise AssertedValueError("got no tensors, expected at least one")
    return items


def _on_one_key(arguments: tuple[Kind | Sequence[Kind], ...]) -> tuple[Kind, list[Tensor]]:
    inputs = _listed(arguments)
    first, features = inputs[0], []
    require_tensor_or_field(first, "an input")
    for each in inputs:
        if type(each) is not type(first) or each._key is not first._key or each._manager is not first._manager:
            require_tensor_or_field(each, "an input")
            first._require_same_sites(each)
        features.append(each._features)
    return first, features


def _require_equal_channels(features: list[Tensor]) -> None:
    channels = [each.shape[1] for each in features]
    if min(channels) != max(channels):
        raise AssertedValueError(f"the inputs have {channels} channels, expected equal numbers")


def _total(features: list[Tensor]) -> tuple[Tensor, torch.dtype]:
    """The sum, in float32 at least if it is floating, and the type to round it to."""
    _require_equal_channels(features)
    dtype = functools.reduce(torch.promote_types, [each.dtype for each in features])
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    return functools.reduce(torch.add, features[1:], features[0].to(wide, copy=len(features) == 1)), dtype


def cat(*sparse_tensors: Kind | Sequence[Kind]) -> Kind:
    """Joins the channels of tensors, or of fields, that have one key: each ``[N, Ci]`` to ``[N, sum of Ci]``.

    Args:
        sparse_tensors: the tensors, or one list of them.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [0, 3]])  # one sample, at 0, 1 and 3 on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), coordinates)
        >>> ME.cat(x, -x).F.tolist()
        [[1.0, -1.0], [2.0, -2.0], [4.0, -4.0]]
    """
    first, features = _on_one_key(sparse_tensors)
    return first._like(torch.cat(features, 1))


def sum(*sparse_tensors: Kind | Sequence[Kind]) -> Kind:
    """The element-wise sum of ``[N, C]`` tensors or fields, given as to `cat`."""
    first, features = _on_one_key(sparse_tensors)
    total, dtype = _total(features)
    return first._like(total.to(dtype))


def mean(*sparse_tensors: Kind | Sequence[Kind]) -> Kind:
    """The element-wise mean of ``[N, C]`` tensors or fields, given as to `cat`."""
    first, features = _on_one_key(sparse_tensors)
    total, dtype = _total([as_floating(each) for each in features])
    return first._like((total / len(features)).to(dtype))


def var(*sparse_tensors: Kind | Sequence[Kind]) -> Kind:
    """The element-wise biased variance of ``[N, C]`` tensors or fields, given as to `cat`."""
    first, features = _on_one_key(sparse_tensors)
    total, dtype = _total([as_floating(each) for each in features])
    average = total / len(features)
    squares, _ = _total([(each - average).square() for each in features])
    return first._like((squares / len(features)).to(dtype))


class MinkowskiStackCat(nn.Sequential):
    """Gives every child the same input, and joins their ``[N, Ci]`` results by `cat`."""

    def forward(self, input: Any) -> Any:
        return cat([child(input) for child in self])


class MinkowskiStackSum(nn.Sequential):
    """Gives every child the same input, and sums their ``[N, C]`` results."""

    def forward(self, input: Any) -> Any:
        return sum([child(input) for child in self])


class MinkowskiStackMean(nn.Sequential):
    """Gives every child the same input, and averages their ``[N, C]`` results."""

    def forward(self, input: Any) -> Any:
        return mean([child(input) for child in self])


class MinkowskiStackVar(nn.Sequential):
    """Gives every child the same input, and takes the biased variance of their ``[N, C]`` results."""

    def forward(self, input: Any) -> Any:
        return var([child(input) for child in self])


class MinkowskiUnion(MinkowskiModuleBase):
    """Sums ``[Ni, C]`` tensors of one manager on a new map: the first one's rows, then the others' new rows.

    Call it with the tensors, or one list of them. The result has the least tensor stride along each axis.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [0, 3]])  # one sample, at 0, 1 and 3 on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), coordinates)
        >>> shifted = coordinates + torch.IntTensor([0, 1])
        >>> y = ME.SparseTensor(x.F * 10, shifted, coordinate_manager=x.coordinate_manager)
        >>> both = ME.MinkowskiUnion()(x, y)
        >>> both.C[:, 1].tolist(), both.F[:, 0].tolist()
        ([0, 1, 3, 2, 4], [1.0, 12.0, 4.0, 20.0, 40.0])
    """

    @eager
    def forward(self, *inputs: SparseTensor | Sequence[SparseTensor]) -> SparseTensor:
        tensors = _listed(inputs)
        for each in tensors:
            require_sparse_tensor(each, "an input")
            tensors[0]._require_same_manager(each)
        manager, features = tensors[0]._manager, [each._features for each in tensors]
        _require_equal_channels(features)
        key, rows = manager._maps.union([each._key for each in tensors])
        groups = Groups(rows, manager._maps[key].rows)
        return SparseTensor._on(groups.sum(torch.cat(features)), key, manager)


@outside_tools
def _kept_rows(mask: Tensor, device: torch.device) -> Tensor:
    return mask.reshape(-1).nonzero()[:, 0].to(device)


class MinkowskiPruning(MinkowskiModuleBase):
    """Keeps the rows of ``[N, C]`` where a bool or uint8 mask ``[N]`` is true, in order, on a new map.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [0, 3]])  # one sample, at 0, 1 and 3 on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), coordinates)
        >>> ME.MinkowskiPruning()(x, x.F[:, 0] > 1).C.tolist()
        [[0, 1], [0, 3]]
    """

    @eager
    def forward(self, input: SparseTensor, mask: Tensor) -> SparseTensor:
        require_sparse_tensor(input)
        require_dtype(mask, "mask", (torch.bool, torch.uint8))
        # A column of scores, compared and perhaps squeezed, comes as [N, 1], [N], or for one row [].
        if mask.numel() != len(input) or mask.shape[1:] not in ((), (1,)):
            raise AssertedValueError(f"mask has shape {list(mask.shape)}, expected [{len(input)}]")
        rows = _kept_rows(constant(mask, "mask"), input.device)
        key = input._manager._maps.subset(input._key, rows)
        return SparseTensor._on(input._features.index_select(0, rows), key, input._manager)
