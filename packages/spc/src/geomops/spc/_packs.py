"""Sums, products and integration along packs: runs of rows, such as the hits of one ray.

`feats` is ``[n, C]``. `boundaries` is ``[n]``, bool or integer, and not zero at each pack's first row, row 0 included.
A pack's results depend on its own rows alone, to the last bit, and are the same on every run.
"""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from . import _pack_ops
from ._checks import INTEGERS
from ._runtime.checks import FLOATING, require_count, require_dtype

_MARKS = (torch.bool, *INTEGERS)


def _checked_boundaries(feats: Tensor, boundaries: Tensor) -> Tensor:
    require_dtype(feats, "feats", FLOATING)
    require_dtype(boundaries, "boundaries", _MARKS)
    if feats.dim() != 2:
        raise ValueError(f"feats has shape {list(feats.shape)}, expected [n, C]")
    if boundaries.shape != feats.shape[:1]:
        raise ValueError(f"boundaries has shape {list(boundaries.shape)}, expected [{feats.shape[0]}], as feats' rows")
    require_count(feats.shape[0], "rows")
    return boundaries if boundaries.dtype == torch.bool else boundaries.bool()


def mark_pack_boundaries(pack_ids: Tensor) -> Tensor:
    """For integers ``[n]``, a bool ``[n]`` that is true at row 0 and wherever the id changes."""
    require_dtype(pack_ids, "pack_ids", INTEGERS)
    if pack_ids.dim() != 1:
        raise ValueError(f"pack_ids has shape {list(pack_ids.shape)}, expected [n]")
    boundaries = torch.ones_like(pack_ids, dtype=torch.bool)
    boundaries[1:] = pack_ids[1:] != pack_ids[:-1]
    return boundaries


def mark_first_hit(ridx: Tensor) -> Tensor:
    """A deprecated name for `mark_pack_boundaries`."""
    warnings.warn("mark_first_hit is deprecated; use mark_pack_boundaries", DeprecationWarning, stacklevel=2)
    return mark_pack_boundaries(ridx)


def diff(feats: Tensor, boundaries: Tensor) -> Tensor:
    """The next row minus this one, and 0 in a pack's last row: ``[n, C]``."""
    return _pack_ops.diff(feats, _checked_boundaries(feats, boundaries), False)


def sum_reduce(feats: Tensor, boundaries: Tensor) -> Tensor:
    """The sum of each pack's rows: ``[packs, C]``."""
    return _pack_ops.reduce(feats, _checked_boundaries(feats, boundaries), False)


def prod_reduce(feats: Tensor, boundaries: Tensor) -> Tensor:
    """The product of each pack's rows: ``[packs, C]``. The gradient is exact at zeros too."""
    return _pack_ops.reduce(feats, _checked_boundaries(feats, boundaries), True)


def cumsum(feats: Tensor, boundaries: Tensor, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running sums within each pack: ``[n, C]``.

    `exclusive` leaves out the row itself, and so starts from 0. `reverse` runs from the pack's end.
    """
    return _pack_ops.scan(feats, _checked_boundaries(feats, boundaries), False, bool(exclusive), bool(reverse))


def cumprod(feats: Tensor, boundaries: Tensor, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running products within each pack: ``[n, C]``. The gradient is exact at zeros too.

    `exclusive` leaves out the row itself, and so starts from 1. `reverse` runs from the pack's end.
    """
    return _pack_ops.scan(feats, _checked_boundaries(feats, boundaries), True, bool(exclusive), bool(reverse))


def exponential_integration(
    feats: Tensor, tau: Tensor, boundaries: Tensor, exclusive: bool = True
) -> tuple[Tensor, Tensor]:
    """Volume rendering along each pack, for optical thicknesses `tau` ``[n, 1]``.

    Returns:
        ``sum_reduce(w * feats)``, ``[packs, C]``, and the weights ``w = exp(-cumsum(tau, exclusive)) * (1 -
        exp(-tau))``, ``[n, 1]``. Both have gradients, and the dtypes that these formulas give.
    """
    boundaries = _checked_boundaries(feats, boundaries)
    require_dtype(tau, "tau", FLOATING)
    if tau.shape != (feats.shape[0], 1):
        raise ValueError(f"tau has shape {list(tau.shape)}, expected [{feats.shape[0]}, 1], as feats' rows")
    if feats.dtype == tau.dtype:
        return _pack_ops.integrate(feats, tau, boundaries, bool(exclusive))[:2]
    common = torch.promote_types(feats.dtype, tau.dtype)
    totals, weights, _ = _pack_ops.integrate(feats.to(common), tau.to(common), boundaries, bool(exclusive))
    return totals, weights.to(tau.dtype)
