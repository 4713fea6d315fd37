"""The errors of this API. MinkowskiEngine checks its arguments by ``assert``, and its users catch that, so each error
is an `AssertionError` as well as the type that describes it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from .._core import arguments
from .._runtime import checks

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class AssertedValueError(ValueError, AssertionError):
    """A wrong shape, dtype, count, manager or key."""


class AssertedTypeError(TypeError, AssertionError):
    """An argument of the wrong class."""


class AssertedRuntimeError(RuntimeError, AssertionError):
    """Tensors on different devices."""


def _asserting(check: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A check that is shared with other APIs, raising the errors above."""

    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return check(*args, **kwargs)
        except ValueError as error:
            raise AssertedValueError(*error.args) from None
        except TypeError as error:
            raise AssertedTypeError(*error.args) from None
        except RuntimeError as error:
            raise AssertedRuntimeError(*error.args) from None

    return call


_checked_dimension = _asserting(arguments.checked_dimension)
_per_axis = _asserting(arguments.per_axis)
require_dtype = _asserting(checks.require_dtype)
require_same_device = _asserting(checks.require_same_device)
require_tensor = _asserting(checks.require_tensor)

BATCH_COLUMN_ADVICE = "Is the batch column missing? It comes first, and utils.batched_coordinates adds it"


def checked_dimension(dimension: Any, name: str = "dimension") -> int:
    if type(dimension) is int and 1 <= dimension <= arguments.MAX_DIMENSION:  # every new tensor comes here
        return dimension
    return _checked_dimension(dimension, name)


def per_axis(value: Any, dimension: int, name: str, least: int = 1) -> tuple[int, ...]:
    """`value` for each of `dimension` axes."""
    if type(value) is int and least <= value <= arguments.INT32_MAX:  # and here
        return (value,) * dimension
    if isinstance(value, float | np.floating) and float(value).is_integer():  # such as a tensor stride / 2
        value = int(value)
    return _per_axis(value, dimension, name, least)
