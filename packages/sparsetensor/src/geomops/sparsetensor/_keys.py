"""The names of coordinate maps, and the settings that are an int or one for each axis."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

MAX_DIMENSION = 2**16
INT32_MAX = 2**31 - 1

PerAxis = int | Sequence[int] | Tensor


def _integers(value: Any, name: str) -> int | tuple[int, ...]:
    plain = value.tolist() if hasattr(value, "tolist") else value
    try:
        return tuple(map(operator.index, plain)) if isinstance(plain, Sequence) else operator.index(plain)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, expected an int or a sequence of ints") from None


def per_axis(value: PerAxis, dimension: int, name: str, least: int = 1) -> tuple[int, ...]:
    """`value` for each of `dimension` axes."""
    given = value if type(value) is int else _integers(value, name)
    values = (given,) * dimension if isinstance(given, int) else given
    if len(values) != dimension:
        raise ValueError(f"{name} is {list(values)}, expected an int or {dimension} ints")
    if min(values) < least or max(values) > INT32_MAX:
        raise ValueError(f"{name} is {value}, expected values from {least} to {INT32_MAX}")
    return values


def checked_dimension(dimension: Any, name: str = "dimension") -> int:
    count = -1 if dimension is None else _integers(dimension, name) if type(dimension) is not int else dimension
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"{name} is {dimension}, expected the number of spatial axes, at least 1")
    if count > MAX_DIMENSION:
        raise ValueError(f"{name} is {dimension}, expected at most {MAX_DIMENSION} spatial axes")
    return count


class CoordinateMapKey:
    """Names a map within its manager. Keys hash and compare by their tensor stride and id."""

    __slots__ = ("_hash", "_id", "_stride")

    def __init__(self, tensor_stride: Sequence[int] | Tensor, string_id: str = "") -> None:
        stride = _integers(tensor_stride, "tensor_stride")
        if isinstance(stride, int):
            raise TypeError(f"tensor_stride is {stride}, expected an int for each axis")
        if not isinstance(string_id, str):
            raise TypeError(f"string_id is {string_id!r}, expected a str")
        self._stride, self._id, self._hash = stride, string_id, hash((stride, string_id))

    @classmethod
    def _of(cls, stride: tuple[int, ...], string_id: str) -> CoordinateMapKey:
        """The constructor, unchecked."""
        key = object.__new__(cls)
        key._stride, key._id, key._hash = stride, string_id, hash((stride, string_id))
        return key

    def get_key(self) -> tuple[list[int], str]:
        """The tensor stride and the id."""
        return list(self._stride), self._id

    def get_tensor_stride(self) -> list[int]:
        """The distance between neighbouring cells, along each axis."""
        return list(self._stride)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CoordinateMapKey):
            return NotImplemented
        return self._stride == other._stride and self._id == other._id

    def __repr__(self) -> str:
        return f"CoordinateMapKey({list(self._stride)}, {self._id!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.get_key()  # without the hash, which differs between processes
