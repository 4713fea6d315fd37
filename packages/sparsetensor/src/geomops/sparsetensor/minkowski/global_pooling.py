"""Layers that treat each sample as a whole: global pooling, and broadcasts from its result."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from .._core.groups import Groups
from .._runtime.watchers import eager
from .base import Kind, TensorBase, require_tensor_or_field
from .enums import BroadcastMode, PoolingMode
from .errors import AssertedValueError, require_same_device
from .keys import CoordinateMapKey
from .left_out import keywords
from .network import MinkowskiModuleBase
from .operators import broadcasts
from .samples import group_by_batch_index, group_by_sample, origin_of
from .sliding import Target, key_for_output
from .tensor import SparseTensor, require_sparse_tensor

_REDUCTIONS = {"GLOBAL_SUM": "sum", "GLOBAL_AVG": "mean", "GLOBAL_MAX": "max"}


def _reduction(mode: PoolingMode) -> str | None:
    return _REDUCTIONS.get(mode.name.partition("_POOLING")[0])


@eager
def _pooled_key(input: TensorBase, coordinates: Target) -> CoordinateMapKey:
    key = key_for_output(input, coordinates, 0)
    if not key.is_key_set():
        key.set_key(*origin_of(input).get_key())
    if any(key.get_tensor_stride()):
        raise AssertedValueError(f"coordinates has the key {key}, expected that of a result of global pooling")
    return key


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """Reduces each sample of a tensor or a field to one row: features ``[N, C]`` to ``[samples, C]``.

    The result has a row ``(b, 0, ...)`` for each batch index that was inserted, ascending, and tensor stride 0. A
    sample that has lost all its rows gives 0.

    Args:
        mode: a global `PoolingMode`, of which only the reduction counts. By default, the mean.
        dimension: ignored.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [1, 5]])  # two samples on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [3.0], [8.0]]), coordinates)
        >>> pooled = ME.MinkowskiGlobalPooling()(x)
        >>> pooled.C.tolist(), pooled.F.tolist()
        ([[0, 0], [1, 0]], [[2.0], [8.0]])
    """

    _DEFAULT_MODE: ClassVar[PoolingMode] = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX

    @keywords()
    def __init__(self, mode: PoolingMode | None = None, dimension: int | None = None) -> None:
        super().__init__()
        self.pooling_mode = self._DEFAULT_MODE if mode is None else PoolingMode(mode)
        if _reduction(self.pooling_mode) is None:
            raise AssertedValueError(f"mode is {self.pooling_mode.name}, expected one of global pooling")
        # MinkowskiEngine 0.4 took the dimension here, which would pass for the number of another reduction.
        is_named = isinstance(self, MinkowskiGlobalSumPooling | MinkowskiGlobalAvgPooling | MinkowskiGlobalMaxPooling)
        if is_named and type(mode) is int and _reduction(self.pooling_mode) != _reduction(self._DEFAULT_MODE):
            raise AssertedValueError(
                f"mode is {mode}, which is {self.pooling_mode.name}, expected a PoolingMode. If it is the dimension, "
                "leave it out"
            )

    def forward(self, input: TensorBase, coordinates: Target = None) -> SparseTensor:
        """Features ``[N, C]`` to ``[samples, C]``, by ascending batch index, with tensor stride 0. `coordinates`
        chooses other rows: an earlier result of global pooling, its key, or int32 rows ``(b, 0, ...)`` to insert."""
        require_tensor_or_field(input)
        key, samples = group_by_sample(input, None if coordinates is None else _pooled_key(input, coordinates))
        reduce = getattr(samples, _reduction(self.pooling_mode) or "")
        return SparseTensor._on(reduce(input._features), key, input._manager)

    def extra_repr(self) -> str:
        return f"mode={self.pooling_mode.name}"


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    """A `MinkowskiGlobalPooling` that sums each sample: ``[N, C]`` to ``[samples, C]``."""

    _DEFAULT_MODE = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    """A `MinkowskiGlobalPooling` that averages each sample: ``[N, C]`` to ``[samples, C]``."""


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    """A `MinkowskiGlobalPooling` that takes each sample's maximum in every channel: ``[N, C]`` to ``[samples, C]``."""

    _DEFAULT_MODE = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX


