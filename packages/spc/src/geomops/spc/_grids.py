"""From dense grids to octrees, and back."""

from __future__ import annotations

import torch
from torch import Tensor

from ._checks import (
    MAX_LEVEL,
    all_starts,
    as_cells,
    read_pyramids,
    require_hierarchy,
    require_known_keywords,
    require_rows,
)
from ._octrees import concatenate, unbatched_points_to_octree
from ._points import points_to_morton
from ._runtime.checks import plain_integer, require_dtype, require_same_device, require_tensor
from ._runtime.native import native
from ._runtime.ops import op
from ._runtime.watchers import host_values


@op("grid_places(Tensor point_hierarchies, SymInt[] starts, int depth, int level) -> Tensor", native.grid_places)
def _grid_places(point_hierarchies: Tensor, starts: list[int], depth: int, level: int) -> Tensor:
    rows = sum(starts[level + 1 :: depth + 2]) - sum(starts[level :: depth + 2])
    return point_hierarchies.new_empty((2, rows), dtype=torch.int64)


def feature_grids_to_spc(feature_grids: Tensor, masks: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Turns dense grids into octrees and the features of their leaves.

    Args:
        feature_grids: ``[B, C, X, Y, Z]``.
        masks: bool ``[B, X, Y, Z]``, the cells to keep. By default, those in which any channel is not zero.

    Returns:
        The octrees, uint8 ``[bytes]``, their lengths, int32 ``[B]``, and the features ``[kept, C]``.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> grids = torch.zeros(1, 1, 2, 2, 2)
        >>> grids[0, 0, 0, 1, 1] = 5
        >>> [each.tolist() for each in spc.feature_grids_to_spc(grids)]
        [[8], [1], [[5.0]]]
    """
    require_tensor(feature_grids, "feature_grids")
    shape = list(map(int, feature_grids.shape))
    if len(shape) != 5 or max(shape[2:]) > 2**MAX_LEVEL:
        raise ValueError(f"feature_grids has shape {shape}, expected [B, C, X, Y, Z] with sides up to {2**MAX_LEVEL}")
    if masks is None:
        masks = (feature_grids != 0).any(1)
    require_dtype(masks, "masks", (torch.bool,))
    require_same_device(masks, "masks", feature_grids, "feature_grids")
    if list(masks.shape) != shape[:1] + shape[2:]:
        raise ValueError(f"masks has shape {list(masks.shape)}, expected {shape[:1] + shape[2:]}")

    level = (max(2, *shape[2:]) - 1).bit_length()
    counts = host_values(masks.sum((1, 2, 3)), "masks")
    kept = masks.nonzero()
    kept = kept[(kept[:, 0] << 3 * level | points_to_morton(kept[:, 1:])).argsort()]
    items = kept[:, 1:].split(counts) if shape[0] else ()
    octrees = [unbatched_points_to_octree(cells, level, sorted=True) for cells in items]
    return *concatenate(octrees, masks.device), feature_grids.movedim(1, -1)[kept.unbind(1)]


def to_dense(point_hierarchies: Tensor, pyramids: Tensor, input: Tensor, level: int = -1, **kwargs: object) -> Tensor:
    """Writes the features of one level into dense grids, which are zero where there is no node.

    Args:
        point_hierarchies: int16 ``[nodes, 3]``, the cell of each node of a batch.
        pyramids: int32 ``[B, 2, L + 2]``, on the CPU.
        input: ``[N, C]``, a row for each node of `level`.
        level: the level. A negative one counts back from the last, which is -1.
        **kwargs: the other entries of `Spc.to_dict`, which are ignored.

    Returns:
        ``[B, C, 2**level, 2**level, 2**level]``.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> tree = spc.Spc.make_dense(level=1, device="cpu")
        >>> spc.to_dense(**tree.to_dict(), input=torch.ones(8, 5)).shape
        torch.Size([1, 5, 2, 2, 2])
    """
    require_known_keywords("to_dense", kwargs)
    items, depth = read_pyramids(pyramids), int(pyramids.shape[2]) - 2
    require_hierarchy(point_hierarchies, sum([item.num_nodes for item in items]), "point_hierarchies")
    level = plain_integer(level, "level")
    if not -depth - 1 <= level <= depth:
        raise ValueError(f"level is {level}, expected {-depth - 1} to {depth}")
    level = level % (depth + 1)
    require_rows(input, "input", sum([item.sizes[level] for item in items]), level)
    require_same_device(input, "input", point_hierarchies, "point_hierarchies")

    item_of, place_of = _grid_places(as_cells(point_hierarchies), all_starts(items), depth, level).unsqueeze(2)
    channels = torch.arange(input.shape[1], device=input.device)
    grids = input.new_zeros((len(items), input.shape[1], 8**level))
    return grids.index_put_((item_of, channels, place_of), input).unflatten(2, [2**level] * 3)
