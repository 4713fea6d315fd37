"""From a list of samples to one batch."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.cells import floor_to_int32
from .quantize import Array, as_matrix, as_tensor

Device = torch.device | str | int | None

_logger = logging.getLogger(__package__)


def _require_samples(samples: Any, name: str) -> None:
    if not isinstance(samples, Sequence):
        raise TypeError(f"{name} is a {type(samples).__name__}, expected a list with an entry for each sample")
    if not samples:
        raise ValueError(f"{name} is empty, expected at least one sample")


def _joined(arrays: Sequence[Any], name: str) -> Tensor:
    tensors = [torch.atleast_1d(as_tensor(each, f"an entry of {name}")) for each in arrays]
    shapes = sorted({tuple(map(int, each.shape[1:])) for each in tensors})
    if len(shapes) > 1:
        raise ValueError(f"the rows of {name} have shapes {shapes}, expected one shape")
    return torch.cat(tensors)


def batched_coordinates(coords: Sequence[Array], dtype: torch.dtype = torch.int32, device: Device = None) -> Tensor:
    """Stacks ``[Ni, D]`` coordinates, with each one's place in the list in front. int32 floors them, and float32
    keeps their fractions. The default device is the CPU."""
    _require_samples(coords, "coords")
    if dtype not in (torch.int32, torch.float32):
        raise ValueError(f"dtype is {dtype}, expected torch.int32 or torch.float32")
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
    """`batched_coordinates`, by default on the first sample's device, and the features and labels joined as they
    are. Labels that are not arrays stay a list."""
    _require_samples(coords, "coords")
    _require_samples(feats, "feats")
    if device is None and isinstance(coords[0], Tensor):
        device = coords[0].device
    batch = batched_coordinates(coords, dtype, device), _joined(feats, "feats")
    points, rows = [len(each) for each in coords], [len(each) for each in feats]
    if points != rows:
        raise ValueError(f"the samples have {rows} rows of features, expected one for each of their {points} points")
    if labels is None:
        return batch
    if len(labels) != len(coords):
        raise ValueError(f"labels has {len(labels)} entries, expected one for each of {len(coords)} samples")
    return *batch, _joined(labels, "labels") if isinstance(labels[0], Tensor | np.ndarray) else list(labels)


def batch_sparse_collate(
    data: Sequence[Sequence[Any]], dtype: torch.dtype = torch.int32, device: Device = None
) -> tuple[Any, ...]:
    """`sparse_collate` for a list of ``(coords, feats)`` or ``(coords, feats, labels)``, as a loader gives it."""
    _require_samples(data, "data")
    lengths = sorted({len(sample) for sample in data})
    if lengths not in ([2], [3]):
        raise ValueError(f"the samples have {lengths} entries, expected all pairs or all triples")
    coords, feats, *labels = zip(*data, strict=True)
    return sparse_collate(coords, feats, labels[0] if labels else None, dtype, device)


class SparseCollation:
    """`batch_sparse_collate` with a limit. If `limit_numpoints` is positive, the first sample that would exceed it is
    dropped with all later ones, and a warning is logged."""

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
