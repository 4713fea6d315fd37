"""The names that programs import from ``spconv.core`` and ``spconv.pytorch.core``."""

from .constants import ConvAlgo
from .tensor import SparseConvTensor

__all__ = ["ConvAlgo", "SparseConvTensor"]
