"""Quantization and batching for data loaders, and initialisation for kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .minkowski.collate import SparseCollation, batch_sparse_collate, batched_coordinates, sparse_collate
from .minkowski.left_out import explain_missing
from .minkowski.quantize import fnv_hash_vec, ravel_hash_vec, sparse_quantize, unique_coordinate_map

__all__ = [
    "SparseCollation",
    "batch_sparse_collate",
    "batched_coordinates",
    "fnv_hash_vec",
    "kaiming_normal_",
    "ravel_hash_vec",
    "sparse_collate",
    "sparse_quantize",
    "unique_coordinate_map",
]

# Version 0.1 stored it under this module's name, and torch.load with weights_only=True goes by the name alone.
torch.serialization.add_safe_globals([(SparseCollation, f"{__name__}.SparseCollation")])

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)


def kaiming_normal_(tensor: Tensor, a: float = 0, mode: Any = "fan_in", nonlinearity: Any = "leaky_relu") -> Tensor:
    """`torch.nn.init.kaiming_normal_`, except that a kernel ``[K, in, out]`` has fans ``K * in`` and ``K * out``."""
    if tensor.dim() != 3:
        return torch.nn.init.kaiming_normal_(tensor, a, mode, nonlinearity)
    fans = {"fan_in": tensor.shape[0] * tensor.shape[1], "fan_out": tensor.shape[0] * tensor.shape[2]}
    if mode.lower() not in fans:
        raise ValueError(f"mode is {mode!r}, expected 'fan_in' or 'fan_out'")
    gain = torch.nn.init.calculate_gain(nonlinearity, a)
    return torch.nn.init.normal_(tensor, 0, gain / max(fans[mode.lower()], 1) ** 0.5)
