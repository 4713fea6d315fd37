"""The logarithm of each group's sum of exponentials."""

from geomops.scatter import scatter_logsumexp

__all__ = ["scatter_logsumexp"]
