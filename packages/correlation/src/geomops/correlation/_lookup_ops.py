"""The registered ops of the look-up and their gradients.

Kernels read *packed* maps: all levels of an image in one tensor, with channels last and padded. These carry no
gradient. Each has a *stand-in* that does, so that gradients of 16-bit maps stay in float32 until their pooling is
undone. A stand-in takes no memory, and its values mean nothing.

``settings`` is the maps' channels, the radius, whether the look-up is *flat* (1-D), and each level's height and width.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Size, Tensor

from ._runtime.native import native
from ._runtime.ops import op
from ._runtime.watchers import takes_tf32

# As in csrc/lookup/problem.h.
MAX_LEVELS = MAX_CALLS = CHANNEL_MULTIPLE = 32
MAX_SIDE = 1 << 28
MAX_RADIUS = 1 << 20
CELL_MULTIPLE = 8
SLAB_BYTES = 64
POOLED_LEVELS = 4


class Operands(NamedTuple):
    """The first arguments of `look_up`."""

    first: Tensor
    pyramid: Tensor
    volume: Tensor | None
    first_stand_in: Tensor | None
    pyramid_stand_in: Tensor | None
    settings: Sequence[int]
    scale: float | None


def _round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def packed_sizes(shape: Sequence[int], levels: int, flat: bool) -> tuple[int, int, int]:
    """The images, cells and channels that a map becomes. When flat, each row is an image."""
    batch, channels, height, width = shape
    areas = [(1 if flat else height // 2**level) * (width // 2**level) for level in range(levels)]
    cells = sum([_round_up(area, CELL_MULTIPLE) for area in areas])
    return batch * height if flat else batch, cells, _round_up(channels, CHANNEL_MULTIPLE)


@op("pack_levels(Tensor map, int levels, bool flat, bool by_slab) -> Tensor", native.pack)
def pack_levels(map: Tensor, levels: int, flat: bool, by_slab: bool) -> Tensor:
    images, cells, channels = packed_sizes(map.shape, levels, flat)
    slab = SLAB_BYTES // map.element_size()
    return map.new_empty((images, channels // slab, cells, slab) if by_slab else (images, 1, cells, channels))


def _stand_in(map: Tensor, levels: int, flat: bool) -> Tensor:
    return map.new_zeros((), dtype=_wide(map.dtype)).expand(packed_sizes(map.shape, levels, flat))


stand_in = op("stand_in(Tensor map, int levels, bool flat) -> Tensor", _stand_in)(_stand_in)


def _unpack(grad: Tensor, dtype: torch.dtype, shape: Sequence[int], levels: int, flat: bool) -> Tensor:
    return native.unpack(grad.contiguous(), grad.new_empty(0, dtype=dtype), shape, levels, flat)


@op("unpack_gradient(Tensor grad, ScalarType dtype, SymInt[] shape, int levels, bool flat) -> Tensor", _unpack)
def unpack_gradient(grad: Tensor, dtype: torch.dtype, shape: Sequence[int], levels: int, flat: bool) -> Tensor:
    return grad.new_empty(shape, dtype=dtype)


def _empty_volume(
    first: Tensor, pyramid: Tensor, pixels: int, shape2: Sequence[int], levels: int, flat: bool
) -> Tensor:
    # Before sm_80, cuBLAS multiplies bfloat16 more slowly than float32.
    widens = first.dtype is torch.bfloat16 and first.is_cuda and torch.cuda.get_device_capability(first.device)[0] < 8
    shape = first.shape[0], pixels, packed_sizes(shape2, levels, flat)[1]
    return first.new_empty(shape, dtype=torch.float32 if widens else first.dtype)


def _all_pairs(first: Tensor, pyramid: Tensor, pixels: int, shape2: Sequence[int], levels: int, flat: bool) -> Tensor:
    volume = _empty_volume(first, pyramid, pixels, shape2, levels, flat)
    _, channels, height2, width2 = shape2
    # Without tensor cores, pooling the products is quicker than multiplying by the pooled levels.
    pools = levels > 1 and volume.element_size() > 2 and not takes_tf32(volume)
    products = volume[..., : packed_sizes(shape2, 1, flat)[1]] if pools else volume
    left, right = first[:, 0, :pixels].to(volume.dtype), pyramid[:, 0, : products.shape[2]].to(volume.dtype)
    # The scale is applied before rounding, and autocast leaves the form in place alone.
    products.baddbmm_(left, right.mT, beta=0, alpha=max(channels, 1) ** -0.5)
    if pools:
        native.pool_volume(volume, height2, width2, levels, flat)
    return volume


all_pairs = op(
    "all_pairs(Tensor first, Tensor pyramid, SymInt pixels, SymInt[] shape2, int levels, bool flat) -> Tensor",
    _all_pairs,
)(_empty_volume)


def _look_up(
    first: Tensor,
    pyramid: Tensor,
    volume: Tensor | None,
    first_stand_in: Tensor | None,
    pyramid_stand_in: Tensor | None,
    settings: Sequence[int],
    scale: float | None,
    coords: Tensor,
    slope: int,
) -> Tensor:
    if volume is None:
        first, pyramid = first.contiguous(), pyramid.contiguous()
    else:
        volume = volume.contiguous()
    return native.look_up(first, pyramid, volume, coords.contiguous(), settings, scale, slope, takes_tf32(first))


def result_shape(coords: Sequence[int], settings: Sequence[int]) -> tuple[int, int, int, int]:
    side, levels = 2 * settings[1] + 1, (len(settings) - 3) // 2
    return coords[0], levels * side * (1 if settings[2] else side), coords[2], coords[3]


@op(
    "look_up(Tensor first, Tensor pyramid, Tensor? volume, Tensor? first_stand_in, Tensor? pyramid_stand_in,"
    " SymInt[] settings, float? scale, Tensor coords, int slope) -> Tensor",
    _look_up,
)
def look_up(*args: Any) -> Tensor:
    """With `slope` 1 or 2, the result's derivative along x or y."""
    operands = Operands(*args[:-2])
    return operands.first.new_empty(result_shape(args[-2].shape, operands.settings))


