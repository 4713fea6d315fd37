"""PyTorch Geometric takes up any torch_scatter that imports. With this one it gives what it gives without."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad

if not hasattr(torch.jit, "script"):
    pytest.skip("PyTorch Geometric needs TorchScript", allow_module_level=True)
pyg = pytest.importorskip("torch_geometric")

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore:.*can be accelerated")

NODES = 12


@contextlib.contextmanager
def without_us():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyg.typing, "WITH_TORCH_SCATTER", False)
        yield


@pytest.fixture
def same_without_us(with_gradient):
    def check(call, input, plain=None):
        with without_us():
            expected = with_gradient(plain or call, input)
        torch.testing.assert_close(with_gradient(call, input), expected)

    return check


@pytest.fixture
def features(device):
    return torch.randn(NODES, 4, dtype=torch.float64, device=device)


@pytest.fixture
def edges(device):
    """The last node receives nothing."""
    return pyg.utils.coalesce(torch.randint(NODES - 1, [2, 40], device=device), sort_by_row=False)


@pytest.fixture
def offsets(device):
    return torch.tensor([0, 5, 5, 6, NODES], device=device)


def test_it_finds_us_and_runs_our_kernels(features, offsets):
    assert pyg.typing.WITH_TORCH_SCATTER
    with torch.autograd.profiler.profile() as profile:
        pyg.utils.segment(features, offsets, "max")
    assert "geomops_scatter::extremum_values" in {event.name for event in profile.function_events}


@pytest.mark.parametrize("reduce", ["sum", "mean", "mul", "min", "max"])
@pytest.mark.parametrize("kind", ["Tensor", "Index"])
def test_scatter(reduce, kind, features, same_without_us):
    index = torch.randint(5, [NODES], device=features.device)
    given = pyg.Index(index) if kind == "Index" else index
    same_without_us(
        lambda x: pyg.utils.scatter(x, given, 0, 6, reduce),
        features,
        lambda x: pyg.utils.scatter(x, index, 0, 6, reduce),
    )


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_segment(reduce, dtype, features, offsets, same_without_us):
    same_without_us(lambda x: pyg.utils.segment(x, offsets.to(dtype), reduce), features)


def test_softmax_by_offsets_along_any_axis(features, offsets, same_without_us):
    index = torch.repeat_interleave(offsets.diff())
    same_without_us(lambda x: pyg.utils.softmax(x, ptr=offsets), features)
    same_without_us(
        lambda x: pyg.utils.softmax(x.t(), ptr=offsets, dim=-1), features, lambda x: pyg.utils.softmax(x, index).t()
    )


@pytest.mark.parametrize("as_index", [False, True], ids=["Tensor", "Index"])
def test_positions_of_maxima(as_index, features):
    index = torch.arange(NODES, device=features.device) % 3
    found = pyg.utils._scatter.scatter_argmax(features[:, 0], pyg.Index(index) if as_index else index)
    assert found.tolist() == (features[:, 0].view(-1, 3).argmax(0) * 3 + index[:3]).tolist()


@pytest.mark.parametrize("reduce", ["max", "mul"])
def test_forward_mode_through_a_training_step(reduce, features, edges):
    def tangent(reduction):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(features.clone().requires_grad_(), features.cos())
            return forward_ad.unpack_dual(reduction(x)).tangent

    def ours(x):
        return pyg.utils.scatter(x[edges[0]], edges[1], 0, NODES, reduce)

    if reduce == "mul" and not features.is_cuda:
        pytest.skip("on the CPU it keeps torch's product, which has no forward mode")
    with without_us():
        expected = torch.autograd.functional.jvp(ours, features, features.cos())[1]
    torch.testing.assert_close(tangent(ours), expected)


LAYERS = {
    "GCNConv": lambda: pyg.nn.GCNConv(4, 3),
    "TransformerConv": lambda: pyg.nn.TransformerConv(4, 3, heads=2),
    "SAGEConv": lambda: pyg.nn.SAGEConv(4, 3, aggr="max"),
    "GraphConv": lambda: pyg.nn.GraphConv(4, 3, aggr="mul"),
    "GENConv": lambda: pyg.nn.GENConv(4, 4, aggr="softmax", norm=None),
}


class Model(torch.nn.Module):
    """Some layers have several signatures, and script only inside a model that picks one."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edges):
        return self.layer(x, edges)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_runs_and_scripts(name, features, edges, same_without_us):
    layer = Model(LAYERS[name]()).to(features)
    same_without_us(lambda x: layer(x, edges), features)
    scripted = torch.jit.script(layer)
    same_without_us(lambda x: scripted(x, edges), features, lambda x: layer(x, edges))


@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
def test_a_layer_over_sorted_edges(aggr, features, edges, same_without_us):
    layer = pyg.nn.SimpleConv(aggr)
    ordered = pyg.EdgeIndex(edges, sparse_size=(NODES, NODES), sort_order="col").fill_cache_()
    same_without_us(lambda x: layer(x, ordered), features, lambda x: layer(x, edges))


@pytest.mark.parametrize("name", ["Sum", "Max", "Std", "Softmax"])
def test_an_aggregation_by_offsets(name, features, offsets, same_without_us):
    layer, index = getattr(pyg.nn.aggr, f"{name}Aggregation")(), torch.repeat_interleave(offsets.diff())
    same_without_us(lambda x: layer(x, ptr=offsets), features, lambda x: layer(x, index))


def test_a_scripted_segment(features, offsets, same_without_us):
    segment = torch.jit.script(pyg.utils.segment)
    same_without_us(lambda x: segment(x, offsets, "max"), features, lambda x: pyg.utils.segment(x, offsets, "max"))
