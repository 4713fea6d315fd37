"""Warnings that point at the user's own line."""

import inspect
import warnings


def warn_caller(message: str) -> None:
    """Warns at the nearest line outside geomops and torch, whose wrappers put a varying number of frames between."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("geomops", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
