"""Hard voxelization. ``csrc/grids.h`` says what the op computes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.native import native
from .._runtime.ops import op, unknown_size


@op(
    "fill_voxels(Tensor points, float[] voxel_size, float[] coors_range, int max_points, int max_voxels,"
    " bool with_means, bool with_ids, bool serial) -> (Tensor, Tensor, Tensor, Tensor?)",
    native.fill_voxels,
)
def fill_voxels(
    points: Tensor, voxel_size: Sequence[float], coors_range: object, max_points: int, *options: object
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    count, (_, _, with_ids, _) = unknown_size(), options
    return (
        points.new_empty(count, max_points, points.shape[1]),
        points.new_empty(count, len(voxel_size), dtype=torch.int32),
        points.new_empty(count, dtype=torch.int32),
        points.new_empty(points.shape[0], dtype=torch.int64) if with_ids else None,
    )
