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
    """Marks the first row of each pack. A pack is a run of consecutive rows, such as the hits of one ray.

    Args:
        pack_ids: integer ``[n]``, such as the ray of each hit.

    Returns:
        bool ``[n]``, true at row 0 and wherever the id changes.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> spc.mark_pack_boundaries(torch.tensor([4, 4, 7])).tolist()
        [True, False, True]
    """
    require_dtype(pack_ids, "pack_ids", INTEGERS)
    if pack_ids.dim() != 1:
        raise ValueError(f"pack_ids has shape {list(pack_ids.shape)}, expected [n]")
    boundaries = torch.ones_like(pack_ids, dtype=torch.bool)
    boundaries[1:] = pack_ids[1:] != pack_ids[:-1]
    return boundaries


def mark_first_hit(ridx: Tensor) -> Tensor:
    """The deprecated name of `mark_pack_boundaries`.

    Args:
        ridx: integer ``[n]``, the ray of each hit.
    """
    warnings.warn("mark_first_hit is deprecated; use mark_pack_boundaries", DeprecationWarning, stacklevel=2)
    return mark_pack_boundaries(ridx)


def diff(feats: Tensor, boundaries: Tensor) -> Tensor:
    """Subtracts each row from the next, within each pack.

    Args:
        feats: floating ``[n, C]``.
        boundaries: bool or integer ``[n]``, set at the first row of each pack, as by `mark_pack_boundaries`.

    Returns:
        ``[n, C]``, with 0 in the last row of each pack.
    """
    return _pack_ops.diff(feats, _checked_boundaries(feats, boundaries), False)


def sum_reduce(feats: Tensor, boundaries: Tensor) -> Tensor:
    """Sums the rows of each pack.

    Args:
        feats: floating ``[n, C]``.
        boundaries: bool or integer ``[n]``, set at the first row of each pack, as by `mark_pack_boundaries`.

    Returns:
        ``[packs, C]``.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> feats, boundaries = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([True, False, True])
        >>> spc.sum_reduce(feats, boundaries).tolist()
        [[3.0], [3.0]]
    """
    return _pack_ops.reduce(feats, _checked_boundaries(feats, boundaries), False)


def prod_reduce(feats: Tensor, boundaries: Tensor) -> Tensor:
    """Multiplies the rows of each pack. The gradient is exact at zeros too.

    Args:
        feats: floating ``[n, C]``.
        boundaries: bool or integer ``[n]``, set at the first row of each pack, as by `mark_pack_boundaries`.

    Returns:
        ``[packs, C]``.
    """
    return _pack_ops.reduce(feats, _checked_boundaries(feats, boundaries), True)


def cumsum(feats: Tensor, boundaries: Tensor, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running sums within each pack.

    Args:
        feats: floating ``[n, C]``.
        boundaries: bool or integer ``[n]``, set at the first row of each pack, as by `mark_pack_boundaries`.
        exclusive: whether to leave out the row itself, and so start from 0.
        reverse: whether to run from the pack's end.

    Returns:
        ``[n, C]``.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> feats, boundaries = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([True, False, True])
        >>> spc.cumsum(feats, boundaries).tolist()
        [[1.0], [3.0], [3.0]]
    """
    return _pack_ops.scan(feats, _checked_boundaries(feats, boundaries), False, bool(exclusive), bool(reverse))


def cumprod(feats: Tensor, boundaries: Tensor, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running products within each pack. The gradient is exact at zeros too.

    Args:
        feats: floating ``[n, C]``.
        boundaries: bool or integer ``[n]``, set at the first row of each pack, as by `mark_pack_boundaries`.
        exclusive: whether to leave out the row itself, and so start from 1.
        reverse: whether to run from the pack's end.

    Returns:
        ``[n, C]``.
    """
    return _pack_ops.scan(feats, _checked_boundaries(feats, boundaries), True, bool(exclusive), bool(reverse))


def exponential_integration(
    feats: Tensor, tau: Tensor, boundaries: Tensor, exclusive: bool = True
) -> tuple[Tensor, Tensor]:
    """Volume rendering: blends the rows of each pack, from front to back.

    Args:
        feats: floating ``[n, C]``, such as the colour of each hit.
        tau: ``[n, 1]``, the optical thickness of each: its density times its length.
        boundaries: bool or integer ``[n]``, set at the first row of each pack, as by `mark_pack_boundaries`.
        exclusive: whether a row's own thickness is left out of what hides it.

    Returns:
        The blend ``sum_reduce(w * feats)``, ``[packs, C]``, and the weights ``w``, ``[n, 1]``, which are
        ``exp(-cumsum(tau, exclusive)) * (1 - exp(-tau))``. Both have gradients, and the dtypes that these formulas
        give.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> feats, boundaries = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([True, False, True])
        >>> tau = torch.full((3, 1), 2.0).log()  # each row lets half of the light through
        >>> spc.exponential_integration(feats, tau, boundaries)[0].flatten()
        tensor([1.0000, 1.5000])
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
