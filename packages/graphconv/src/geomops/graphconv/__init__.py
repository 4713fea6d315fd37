"""Mesh and graph convolution for PyTorch, on CPU and CUDA."""

from . import _C, _gradients  # noqa: F401 (_gradients attaches the gradients to the ops)
from ._gather_scatter import gather_scatter, gather_scatter_python
from ._runtime.storage import keep_stored_names as _keep_stored_names
from .adjacency import Adjacency
from .layers import GraphConv

__version__ = "0.2.0"

__all__ = ["_C", "Adjacency", "GraphConv", "gather_scatter", "gather_scatter_python"]

_keep_stored_names(globals(), plain=[Adjacency])
