"""The shapes of kernels, and the order of their taps."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import PerAxis, checked_dimension, per_axis
from .._core.offsets import Offsets, offsets_from, require_taps
from .._runtime.watchers import host_values
from .enums import RegionType


class Region(NamedTuple):
    """A kernel's taps. It holds only ints, so it is quick to hash."""

    type: int
    sizes: tuple[int, ...]
    dilation: tuple[int, ...]
    custom_steps: tuple[tuple[int, ...], ...]

    @property
    def volume(self) -> int:
        if self.type == RegionType.HYPER_CUBE:
            return math.prod(self.sizes)
        return len(self.custom_steps) or 1 + sum(self.sizes) - len(self.sizes)

    def steps(self) -> Iterable[Sequence[int]]:
        """Each tap's step along each axis. Checkpoints depend on this order."""
        if self.type == RegionType.HYPER_CUBE:
            axes = [range(-(n // 2), n // 2 + 1) if n % 2 else range(n) for n in self.sizes]
            return (step[::-1] for step in itertools.product(*axes[::-1]))
        centre = (0,) * len(self.sizes)
        return self.custom_steps or [centre] + [
            (*centre[:axis], step, *centre[axis + 1 :])
            for axis, n in enumerate(self.sizes)
            for step in (*range(1, n // 2 + 1), *range(-(n // 2), 0))
        ]


@functools.lru_cache(maxsize=256)
def offsets_of(region: Region, stride: tuple[int, ...]) -> Offsets:
    """The taps' offsets on a map with this tensor stride."""
    require_taps(region.volume, region.sizes)
    return offsets_from(region.steps(), [each * step for each, step in zip(region.dilation, stride, strict=True)])


def _custom_steps(region_offsets: Any, dimension: int) -> tuple[tuple[int, ...], ...]:
    steps = torch.as_tensor([] if region_offsets is None else region_offsets)
    if (
        steps.dim() != 2
        or len(steps) == 0
        or steps.shape[1] != dimension
        or steps.is_floating_point()
        or steps.is_complex()
    ):
        got = "None" if region_offsets is None else f"{steps.dtype} of shape {list(steps.shape)}"
        raise ValueError(f"region_offsets is {got}, expected integers of shape [K, {dimension}] for a custom region")
    require_taps(len(steps), [len(steps)])
    return tuple(tuple(map(int, step)) for step in host_values(steps, "region_offsets"))


class KernelGenerator:
    """The size, stride, dilation and shape of a kernel. Passed to a layer, it overrides the layer's own.

    A `CUSTOM` region takes its steps from the rows of `region_offsets` ``[K, D]``, and needs no `kernel_size`.
    """

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        is_transpose: bool = False,
        region_type: RegionType | int = RegionType.HYPER_CUBE,
        region_offsets: Tensor | None = None,
        expand_coordinates: bool = False,
        axis_types: None = None,
        dimension: int | None = -1,
    ) -> None:
        if axis_types is not None:
            raise ValueError(f"axis_types is {axis_types}, expected None; a CUSTOM region can have any shape")
        dimension, region_type = checked_dimension(dimension), RegionType(region_type)
        custom = region_type == RegionType.CUSTOM
        sizes = per_axis(kernel_size, dimension, "kernel_size", least=-1 if custom else 1)
        if region_type == RegionType.HYPER_CROSS and any(size % 2 == 0 for size in sizes):
            raise ValueError(f"kernel_size is {list(sizes)}, expected odd sizes for a HYPER_CROSS region")
        steps = _custom_steps(region_offsets, dimension) if custom else ()
        self._region = Region(int(region_type), sizes, per_axis(dilation, dimension, "dilation"), steps)
        self._stride = per_axis(stride, dimension, "stride")
        self._name = repr((*self._region, self._stride))  # unlike a tuple, a string remembers its hash
        self.is_transpose, self.expand_coordinates = bool(is_transpose), bool(expand_coordinates)

    @property
    def kernel_size(self) -> list[int]:
        """The size along each axis."""
        return list(self._region.sizes)

    @property
    def kernel_stride(self) -> list[int]:
        """The stride along each axis."""
        return list(self._stride)

    @property
    def kernel_dilation(self) -> list[int]:
        """The dilation along each axis."""
        return list(self._region.dilation)

    @property
    def region_type(self) -> RegionType:
        """A cube, a cross, or custom steps."""
        return RegionType(self._region.type)

    @property
    def region_offsets(self) -> Tensor:
        """The int32 ``[K, D]`` steps of a `CUSTOM` region, on the CPU. Any other region has no rows."""
        return torch.tensor(self._region.custom_steps, dtype=torch.int32, device="cpu").view(-1, self.dimension)

    @property
    def kernel_volume(self) -> int:
        """K, the number of taps."""
        return self._region.volume

    @property
    def dimension(self) -> int:
        """D, the number of spatial axes."""
        return len(self._stride)

    def __repr__(self) -> str:
        return f"KernelGenerator({self._settings()}, region_type={self.region_type.name})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the arguments, so that what is kept of them is free to change."""
        shape = self._region.type, self._region.custom_steps or None
        settings = self.kernel_size, self.kernel_stride, self.kernel_dilation, self.is_transpose
        return type(self), (*settings, *shape, self.expand_coordinates, None, self.dimension)

    def _settings(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.kernel_stride}, dilation={self.kernel_dilation}"

    def _pools_cells(self) -> bool:
        """Whether a pooling's window is the cell of inputs that round down to the output."""
        return self._region.sizes == self._stride
