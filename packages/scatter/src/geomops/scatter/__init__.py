"""Voxel pooling, voxelization and index reductions for PyTorch, on CPU and CUDA."""

from . import _gradients  # noqa: F401 (attaches the gradients to the ops)
from ._csr import segment_add_csr, segment_csr, segment_max_csr, segment_mean_csr, segment_min_csr, segment_sum_csr
from ._dynamic_scatter import DynamicScatter, DynamicScatter3D, dynamic_scatter, dynamic_scatter_3d
from ._groups import Groups
from ._index import (
    scatter,
    scatter_add,
    scatter_max,
    scatter_mean,
    scatter_min,
    scatter_mul,
    scatter_softmax,
    scatter_sum,
)
from ._voxelization import Voxelization, VoxelizationByGridShape, voxelization

__version__ = "0.1.1"

__all__ = [
    "DynamicScatter",
    "DynamicScatter3D",
    "Groups",
    "Voxelization",
    "VoxelizationByGridShape",
    "dynamic_scatter",
    "dynamic_scatter_3d",
    "scatter",
    "scatter_add",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_sum",
    "segment_add_csr",
    "segment_csr",
    "segment_max_csr",
    "segment_mean_csr",
    "segment_min_csr",
    "segment_sum_csr",
    "voxelization",
]

# Pickles name a class by its module, and only this one is public.
for _class in (DynamicScatter, Groups, Voxelization, VoxelizationByGridShape):
    _class.__module__ = __name__
