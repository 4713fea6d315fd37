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
    """The octrees, lengths and leaf features ``[kept, C]`` of grids ``[B, C, X, Y, Z]``.

    A cell is kept where bool `masks` ``[B, X, Y, Z]`` is set, or by default where any channel is not zero.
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
    """One level's features ``[nodes, C]`` as grids ``[B, C, 2^level, 2^level, 2^level]``, zero off the nodes.

    A negative level counts back from the last, which is -1.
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
