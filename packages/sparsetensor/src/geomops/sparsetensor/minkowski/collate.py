"""From a list of samples to one batch."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.cells import floor_to_int32
from .errors import AssertedTypeError, AssertedValueError
from .quantize import Array, as_matrix, as_tensor

Device = torch.device | str | int | None

_logger = logging.getLogger(__package__)


def _require_samples(samples: Any, name: str) -> None:
    if not isinstance(samples, Sequence):
        raise AssertedTypeError(f"{name} is a {type(samples).__name__}, expected a list with an entry for each sample")
    if not samples:
        raise AssertedValueError(f"{name} is empty, expected at least one sample")


def _joined(arrays: Sequence[Any], name: str) -> Tensor:
    tensors = [torch.atleast_1d(as_tensor(each, f"an entry of {name}")) for each in arrays]
    shapes = sorted({tuple(map(int, each.shape[1:])) for each in tensors})
    if len(shapes) > 1:
        raise AssertedValueError(f"the rows of {name} have shapes {shapes}, expected one shape")
    return torch.cat(tensors)


def batched_coordinates(coords: Sequence[Array], dtype: torch.dtype = torch.int32, device: Device = None) -> Tensor:
    """Stacks the coordinates of several samples as ``[sum of Ni, 1 + D]``, with each one's place in the list in front.

    Args:
        coords: a list of ``[Ni, D]`` tensors or NumPy arrays.
        dtype: ``torch.int32``, which floors them, or ``torch.float32``, which keeps their fractions for a field.
        device: the result's device. By default, the CPU.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> ME.utils.batched_coordinates([torch.tensor([[1.5, 2.0]]), torch.tensor([[-0.5, 3.0]])]).tolist()
        [[0, 1, 2], [1, -1, 3]]
    """
    _require_samples(coords, "coords")
    if dtype not in (torch.int32, torch.float32):
        raise AssertedValueError(f"dtype is {dtype}, expected torch.int32 or torch.float32")
    samples = []
    for number, each in enumerate(coords):
        points = as_matrix(each, f"coords[{number}]")
        points = floor_to_int32(points, f"coords[{number}]") if dtype == torch.int32 else points.to(dtype)
        points = points.to("cpu" if device is None else device)
        samples.append(torch.cat([points.new_full((points.shape[0], 1), number), points], 1))
    return _joined(samples, "coords")


def sparse_collate(
    coords: Sequence[Array],
    feats: Sequence[Array],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Device = None,
) -> tuple[Any, ...]:
    """Joins several samples into a batch.

    Args:
        coords: a list of ``[Ni, D]`` tensors or NumPy arrays.
        feats: a list of ``[Ni, C]`` tensors or NumPy arrays.
        labels: a list with an entry for each sample.
        dtype: that of the coordinates, as in `batched_coordinates`.
        device: that of the coordinates. By default, the first sample's.

    Returns:
        The coordinates ``[sum of Ni, 1 + D]``, the features ``[sum of Ni, C]`` and, if given, the labels. Features and
        labels are joined as tensors, neither cast nor moved. Labels that are not arrays stay a list.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coords, feats = [torch.zeros(2, 3), torch.zeros(1, 3)], [torch.ones(2, 8), torch.ones(1, 8)]
        >>> coordinates, features = ME.utils.sparse_collate(coords, feats)
        >>> coordinates[:, 0].tolist(), features.shape
        ([0, 0, 1], torch.Size([3, 8]))
    """
    _require_samples(coords, "coords")
    _require_samples(feats, "feats")
    if device is None and isinstance(coords[0], Tensor):
        device = coords[0].device
    batch = batched_coordinates(coords, dtype, device), _joined(feats, "feats")
    points, rows = [len(each) for each in coords], [len(each) for each in feats]
    if points != rows:
        raise AssertedValueError(
            f"the samples have {rows} rows of features, expected one for each of their {points} points"
        )
    if labels is None:
        return batch
    if len(labels) != len(coords):
        raise AssertedValueError(f"labels has {len(labels)} entries, expected one for each of {len(coords)} samples")
    return *batch, _joined(labels, "labels") if isinstance(labels[0], Tensor | np.ndarray) else list(labels)


def batch_sparse_collate(
    data: Sequence[Sequence[Any]], dtype: torch.dtype = torch.int32, device: Device = None
) -> tuple[Any, ...]:
    """`sparse_collate` as a `DataLoader`'s ``collate_fn``.

    Args:
        data: a list of ``(coords, feats)`` or of ``(coords, feats, labels)``, with ``[Ni, D]`` and ``[Ni, C]`` arrays.
        dtype: that of the coordinates, as in `batched_coordinates`.
        device: that of the coordinates. By default, the first sample's.
    """
    _require_samples(data, "data")
    lengths = sorted({len(sample) for sample in data})
    if lengths not in ([2], [3]):
        raise AssertedValueError(f"the samples have {lengths} entries, expected all pairs or all triples")
    coords, feats, *labels = zip(*data, strict=True)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """`batch_sparse_collate` with a limit on the rows of the ``[N, 1 + D]`` coordinates that it returns.

    Args:
        limit_numpoints: if positive, the first sample that would exceed it is dropped with all later ones, and a
            warning is logged.
        dtype: that of the coordinates, as in `batched_coordinates`.
        device: that of the coordinates. By default, the first sample's.
    """

    def __init__(self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Device = None) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        _require_samples(list_data, "list_data")
        totals = np.cumsum([len(sample[0]) for sample in list_data])
        kept = int((totals <= self.limit_numpoints).sum()) if self.limit_numpoints > 0 else len(totals)
        if kept < len(totals):
            message = "a batch of %d points exceeds the limit of %d: keeping the first %d of its %d samples"
            _logger.warning(message, totals[-1], self.limit_numpoints, kept, len(totals))
        batch = batch_sparse_collate(list_data[: max(kept, 1)], self.dtype, self.device)
        return batch if kept else tuple(each[:0] for each in batch)
