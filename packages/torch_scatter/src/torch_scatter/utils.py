"""How an index is expanded."""

from geomops.scatter import broadcast

__all__ = ["broadcast"]
