"""Coordinates are worked on eagerly, and what is derived from a map is kept with it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_compiling

from ._runtime import _hide_from_dynamo

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def eager(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes `torch.compile` break its graph around a function. Other callers do not pay for that."""
    hidden = _hide_from_dynamo(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return hidden(*args, **kwargs) if is_compiling() else function(*args, **kwargs)

    return call


def cached(cache: dict[Any, Any], name: Any, build: Callable[[], Result]) -> Result:
    if name not in cache:
        with torch.inference_mode(False):  # so that a later call may save it for backward
            cache[name] = build()
    return cache[name]
