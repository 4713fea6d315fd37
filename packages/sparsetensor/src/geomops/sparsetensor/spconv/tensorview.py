"""The little of ``cumm.tensorview`` that the voxelizers of data loaders need."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

__all__ = ["Tensor", "from_numpy"]


class Tensor:
    """Holds a NumPy array of any shape, such as ``[N, F]`` points, without copying it."""

    def __init__(self, array: NDArray[Any]) -> None:
        if not isinstance(array, np.ndarray):
            raise TypeError(f"array is a {type(array).__name__}, expected a NumPy array")
        self._array = array

    @property
    def shape(self) -> list[int]:
        """The array's sizes."""
        return list(self._array.shape)

    def numpy(self) -> NDArray[Any]:
        """A copy of the array."""
        return self._array.copy()

    def numpy_view(self) -> NDArray[Any]:
        """The array itself."""
        return self._array


def from_numpy(array: NDArray[Any]) -> Tensor:
    """Wraps an array, such as the ``[N, F]`` points for `Point2VoxelCPU3d`."""
    return Tensor(array)
