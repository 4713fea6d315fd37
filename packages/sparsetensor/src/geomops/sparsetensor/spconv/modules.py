"""The container that mixes sparse layers with torch's, and layers that leave the indices alone."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from .._core.runs import place
from .._runtime.watchers import eager
from .base import SparseModule
from .stages import API, link_at
from .tensor import SparseConvTensor

__all__ = [
    "Identity",
    "RemoveGrid",
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "ToDense",
    "is_spconv_module",
]


def _on_features(function: Callable[[Any], Any], input: Any) -> Any:
    return input.replace_feature(function(input._features)) if isinstance(input, SparseConvTensor) else function(input)


class SparseBatchNorm(nn.BatchNorm1d):
    """``nn.BatchNorm1d`` of a sparse tensor's ``[N, C]`` features, or of a plain tensor."""

    def forward(self, input: Any) -> Any:
        return _on_features(super().forward, input)


class SparseReLU(nn.ReLU):
    """``nn.ReLU`` of a sparse tensor's ``[N, C]`` features, or of a plain tensor."""

    def forward(self, input: Any) -> Any:
        return _on_features(super().forward, input)


class SparseIdentity(nn.Identity):
    """Returns a plain tensor, or a new sparse tensor with the same ``[N, C]`` features."""

    def forward(self, input: Any) -> Any:
        return _on_features(super().forward, input)


class Identity(nn.Module):
    """Returns its input, whether that is a `SparseConvTensor` or anything else."""

    def forward(self, input: Any) -> Any:
        return input


class ToDense(SparseModule):
    """Calls `SparseConvTensor.dense`, which gives ``[B, C, *shape]``."""

    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    """Sets the `grid` of a `SparseConvTensor` to None, and returns that tensor."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x.grid = None
        return x


def is_spconv_module(module: object) -> bool:
    """Whether `SparseSequential` gives this module a sparse tensor itself, and not its features."""
    return isinstance(module, (SparseModule, SparseBatchNorm, SparseReLU))


class SparseSequential(SparseModule):
    """Calls its children in turn. One that is not a `SparseModule` gets a sparse tensor's ``[N, C]`` features.

    A convolution runs as one step with the ``nn.BatchNorm1d`` and ``nn.ReLU`` that follow it, unless a hook, a
    subclass, a replaced ``forward`` or one of torch's tools could tell the difference.

    Args:
        *args: modules, or one ``OrderedDict`` of them.
        **kwargs: more modules, by name.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor.spconv as sp
        >>> block = sp.SparseSequential(sp.SubMConv2d(3, 8, 3, bias=False), torch.nn.BatchNorm1d(8), torch.nn.ReLU())
        >>> len(block)
        3
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        is_named = len(args) == 1 and isinstance(args[0], OrderedDict)
        for name, module in (*(args[0].items() if is_named else enumerate(args)), *kwargs.items()):
            if str(name) in self._modules:
                raise ValueError(f"two modules have the name {name!r}, expected one")
            self.add_module(str(name), module)

    def add(self, module: nn.Module, name: str | None = None) -> None:
        """Appends a module, by default under its position."""
        if name is None:
            name = str(len(self))
            if name in self._modules:
                raise KeyError(f"a module already has the name {name!r}")
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return SparseSequential(OrderedDict(list(self._modules.items())[index]))
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"the index is {index}, expected one of {len(self)} modules")
        return list(self)[index]

    # The compiler cannot resume a loop after a sparse layer, and would compile each child by itself, unfused.
    @eager
    def forward(self, input: Any) -> Any:
        modules: list[Any] = list(self._modules.values())
        at = 0
        while at < len(modules):
            link, end = link_at(modules, at)
            run = place(API, input, [link]) if link else None
            if run and (output := run()) is not None:
                input, at = output, end
                continue
            module = modules[at]
            input = module(input) if is_spconv_module(module) else _on_features(module, input)
            at += 1
        return input
