"""Arithmetic on the features of a tensor or a field: its operators, and what may be the other operand."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from .errors import AssertedValueError

Operator = Callable[[Any, Any], Any]
_Self = TypeVar("_Self")


def broadcasts(channels: int, other_channels: int) -> bool:
    return channels == other_channels or 1 in (channels, other_channels)


def plain_operand(features: Tensor, other: Any) -> Any:
    """A number, or a tensor that leaves the features' rows as they are. Anything else gives None."""
    if not isinstance(other, Tensor):
        return other if isinstance(other, numbers.Number) else None
    if other.shape != features.shape:
        rows, channels = features.shape
        other_rows, other_channels = (1, 1, *other.shape)[-2:]
        if other.dim() > 2 or other_rows not in (1, rows) or not broadcasts(channels, other_channels):
            raise AssertedValueError(
                f"cannot broadcast shape {list(other.shape)} against features of {[rows, channels]}"
            )
    return other


def binary(op: Operator) -> Callable[[_Self, Any], _Self]:
    def method(self: Any, other: Any) -> Any:
        return self._combine(op, other)

    return method


def reflected(op: Operator) -> Callable[[_Self, Any], _Self]:
    def method(self: Any, other: Any) -> Any:
        operand = self._operand(other)
        return NotImplemented if operand is None else self._like(op(operand, self._features))

    return method


def in_place(op: Operator) -> Callable[[_Self, Any], _Self]:
    def method(self: Any, other: Any) -> Any:
        operand = self._operand(other)
        if operand is None:
            return NotImplemented
        if self._features.shape[1] == 1 and isinstance(operand, Tensor) and operand.shape[-1:] not in ((), (1,)):
            raise AssertedValueError(f"cannot write {operand.shape[-1]} channels into features that have 1")
        op(self._features, operand)
        return self

    return method
