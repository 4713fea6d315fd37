"""Programs import this module without using it. spconv's raw pair functions, which it would hold, are left out."""

from __future__ import annotations

from typing import NoReturn

__all__: list[str] = []


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"ops.{name} is left out of geomops.sparsetensor.spconv: use its layers, or geomops.sparsetensor.convolve with "
        "a NeighbourTable of your own"
    )
