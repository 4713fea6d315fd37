"""Checks of arguments. Each message names the argument, what came and what was expected."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from .watchers import host_values

FLOATING = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
AUTOCAST = FLOATING[:3]  # those that autocast converts
MAX_COUNT = 2**31 - 2**24  # of rows, groups or channels: kMaxCount in core/check.h


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a torch.Tensor")


def require_dtype(tensor: Tensor, name: str, allowed: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in allowed:
        require_tensor(tensor, name)
        raise ValueError(f"{name} is {tensor.dtype}, expected {' or '.join([str(each) for each in allowed])}")


def require_integer(value: object, name: str) -> None:
    if not isinstance(value, int) and not hasattr(value, "__index__"):
        raise TypeError(f"{name} is a {type(value).__name__}, expected an int")


def plain_integer(value: Any, name: str) -> int:
    """For a number that Python itself must know, and so a trace cannot follow."""
    if isinstance(value, int):
        return value
    require_integer(value, name)
    return operator.index(host_values(value.reshape(()), name) if isinstance(value, Tensor) else value)


def require_count(count: int, what: str) -> None:
    """The kernels' own limit, for a caller that would copy or read its input before they see it."""
    if type(count) is int and count > MAX_COUNT:
        raise ValueError(f"the number of {what} is {count}, expected 0 to {MAX_COUNT}")


def require_device(device: object) -> None:
    if not isinstance(device, torch.device | str | int):
        raise TypeError(f"device is {device!r}, expected a device")


def require_same_device(tensor: Tensor, name: str, other: Tensor, other_name: str) -> None:
    if tensor.device != other.device:
        raise RuntimeError(f"{name} is on {tensor.device}, expected the same device as {other_name}, {other.device}")