class _Broadcast(MinkowskiModuleBase):
    """Combines each row of `input` with its sample's row of `input_glob`."""

    def __init__(self, dimension: int | None = None) -> None:
        super().__init__()

    def forward(self, input: Kind, input_glob: SparseTensor) -> Kind:
        """Features ``[N, C]`` and ``[samples, C]`` to ``[N, C]``, or both widths if concatenated, on `input`'s key."""
        require_tensor_or_field(input)
        require_sparse_tensor(input_glob, "input_glob")
        samples = self._samples(input, input_glob)
        return input._like(self._combine(input._features, samples.gather(input_glob._features)))

    def _samples(self, input: TensorBase, input_glob: SparseTensor) -> Groups:
        if input_glob._manager is input._manager and not any(input_glob._key._stride):
            return group_by_sample(input, input_glob._key)[1]
        require_same_device(input_glob._features, "input_glob", input._features, "input")
        return group_by_batch_index(input, input_glob)

    def _combine(self, own: Tensor, pooled: Tensor) -> Tensor:
        return pooled


class MinkowskiBroadcast(_Broadcast):
    """Gives each row a copy of its sample's pooled row: ``[N, C]`` and ``[samples, P]`` to ``[N, P]``.

    Call it with a tensor or a field, and a result of global pooling, or any other sparse tensor that has one row for
    each batch index. That may be of another manager.

    Args:
        dimension: ignored.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [1, 5]])  # two samples on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [3.0], [8.0]]), coordinates)
        >>> ME.MinkowskiBroadcast()(x, ME.MinkowskiGlobalMaxPooling()(x)).F.tolist()
        [[3.0], [3.0], [8.0]]
    """


class MinkowskiBroadcastBase(_Broadcast):
    """The base of the element-wise broadcasts on ``[N, C]``. `operation_type` is a `BroadcastMode`."""

    def __init__(self, operation_type: BroadcastMode) -> None:
        super().__init__()
        self.operation_type = BroadcastMode(operation_type)

    def _samples(self, input: TensorBase, input_glob: SparseTensor) -> Groups:
        input._require_same_manager(input_glob)
        if any(input_glob._key._stride):
            raise AssertedValueError(f"input_glob has the key {input_glob._key}, expected a result of global pooling")
        if not broadcasts(input.shape[1], input_glob.shape[1]):
            raise AssertedValueError(
                f"input_glob has {input_glob.shape[1]} channels, expected input's {input.shape[1]}"
            )
        return group_by_sample(input, input_glob._key)[1]

    def _combine(self, own: Tensor, pooled: Tensor) -> Tensor:
        return own + pooled if self.operation_type == BroadcastMode.ELEMENTWISE_ADDITON else own * pooled


class MinkowskiBroadcastAddition(MinkowskiBroadcastBase):
    """Adds its sample's pooled row to each row: ``[N, C]`` and ``[samples, C]`` to ``[N, C]``.

    Call it with a tensor or a field, and a result of global pooling in the same manager. `dimension` is ignored.
    """

    operation_type = BroadcastMode.ELEMENTWISE_ADDITON

    def __init__(self, dimension: int | None = None) -> None:
        super().__init__(self.operation_type)


class MinkowskiBroadcastMultiplication(MinkowskiBroadcastBase):
    """Multiplies each row by its sample's pooled row: ``[N, C]`` and ``[samples, C]`` to ``[N, C]``.

    Call it with a tensor or a field, and a result of global pooling in the same manager. `dimension` is ignored.
    """

    operation_type = BroadcastMode.ELEMENTWISE_MULTIPLICATION

    def __init__(self, dimension: int | None = None) -> None:
        super().__init__(self.operation_type)


class MinkowskiBroadcastConcatenation(MinkowskiBroadcast):
    """Appends its sample's pooled row to each row: ``[N, C]`` and ``[samples, P]`` to ``[N, C + P]``.

    It is called as `MinkowskiBroadcast` is, and `dimension` is ignored.
    """

    def _combine(self, own: Tensor, pooled: Tensor) -> Tensor:
        return torch.cat([own, pooled], 1)
