"""What a layer builds while a CUDA graph is captured has no values until a replay, so no other call may get it."""

import pytest
import torch

import geomops.sparsetensor as ME
from geomops.sparsetensor import spconv

LAYERS = {
    "convolution": lambda: ME.MinkowskiConvolution(8, 8, 3, dimension=2),
    "strided convolution": lambda: ME.MinkowskiConvolution(8, 8, 3, 2, dimension=2),
    "channel-wise": lambda: ME.MinkowskiChannelwiseConvolution(8, 2, dimension=2),
    "window mean": lambda: ME.MinkowskiAvgPooling(3, 2, dimension=2),
    "cell mean": lambda: ME.MinkowskiAvgPooling(2, 2, dimension=2),
}


def coordinates(device):
    at = torch.randperm(900, generator=torch.Generator().manual_seed(0)).to(device, torch.int32)[:700]
    return torch.stack([at * 0, at % 30, at // 30], 1)


def with_coarser_map(features):
    x = ME.SparseTensor(features, coordinates(features.device))
    x.coordinate_manager.stride(x.coordinate_map_key, 2)
    return x


def step(out, features):
    return out.detach(), *torch.autograd.grad(out, features, out.detach().sin())


def assert_unspoilt(make_input, run):
    expected, x, graph = run(make_input()), make_input(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run(x)
    torch.testing.assert_close(run(x), expected)
    graph.replay()
    torch.testing.assert_close(captured, expected)


@pytest.mark.parametrize("name", LAYERS)
def test_a_minkowski_layer(cuda, name):
    layer, values = LAYERS[name]().to(cuda).requires_grad_(False), torch.randn(700, 8, device=cuda)

    def run(x):
        features = values.clone().requires_grad_()
        own = ME.SparseTensor(
            features, coordinate_map_key=x.coordinate_map_key, coordinate_manager=x.coordinate_manager
        )
        return *step(layer(own).F, features), x.C.clone()

    assert_unspoilt(lambda: with_coarser_map(values), run)


def test_a_submanifold_layer(cuda):
    down, layer = spconv.SparseConv2d(8, 8, 3, 2).to(cuda), spconv.SubMConv2d(8, 8, 3).to(cuda).requires_grad_(False)
    values = torch.randn(700, 8, device=cuda)

    def run(x):
        features = x.features.detach().requires_grad_()
        return step(layer(x.replace_feature(features)).features, features)

    assert_unspoilt(lambda: down(spconv.SparseConvTensor(values, coordinates(cuda), [30, 30], 1)), run)


def test_a_model_runs_after_its_capture_was_refused(cuda):
    model = torch.nn.Sequential(LAYERS["convolution"](), LAYERS["strided convolution"]()).to(cuda).requires_grad_(False)
    values = torch.randn(700, 8, device=cuda)
    expected, x = model(ME.SparseTensor(values, coordinates(cuda))).F, ME.SparseTensor(values, coordinates(cuda))
    with pytest.raises(RuntimeError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        model(x)
    torch.testing.assert_close(model(x).F, expected)
