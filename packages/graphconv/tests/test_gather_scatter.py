"""The neighbour sum, its mean and its weights."""

from math import inf, nan

import pytest
import torch

from geomops.graphconv import _C, gather_scatter, gather_scatter_python, reference

DEGREES = {
    "one_loop": [1],
    "one_each": [1] * 3000,
    "small": [degree % 11 for degree in range(0, 7000, 7)],
    "mostly_isolated": [0] * 9000 + [3] + [0] * 20_000 + [1, 40] + [0] * 9000,
    "one_hub": [2, 0, 100_003] + [1] * 500,
    "several_hubs": [9000, 1, 0, 20_000, 15_001, 3, 3, 0, 0, 8191] + [0] * 500,
    "on_tile_edges": [32] * 8 + [256] * 3 + [1024, 2048, 2048, 1024, 7168, 0, 7168],
    "around_tile_edges": [edge + step for edge in (32, 256, 1024, 2048, 7168) for step in (-1, 0, 1)],
}

every_kind = pytest.mark.parametrize(
    ("reduce", "weighted"),
    [("sum", False), ("mean", False), ("sum", True), ("mean", True)],
    ids=["sum", "mean", "weighted", "weighted_mean"],
)
both_functions = pytest.mark.parametrize("function", [gather_scatter, gather_scatter_python])


def edges_of(degrees, device):
    """Shuffled edges in which vertex v receives ``degrees[v]`` times, from anywhere."""
    receivers = torch.repeat_interleave(torch.tensor(degrees, device=device))
    edges = torch.stack([receivers, torch.randint_like(receivers, len(degrees))], 1)
    return edges[torch.randperm(len(edges), device=device)]


def uneven_edges(device):
    """About 300 edges on 40 vertices, of which one is a hub and half receive nothing."""
    return edges_of([0, 5, 0, 150, *[0, 8] * 18], device)


@every_kind
@pytest.mark.parametrize("width", [1, 3, 4, 8, 64, 131, 260, 1028])
def test_dtypes_and_widths(reduce, weighted, float_dtype, width, device, values, agree):
    edges = uneven_edges(device)
    weights = values(len(edges), dtype=float_dtype) if weighted else None
    for directed in (False, True):
        agree(values(40, width, dtype=float_dtype), edges, directed, reduce, weights)


@every_kind
@pytest.mark.parametrize("degrees", DEGREES)
def test_degrees(reduce, weighted, degrees, directed, device, values, agree):
    edges = edges_of(DEGREES[degrees], device)
    # The gradient of a mean has no exact sum, and a hub's would need more room for rounding in float32.
    dtype = torch.float32 if reduce == "sum" else torch.float64
    weights = values(len(edges), dtype=dtype) if weighted else None
    agree(values(len(DEGREES[degrees]), 4, dtype=dtype), edges, directed, reduce, weights)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("width", [64, 131])
def test_hubs_of_wide_rows(dtype, width, directed, device, values, agree):
    edges = edges_of([5000, 0, 1, 2049, 33, 2100, *[1] * 500], device)
    agree(values(506, width, dtype=dtype), edges, directed)
    agree(values(506, width, dtype=dtype), edges.flip(1), directed, weights=values(len(edges), dtype=dtype))


@pytest.mark.parametrize("verts", [1, 2, 255, 256, 257, 65_535, 65_536, 65_537])
def test_vertex_counts_around_powers_of_two(verts, directed, device, values, agree):
    edges = torch.randint(verts, [500, 2], device=device)
    edges[:2] = torch.tensor([[verts - 1, 0], [0, verts - 1]])
    agree(values(verts, 2), edges, directed)


@pytest.mark.parametrize("count", [1, 16, 17, 511, 512, 513, 1025, 3583, 3584, 3585, 7168, 7169])
def test_edge_counts_around_tile_edges(count, directed, device, values, agree):
    agree(values(700, 3), torch.randint(700, [count, 2], device=device), directed)


@every_kind
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_strides(reduce, weighted, dtype, layout, device, values, agree):
    edges = layout(uneven_edges(device).to(dtype))
    weights = layout(values(len(edges))) if weighted else None
    for directed in (False, True):
        agree(layout(values(40, 8)), edges, directed, reduce, weights, grad_layout=layout)


@every_kind
@pytest.mark.parametrize(("verts", "width", "count"), [(3, 2, 0), (0, 2, 0), (3, 0, 5)])
def test_empty_inputs(reduce, weighted, verts, width, count, directed, device, values, agree):
    edges = torch.ones(count, 2, dtype=torch.int64, device=device)
    agree(values(verts, width), edges, directed, reduce, values(count) if weighted else None)


@every_kind
def test_rounding_on_a_large_random_graph(reduce, weighted, graph, device, assert_matches):
    input, edges = torch.randn(20_000, 16, device=device), torch.randint(20_000, [100_000, 2], device=device)
    weights = torch.randn(100_000, device=device) if weighted else None
    expected = reference.gather_scatter(input.double(), edges, reduce=reduce, weights=weights)
    assert_matches(gather_scatter(input, graph(edges, 20_000), reduce=reduce, weights=weights), expected)


def test_a_star_with_a_million_leaves(graph, device, values):
    leaves = torch.randperm(1_000_000, device=device) + 1
    edges = torch.stack([torch.zeros_like(leaves), leaves], 1)
    input = values(1_000_001, 2).requires_grad_()
    output = gather_scatter(input, graph(edges, len(input)))
    output.backward(input.detach())
    expected = input.detach()[0].repeat(len(input), 1)
    expected[0] = input.detach()[1:].double().sum(0)
    assert torch.equal(output, expected)
    assert torch.equal(input.grad, expected)


