"""Base classes for layers and networks."""

from torch import nn


class MinkowskiModuleBase(nn.Module):
    """An empty `nn.Module`."""


class MinkowskiNetwork(nn.Module):
    """An `nn.Module` that stores `D`, the number of spatial axes."""

    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D
