"""The names of coordinate maps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._core.arguments import integers
from .errors import AssertedTypeError, AssertedValueError, checked_dimension

_UNSET = "\0unset"  # the id of a key that names no map yet


class CoordinateMapKey:
    """Names a map within its manager. Keys hash and compare by their tensor stride and id.

    Args:
        tensor_stride: the map's tensor stride, an int for each axis. A lone int is instead the number of coordinate
            columns, 1 + D, and makes an unset key, which `CoordinateManager.union_map` or a layer can fill in.
        string_id: tells apart the maps of one tensor stride. The first has the id ``""``.
    """

    __slots__ = ("_hash", "_id", "_stride")

    def __init__(self, tensor_stride: Sequence[int] | Tensor | int, string_id: str | None = None) -> None:
        stride = integers(tensor_stride, "tensor_stride")
        if isinstance(stride, int):
            if string_id is not None:
                raise AssertedTypeError(f"tensor_stride is {stride}, expected an int for each axis")
            stride, string_id = (0,) * checked_dimension(stride - 1, "the number of columns less 1"), _UNSET
        elif string_id is None:
            string_id = ""
        elif not isinstance(string_id, str):
            raise AssertedTypeError(f"string_id is {string_id!r}, expected a str")
        self._stride, self._id, self._hash = stride, string_id, hash((stride, string_id))

    @classmethod
    def _of(cls, stride: tuple[int, ...], string_id: str) -> CoordinateMapKey:
        """The constructor, unchecked."""
        key = object.__new__(cls)
        key._stride, key._id, key._hash = stride, string_id, hash((stride, string_id))
        return key

    def is_key_set(self) -> bool:
        """Whether the key has a tensor stride and an id."""
        return self._id != _UNSET

    def set_key(self, tensor_stride: Any, string_id: str | None = None) -> None:
        """Gives an unset key a tensor stride and an id, or the pair of them that `get_key` returns. A key that is set
        never changes, since tensors and managers share it."""
        if self.is_key_set():
            raise AssertedValueError(f"the key is {self} already, expected an unset one: make a new CoordinateMapKey")
        is_pair = string_id is None and isinstance(tensor_stride, Sequence) and str in map(type, tensor_stride)
        key = CoordinateMapKey(*tensor_stride) if is_pair else CoordinateMapKey(tensor_stride, string_id or "")
        if len(key._stride) != len(self._stride):
            raise AssertedValueError(f"tensor_stride is {list(key._stride)}, expected {len(self._stride)} ints")
        self._stride, self._id, self._hash = key._stride, key._id, key._hash

    def get_key(self) -> tuple[list[int], str]:
        """The tensor stride and the id."""
        if not self.is_key_set():
            raise AssertedValueError("the key is unset, expected one that names a map")
        return list(self._stride), self._id

    def get_tensor_stride(self) -> list[int]:
        """The distance between neighbouring cells, along each axis."""
        return list(self._stride)

    def get_coordinate_size(self) -> int:
        """1 + D, the number of columns that the map's coordinates have."""
        return 1 + len(self._stride)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CoordinateMapKey):
            return NotImplemented
        return self._stride == other._stride and self._id == other._id

    def __repr__(self) -> str:
        return f"CoordinateMapKey({', '.join(map(repr, self.__reduce__()[1]))})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the hash, which differs between processes."""
        return type(self), self.get_key() if self.is_key_set() else (self.get_coordinate_size(),)