def _largest_finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0).abs_().amax().double()


def _sum_gradients(
    grads: Sequence[Tensor],
    coords: Sequence[Tensor],
    first: Tensor,
    pyramid: Tensor,
    settings: Sequence[int],
    scale: float | None,
    want1: bool,
    want2: bool,
) -> tuple[Tensor, Tensor]:
    bound = None
    if want2 and first.is_cuda and torch.are_deterministic_algorithms_enabled() and first.numel():
        bound = torch.stack([_largest_finite(each) for each in grads]).amax() * _largest_finite(first)
    grads, coords = [each.contiguous() for each in grads], [each.contiguous() for each in coords]
    first, pyramid, tf32 = first.contiguous(), pyramid.contiguous(), takes_tf32(first)
    return native.look_up_backward(grads, coords, first, pyramid, settings, scale, want1, want2, tf32, bound)


def _empty_gradients(first: Tensor, pyramid: Tensor, want1: bool, want2: bool) -> tuple[Tensor, Tensor]:
    def like(packed: Tensor, wanted: bool) -> Tensor:
        images, slabs, cells, slab = packed.shape
        return packed.new_empty((images, cells, slabs * slab) if wanted else 0, dtype=_wide(packed.dtype))

    return like(first, want1), like(pyramid, want2)


@op(
    "look_ups_backward(Tensor[] grads, Tensor[] coords, Tensor first, Tensor pyramid, SymInt[] settings, float? scale,"
    " bool want1, bool want2) -> (Tensor, Tensor)",
    _sum_gradients,
)
def look_ups_backward(*args: Any) -> tuple[Tensor, Tensor]:
    """For up to `MAX_CALLS` calls together. It serves plain eager code only, through ``unintercepted``."""
    return _empty_gradients(args[2], args[3], args[6], args[7])


