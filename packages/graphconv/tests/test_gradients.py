"""Derivatives against finite differences, and the ways in which autograd can go silently wrong."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from geomops.graphconv import GraphConv, gather_scatter, gather_scatter_python

EDGES = [[0, 1], [0, 1], [1, 0], [2, 2], [3, 1], [0, 3]]


def assert_derivatives(function, *inputs):
    inputs = [each.requires_grad_() for each in inputs]
    assert gradcheck(function, inputs, nondet_tol=1e-12)
    assert gradgradcheck(function, inputs, nondet_tol=1e-12)


def doubles(device, *shape):
    return torch.randn(shape, dtype=torch.float64, device=device)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("variables", ["input", "weights", "both", "unweighted"])
def test_first_and_second_derivatives(reduce, variables, directed, graph, device):
    edges = graph(torch.tensor(EDGES, device=device), 5, directed)
    tensors = {"input": doubles(device, 5, 2), "weights": None if variables == "unweighted" else doubles(device, 6)}
    names = {"both": ["input", "weights"], "unweighted": ["input"]}.get(variables, [variables])

    def function(*given):
        changed = dict(zip(names, given, strict=True))
        return gather_scatter(edges=edges, directed=directed, reduce=reduce, **tensors | changed)

    assert_derivatives(function, *[tensors[name] for name in names])


def test_derivatives_of_the_plain_pytorch_version(directed, device):
    edges = torch.tensor(EDGES, device=device)
    assert_derivatives(lambda input: gather_scatter_python(input, edges, directed), doubles(device, 5, 2))


def test_derivatives_of_the_layer(directed, graph, device):
    layer, edges = GraphConv(2, 2, directed=directed), graph(torch.tensor(EDGES, device=device), 5, directed)
    shapes = {name: parameter.shape for name, parameter in layer.named_parameters()}

    def function(verts, *parameters):
        return functional_call(layer, dict(zip(shapes, parameters, strict=True)), (verts, edges))

    assert_derivatives(function, doubles(device, 5, 2), *[doubles(device, *shape) for shape in shapes.values()])


def test_a_result_may_be_changed_in_place(call, graph, device, example, with_gradient):
    call.to(device)
    input, edges = example(device)
    edges = graph(edges, 20, call.directed)
    expected = with_gradient(lambda input: call(input, edges).tanh(), input)
    torch.testing.assert_close(with_gradient(lambda input: call(input, edges).tanh_(), input), expected)


def test_editing_edges_before_backward_is_harmless_or_refused(call, graph, device, example):
    input, edges = example(device)
    loss = call.to(device)(input.requires_grad_(), graph(edges, 20, call.directed)).sin().sum()
    (expected,) = torch.autograd.grad(loss, input, retain_graph=True)
    edges.zero_()
    try:
        outcome = torch.allclose(torch.autograd.grad(loss, input)[0], expected)
    except RuntimeError as error:
        outcome = "modified by an inplace operation" in str(error)
    assert outcome


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_is_refused(call, mode, graph, device, example):
    input, edges = example(device)
    with mode(), forward_ad.dual_level(), pytest.raises(RuntimeError, match=r"forward.mode"):
        call.to(device)(forward_ad.make_dual(input, torch.ones_like(input)), graph(edges, 20, call.directed))


def test_forward_mode_in_the_weights_is_refused(graph, device, example):
    (input, edges), weights = example(device), doubles(device, 50)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=r"forward.mode"):
        gather_scatter(input, graph(edges, 20), weights=forward_ad.make_dual(weights, weights))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(call, reentrant, graph, device, example):
    call.to(device)
    input, edges = example(device)
    edges = graph(edges, 20, call.directed)
    plain, recomputed = input.clone().requires_grad_(), input.clone().requires_grad_()
    call(plain, edges).sin().sum().backward()
    checkpoint(call, recomputed, edges, use_reentrant=reentrant).sin().sum().backward()
    torch.testing.assert_close(recomputed.grad, plain.grad)
