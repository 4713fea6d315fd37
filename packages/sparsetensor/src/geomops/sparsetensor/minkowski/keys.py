"""The names of coordinate maps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._core.arguments import integers


class CoordinateMapKey:
    """Names a map within its manager. Keys hash and compare by their tensor stride and id."""

    __slots__ = ("_hash", "_id", "_stride")

    def __init__(self, tensor_stride: Sequence[int] | Tensor, string_id: str = "") -> None:
        stride = integers(tensor_stride, "tensor_stride")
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