def _one_gradient(grad: Tensor, coords: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    first, pyramid, first_stand_in, pyramid_stand_in, settings, scale = args
    wanted = first_stand_in is not None, pyramid_stand_in is not None
    return _sum_gradients([grad], [coords], first, pyramid, settings, scale, *wanted)


@op(
    "look_up_backward(Tensor grad, Tensor coords, Tensor first, Tensor pyramid, Tensor? first_stand_in,"
    " Tensor? pyramid_stand_in, SymInt[] settings, float? scale) -> (Tensor, Tensor)",
    _one_gradient,
)
def look_up_backward(*args: Any) -> tuple[Tensor, Tensor]:
    return _empty_gradients(args[2], args[3], args[4] is not None, args[5] is not None)


def stand_in_gradients(operands: Operands, coords: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Those of one call."""
    first, pyramid, _, *stand_ins, settings, scale = operands
    if all(each is None for each in stand_ins):
        return None, None
    gradients = look_up_backward(grad, coords, first, pyramid, *stand_ins, settings, scale)
    return tuple(None if each is None else gradient for each, gradient in zip(stand_ins, gradients, strict=True))


def coords_gradient(operands: Operands, coords: Tensor, grad: Tensor) -> Tensor:
    wide = grad.to(_wide(grad.dtype))
    axes = [(look_up(*operands, coords, slope) * wide).sum(1) for slope in ((1,) if operands.settings[2] else (1, 2))]
    axes += [torch.zeros_like(axes[0])] * (coords.shape[1] - len(axes))
    return torch.stack(axes, 1).to(coords.dtype)


def _refuse_second_derivative() -> NoReturn:
    raise RuntimeError("the correlation look-up has no second derivative; geomops.correlation.reference has one")


@look_up.differentiate_with
class LookUp:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        first, pyramid, volume, *stand_ins, ctx.settings, ctx.scale, coords, ctx.slope = inputs
        needs_volume = coords.requires_grad
        ctx.save_for_backward(coords, first, pyramid, volume if needs_volume else None, *stand_ins)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.slope:
            _refuse_second_derivative()
        coords, *tensors = ctx.saved_tensors
        operands = Operands._make([*tensors, ctx.settings, ctx.scale])
        of_coords = coords_gradient(operands, coords, grad) if ctx.needs_input_grad[7] else None
        return None, None, None, *stand_in_gradients(operands, coords, grad), None, None, of_coords, None


@stand_in.differentiate_with
class StandIn:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        map, levels, flat = inputs
        ctx.arguments = map.dtype, list(map.shape), levels, flat

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return unpack_gradient(grad, *ctx.arguments), None, None


@unpack_gradient.differentiate_with
@look_up_backward.differentiate_with
class LookUpBackward:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        _refuse_second_derivative()


def _flops_of_call(coords: Sequence[int], settings: Sequence[int]) -> int:
    """Those of the formula's dot products, taps outside a level included."""
    taps = (len(settings) - 3) // 2 * (2 * settings[1] + 2) ** (1 if settings[2] else 2)
    return 2 * coords[0] * math.prod(coords[2:]) * taps * settings[0]


@all_pairs.count_flops_with
def _all_pairs_flops(first: Size, pyramid: Size, pixels: int, shape2: Sequence[int], levels: int, flat: bool) -> int:
    return 2 * pixels * math.prod(shape2)


@look_up.count_flops_with
def _look_up_flops(*args: Any) -> int:
    return _flops_of_call(args[7], args[5]) if args[2] is None else 0


@look_up_backward.count_flops_with
def _backward_flops(*args: Any) -> int:
    return sum(each is not None for each in args[4:6]) * _flops_of_call(args[1], args[6])