@both_functions
def test_loops_and_repeats_count_each_time(function, device):
    input, edges = torch.tensor([[1.0], [10]], device=device), torch.tensor([[0, 0], [0, 1], [0, 1]], device=device)
    assert function(input, edges).tolist() == [[22], [2]]
    assert function(input=input, edges=edges, directed=True).tolist() == [[21], [0]]


def test_a_mean_divides_by_the_terms_received(graph, device):
    input = torch.tensor([[1.0], [11], [7]], device=device)
    edges = graph(torch.tensor([[0, 0], [0, 1], [0, 1]], device=device), 3)
    assert gather_scatter(input, edges, reduce="mean").tolist() == [[6], [1], [0]]
    weights = torch.tensor([4.0, 0, 8], device=device)
    assert gather_scatter(input, edges, reduce="mean", weights=weights).tolist() == [[24], [4], [0]]


@both_functions
def test_graphs_are_batched_by_offsetting_edges(function, device):
    input, edges = torch.tensor([[1.0], [2], [3], [4]], device=device), torch.tensor([[0, 1], [2, 3]], device=device)
    assert function(input, edges).tolist() == [[2], [1], [4], [3]]


@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_nan_and_infinity_reach_only_their_receivers(reduce, graph, device, assert_matches):
    input = torch.tensor([[nan], [inf], [-inf], [1], [1]], device=device, requires_grad=True)
    edges = torch.tensor([[1, 0], [2, 1], [3, 1], [3, 2], [4, 3]], device=device)
    output = gather_scatter(input, graph(edges, 5, True), True, reduce=reduce)
    assert_matches(output, [[0], [nan], [inf], [nan], [1]])
    output.backward(torch.tensor([[nan], [1], [1], [0], [inf]], device=device))
    assert_matches(input.grad, [[1], [1], [0], [inf], [0]])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_values_are_summed_in_float32(dtype, graph, device):
    input = torch.ones(2, 3, dtype=dtype, device=device)
    edges = torch.tensor([[0, 1]], device=device).repeat(4096, 1)
    assert gather_scatter(input, graph(edges, 2)).tolist() == [[4096] * 3] * 2
    assert gather_scatter(input * 1024, graph(edges, 2), reduce="mean").tolist() == [[1024] * 3] * 2
    assert gather_scatter_python(input, edges).tolist() == [[4096] * 3] * 2


def test_a_float16_mean_of_more_neighbours_than_float16_can_count(graph, device):
    input = torch.ones(2, 1, dtype=torch.float16, device=device, requires_grad=True)
    edges = graph(torch.tensor([[0, 1]], device=device).repeat(2**17, 1), 2, True)
    output = gather_scatter(input, edges, True, reduce="mean")
    output.backward(torch.ones_like(output))
    assert (output.tolist(), input.grad.tolist()) == ([[1], [0]], [[0], [1]])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_plain_pytorch_version(dtype, float_dtype, directed, layout, device, values):
    input, edges = layout(values(40, 5, dtype=float_dtype)), layout(uneven_edges(device).to(dtype))
    expected = reference.gather_scatter(input.double(), edges, directed).to(float_dtype)
    torch.testing.assert_close(gather_scatter_python(input, edges, directed), expected, rtol=0, atol=0)


@pytest.mark.parametrize("backward", [False, True])
def test_raw_entry_point_has_no_autograd(backward, directed, float_dtype, device, values):
    input, edges = values(40, 5, dtype=float_dtype).requires_grad_(), uneven_edges(device).t().contiguous().t()
    output = _C.gather_scatter(input, edges, directed, backward)
    assert not output.requires_grad
    expected = reference.gather_scatter(input.double(), edges.flip(1) if backward else edges, directed)
    torch.testing.assert_close(output, expected.to(float_dtype), rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_call_sees_the_edges_as_they_are(mode, call, device, example):
    call.to(device)
    with mode():
        input, edges = example(device)
        before = call(input, edges)
        edges.data.copy_(example(device)[1])  # leaves the tensor's version as it was
        after = call(input, edges)
        torch.testing.assert_close(after, call(input, edges.clone()))
    assert not torch.allclose(after, before)


def test_a_gcn_layer_matches_dense_matrices(graph, device, assert_matches):
    pairs = (torch.rand(30, 30, device=device) < 0.2).triu(1).nonzero()
    leaves = [torch.rand(shape, dtype=torch.float64, device=device) for shape in ([30, 5], [5, 7], [len(pairs)])]
    verts, matrix, strength = [each.requires_grad_() for each in leaves]

    dense = verts.new_zeros(30, 30).index_put(tuple(pairs.t()), strength)
    dense = dense + dense.t() + torch.eye(30, device=device)
    scale = dense.sum(1).rsqrt()
    expected = (scale[:, None] * dense * scale) @ verts @ matrix

    edges = graph(pairs, 30)
    degree = 1 + gather_scatter(verts.new_ones(30, 1), edges, weights=strength)
    weights = strength * degree[:, 0].rsqrt()[pairs].prod(1)
    actual = gather_scatter(verts @ matrix, edges, weights=weights) + verts @ matrix / degree

    assert_matches(actual, expected)
    grad = torch.randn_like(actual)
    for pair in zip(*[torch.autograd.grad(each, leaves, grad) for each in (actual, expected)], strict=True):
        assert_matches(*pair)
