"""Layers that treat each sample as a whole: global pooling, and broadcasts from its result."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from .base import Kind, TensorBase, broadcasts, require_tensor_or_field
from .enums import PoolingMode
from .network import MinkowskiModuleBase
from .tensor import SparseTensor, require_sparse_tensor

_REDUCTIONS = {"GLOBAL_SUM": "sum", "GLOBAL_AVG": "mean", "GLOBAL_MAX": "max"}


def _reduction(mode: PoolingMode) -> str | None:
    return _REDUCTIONS.get(mode.name.partition("_POOLING")[0])


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """Reduces each sample of a tensor or a field to one row, by default its mean. Only the reduction that `mode`
    names counts, and `dimension` is ignored."""

    _DEFAULT_MODE: ClassVar[PoolingMode] = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX

    def __init__(self, mode: PoolingMode | None = None, dimension: int | None = None) -> None:
        super().__init__()
        self.pooling_mode = self._DEFAULT_MODE if mode is None else PoolingMode(mode)
        if _reduction(self.pooling_mode) is None:
            raise ValueError(f"mode is {self.pooling_mode}, expected one of global pooling")

    def forward(self, input: TensorBase) -> SparseTensor:
        """Features ``[N, C]`` to ``[samples, C]``, by ascending batch index, with tensor stride 0."""
        require_tensor_or_field(input)
        key, samples = input._samples()
        reduce = getattr(samples, _reduction(self.pooling_mode) or "")
        return SparseTensor._on(reduce(input._features), key, input._manager)

    def extra_repr(self) -> str:
        return f"mode={self.pooling_mode}"


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    """Sums each sample."""

    _DEFAULT_MODE = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    """Averages each sample. One without rows gives 0."""


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    """Takes each sample's largest value in every channel. One without rows gives 0."""

    _DEFAULT_MODE = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX


class _Broadcast(MinkowskiModuleBase):
    """Combines each row of `input` with its sample's row of `input_glob`, a result of global pooling."""

    _IS_ELEMENTWISE: ClassVar[bool] = False

    def __init__(self, dimension: int | None = None) -> None:
        super().__init__()

    def forward(self, input: Kind, input_glob: SparseTensor) -> Kind:
        """Features ``[N, C]`` and ``[samples, C]`` to ``[N, C]``, or both widths if concatenated, on `input`'s key."""
        require_tensor_or_field(input)
        require_sparse_tensor(input_glob, "input_glob")
        input._require_same_manager(input_glob)
        if any(input_glob.tensor_stride):
            raise ValueError(f"input_glob has the key {input_glob._key}, expected a result of global pooling")
        if self._IS_ELEMENTWISE and not broadcasts(input.shape[1], input_glob.shape[1]):
            raise ValueError(f"input_glob has {input_glob.shape[1]} channels, expected input's {input.shape[1]}")
        _, samples = input._samples(input_glob._key)
        return input._like(self._combine(input._features, samples.gather(input_glob._features)))

    def _combine(self, own: Tensor, pooled: Tensor) -> Tensor:
        return pooled


class MinkowskiBroadcast(_Broadcast):
    """Gives each row of `input` a copy of its sample's pooled row."""


class MinkowskiBroadcastAddition(_Broadcast):
    """Adds its sample's pooled row to each row."""

    _IS_ELEMENTWISE = True

    def _combine(self, own: Tensor, pooled: Tensor) -> Tensor:
        return own + pooled


class MinkowskiBroadcastMultiplication(_Broadcast):
    """Multiplies each row by its sample's pooled row."""

    _IS_ELEMENTWISE = True

    def _combine(self, own: Tensor, pooled: Tensor) -> Tensor:
        return own * pooled


class MinkowskiBroadcastConcatenation(_Broadcast):
    """Appends its sample's pooled row to each row."""

    def _combine(self, own: Tensor, pooled: Tensor) -> Tensor:
        return torch.cat([own, pooled], 1)
