"""Quantization and batching for data loaders, and initialisation for kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .minkowski.collate import SparseCollation, batch_sparse_collate, batched_coordinates, sparse_collate
from .minkowski.init import kaiming_normal_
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

__path__: list[str] = []  # MinkowskiEngine's is a package, and `minkowski.paths` adds its modules

# Version 0.1 stored it under this module's name, and torch.load with weights_only=True goes by the name alone.
torch.serialization.add_safe_globals([(SparseCollation, f"{__name__}.SparseCollation")])

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
