"""Trilinear interpolation of features that live on corners.

``csrc/structure.h`` says how the three ops are each other's derivatives, which gives derivatives of any order.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._checks import INTEGERS, POSITIONS, as_cells, checked_level, require_cells, require_triples
from ._runtime.checks import FLOATING, require_dtype, require_same_device
from ._runtime.native import native
from ._runtime.ops import Gradients, op

_SAMPLES = "Tensor coords, Tensor pidx, Tensor point_hierarchy, Tensor trinkets"


@op(f"blend({_SAMPLES}, Tensor feats, int level, int axes) -> Tensor", native.blend)
def _blend(coords: Tensor, pidx: Tensor, cells: Tensor, trinkets: Tensor, feats: Tensor, *_: object) -> Tensor:
    return feats.new_empty((*coords.shape[:2], feats.shape[1]))


# Here and in `slopes`, `grad` has a row for each sample.
@op(f"spread({_SAMPLES}, Tensor grad, SymInt corners, int level, int axes) -> Tensor", native.spread)
def _spread(
    coords: Tensor, pidx: Tensor, cells: Tensor, trinkets: Tensor, grad: Tensor, corners: int, *_: object
) -> Tensor:
    return grad.new_empty((corners, grad.shape[1]))


@op(f"slopes({_SAMPLES}, Tensor feats, Tensor grad, int level, int axes) -> Tensor", native.slopes)
def _slopes(coords: Tensor, *_: object) -> Tensor:
    return coords.new_empty(coords.shape)


@_blend.differentiate_with
class Blend:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *samples, feats, level, axes = inputs
        ctx.save_for_backward(*samples, feats if ctx.needs_input_grad[0] else None)
        ctx.corners, ctx.weights = feats.shape[0], (level, axes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        *samples, feats = ctx.saved_tensors
        needs, grad = ctx.needs_input_grad, grad.flatten(0, 1)
        grad_coords = _slopes(*samples, feats, grad, *ctx.weights) if needs[0] else None
        grad_feats = _spread(*samples, grad, ctx.corners, *ctx.weights) if needs[4] else None
        return grad_coords, None, None, None, grad_feats, None, None


@_spread.differentiate_with
class Spread:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:5])
        ctx.weights = inputs[6:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        *samples, rows = ctx.saved_tensors
        needs = ctx.needs_input_grad
        grad_coords = _slopes(*samples, grad, rows, *ctx.weights) if needs[0] else None
        grad_rows = _blend(*samples, grad, *ctx.weights).flatten(0, 1) if needs[4] else None
        return grad_coords, None, None, None, grad_rows, None, None, None


@_slopes.differentiate_with
class Slopes:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:6])
        ctx.weights = inputs[6:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        *samples, feats, rows = ctx.saved_tensors
        level, axes = ctx.weights
        # Each axis' slope is the same form with the weights differentiated once more, which gives 0 the second time.
        slopes = [(grad[..., axis, None], axes | 4 >> axis) for axis in range(3) if not axes & 4 >> axis]

        def total(argument: int, term: Callable[[Tensor, int], Tensor]) -> Tensor | None:
            if not (ctx.needs_input_grad[argument] and slopes):
                return None
            return torch.stack([term(*slope) for slope in slopes]).sum(0)

        def scaled(values: Tensor, factor: Tensor) -> Tensor:
            return (values * factor.flatten(0, 1)).to(values.dtype)

        grad_coords = total(0, lambda factor, more: factor * _slopes(*samples, feats, rows, level, more))
        grad_feats = total(4, lambda factor, more: _spread(*samples, scaled(rows, factor), feats.shape[0], level, more))
        grad_rows = total(5, lambda factor, more: scaled(_blend(*samples, feats, level, more).flatten(0, 1), factor))
        return grad_coords, None, None, None, grad_feats, grad_rows, None, None


def _as_indices(indices: Tensor) -> Tensor:
    return indices if indices.dtype in (torch.int32, torch.int64) else indices.long()


def unbatched_interpolate_trilinear(
    coords: Tensor, pidx: Tensor, point_hierarchy: Tensor, trinkets: Tensor, feats: Tensor, level: int
) -> Tensor:
    """Interpolates features that live on the corners of cells. Gradients go to `feats` and `coords`.

    Args:
        coords: ``[n, S, 3]``, S positions in each of n cells.
        pidx: integer ``[n]``, the point index of each of those cells, as from `unbatched_query`. A -1 gives zeros.
        point_hierarchy: int16 ``[nodes, 3]``, the cells of one octree.
        trinkets: int32 ``[nodes, 8]``, from `unbatched_make_trinkets`.
        feats: ``[corners, C]``, a row for each corner of `level` in the dual.
        level: the cells' level.

    Returns:
        ``[n, S, C]``.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> tree = spc.Spc.make_dense(level=1, device="cpu")
        >>> cells, pyramid = tree.point_hierarchies, tree.pyramids[0]
        >>> dual = spc.unbatched_make_dual(cells, pyramid)
        >>> trinkets, parents = spc.unbatched_make_trinkets(cells, pyramid, *dual)
        >>> feats = spc.unbatched_get_level_points(*dual, level=1).float()  # each corner's own coordinates
        >>> positions = torch.tensor([[-0.5, 0.25, 0.5]])
        >>> pidx = spc.unbatched_query(tree.octrees, tree.exsum, positions, level=1)
        >>> spc.unbatched_interpolate_trilinear(positions[:, None], pidx, cells, trinkets, feats, 1).tolist()
        [[[0.5, 1.25, 1.5]]]
    """
    require_dtype(coords, "coords", POSITIONS)
    require_dtype(pidx, "pidx", INTEGERS)
    require_cells(point_hierarchy, "point_hierarchy")
    require_dtype(trinkets, "trinkets", INTEGERS)
    require_dtype(feats, "feats", FLOATING)
    if coords.dim() != 3 or coords.shape[2] != 3:
        raise ValueError(f"coords has shape {list(coords.shape)}, expected [n, S, 3]")
    if pidx.shape != coords.shape[:1]:
        raise ValueError(f"pidx has shape {list(pidx.shape)}, expected [{coords.shape[0]}]")
    if trinkets.shape != (point_hierarchy.shape[0], 8):
        raise ValueError(f"trinkets has shape {list(trinkets.shape)}, expected [{point_hierarchy.shape[0]}, 8]")
    if feats.dim() != 2:
        raise ValueError(f"feats has shape {list(feats.shape)}, expected [corners, C]")
    cells, level = as_cells(point_hierarchy), checked_level(level)
    return _blend(coords, _as_indices(pidx), cells, _as_indices(trinkets), feats, level, 0)


def coords_to_trilinear_coeffs(coords: Tensor, points: Tensor, level: int) -> Tensor:
    """Finds the weight of each of a cell's corners at a position. A position outside its cell extrapolates.

    Args:
        coords: ``[..., 3]``, positions.
        points: integer ``[..., 3]``, the cell of each.
        level: the cells' level.

    Returns:
        ``[..., 8]``, in the order of `points_to_corners`.
    """
    require_triples(coords, "coords", POSITIONS)
    require_triples(points, "points", INTEGERS)
    require_same_device(points, "points", coords, "coords")
    if points.shape != coords.shape:
        raise ValueError(f"points has shape {list(points.shape)}, expected that of coords, {list(coords.shape)}")
    cells_per_unit = 2.0 ** (checked_level(level) - 1)
    far = coords * cells_per_unit + (cells_per_unit - points.to(coords.dtype))
    x, y, z = torch.stack([1 - far, far], -1).unbind(-2)
    return (x[..., :, None, None] * y[..., None, :, None] * z[..., None, None, :]).flatten(-3)


def coords_to_trilinear(coords: Tensor, points: Tensor, level: int) -> Tensor:
    """The deprecated name of `coords_to_trilinear_coeffs`, with the same arguments."""
    warnings.warn("coords_to_trilinear is deprecated; use coords_to_trilinear_coeffs", DeprecationWarning, stacklevel=2)
    return coords_to_trilinear_coeffs(coords, points, level)
