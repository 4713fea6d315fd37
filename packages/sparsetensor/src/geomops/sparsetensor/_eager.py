"""Coordinates are worked on eagerly, and what is derived from a map is kept with it."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from ._runtime import _hide_from_dynamo

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Whether this program uses torch.compile. After a graph break code runs as plain Python, where is_compiling() is
# false although the compiler is waiting for the next frame.
_has_met_the_compiler = False


def eager(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes `torch.compile` break its graph around a function, and leave all that it calls alone.

    So does `torch.compiler.disable`, but that costs microseconds a call, and seconds of imports for the first. Here
    only programs that compile pay.
    """

    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        global _has_met_the_compiler
        _has_met_the_compiler = True
        # Private to torch. Without it, time is spent on compiling `call` again and again, to no purpose.
        skip_code = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
        if skip_code:
            skip_code(call.__code__)
        return function(*args, **kwargs)

    hidden = _hide_from_dynamo(run)

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # The compiler passes over a frame that has no tensor and does not name torch.
        if torch.compiler.is_compiling() or _has_met_the_compiler:
            return hidden(*args, **kwargs)
        return function(*args, **kwargs)

    return functools.wraps(function)(call)


def warn_caller(message: str) -> None:
    """Warns at the nearest line outside geomops and torch, since `eager` puts a varying number of frames between."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("geomops", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def cached(cache: dict[Any, Any], name: Any, build: Callable[[], Result]) -> Result:
    if name not in cache:
        with torch.inference_mode(False):  # so that a later call may save it for backward
            cache[name] = build()
    return cache[name]
