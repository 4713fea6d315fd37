"""Voxel pooling, voxelization and index reductions for PyTorch, on CPU and CUDA."""

from . import _gradients  # noqa: F401 (attaches the gradients to the ops)
from ._call import broadcast
from ._coo import (
    gather_coo,
    segment_add_coo,
    segment_coo,
    segment_max_coo,
    segment_mean_coo,
    segment_min_coo,
    segment_sum_coo,
)
from ._csr import (
    gather_csr,
    segment_add_csr,
    segment_csr,
    segment_max_csr,
    segment_mean_csr,
    segment_min_csr,
    segment_sum_csr,
)
from ._dynamic_scatter import dynamic_scatter, dynamic_scatter_3d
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
from ._runtime.storage import keep_stored_names as _keep_stored_names
from ._statistics import scatter_log_softmax, scatter_logsumexp, scatter_std
from ._voxelization import voxelization
from .groups import Groups
from .layers import DynamicScatter, DynamicScatter3D, Voxelization, VoxelizationByGridShape

__version__ = "0.2.0"

__all__ = [
    "DynamicScatter",
    "DynamicScatter3D",
    "Groups",
    "Voxelization",
    "VoxelizationByGridShape",
    "broadcast",
    "dynamic_scatter",
    "dynamic_scatter_3d",
    "gather_coo",
    "gather_csr",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
    "voxelization",
]

_keep_stored_names(globals(), plain=[Groups])
