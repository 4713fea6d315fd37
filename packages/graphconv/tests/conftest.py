"""Inputs and comparisons for the tests of geomops.graphconv."""

import os

import pytest
import torch

from geomops.graphconv import Adjacency, GraphConv, gather_scatter, reference

# Older versions of torch refuse a matrix product in deterministic mode without this.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-5, torch.float64: 1e-12}


def _inside(tensor, before, after):
    """The same values as a slice of wider rows, between values that would spoil any result."""
    wider = tensor.new_full([*tensor.shape[:-1], before + tensor.shape[-1] + after], 9999)
    return wider[..., before : before + tensor.shape[-1]].copy_(tensor)


LAYOUTS = {
    "transposed": lambda tensor: tensor.t().contiguous().t(),
    "padded_rows": lambda tensor: _inside(tensor, 0, 8),
    "odd_row_stride": lambda tensor: _inside(tensor, 0, 1),
    "misaligned_rows": lambda tensor: _inside(tensor, 1, 7),
    "misaligned_storage": lambda tensor: _inside(tensor.flatten(), 1, 0).view(tensor.shape),
    "every_other_column": lambda tensor: _inside(tensor[..., None], 0, 1)[..., 0],
    "one_row_expanded": lambda tensor: tensor[:1].expand_as(tensor),
    "one_column_expanded": lambda tensor: tensor[..., :1].expand_as(tensor),
    "one_value_expanded": lambda tensor: tensor.flatten()[0].expand_as(tensor),
}


@pytest.fixture(params=LAYOUTS)
def layout(request):
    """Lays a tensor out in memory in one way. The expanded layouts repeat some of its values."""
    return LAYOUTS[request.param]


@pytest.fixture(params=[False, True], ids=["undirected", "directed"])
def directed(request):
    return request.param


@pytest.fixture(params=["edges", "edges-deterministic", "adjacency"])
def graph(request):
    """Makes an ``edges`` argument in each of the ways that take a path of their own.

    Outside deterministic mode a small sum over raw edges adds atomically on CUDA, and inside it sorts.
    """
    if request.param == "adjacency":
        return Adjacency
    if request.param == "edges-deterministic":
        request.getfixturevalue("deterministic")
    return lambda edges, num_verts, directed=False: edges


@pytest.fixture
def values(device):
    """Makes inputs whose sums float32 holds exactly in any order, so that one lost edge of a hub shows."""
    return lambda *shape, dtype=torch.float32: (torch.randint(-16, 17, shape, device=device) / 4).to(dtype)


def _assert_rounds_to(actual, expected, dtype, exact):
    assert (actual.dtype, actual.device) == (dtype, expected.device)
    if torch.equal(actual, expected.to(dtype)):
        return
    info = torch.finfo(dtype)
    slack = info.eps * info.tiny if exact else TOLERANCES[dtype] * max(1, expected.abs().max().item())
    torch.testing.assert_close(actual.double(), expected, rtol=info.eps, atol=slack)


@pytest.fixture
def agree(graph, values):
    """Checks ``gather_scatter`` and its gradients against the reference in float64.

    Each entry may be off by one rounding. A mean's gradients sum quotients, so theirs is relative to the largest.
    """

    def check(input, edges, directed, reduce="sum", weights=None, grad_layout=None):
        leaves = [each.detach().requires_grad_() for each in (input, weights) if each is not None]
        wide = [each.detach().double().requires_grad_() for each in leaves]
        ours, theirs = ({"reduce": reduce, "weights": None if weights is None else each[1]} for each in (leaves, wide))
        actual = gather_scatter(leaves[0], graph(edges, len(input), directed), directed, **ours)
        expected = reference.gather_scatter(wide[0], edges, directed, **theirs)
        _assert_rounds_to(actual.detach(), expected.detach(), input.dtype, exact=True)

        grad = values(*input.shape, dtype=input.dtype)
        grad = grad_layout(grad) if grad_layout else grad
        gradients = torch.autograd.grad(actual, leaves, grad), torch.autograd.grad(expected, wide, grad.double())
        for pair in zip(*gradients, strict=True):
            _assert_rounds_to(*pair, input.dtype, exact=reduce == "sum")

    return check


class _Sum(torch.nn.Module):
    def __init__(self, directed, reduce="sum", weighted=False):
        super().__init__()
        self.directed, self.reduce, self.weighted = directed, reduce, weighted

    def forward(self, input, edges):
        weights = None
        if self.weighted:
            # They depend on the input, so that its gradient includes theirs.
            count = edges.num_edges if isinstance(edges, Adjacency) else edges.shape[0]
            weights = torch.arange(count, device=input.device).to(input.dtype).cos() * input[0, 0]
        return gather_scatter(input, edges, self.directed, reduce=self.reduce, weights=weights)


def _layer():
    layer = GraphConv(4, 4).double()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return layer


CALLS = {
    "undirected": lambda: _Sum(False),
    "directed": lambda: _Sum(True),
    "mean": lambda: _Sum(True, "mean"),
    "weighted": lambda: _Sum(True, weighted=True),
    "weighted_mean": lambda: _Sum(False, "mean", weighted=True),
    "layer": _layer,
}


@pytest.fixture(params=CALLS)
def call(request):
    """A differentiable module of ``[V, 4]`` features and edges, with a ``directed`` attribute."""
    return CALLS[request.param]()


@pytest.fixture(scope="session")
def example():
    """Makes arguments for a ``call``: in float64, so that the order of atomic additions does not show."""

    def make(device, verts=20, edges=50, dtype=torch.float64):
        return torch.randn(verts, 4, dtype=dtype, device=device), torch.randint(verts, [edges, 2], device=device)

    return make
