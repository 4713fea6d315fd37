"""A softmax within each group, and its logarithm."""

from geomops.scatter import scatter_log_softmax, scatter_softmax

__all__ = ["scatter_log_softmax", "scatter_softmax"]
