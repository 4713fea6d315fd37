"""What a `SparseTensor` and a `TensorField` have in common: a matrix of features, one row for each coordinate."""

from __future__ import annotations

import copy
import operator
from typing import Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor

from .._core.maps import Samples
from .._runtime.storage import require_format
from .._runtime.watchers import eager, is_capturing, outside_inference_mode, outside_tools
from .enums import SparseTensorQuantizationMode
from .errors import AssertedTypeError, AssertedValueError, require_same_device, require_tensor
from .keys import CoordinateMapKey
from .left_out import retired_attribute
from .manager import CoordinateManager
from .operators import Operator, binary, in_place, plain_operand, reflected

_FORMAT = 1
MANAGERS_DIFFER = "the tensors have different coordinate managers: build one with the other's coordinate_manager"
_SAME_STRIDE_ADVICE = (
    "Each tensor that is built from coordinates, pruned or generated has a key of its own: build one on the other's "
    "key, or call the last layer with the other tensor, as in up(y, skip)"
)
_OTHER_STRIDE_ADVICE = "Their tensor strides differ: one has been through a strided layer that the other has not"
_NOT_ATTRIBUTES = {"_features", "_key", "_manager", "_coordinates", "_points"}  # saved by other names, or not at all

Kind = TypeVar("Kind", bound="TensorBase")


class Sites(Protocol):
    """The coordinates that a key names."""

    @property
    def coordinates(self) -> Tensor: ...
    @property
    def rows(self) -> int: ...
    @property
    def samples(self) -> Samples: ...
    @property
    def cache(self) -> dict[Any, Any]: ...


