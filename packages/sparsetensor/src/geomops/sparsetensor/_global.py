"""Layers that treat each sample as a whole: global pooling, broadcasts from its result, and instance norm."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor, nn

from ._convolution import checked_channels
from ._enums import PoolingMode
from ._featured import Featured, Kind, broadcasts, require_channels, require_featured
from ._groups import as_floating
from ._network import MinkowskiModuleBase
from ._sparse_tensor import SparseTensor, require_sparse_tensor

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

    def forward(self, input: Featured) -> SparseTensor:
        """Features ``[N, C]`` to ``[samples, C]``, by ascending batch index, with tensor stride 0."""
        require_featured(input)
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
        require_featured(input)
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


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """Normalises every channel of each sample, then scales it by `weight` and shifts it by `bias`, both ``[1, C]``."""

    def __init__(self, num_features: int, dimension: int | None = None) -> None:
        super().__init__()
        self.num_features, self.eps = checked_channels(num_features, "num_features"), 1e-8
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        """Sets `weight` to 1 and `bias` to 0."""
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Kind) -> Kind:
        require_channels(input, self.num_features)
        _, samples = input._samples()
        features = as_floating(input._features)
        wide = features.to(torch.promote_types(features.dtype, torch.float32))
        centred = wide - samples.gather(samples.mean(wide))
        scale = (samples.mean(centred * centred) + self.eps).rsqrt() * self.weight
        return input._like(torch.addcmul(self.bias, centred, samples.gather(scale)).to(features.dtype))

    def extra_repr(self) -> str:
        return f"num_features={self.num_features}"
