"""The look-up as the blocks that RAFT and RAFT-Stereo build for each pair of frames."""

from __future__ import annotations

import torch
from torch import Tensor

from ._deferred import Deferred
from ._lookup import (
    checked_coords,
    checked_maps,
    checked_radius,
    checked_setting,
    for_kernels,
    sizes_are_tensors,
    stand_in_if_needed,
)
from ._lookup_ops import MAX_LEVELS, POOLED_LEVELS, Operands, all_pairs, look_up, pack_levels, packed_sizes
from ._runtime.checks import require_tensor
from ._runtime.watchers import is_intercepted, outside_inference_mode

# A block stores its volume if that fits this budget,
_MAX_VOLUME_BYTES = 2 << 30
# and if it takes no more products a pixel than 32 usual calls would on demand.
_MAX_VOLUME_COLUMNS = 32 * 400


def _should_store(pixels: int, columns: int, element_size: int) -> bool:
    """An exported or traced program, whose sizes are not ints, must serve any size."""
    if not (isinstance(pixels, int) and isinstance(columns, int)):
        return False
    return columns <= _MAX_VOLUME_COLUMNS and pixels * columns * element_size <= _MAX_VOLUME_BYTES


@outside_inference_mode
def _packed(
    fmap1: Tensor, fmap2: Tensor, levels: int, flat: bool, trains: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Both maps as the kernels read them, and their volume if it is to be stored."""
    batch, _, height, width = fmap1.shape
    # In 1-D the kernel pools as it samples, so the volume has only level 0, and only backward reads the others.
    stored_levels = 1 if flat and levels <= POOLED_LEVELS else levels
    _, columns, _ = packed_sizes(fmap2.shape, stored_levels, flat)
    if not _should_store(batch * height * width, columns, fmap1.element_size()):
        return pack_levels(fmap1, 1, flat, True), pack_levels(fmap2, levels, flat, True), None
    first = pack_levels(fmap1, 1, flat, False)
    pyramid = pack_levels(fmap2, levels if trains else stored_levels, flat, False)
    pixels = width if flat else height * width
    return first, pyramid, all_pairs(first, pyramid, pixels, list(fmap2.shape), stored_levels, flat)


class _Block:
    _flat: bool

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        flat = self._flat
        self.num_levels = levels = checked_setting(num_levels, "num_levels", 1, MAX_LEVELS)
        self.radius = checked_radius(radius, levels, flat)
        fmap1, fmap2 = checked_maps({"fmap1": fmap1, "fmap2": fmap2}, flat)
        height2, width2 = fmap2.shape[2:]
        sizes = [(height2 if flat else height2 // 2**level, width2 // 2**level) for level in range(levels)]
        if not sizes_are_tensors() and (sizes[-1][0] == 0 or sizes[-1][1] == 0):
            raise ValueError(
                f"fmap2 is {height2} x {width2}, so with num_levels={levels} the last level has no pixels: expected "
                f"{'a width' if flat else 'sides'} of at least {2 ** (levels - 1)}"
            )
        self._shape, self._dtype = fmap1.shape, fmap1.dtype
        fmap1, fmap2 = for_kernels(fmap1), for_kernels(fmap2)
        stand_ins = stand_in_if_needed(fmap1, 1, flat), stand_in_if_needed(fmap2, levels, flat)
        trains = stand_ins[0] is not None or stand_ins[1] is not None
        packed = _packed(fmap1.detach(), fmap2.detach(), levels, flat, trains)
        settings = [fmap1.shape[1], self.radius, int(flat), *[side for size in sizes for side in size]]
        self._operands = Operands(*packed, *stand_ins, settings, None)
        self._deferred = Deferred() if trains else None

    def __call__(self, coords: Tensor) -> Tensor:
        """The windows around ``[N, 2, H, W]`` positions."""
        operands = self._operands
        if self.radius != operands.settings[1] or 2 * self.num_levels + 3 != len(operands.settings):
            raise ValueError("num_levels or radius has changed since the block was built: build a new one")
        flat, first = self._flat, operands.first
        require_tensor(coords, "coords")
        if is_intercepted((coords, first, operands.pyramid)):
            result = look_up(*operands, checked_coords(coords, self._shape, first, flat, copy=True), 0)
        elif self._deferred is not None and torch.is_grad_enabled():
            result = self._deferred(operands, checked_coords(coords, self._shape, first, flat, copy=True))
        else:
            needs_gradient = coords.requires_grad and torch.is_grad_enabled()
            call = look_up if needs_gradient else look_up.unintercepted
            result = call(*operands, checked_coords(coords, self._shape, first, flat, copy=needs_gradient), 0)
        return result if result.dtype is self._dtype else result.to(self._dtype)


class CorrBlock(_Block):
    """RAFT's correlation look-up. Build it once for a pair of frames, and call it with positions at each iteration.

    Level 0 is `fmap2`, and each next level averages 2 x 2 of its pixels. With ``K = 2 * radius + 1``, a call returns a
    contiguous ``[N, num_levels * K * K, H, W]`` tensor of the maps' dtype. Its channel ``(l * K + i) * K + j`` is the
    dot product of a pixel of `fmap1` with level ``l``, divided by ``sqrt(C)`` and interpolated at
    ``(x / 2**l + i - radius, y / 2**l + j - radius)``. Outside a level the product is 0.

    A call takes ``coords``, the ``[N, 2, H, W]`` positions ``(x, y)`` in pixels of `fmap2`. They are not flow.

    Args:
        fmap1: ``[N, C, H, W]`` features of the first frame.
        fmap2: ``[N, C, H2, W2]`` features of the second.
        num_levels: the number of levels.
        radius: how far a window reaches from its position, in pixels of its level.

    Example:
        >>> import torch
        >>> from geomops.correlation import CorrBlock
        >>> fmap1, fmap2 = torch.randn(2, 1, 64, 24, 32)
        >>> rows, columns = torch.meshgrid(torch.arange(24.0), torch.arange(32.0), indexing="ij")
        >>> CorrBlock(fmap1, fmap2)(torch.stack([columns, rows])[None]).shape
        torch.Size([1, 324, 24, 32])
    """

    _flat = False


class CorrBlock1D(_Block):
    """RAFT-Stereo's look-up: `CorrBlock` along each row, with levels that average 1 x 2 pixels.

    A call takes ``[N, 1 or 2, H, W]`` positions and reads only x. It returns ``[N, num_levels * K, H, W]``, whose
    channel ``l * K + i`` is interpolated at ``x / 2**l + i - radius``.

    Args:
        fmap1: ``[N, C, H, W]`` features of the left image.
        fmap2: ``[N, C, H, W2]`` features of the right.
        num_levels: the number of levels.
        radius: how far a window reaches from its position, in pixels of its level.

    Example:
        >>> import torch
        >>> from geomops.correlation import CorrBlock1D
        >>> left, right = torch.randn(2, 1, 64, 24, 32)
        >>> CorrBlock1D(left, right)(torch.arange(32.0).expand(1, 1, 24, 32) - 2.5).shape
        torch.Size([1, 36, 24, 32])
    """

    _flat = True


AlternateCorrBlock = CorrBlock
