"""Small tensors and layers of spconv's API."""

import pytest
import torch

import geomops.sparsetensor.spconv as sp


@pytest.fixture
def make(device):
    """Makes a tensor on random, distinct cells, whose features are a leaf that needs a gradient."""

    def make(shape=(6, 7), rows=40, channels=3, batch=2, dtype=torch.float64):
        indices = torch.ones(batch, *shape).nonzero().int()
        features = torch.randn(rows, channels).to(device, dtype).requires_grad_()
        return sp.SparseConvTensor(features, indices[torch.randperm(len(indices))[:rows]].to(device), shape, batch)

    return make


@pytest.fixture
def on_cells(device):
    """Makes a tensor on the given cells, by default with two random channels."""

    def make(cells, shape, values=None, batch=1):
        features = torch.randn(len(cells), 2) if values is None else torch.tensor(values)
        indices = torch.tensor(cells, dtype=torch.int32, device=device).view(-1, 1 + len(shape))
        return sp.SparseConvTensor(features.to(device, torch.float64).requires_grad_(), indices, shape, batch)

    return make
