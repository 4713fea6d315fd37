"""Mesh and graph convolution for PyTorch, on CPU and CUDA."""

from . import _C, _gradients  # noqa: F401 (_gradients attaches the gradients to the ops)
from ._adjacency import Adjacency
from ._gather_scatter import gather_scatter, gather_scatter_python
from ._layer import GraphConv

__version__ = "0.1.0"

__all__ = ["_C", "Adjacency", "GraphConv", "gather_scatter", "gather_scatter_python"]

# Pickles name a class by its module, and only this one is public.
for _class in (Adjacency, GraphConv):
    _class.__module__ = __name__
