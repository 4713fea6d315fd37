"""The tables that layers run on: which are kept, and matrix products that borrow one."""

import weakref

import pytest
import torch

import geomops.sparsetensor as ME
from geomops.sparsetensor._core import kernel_maps, map_ops


def on_a_plane(device, channels, dtype=torch.float32):
    at = torch.randperm(900, dtype=torch.int32, device=device)[:700]
    features = torch.randn(len(at), channels, device=device).to(dtype).requires_grad_()
    return ME.SparseTensor(features, torch.stack([at * 0, at % 30, at // 30], 1))


def step(layer, x):
    out = layer(x).F
    return out.detach(), *torch.autograd.grad(out, (x.F, *layer.parameters()), out.detach().sin())


@pytest.mark.parametrize("watched", [False, True])
def test_a_huge_table_is_kept_only_for_a_second_layer(device, monkeypatch, watched):
    layer, x = ME.MinkowskiConvolution(3, 8, 9, dimension=2).to(device), on_a_plane(device, 3)
    expected = step(layer, ME.SparseTensor(x.F, x.C))
    searches, find = [], map_ops.find_neighbours
    monkeypatch.setattr(map_ops, "find_neighbours", lambda *args: searches.append(1) or find(*args))
    monkeypatch.setattr(kernel_maps, "_MANY_ENTRIES", 0)
    counts = []
    for _ in range(3):
        with torch.autograd.profiler.profile(enabled=watched):
            assert all(map(torch.equal, step(layer, x), expected))
        counts.append(len(searches))
    assert counts == [2, 3, 3]


def test_backward_does_not_hold_the_forward_plan(device):
    entries = torch.stack([torch.randperm(300, device=device) for _ in range(3)])
    table, weight = ME.NeighbourTable(entries, 300), torch.ones(3, 40, 40, device=device, requires_grad=True)
    out, plan = ME.convolve(torch.ones(300, 40, device=device), weight, table), weakref.ref(table._ahead.plans[1])
    del table
    assert plan() is None
    assert (torch.autograd.grad(out.sum(), weight)[0] == 300).all()


def test_a_table_may_move_to_shared_memory():
    layer, x = ME.MinkowskiConvolution(3, 8, 3, dimension=2), on_a_plane("cpu", 3)
    expected = step(layer, x)
    direction = layer._route(x, None)[1]._ahead
    direction.neighbours.share_memory_(), direction.order.share_memory_()
    assert all(map(torch.equal, step(layer, x), expected))


def test_features_that_lost_rows_are_refused(device):
    layer, x = ME.MinkowskiConvolution(3, 8, 3, dimension=2).to(device), on_a_plane(device, 3).detach()
    x.F.resize_(10, 3)
    with pytest.raises(ValueError, match=r"features has shape \[10, 3\], expected \[700, channels\]"):
        layer(x)


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "outputs"), [(32, 64), (96, 20), (131, 200)])
def test_a_matrix_product_under_autocast(cuda, assert_matches, narrow, inputs, outputs):
    layer = ME.MinkowskiConvolution(inputs, outputs, 1, bias=True, dimension=2).to(cuda)
    x = on_a_plane(cuda, inputs, narrow)
    with torch.autocast("cuda", narrow):
        out, by_features, by_kernel, by_bias = step(layer, x)
        assert layer(x).F.grad_fn.name() == "ConvolveBackward"
        compiled = torch.compile(lambda: layer(x).F, fullgraph=True, backend="eager")()
    features, kernel, bias, grad = (each.to(narrow).double() for each in (x.F, layer.kernel, layer.bias, out.sin()))
    for result in (out, compiled):
        assert result.dtype is narrow
        assert_matches(result, features @ kernel + bias)
    assert_matches(by_features, grad @ kernel.T)
    assert_matches(by_kernel, features.T @ grad)
    assert_matches(by_bias, grad.sum(0, keepdim=True))


def test_a_matrix_product_keeps_nothing_from_a_cuda_graph(cuda, assert_matches):
    layer = ME.MinkowskiConvolution(32, 64, 1, dimension=2).to(cuda)
    x, graph = on_a_plane(cuda, 32, torch.float16), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.autocast("cuda", cache_enabled=False):
        expected = x.F @ layer.kernel
        with torch.cuda.graph(graph):
            captured = layer(x).F
        assert_matches(layer(x).F, expected)
    graph.replay()
    assert_matches(captured, expected)
