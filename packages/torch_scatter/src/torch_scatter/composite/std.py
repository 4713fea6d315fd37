"""The standard deviation of each group."""

from geomops.scatter import scatter_std

__all__ = ["scatter_std"]
