"""The settings of layers: counts, and sizes that are an int or one for each axis."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._runtime.checks import require_integer
from .._runtime.watchers import host_values

MAX_DIMENSION = 2**16
INT32_MAX = 2**31 - 1

PerAxis = int | Sequence[int] | Tensor


def integers(value: Any, name: str) -> int | tuple[int, ...]:
    if isinstance(value, Tensor):
        plain = host_values(value, name)
    else:
        plain = value.tolist() if hasattr(value, "tolist") else value
    try:
        return tuple(map(operator.index, plain)) if isinstance(plain, Sequence) else operator.index(plain)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, expected an int or a sequence of ints") from None


def per_axis(value: PerAxis, dimension: int, name: str, least: int = 1) -> tuple[int, ...]:
    """`value` for each of `dimension` axes."""
    given = value if type(value) is int else integers(value, name)
    values = (given,) * dimension if isinstance(given, int) else given
    if len(values) != dimension:
        raise ValueError(f"{name} is {list(values)}, expected an int or {dimension} ints")
    if min(values) < least or max(values) > INT32_MAX:
        raise ValueError(f"{name} is {value}, expected values from {least} to {INT32_MAX}")
    return values


def checked_dimension(dimension: Any, name: str = "dimension") -> int:
    count = -1 if dimension is None else integers(dimension, name) if type(dimension) is not int else dimension
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"{name} is {dimension}, expected the number of spatial axes, at least 1")
    if count > MAX_DIMENSION:
        raise ValueError(f"{name} is {dimension}, expected at most {MAX_DIMENSION} spatial axes")
    return count


def checked_channels(count: int, name: str) -> int:
    require_integer(count, name)
    if count < 1:
        raise ValueError(f"{name} is {count}, expected at least 1")
    return operator.index(count)
