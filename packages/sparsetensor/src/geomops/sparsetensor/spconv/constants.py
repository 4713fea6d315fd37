"""Settings that a program may assign, and the names of spconv's algorithms."""

from __future__ import annotations

import enum

__all__ = ["SPCONV_ALLOW_TF32", "SPCONV_USE_DIRECT_TABLE", "ConvAlgo"]

SPCONV_ALLOW_TF32 = False
"""Lets float32 convolutions round their operands to TF32, as torch's matmul setting also does. Each call reads it."""

SPCONV_USE_DIRECT_TABLE = True
"""Has no effect, since output rows are always sorted."""


class ConvAlgo(enum.Enum):
    """Values for a layer's `algo`. They have no effect, since the kernel is chosen from the sizes of each call."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
