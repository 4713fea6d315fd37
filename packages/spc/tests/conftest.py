import itertools

import pytest
import torch

from geomops import spc


@pytest.fixture(scope="session")
def shell():
    """Makes int16 cells near a sphere, with repeats: most have neighbours, and most of the grid is empty."""

    def make(level, count, radius=0.8):
        directions = torch.nn.functional.normalize(torch.randn(count, 3), dim=1)
        return spc.quantize_points(directions * radius, level)

    return make


@pytest.fixture(scope="session")
def spc_of():
    """Makes an Spc with an item for each tensor of cells."""

    def make(clouds, level, device):
        return spc.Spc.from_list([spc.unbatched_points_to_octree(cells.to(device), level) for cells in clouds])

    return make


@pytest.fixture(scope="session")
def cube():
    """Makes the kernel vectors of a dense kernel with `size` taps an axis, `before` of them negative."""

    def make(size, before, device="cpu"):
        vectors = list(itertools.product(range(-before, size - before), repeat=3))
        return torch.tensor(vectors, dtype=torch.int16, device=device)

    return make


@pytest.fixture(scope="session")
def strided():
    """Copies a tensor into one that has no unit stride and does not start its storage."""

    def make(tensor):
        wide = tensor.new_zeros((*tensor.shape, 3))
        wide[..., 1] = tensor.detach()
        return wide[..., 1]

    return make
