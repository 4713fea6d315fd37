"""The registered ops: their schemas and the shapes of their results. Their gradients are in ``_gradients``.

The headers in ``csrc`` say what each computes. ``groups`` is a raw index or a layout, and
``size``, the number of groups, may be None for a layout.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ._runtime.native import native
from ._runtime.ops import op, unknown_size


def _with_rows(like: Tensor, rows: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty((rows, *like.shape[1:]), dtype=dtype)


def _layout_length(rows: int, groups: int) -> int:
    return 2 * rows + groups + 1


def _layout(like: Tensor, rows: int, groups: int) -> Tensor:
    return like.new_empty(_layout_length(rows, groups), dtype=torch.int32)


def _size(src: Tensor, groups: Tensor, size: int | None) -> int:
    return groups.shape[0] - _layout_length(src.shape[0], 0) if size is None else size


def _group_rows(coors: Tensor) -> tuple[Tensor, Tensor]:
    keys, layout = native.group_rows(coors)
    return keys, layout.resize_(_layout_length(coors.shape[0], keys.shape[0]))


@op("group_rows(Tensor coors) -> (Tensor, Tensor)", _group_rows)
def group_rows(coors: Tensor) -> tuple[Tensor, Tensor]:
    groups = unknown_size()
    return coors.new_empty((groups, coors.shape[1])), _layout(coors, coors.shape[0], groups)


@op("group_index(Tensor index, SymInt size) -> Tensor", native.group_index)
def group_index(index: Tensor, size: int) -> Tensor:
    return _layout(index, index.shape[0], size)


@op("group_csr(Tensor indptr, SymInt rows) -> Tensor", native.group_csr)
def group_csr(indptr: Tensor, rows: int) -> Tensor:
    batch, offsets = indptr.shape
    return _layout(indptr, batch * rows, batch * (offsets - 1))


@op("flatten_index(Tensor index, SymInt size) -> Tensor", native.flatten_index)
def flatten_index(index: Tensor, size: int) -> Tensor:
    return index.new_empty(index.numel())


@op("group_sum(Tensor src, Tensor groups, Tensor? initial, SymInt? size, bool mean) -> Tensor", native.sum)
def group_sum(src: Tensor, groups: Tensor, initial: Tensor | None, size: int | None, mean: bool) -> Tensor:
    return _with_rows(src, _size(src, groups, size))


@op("gather(Tensor values, Tensor groups, SymInt rows, bool mean) -> Tensor", native.gather)
def gather(values: Tensor, groups: Tensor, rows: int, mean: bool) -> Tensor:
    return _with_rows(values, rows)


@op(
    "extremum(Tensor src, Tensor groups, SymInt? size, bool largest, bool nan_is_absent, bool wide)"
    " -> (Tensor, Tensor)",
    native.extremum,
)
def extremum(
    src: Tensor, groups: Tensor, size: int | None, largest: bool, nan_is_absent: bool, wide: bool
) -> tuple[Tensor, Tensor]:
    size = _size(src, groups, size)
    return _with_rows(src, size), _with_rows(src, size, torch.int64 if wide else torch.int32)


@op(
    "extremum_values(Tensor src, Tensor groups, SymInt? size, bool largest, bool nan_is_absent) -> Tensor",
    native.extremum_values,
)
def extremum_values(src: Tensor, groups: Tensor, size: int | None, largest: bool, nan_is_absent: bool) -> Tensor:
    return _with_rows(src, _size(src, groups, size))


@op("route(Tensor values, Tensor groups, Tensor winners, SymInt rows) -> Tensor", native.route)
def route(values: Tensor, groups: Tensor, winners: Tensor, rows: int) -> Tensor:
    return _with_rows(values, rows)


@op("product(Tensor src, Tensor groups, SymInt size) -> Tensor", native.product)
def product(src: Tensor, groups: Tensor, size: int) -> Tensor:
    return _with_rows(src, size)


@op("softmax(Tensor src, Tensor groups, SymInt size) -> Tensor", native.softmax)
def softmax(src: Tensor, groups: Tensor, size: int) -> Tensor:
    return src.new_empty(src.shape)


@op("softmax_gradient(Tensor grad, Tensor result, Tensor groups, SymInt size) -> Tensor", native.softmax_gradient)
def softmax_gradient(grad: Tensor, result: Tensor, groups: Tensor, size: int) -> Tensor:
    return result.new_empty(result.shape)


@op("log_softmax(Tensor src, Tensor groups, SymInt size, float eps) -> Tensor", native.log_softmax)
def log_softmax(src: Tensor, groups: Tensor, size: int, eps: float) -> Tensor:
    return src.new_empty(src.shape)


@op("log_sum_exp(Tensor src, Tensor groups, SymInt size, float eps) -> Tensor", native.log_sum_exp)
def log_sum_exp(src: Tensor, groups: Tensor, size: int, eps: float) -> Tensor:
    return _with_rows(src, size)


@op(
    "log_sum_exp_gradient(Tensor grad, Tensor src, Tensor groups, Tensor? base, float eps, bool nan_is_absent)"
    " -> Tensor",
    native.log_sum_exp_gradient,
)
def log_sum_exp_gradient(grad: Tensor, src: Tensor, *_: object) -> Tensor:
    return src.new_empty(src.shape)


@op("squared_distances(Tensor src, Tensor groups, SymInt size) -> Tensor", native.squared_distances)
def squared_distances(src: Tensor, groups: Tensor, size: int) -> Tensor:
    return _with_rows(src, size, torch.promote_types(src.dtype, torch.float32))


@op("centre(Tensor src, Tensor groups, Tensor scale) -> Tensor", native.centre)
def centre(src: Tensor, groups: Tensor, scale: Tensor) -> Tensor:
    return src.new_empty(src.shape)


@op("find_cells(Tensor points, float[] voxel_size, float[] coors_range) -> Tensor", native.find_cells)
def find_cells(points: Tensor, voxel_size: list[float], coors_range: list[float]) -> Tensor:
    return points.new_empty((points.shape[0], 3), dtype=torch.int32)


@op(
    "fill_voxels(Tensor points, float[] voxel_size, float[] coors_range, int max_points, int max_voxels)"
    " -> (Tensor, Tensor, Tensor)",
    native.fill_voxels,
)
def fill_voxels(
    points: Tensor, voxel_size: list[float], coors_range: list[float], max_points: int, max_voxels: int
) -> tuple[Tensor, Tensor, Tensor]:
    count = unknown_size()
    return (
        points.new_empty((count, max_points, points.shape[1])),
        points.new_empty((count, 3), dtype=torch.int32),
        points.new_empty(count, dtype=torch.int32),
    )


# Channels never mix.
group_sum.batch_along(1, "src", "initial")
gather.batch_along(1, "values")
route.batch_along(1, "values", "winners")
softmax_gradient.batch_along(1, "grad", "result")
log_sum_exp_gradient.batch_along(1, "grad", "src", "base")
centre.batch_along(1, "src", "scale")
for _reduction in (extremum, extremum_values, product, softmax, log_softmax, log_sum_exp, squared_distances):
    _reduction.batch_along(1, "src")
