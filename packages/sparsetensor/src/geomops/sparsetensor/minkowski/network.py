"""Base classes for layers and networks."""

from torch import nn


class MinkowskiModuleBase(nn.Module):
    """An empty `nn.Module`."""


class MinkowskiNetwork(nn.Module):
    """A base class for networks.

    Args:
        D: the number of spatial axes, which is kept as an attribute.
    """

    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D
