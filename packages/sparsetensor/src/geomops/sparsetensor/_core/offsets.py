"""Where a kernel's taps lie, relative to the site that it sits on."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

_MAX_TAPS = 2**20
_MAX_OFFSET = 2**32  # from any int32 coordinate, this leads out of int32


class Offsets:
    """Two have the same `name` if they have the same taps. Unlike a tuple, a string remembers its hash."""

    __slots__ = ("flat", "name", "opposite", "symmetric")

    def __init__(self, taps: Sequence[Sequence[int]]) -> None:
        self.flat = tuple(itertools.chain(*taps))  # [taps, axes]
        self.opposite = tuple(-offset for tap in taps[::-1] for offset in tap)  # negated, and last tap first
        self.symmetric = self.flat == self.opposite
        self.name = repr(self.flat)


def require_taps(taps: int, kernel_size: Sequence[int]) -> None:
    if taps > _MAX_TAPS:
        raise ValueError(f"kernel_size is {list(kernel_size)}: {taps} taps, expected at most {_MAX_TAPS}")


def offsets_from(steps: Iterable[Sequence[int]], units: Sequence[int]) -> Offsets:
    """The offsets of taps that are so many steps along each axis, a step being that axis' unit."""
    scaled = ((step * unit for step, unit in zip(tap, units, strict=True)) for tap in steps)
    return Offsets([[max(-_MAX_OFFSET, min(offset, _MAX_OFFSET)) for offset in tap] for tap in scaled])


@functools.lru_cache(maxsize=64)
def centred_box(size: tuple[int, ...], dilation: tuple[int, ...]) -> Offsets:
    """The offsets of a box of odd sizes around its middle, last axis fastest."""
    require_taps(math.prod(size), size)
    return offsets_from(itertools.product(*(range(-(each // 2), each // 2 + 1) for each in size)), dilation)