class TensorBase:
    """The base of `SparseTensor` and `TensorField`: features ``[N, C]`` on coordinates ``[N, 1 + D]``."""

    __array_ufunc__ = None  # makes a NumPy scalar on the left defer to us

    _KIND: ClassVar[Any]  # SparseTensor or TensorField, for their subclasses too
    # Every layer makes one of these, so it sets only the next three. The other attributes have defaults in the class.
    _features: Tensor
    _key: CoordinateMapKey
    _manager: CoordinateManager
    _coordinates: Tensor | None = None
    quantization_mode: SparseTensorQuantizationMode

    def _like(self: Kind, features: Tensor) -> Kind:
        """Other features on the same coordinates, unchecked."""
        other = object.__new__(self._KIND)
        other._features, other._key, other._manager = features, self._key, self._manager
        return other

    def _sites(self) -> Sites:
        return self._manager._maps[self._key]

    @property
    def features(self) -> Tensor:
        """``[N, C]``: a row for each coordinate. Assigning N other rows changes this object."""
        return self._features

    @features.setter
    def features(self, features: Tensor) -> None:
        self._replace_features(features)

    def _replace_features(self, features: Tensor) -> None:
        require_tensor(features, "features")
        if features.dim() != 2 or features.shape[0] != len(self):
            raise AssertedValueError(f"features has shape {list(features.shape)}, expected [{len(self)}, C]")
        require_same_device(features, "features", self._features, "the features that it replaces")
        self._features = features

    @property
    def coordinates(self) -> Tensor:
        """``[N, 1 + D]``, batch index first: int32 in a sparse tensor, and floating in a field. It is this object's own
        copy, so editing it changes no layer's result, and no dense array."""
        return self._copy_coordinates() if self._coordinates is None else self._coordinates

    @outside_tools
    def _copy_coordinates(self) -> Tensor:
        own = self._sites().coordinates.clone()  # so that writing to it cannot spoil the map
        if not is_capturing():
            self._coordinates = own
        return own

    @property
    def dimension(self) -> int:
        """D, the number of spatial axes."""
        return self._manager.D

    F, C, D = features, coordinates, dimension

    # Code written for MinkowskiEngine reads these, and assigns to the first.
    _F, _C, _D = features, coordinates, dimension

    coords, feats = retired_attribute("SparseTensor.coords"), retired_attribute("SparseTensor.feats")
    coords_key, coords_man = retired_attribute("coords_key"), retired_attribute("coords_man")

    @property
    def tensor_stride(self) -> list[int]:
        """The distance between neighbouring cells, along each of the D axes."""
        return self._key.get_tensor_stride()

    @property
    def coordinate_manager(self) -> CoordinateManager:
        """The manager that holds the coordinates."""
        return self._manager

    @coordinate_manager.setter
    def coordinate_manager(self, manager: CoordinateManager) -> None:
        self._move_to(self._key, manager)

    @property
    def coordinate_map_key(self) -> CoordinateMapKey:
        """The name of the coordinates in their manager. Tensors with one key have one row order."""
        return self._key

    @coordinate_map_key.setter
    def coordinate_map_key(self, key: CoordinateMapKey) -> None:
        self._move_to(key, self._manager)

    coordinate_key = coordinate_map_key

    def _move_to(self, key: CoordinateMapKey, manager: CoordinateManager) -> None:
        """Puts the features on other coordinates, with the constructor's checks."""
        if key is not self._key or manager is not self._manager:
            moved = self._KIND(self._features, None, 1, key, manager, self.quantization_mode)
            vars(self).update(vars(moved), _coordinates=None)

    @property
    def shape(self) -> torch.Size:
        """The features' ``[N, C]``."""
        return self._features.shape

    @property
    def dtype(self) -> torch.dtype:
        """The features' dtype."""
        return self._features.dtype

    @property
    def device(self) -> torch.device:
        """The device of the features and coordinates."""
        return self._features.device

    @property
    def requires_grad(self) -> bool:
        """Whether the features need a gradient."""
        return self._features.requires_grad

    def size(self, dim: int | None = None) -> Any:
        """`shape`, or one entry of it."""
        return self._features.shape if dim is None else self._features.shape[dim]

    def get_device(self) -> int:
        """The index of the features' GPU, or -1 on the CPU."""
        return self._features.get_device()

    def __len__(self) -> int:
        return self._features.shape[0]

    def __repr__(self) -> str:
        lines = f"coordinates={self.C}", f"features={self._features}", f"key={self._key}", f"D={self.D}"
        return f"{type(self).__name__}(\n  " + "\n  ".join(lines) + ")"

    # These change this object, and return it.

    def _holding(self: Kind, features: Tensor) -> Kind:
        self._features = features
        return self

    def requires_grad_(self: Kind, requires_grad: bool = True) -> Kind:
        """Sets whether the features need a gradient, and returns this object."""
        return self._holding(self._features.requires_grad_(requires_grad))

    def half(self: Kind) -> Kind:
        """Casts the features to float16, in this object, and returns it."""
        return self._holding(self._features.half())

    def bfloat16(self: Kind) -> Kind:
        """Casts the features to bfloat16, in this object, and returns it."""
        return self._holding(self._features.bfloat16())

    def float(self: Kind) -> Kind:
        """Casts the features to float32, in this object, and returns it."""
        return self._holding(self._features.float())

    def double(self: Kind) -> Kind:
        """Casts the features to float64, in this object, and returns it."""
        return self._holding(self._features.double())

    def detach(self: Kind) -> Kind:
        """Detaches the features, in this object, and returns it. Unlike `torch.Tensor.detach`, it makes no new one."""
        return self._holding(self._features.detach())

    # Samples

    @property
    @eager
    def decomposition_permutations(self) -> list[Tensor]:
        """The int64 ``[Ni]`` rows of each batch index, from 0 to the largest that was inserted."""
        return self._sites().samples.copies()

    # Code written for MinkowskiEngine reads these too.
    _batchwise_row_indices = _sorted_batchwise_row_indices = decomposition_permutations

    @property
    def decomposed_coordinates(self) -> list[Tensor]:
        """Each sample's ``[Ni, D]`` coordinates, without the batch column."""
        return self._split(self.C[:, 1:])

    @property
    def decomposed_features(self) -> list[Tensor]:
        """Each sample's ``[Ni, C]`` features."""
        return self._split(self._features)

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[Tensor], list[Tensor]]:
        """The lists `decomposed_coordinates` and `decomposed_features`."""
        return self.decomposed_coordinates, self.decomposed_features

    def coordinates_at(self, batch_index: int) -> Tensor:
        """One sample's ``[Ni, D]`` coordinates, without the batch column."""
        return self.C[:, 1:].index_select(0, self._rows_at(batch_index))

    def features_at(self, batch_index: int) -> Tensor:
        """One sample's ``[Ni, C]`` features."""
        return self._features.index_select(0, self._rows_at(batch_index))

    def coordinates_and_features_at(self, batch_index: int) -> tuple[Tensor, Tensor]:
        """One sample's ``[Ni, D]`` coordinates and ``[Ni, C]`` features."""
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    @eager
    def _rows_at(self, batch_index: int) -> Tensor:
        rows, sizes, starts = self._sites().samples
        if not -len(sizes) <= batch_index < len(sizes):
            raise IndexError(f"batch_index is {batch_index}, expected one below {len(sizes)}")
        return rows.narrow(0, starts[batch_index], sizes[batch_index])

    @eager
    def _split(self, matrix: Tensor) -> list[Tensor]:
        samples = self._sites().samples
        return samples.split(matrix.index_select(0, samples.rows))

    # Arithmetic

    def _require_same_sites(self, other: TensorBase) -> None:
        if other._KIND is not self._KIND:
            raise AssertedValueError(
                f"got a {type(self).__name__} and a {type(other).__name__}, expected two of one kind"
            )
        self._require_same_manager(other)
        if other._key is not self._key and other._key != self._key:
            advice = _SAME_STRIDE_ADVICE if other._key._stride == self._key._stride else _OTHER_STRIDE_ADVICE
            raise AssertedValueError(
                f"the keys {self._key} and {other._key} differ, expected the same coordinates. {advice}"
            )

    _is_same_key = _require_same_sites  # MinkowskiEngine's name

    def _require_same_manager(self, other: TensorBase) -> None:
        if other._manager is not self._manager:
            raise AssertedValueError(MANAGERS_DIFFER)

    def _operand(self, other: Any) -> Any:
        """What to combine with the features, or None if `other` is not something that we know."""
        if isinstance(other, TensorBase):
            if other._key is not self._key or other._manager is not self._manager or other._KIND is not self._KIND:
                self._require_same_sites(other)
            other = other._features
        return plain_operand(self._features, other)

    def _combine(self: Kind, op: Operator, other: Any) -> Kind:
        operand = self._operand(other)
        return NotImplemented if operand is None else self._like(op(self._features, operand))

    __add__, __radd__, __iadd__ = binary(operator.add), reflected(operator.add), in_place(operator.iadd)
    __sub__, __rsub__, __isub__ = binary(operator.sub), reflected(operator.sub), in_place(operator.isub)
    __mul__, __rmul__, __imul__ = binary(operator.mul), reflected(operator.mul), in_place(operator.imul)
    __truediv__, __rtruediv__ = binary(operator.truediv), reflected(operator.truediv)
    __pow__, __rpow__ = binary(operator.pow), reflected(operator.pow)

    def __neg__(self: Kind) -> Kind:
        return self._like(-self._features)

    # Copies

    @eager
    def to(self: Kind, *args: Any, **kwargs: Any) -> Kind:
        """As `Tensor.to`, in a new object. On another device it has a copy of the manager, with the same keys."""
        features = self._features.to(*args, **kwargs)
        state = {**self.__getstate__(), "features": features}
        if features.device != self.device:
            state["manager"] = self._manager._to(features.device)
            state = _moved(state, features.device)
        other = object.__new__(type(self))
        other.__setstate__(state)
        return other

    def cpu(self: Kind) -> Kind:
        """`to` the CPU."""
        return self.to("cpu")

    def cuda(self: Kind, device: torch.device | int | None = None, non_blocking: bool = False) -> Kind:
        """`to` a GPU, by default the current one."""
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def pin_memory(self: Kind) -> Kind:
        """A copy whose features are in pinned memory. A `DataLoader` with `pin_memory=True` calls this."""
        return copy.copy(self)._holding(self._features.pin_memory())

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: value for name, value in self.__dict__.items() if name not in _NOT_ATTRIBUTES}
        return {
            "format": _FORMAT,
            "features": self._features,
            "key": self._key,
            "manager": self._manager,
            "attributes": {**attributes, "quantization_mode": self.quantization_mode.value},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(self, state["format"], _FORMAT)
        self._features, self._key, self._manager = state["features"], state["key"], state["manager"]
        self.__dict__.update(state["attributes"])
        self.quantization_mode = SparseTensorQuantizationMode(self.quantization_mode)

    def __deepcopy__(self: Kind, memo: dict[int, Any]) -> Kind:
        state = self.__getstate__()
        # torch refuses to copy a graph. As in a pickle, the copy is a leaf, unless the caller has chosen the copy.
        if not self._features.is_leaf and id(self._features) not in memo:
            state["features"] = self._features.detach().requires_grad_()
        other = memo[id(self)] = object.__new__(type(self))
        other.__setstate__(copy.deepcopy(state, memo))
        return other


@outside_inference_mode
def _moved(value: Any, device: torch.device) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_moved(each, device) for each in value)
    if type(value) is dict:
        return {name: _moved(each, device) for name, each in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value


def require_tensor_or_field(value: object, name: str = "input") -> None:
    if not isinstance(value, TensorBase):
        raise AssertedTypeError(f"{name} is a {type(value).__name__}, expected a SparseTensor or a TensorField")


def require_channels(input: TensorBase, channels: int) -> None:
    require_tensor_or_field(input)
    if input._features.shape[1] != channels:
        raise AssertedValueError(f"input has {input._features.shape[1]} channels, expected {channels}")
