"""Autograd, compilers, streams and the rest of PyTorch."""

import io

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

from geomops.correlation import Correlation, reference, spatial_correlation_sample


class Flow(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.correlation = Correlation(max_displacement=4)

    def forward(self, input1, input2):
        return self.correlation(input1, input2).flatten(1, 2) + self.correlation(input1, input1).flatten(1, 2)


def _leaves(device, shape=(2, 3, 6, 7), dtype=torch.float32):
    return tuple(torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for _ in range(2))


def _with_gradients(function, leaves):
    output = function(*leaves)
    return output, *torch.autograd.grad(output.square().sum(), leaves)


@pytest.mark.parametrize("settings", [{}, {"kernel_size": 2, "stride": (1, 2), "padding": 1}], ids=["1x1", "windows"])
@pytest.mark.parametrize("which", ["both", "input1", "input2", "one tensor"])
def test_first_and_second_derivatives(device, settings, which):
    x, y = _leaves(device, (1, 2, 3, 4), torch.float64)

    def function(*leaves):
        inputs = {"input1": (*leaves, y.detach()), "input2": (y.detach(), *leaves), "one tensor": leaves * 2}
        return spatial_correlation_sample(*inputs.get(which, leaves), patch_size=(2, 3), **settings)

    leaves = (x, y) if which == "both" else (x,)
    assert gradcheck(function, leaves)
    assert gradgradcheck(function, leaves)


@pytest.mark.parametrize("which", [0, 1])
def test_one_gradient_alone_is_the_same(device, dtype, which):
    leaves = _leaves(device, dtype=dtype)
    layer = Correlation(max_displacement=2)
    both = torch.autograd.grad(layer(*leaves).sum(), leaves)
    inputs = [each if place == which else each.detach() for place, each in enumerate(leaves)]
    assert torch.equal(torch.autograd.grad(layer(*inputs).sum(), leaves[which])[0], both[which])


def test_gradient_penalty_of_one_tensor_as_both_inputs(device, assert_matches):
    def penalty_gradient(function, x):
        (grad,) = torch.autograd.grad(function(x, x, patch_size=5).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    x, _ = _leaves(device)
    expected = penalty_gradient(reference.spatial_correlation_sample, x.double())
    assert_matches(penalty_gradient(spatial_correlation_sample, x), expected)


def test_forward_mode_is_refused(device):
    x = torch.ones(1, 1, 2, 2, device=device)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        Correlation()(forward_ad.make_dual(x, x), x)


def test_opcheck(device):
    ops, settings = torch.ops.geomops_correlation, [2, 2, 3, 3, 1, 1, 0, 0, 1, 1, 1, 1]
    leaves = _leaves(device)
    grad = torch.randn(2, 3, 3, 5, 6, device=device, requires_grad=True)
    torch.library.opcheck(ops.correlate.default, (*leaves, settings))
    torch.library.opcheck(ops.correlate_backward.default, (grad, *leaves, settings, True, True))
    torch.library.opcheck(ops.correlate_backward.default, (grad, *leaves, settings, False, True))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(device, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(Flow(), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for shape in [(2, 3, 6, 7), (3, 4, 9, 8)]:
        leaves = _leaves(device, shape)
        torch.testing.assert_close(_with_gradients(compiled, leaves), _with_gradients(Flow(), leaves))


def test_export_save_and_load(device):
    sizes = {2: torch.export.Dim("height", min=2, max=512), 3: torch.export.Dim("width", min=2, max=512)}
    file = io.BytesIO()
    torch.export.save(torch.export.export(Flow(), _leaves(device), dynamic_shapes=(sizes, sizes)), file)
    file.seek(0)
    leaves = _leaves(device, (2, 3, 9, 12))
    loaded = torch.export.load(file).module()
    torch.testing.assert_close(_with_gradients(loaded, leaves), _with_gradients(Flow(), leaves))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_trace_save_and_load(device):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(Flow(), _leaves(device)), file)
    file.seek(0)
    leaves = _leaves(device, (1, 2, 9, 12))
    torch.testing.assert_close(_with_gradients(torch.jit.load(file), leaves), _with_gradients(Flow(), leaves))


@pytest.mark.parametrize("kernel_size", [1, 3])
def test_cuda_graph(cuda, float_dtype, kernel_size):
    """A capture fails if anything waits for the device or leaves the current stream."""
    layer, graph, stream = Correlation(kernel_size, 4), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        leaves = _leaves(cuda, dtype=float_dtype)
        _with_gradients(layer, leaves)
        with torch.cuda.graph(graph, stream=stream):
            captured = _with_gradients(layer, leaves)
        leaves[0].detach().normal_()
        graph.replay()
        assert all(map(torch.equal, captured, _with_gradients(layer, leaves)))
