"""The GraphConv module."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from geomops.graphconv import GraphConv, reference


def random_layer(device, input_dim=4, output_dim=6, directed=False):
    layer = GraphConv(input_dim, output_dim, directed=directed).to(device)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    return layer


@pytest.mark.parametrize(("input_dim", "output_dim"), [(1, 1), (3, 64), (64, 3), (131, 131)])
def test_matches_the_reference(input_dim, output_dim, float_dtype, directed, graph, device, assert_matches):
    layer = random_layer(device, input_dim, output_dim, directed).to(float_dtype)
    verts = torch.randn(50, input_dim, device=device).to(float_dtype).requires_grad_()
    edges = torch.randint(45, [120, 2], device=device)
    leaves = {"verts": verts, **dict(layer.named_parameters())}
    wide = {name: leaf.detach().double().requires_grad_() for name, leaf in leaves.items()}

    actual = layer(verts=verts, edges=graph(edges, 50, directed))
    expected = reference.graph_conv(wide["verts"], edges, wide, directed)
    assert actual.dtype == float_dtype
    assert_matches(actual, expected)
    grad = torch.rand_like(actual)
    actual.backward(grad)
    expected.backward(grad.double())
    for name, leaf in leaves.items():
        assert_matches(leaf.grad, wide[name].grad)


def test_the_second_bias_is_added_once_per_neighbour(graph, device):
    layer = GraphConv(2, 1, init="zero").to(device)
    layer.w0.bias.data.fill_(100)
    layer.w1.bias.data.fill_(1)
    edges = graph(torch.tensor([[0, 1], [0, 2], [0, 0]], device=device), 4)
    assert layer(torch.randn(4, 2, device=device), edges).tolist() == [[104], [101], [101], [100]]


def test_attributes():
    layer = GraphConv(input_dim=32, output_dim=64, init="normal", directed=True)
    assert (layer.input_dim, layer.output_dim, layer.directed) == (32, 64, True)
    assert type(layer.w0) is type(layer.w1) is nn.Linear
    assert [(name, value.shape) for name, value in layer.state_dict().items()] == [
        ("w0.weight", (64, 32)),
        ("w0.bias", (64,)),
        ("w1.weight", (64, 32)),
        ("w1.bias", (64,)),
    ]
    assert repr(layer) == "GraphConv(32 -> 64, directed=True)"
    assert repr(GraphConv(1, 2)) == "GraphConv(1 -> 2, directed=False)"


def test_normal_init_draws_in_pytorch3d_order():
    torch.manual_seed(7)
    linears = nn.Linear(5, 3), nn.Linear(5, 3)
    weights = [nn.init.normal_(each.weight, 0, 0.01) for each in linears]
    torch.manual_seed(7)
    layer = GraphConv(5, 3)
    assert torch.equal(torch.stack([layer.w0.weight, layer.w1.weight]), torch.stack(weights))
    assert layer.w0.bias.tolist() == layer.w1.bias.tolist() == [0, 0, 0]


def test_zero_init_keeps_the_random_biases():
    torch.manual_seed(7)
    biases = [nn.Linear(5, 3).bias.tolist() for _ in range(2)]
    torch.manual_seed(7)
    layer = GraphConv(5, 3, "zero")
    assert [layer.w0.bias.tolist(), layer.w1.bias.tolist()] == biases
    assert layer.w0.weight.tolist() == layer.w1.weight.tolist() == [[0] * 5] * 3


@pytest.mark.parametrize("shapes", [([0], [0]), ([0, 4], [0, 2]), ([0, 9], [5, 3])], ids=str)
def test_no_vertices(shapes, device):
    layer = random_layer(device)
    verts, edges = (torch.zeros(shape, device=device) for shape in shapes)
    output = layer(verts.requires_grad_(), edges)
    assert (output.shape, output.device) == ((0, 6), verts.device)
    output.sum().backward()
    assert verts.grad.shape == verts.shape
    for parameter in layer.parameters():
        assert torch.equal(parameter.grad, torch.zeros_like(parameter))
    assert layer.requires_grad_(False)(verts, edges).requires_grad


def test_no_edges(graph, device):
    layer, verts = random_layer(device), torch.randn(3, 4, device=device)
    output = layer(verts, graph(torch.zeros(0, 2, dtype=torch.int64, device=device), 3))
    assert torch.equal(output, layer.w0(verts))
    output.sum().backward()
    assert layer.w0.bias.grad.tolist() == [3] * 6
    for parameter in layer.w1.parameters():
        assert torch.equal(parameter.grad, torch.zeros_like(parameter))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("count", [0, 20])
def test_autocast_follows_linear(dtype, count, graph, device, assert_matches):
    layer, verts = random_layer(device, 3, 2), torch.randn(count, 3, device=device)
    edges = torch.randint(20, [2 * count, 2], device=device)
    with torch.autocast(device.type, dtype):
        output = layer(verts, graph(edges, count))
    expected = reference.graph_conv(verts, edges, dict(layer.named_parameters()))
    assert output.dtype == dtype
    assert_matches(output, expected)
    gradients = [torch.autograd.grad(each.sum(), layer.w1.weight)[0] for each in (output, expected)]
    assert_matches(*gradients, tolerance=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_hooks_see_results_that_stay_intact(mode, graph, device, example):
    layer, (verts, edges), seen = random_layer(device), example(device, dtype=torch.float32), []
    expected = [layer.w0(verts), layer.w1(verts)]
    for linear in (layer.w0, layer.w1):
        linear.register_forward_hook(lambda module, args, output: seen.append((module, output)))
    with mode():
        layer(verts, graph(edges, 20))
    assert len(seen) == 2
    assert torch.equal(dict(seen)[layer.w0], expected[0])
    assert torch.equal(dict(seen)[layer.w1], expected[1])


def test_hooks_may_replace_results(layout, graph, device, example, values, assert_matches):
    layer, (verts, edges) = random_layer(device, 4, 8), example(device, dtype=torch.float32)
    own, sent = layout(values(20, 8)), values(20, 8)
    layer.w0.register_forward_hook(lambda *_: own)
    layer.w1.register_forward_hook(lambda *_: sent)
    assert_matches(layer(verts, graph(edges, 20)), own + reference.gather_scatter(sent, edges))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def test_pruning_and_parametrization(graph, device, example, assert_matches):
    layer, (verts, edges) = random_layer(device), example(device, dtype=torch.float32)
    state = copy.deepcopy(layer.state_dict())
    prune.random_unstructured(layer.w1, "weight", amount=0.5)
    parametrize.register_parametrization(layer.w0, "weight", Doubled())
    layer.w1.weight_orig.data *= 3  # reaches the result only through the pruning hook
    state["w0.weight"] *= 2
    state["w1.weight"] *= 3 * layer.w1.weight_mask

    output = layer(verts, graph(edges, 20))
    assert_matches(output, reference.graph_conv(verts, edges, state))
    output.sum().backward()
    assert torch.equal(layer.w1.weight_orig.grad != 0, layer.w1.weight_mask.bool())


def test_edits_between_calls_take_effect(device, example, assert_matches):
    layer, (verts, edges) = random_layer(device), example(device, dtype=torch.float32)
    layer(verts, edges)
    layer.w0.weight.data.normal_()
    layer.w1.weight.data = torch.randn(6, 4, device=device)
    layer.directed = True
    assert_matches(layer(verts, edges), reference.graph_conv(verts, edges, layer.state_dict(), directed=True))


@pytest.mark.parametrize(("frozen", "trained"), [("w0", "w1"), ("w1", "w0")])
def test_half_of_the_layer_frozen(frozen, trained, graph, device, example, assert_matches):
    layer, (verts, edges) = random_layer(device), example(device, dtype=torch.float32)
    layer.get_submodule(frozen).requires_grad_(False)
    outputs = layer(verts, graph(edges, 20)), reference.graph_conv(verts, edges, dict(layer.named_parameters()))
    assert_matches(*[torch.autograd.grad(each.sum(), layer.get_submodule(trained).weight)[0] for each in outputs])
