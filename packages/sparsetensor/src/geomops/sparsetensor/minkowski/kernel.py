"""The shapes of kernels, and the order of their taps."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import PerAxis
from .._core.offsets import Offsets, offsets_from, require_taps
from .._runtime.watchers import host_values
from .enums import RegionType
from .errors import AssertedValueError, checked_dimension, per_axis
from .left_out import keywords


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
        raise AssertedValueError(
            f"region_offsets is {got}, expected integers of shape [K, {dimension}] for a custom region"
        )
    require_taps(len(steps), [len(steps)])
    return tuple(tuple(map(int, step)) for step in host_values(steps, "region_offsets"))


class KernelGenerator:
    """The size, stride, dilation and shape of a kernel. Passed to a layer, it takes the place of the layer's own.

    Each of the K taps has a step along each axis, and checkpoints depend on their order:

    - In a cube, an odd size n has the steps ``-(n // 2) .. n // 2``, and an even one ``0 .. n - 1``. The first axis
      varies fastest.
    - A cross has the centre, then for each axis the steps ``1 .. n // 2`` and ``-(n // 2) .. -1``.
    - A custom region has the rows of `region_offsets`.

    Args:
        kernel_size: the extent: an int, or one for each axis. A cross needs odd ones, and a custom region none.
        stride: the layer's stride: an int, or one for each axis.
        dilation: the factor on every step: an int, or one for each axis.
        is_transpose: only kept, since the layer's class decides.
        region_type: a cube, a cross or a custom region.
        region_offsets: a custom region's integer ``[K, D]`` steps.
        expand_coordinates: whether the layer's output is on a new map, of each coordinate plus each offset.
        axis_types: must be None.
        dimension: D, the number of spatial axes. It is required.

    Example:
        >>> import geomops.sparsetensor as ME
        >>> cross = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=3)
        >>> ME.MinkowskiConvolution(4, 8, kernel_generator=cross).kernel.shape
        torch.Size([7, 4, 8])
    """

    axis_types = None

    @keywords()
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
            raise AssertedValueError(f"axis_types is {axis_types}, expected None; a CUSTOM region can have any shape")
        dimension, region_type = checked_dimension(dimension), RegionType(region_type)
        custom = region_type == RegionType.CUSTOM
        sizes = per_axis(kernel_size, dimension, "kernel_size", least=-1 if custom else 1)
        if region_type == RegionType.HYPER_CROSS and any(size % 2 == 0 for size in sizes):
            raise AssertedValueError(f"kernel_size is {list(sizes)}, expected odd sizes for a HYPER_CROSS region")
        steps = _custom_steps(region_offsets, dimension) if custom else ()
        self._region = Region(int(region_type), sizes, per_axis(dilation, dimension, "dilation"), steps)
        self._stride = per_axis(stride, dimension, "stride")
        self._name = repr((*self._region, self._stride))  # unlike a tuple, a string remembers its hash
        self.is_transpose, self.expand_coordinates = bool(is_transpose), bool(expand_coordinates)

    @property
    def kernel_size(self) -> list[int]:
        """The size along each axis."""
        return list(self._region.sizes)

    @kernel_size.setter
    def kernel_size(self, value: PerAxis) -> None:
        self._change(kernel_size=value)

    @property
    def kernel_stride(self) -> list[int]:
        """The stride along each axis."""
        return list(self._stride)

    @kernel_stride.setter
    def kernel_stride(self, value: PerAxis) -> None:
        self._change(stride=value)

    @property
    def kernel_dilation(self) -> list[int]:
        """The dilation along each axis."""
        return list(self._region.dilation)

    @kernel_dilation.setter
    def kernel_dilation(self, value: PerAxis) -> None:
        self._change(dilation=value)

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

    @property
    def requires_strided_coordinates(self) -> bool:
        """Whether every stride is 1, which is what the name means in MinkowskiEngine."""
        return max(self._stride) == 1

    def get_kernel(self, tensor_stride: PerAxis, is_transpose: bool) -> tuple[RegionType, Tensor, int]:
        """`region_type`, `region_offsets` and `kernel_volume`, as `CoordinateManager.kernel_map` takes them. They
        depend on neither argument."""
        per_axis(tensor_stride, self.dimension, "tensor_stride", least=0)
        return self.region_type, self.region_offsets, self.kernel_volume

    def __repr__(self) -> str:
        return f"KernelGenerator({self._settings()}, region_type={self.region_type.name})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the arguments, so that what is kept of them is free to change."""
        return type(self), tuple(self._arguments().values())

    def _arguments(self) -> dict[str, Any]:
        """The constructor's, in order."""
        return {
            "kernel_size": self.kernel_size,
            "stride": self.kernel_stride,
            "dilation": self.kernel_dilation,
            "is_transpose": self.is_transpose,
            "region_type": self._region.type,
            "region_offsets": self._region.custom_steps or None,
            "expand_coordinates": self.expand_coordinates,
            "axis_types": None,
            "dimension": self.dimension,
        }

    def _change(self, **arguments: Any) -> None:
        vars(self).update(vars(KernelGenerator(**(self._arguments() | arguments))))

    def _settings(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.kernel_stride}, dilation={self.kernel_dilation}"

    def _pools_cells(self) -> bool:
        """Whether a pooling's window is the cell of inputs that round down to the output."""
        return self._region.sizes == self._stride
