"""The look-up as a function, and what it shares with the blocks: checking and packing the maps."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._correlation import promoted
from ._lookup_ops import MAX_LEVELS, MAX_RADIUS, MAX_SIDE, Operands, look_up, pack_levels, stand_in
from ._runtime.checks import FLOATING, plain_integer, require_count, require_dtype, require_same_device
from ._runtime.watchers import is_jit_tracing, may_need_gradient


def sizes_are_tensors() -> bool:
    """They are under `torch.jit.trace`, which cannot follow a check of them. It does record an `expand` to the sizes
    expected, which fails where padding would hide a wrong one from the kernels' own checks."""
    return not torch.compiler.is_compiling() and is_jit_tracing()


def checked_setting(value: Any, name: str, least: int, most: int) -> int:
    value = plain_integer(value, name)
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}, expected {least} to {most}")
    return int(value)


def checked_radius(radius: Any, levels: int, flat: bool) -> int:
    radius = checked_setting(radius, "radius", 0, MAX_RADIUS)
    require_count(levels * (2 * radius + 1) ** (1 if flat else 2), "outputs that this radius gives a pixel")
    return radius


def _require_image(tensor: Tensor, name: str) -> None:
    require_dtype(tensor, name, FLOATING)
    if tensor.dim() != 4:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected 4 axes")


def checked_maps(named: dict[str, Tensor], flat: bool) -> list[Tensor]:
    """``fmap1`` and the maps that it is looked up in, in one dtype."""
    for name, map in named.items():
        _require_image(map, name)
    maps = promoted(list(named.values()))
    first = maps[0]
    for place, (name, map) in enumerate(zip(named, maps, strict=True)):
        require_same_device(map, name, first, "fmap1")
        if map.dtype != first.dtype:
            raise RuntimeError(f"{name} is {map.dtype}, expected fmap1's dtype, {first.dtype}")
        shape, shared = list(map.shape), 3 if flat else 2
        if sizes_are_tensors():
            maps[place] = map.expand(*first.shape[:shared], *shape[shared:])
            continue
        if shape[:shared] != list(first.shape[:shared]):
            what = "batch size, channels and height" if flat else "batch size and channels"
            raise ValueError(f"{name} has shape {shape}, expected fmap1's {what}, {list(first.shape[:shared])}")
        if place > 0 and (shape[2] == 0 or shape[3] == 0):
            raise ValueError(f"{name} has shape {shape}, expected at least one pixel")
        if type(shape[2]) is type(shape[3]) is int and not torch.compiler.is_compiling():
            checked_setting(max(shape[2:]), f"the longer side of {name}", 0, MAX_SIDE)
            require_count(shape[2] * shape[3], f"pixels of {name}")
            require_count(shape[0], f"images in {name}")
            require_count(shape[1], f"channels of {name}")
    return maps


def checked_coords(coords: Tensor, fmap1: Sequence[int], first: Tensor, flat: bool, copy: bool) -> Tensor:
    """`coords` in float32 or float64. A copy lets the caller update them in place before backward."""
    _require_image(coords, "coords")
    require_same_device(coords, "coords", first, "fmap1")
    if sizes_are_tensors():
        coords = coords.expand(fmap1[0], -1, fmap1[2], fmap1[3])
    else:
        batch, axes, height, width = coords.shape
        if (batch, height, width) != (fmap1[0], fmap1[2], fmap1[3]) or not (axes == 2 or (flat and axes == 1)):
            expected = f"[{fmap1[0]}, {'1 or 2' if flat else 2}, {fmap1[2]}, {fmap1[3]}]"
            raise ValueError(f"coords has shape {list(coords.shape)}, expected {expected} to suit fmap1")
    if coords.element_size() == 2:
        return coords.float()
    return coords.clone(memory_format=torch.contiguous_format) if copy else coords


def for_kernels(map: Tensor) -> Tensor:
    """A CPU has no quicker way to multiply 16-bit values than as float32."""
    return map.float() if map.is_cpu and map.element_size() == 2 else map


def stand_in_if_needed(map: Tensor, levels: int, flat: bool) -> Tensor | None:
    return stand_in(map, levels, flat) if may_need_gradient(map) else None


def correlation_lookup(
    fmap1: Tensor, levels: Sequence[Tensor], coords: Tensor, radius: int = 4, scale: float | None = None
) -> Tensor:
    """One call of `CorrBlock`, or of `CorrBlock1D` if `coords` has one channel, on levels that you made yourself.

    It stores no volume, so its memory is linear in the pixels. For several calls on the same maps a block is quicker.

    Args:
        fmap1: ``[N, C, H, W]`` features.
        levels: a list of ``[N, C, Hl, Wl]`` maps, with ``Hl = H`` in 1-D. Level ``l`` is read at ``coords / 2**l``.
        coords: ``[N, 2, H, W]`` positions in pixels of level 0, x first, or ``[N, 1, H, W]`` for x alone.
        radius: a window has ``K = 2 * radius + 1`` values along each axis.
        scale: multiplies every dot product. By default it is ``1 / sqrt(C)``.

    Returns:
        A contiguous ``[N, len(levels) * K * K, H, W]`` tensor of the maps' dtype. In 1-D, ``K * K`` is ``K``.

    Example:
        >>> import torch
        >>> from geomops.correlation import correlation_lookup
        >>> fmap1, fmap2 = torch.randn(2, 1, 32, 12, 16)
        >>> levels = [fmap2, torch.nn.functional.avg_pool2d(fmap2, 2)]
        >>> correlation_lookup(fmap1, levels, 12 * torch.rand(1, 2, 12, 16), radius=1).shape
        torch.Size([1, 18, 12, 16])
    """
    if not isinstance(levels, (list, tuple)):
        raise TypeError(f"levels is a {type(levels).__name__}, expected a list of tensors")
    if not (scale is None or isinstance(scale, (numbers.Real, torch.SymFloat))):
        raise TypeError(f"scale is a {type(scale).__name__}, expected a float or None")
    checked_setting(len(levels), "the number of levels", 1, MAX_LEVELS)
    _require_image(coords, "coords")
    flat = bool(coords.shape[1] == 1)
    if flat and sizes_are_tensors():
        coords = coords.expand(-1, 1, -1, -1)
    radius = checked_radius(radius, len(levels), flat)
    maps = checked_maps({"fmap1": fmap1, **{f"levels[{i}]": each for i, each in enumerate(levels)}}, flat)
    copy = any(may_need_gradient(each) for each in (*maps, coords))
    coords = checked_coords(coords, fmap1.shape, fmap1, flat, copy)

    first, *others = [for_kernels(each) for each in maps]
    packed = [pack_levels(each.detach(), 1, flat, True) for each in (first, *others)]
    needed = any(may_need_gradient(each) for each in others)
    operands = Operands(
        packed[0],
        torch.cat(packed[1:], 2),
        None,
        stand_in_if_needed(first, 1, flat),
        torch.cat([stand_in(each, 1, flat) for each in others], 1) if needed else None,
        [first.shape[1], radius, int(flat), *[size for each in others for size in each.shape[2:]]],
        None if scale is None else float(scale),
    )
    return look_up(*operands, coords, 0).to(maps[0].dtype)
