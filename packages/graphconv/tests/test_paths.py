"""Graphs on either side of each choice of kernel: short lists of neighbours, and clustering."""

import pytest
import torch

from geomops.graphconv import GraphConv, gather_scatter, reference


def shuffled_grid(side, device):
    """A triangulated square, with a few isolated vertices, numbered at random."""
    number = torch.randperm(side * side + 9, device=device)[9:].view(side, side)
    steps = [(number[1:], number[:-1]), (number[:, 1:], number[:, :-1]), (number[1:, 1:], number[:-1, :-1])]
    return side * side + 9, torch.cat([torch.stack(pair, 2).view(-1, 2) for pair in steps])


@pytest.mark.parametrize("longest", [1, 3, 4, 5, 64, 65])
@pytest.mark.parametrize("width", [1, 3, 128, 131, 520])
def test_every_degree_up_to_the_longest(longest, width, directed, device, values, agree):
    receivers = torch.arange(longest + 1, device=device).repeat_interleave(torch.arange(longest + 1, device=device))
    edges = torch.stack([receivers, longest + 1 + torch.arange(len(receivers), device=device)], 1)
    input = values(int(edges.max()) + 1, width)
    agree(input, edges, directed)
    agree(input, edges.flip(1), directed, "mean", values(len(edges)))


@pytest.mark.parametrize("hub", [0, 500], ids=["mesh", "with_hub"])
def test_a_graph_large_enough_to_cluster(hub, directed, device, values, agree):
    verts, edges = shuffled_grid(320, device)
    edges[:hub, 0] = 7
    agree(values(verts, 3), edges, directed)
    agree(values(verts, 4), edges, directed, "mean", values(len(edges)))


def test_the_layer_adds_its_own_rows_to_the_right_clustered_vertices(graph, device, assert_matches):
    verts, edges = shuffled_grid(320, device)
    layer, input = GraphConv(2, 4).to(device), torch.randn(verts, 2, device=device)
    expected = layer.w0(input).double() + reference.gather_scatter(layer.w1(input).double(), edges)
    assert_matches(layer(input, graph(edges, verts)), expected)


def test_raw_edges_under_rows_that_overflow_the_cache(directed, device, values, agree):
    if device.type != "cuda":
        pytest.skip("only a GPU clusters raw edges")
    verts, edges = shuffled_grid(640, device)
    agree(values(verts, 128), edges, directed)
    input = torch.randn(verts, 128, device=device)
    without_gradient = gather_scatter(input, edges, directed)
    assert torch.equal(without_gradient, gather_scatter(input.requires_grad_(), edges, directed))
