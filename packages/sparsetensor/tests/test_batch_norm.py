"""The batch norm kernels against torch's batch norm in float64, and the layer against the module that it holds."""

import copy
import pickle

import pytest
import torch
from torch import nn

import geomops.sparsetensor as ME
from geomops.sparsetensor._core import norm

KINDS = ["norm", "relu", "residual"]
# Around a thread's batch of rows, a block's teams, the CPU's parts, and the most rows that one launch serves.
SHAPES = [(2, 8), (9, 1), (255, 3), (257, 16), (2049, 24), (700, 131), (300, 520), (8192, 8), (8193, 96), (9000, 35)]
LARGE_SHAPES = [(8200, 264), (8300, 131), (300_001, 8)]


def _bn(channels, device, dtype=torch.float32, **options):
    bn = nn.BatchNorm1d(channels, **options)
    for each in bn.state_dict().values():
        if each.is_floating_point():
            each.uniform_(0.5, 1.5)
    if bn.affine:
        bn.weight.data[::2] *= -1
    return bn.to(device, dtype)


class InABlock(torch.autograd.Function):
    """The kernels with a ReLU, as a block calls them."""

    @staticmethod
    def forward(ctx, x, residual, weight, bias, bn):
        out, statistics = norm.read_norm(bn, x.dtype, *x.shape).train(x, residual, True)
        ctx.save_for_backward(x, statistics, weight, *((bias, None) if residual is None else (None, out)))
        ctx.eps = bn.eps
        return out

    @staticmethod
    def backward(ctx, grad):
        return *norm.batch_norm_gradients(grad, *ctx.saved_tensors, ctx.eps, False), None


def _fused(bn, x, residual, kind):
    if kind == "norm":
        return norm.batch_norm(bn, x)
    residual = residual if kind == "residual" else None
    if bn.training:
        return InABlock.apply(x, residual, bn.weight, bn.bias, bn)
    return norm.read_norm(bn, x.dtype, *x.shape).evaluate(x, residual, True)


def _plain(bn, x, residual, kind):
    out = bn(x) + residual if kind == "residual" else bn(x)
    return out if kind == "norm" else out.relu()


def _results(call, bn, x, residual, kind, upstream):
    x, residual = x.detach().requires_grad_(), residual.detach().requires_grad_()
    out = call(bn, x, residual, kind)
    wanted = [x, bn.weight, bn.bias, *[residual] * (kind == "residual")]
    return [out, *torch.autograd.grad(out, wanted, upstream), *bn.buffers()]


def _check_training(assert_matches, bn, x, residual, kind, upstream, tolerance=None):
    exact = copy.deepcopy(bn).cpu().double(), x.cpu().double(), residual.cpu().double(), kind
    if kind != "norm":  # rounding decides the sign of a result that is nearly zero
        with torch.no_grad():
            unsure = (copy.deepcopy(exact[0])(exact[1]) + exact[2] * (kind == "residual")).abs() < 1e-4
        upstream.masked_fill_(unsure.to(x.device), 0)
    expected = _results(_plain, *exact, upstream.cpu().double())
    for actual, wanted in zip(_results(_fused, bn, x, residual, kind, upstream), expected, strict=True):
        assert_matches(actual, wanted, tolerance)


def _tensor(features):
    rows = torch.arange(len(features), dtype=torch.int32, device=features.device)
    return ME.SparseTensor(features, torch.stack([rows % 2, rows], 1))


@pytest.mark.parametrize("kind", KINDS)
def test_training(device, float_dtype, assert_matches, kind):
    for rows, channels in SHAPES:
        x, residual, upstream = torch.randn(3, rows, channels, device=device).to(float_dtype)
        bn = _bn(channels, device, torch.promote_types(float_dtype, torch.float32), momentum=0.3, eps=1e-2)
        _check_training(assert_matches, bn, x * 2 + 1, residual, kind, upstream)


@pytest.mark.parametrize("shape", LARGE_SHAPES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_many_rows(device, assert_matches, shape, dtype):
    x, residual, upstream = torch.randn(3, *shape, device=device).to(dtype)
    _check_training(assert_matches, _bn(shape[1], device), x, residual, "residual", upstream)


@pytest.mark.parametrize("kind", KINDS)
def test_eval(device, float_dtype, assert_matches, kind):
    for rows, channels in [(0, 8), (1, 8), *SHAPES]:
        x, residual = torch.randn(2, rows, channels, device=device).to(float_dtype)
        bn = _bn(channels, device, float_dtype).eval()
        before = copy.deepcopy(bn).cpu().double()
        with torch.no_grad():
            assert_matches(_fused(bn, x, residual, kind), _plain(before, x.cpu().double(), residual.cpu(), kind))
        for name, value in before.state_dict().items():
            assert_matches(bn.state_dict()[name], value, 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_parameters(device, assert_matches, dtype):
    x, residual, upstream = torch.randn(3, 500, 16, device=device).to(dtype)
    _check_training(assert_matches, _bn(16, device, dtype), x, residual, "relu", upstream)


@pytest.mark.parametrize("rows", [50, 8500])
@pytest.mark.parametrize("strided", range(3))
@pytest.mark.parametrize("view", [lambda x: x[:, 8:24], lambda x: x[:, 1:17], lambda x: x[:, ::2]])
def test_any_strides(device, assert_matches, view, strided, rows):
    matrices = list(torch.randn(3, rows, 16, device=device))
    matrices[strided] = view(torch.randn(rows, 32, device=device))
    _check_training(assert_matches, _bn(16, device), *matrices[:2], "residual", matrices[2])


def test_the_gradient_of_a_sum_has_no_strides(device, assert_matches):
    x, bn = torch.randn(40, 8, device=device, requires_grad=True), _bn(8, device)
    actual, expected = (torch.autograd.grad(call(bn, x, None, "relu").sum(), x)[0] for call in (_fused, _plain))
    assert_matches(actual, expected)


@pytest.mark.parametrize("rows", [5000, 200_000])
@pytest.mark.parametrize("first", [1000, 0])
def test_a_mean_that_dwarfs_the_spread(device, rows, first):
    x, bn = torch.randn(rows, 4, device=device) + 1000, nn.BatchNorm1d(4, momentum=1.0, device=device)
    x[0] = first
    _fused(bn, x, None, "norm")
    torch.testing.assert_close(bn.running_var.double(), x.double().var(0), rtol=2e-4, atol=0)
    torch.testing.assert_close(bn.running_mean.double(), x.double().mean(0), rtol=2e-6, atol=0)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_spoils_its_channel_alone(device, assert_matches, value):
    x, bn = torch.randn(600, 8, device=device), _bn(8, device)
    x[77, 3] = value
    assert_matches(_fused(bn, x, None, "relu"), _plain(bn, x, None, "relu"))
    with torch.no_grad():
        bn = _bn(8, device).eval()
        assert_matches(_fused(bn, x, None, "relu"), _plain(bn, x, None, "relu"))


def test_the_same_bits_on_every_run_and_thread_count(device):
    x, residual, upstream = torch.randn(3, 20_000, 24, device=device)
    bn, threads, runs = _bn(24, device), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            runs.append(_results(_fused, copy.deepcopy(bn), x, residual, "residual", upstream))
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *runs))


def test_second_and_batched_derivatives(device):
    bn = _bn(3, device, torch.float64)
    inputs = torch.randn(6, 3, device=device).double().requires_grad_(), bn.weight, bn.bias

    def call(x, *_):
        return _fused(bn, x, None, "norm")

    assert torch.autograd.gradcheck(call, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, inputs)


def test_versions_rise_as_torchs_do(device):
    x, versions = torch.randn(9, 4, device=device), []
    for call in (_fused, _plain):
        bn = _bn(4, device)
        before = [each._version for each in bn.buffers()]
        call(bn, x, None, "norm")
        versions.append([each._version - old for each, old in zip(bn.buffers(), before, strict=True)])
    assert versions[0] == versions[1]


def test_a_changed_input_is_noticed(device):
    x = torch.randn(9, 4, device=device, requires_grad=True) * 1
    out = _fused(_bn(4, device), x, None, "norm")
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("rows", [100, 9000])
def test_a_cuda_graph(cuda, assert_matches, rows):
    x, bn = torch.randn(rows, 16, device=cuda), _bn(16, cuda)
    twin, graph = copy.deepcopy(bn), torch.cuda.CUDAGraph()
    _fused(copy.deepcopy(bn), x, None, "relu")
    with torch.no_grad(), torch.cuda.graph(graph):
        out = _fused(bn, x, None, "relu")
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_matches(out, _plain(twin, x, None, "relu"))
    for actual, expected in zip(bn.buffers(), twin.buffers(), strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("rows", [0, 30])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"eps": 0.5}], ids=str
)
def test_the_layer_is_its_batch_norm(device, assert_matches, with_gradient, options, rows, training):
    layer = ME.MinkowskiBatchNorm(5, **options).to(device).train(training)
    twin = nn.BatchNorm1d(5, **options).to(device).train(training)
    assert type(layer.bn) is nn.BatchNorm1d
    for _ in range(2):
        features = torch.randn(rows, 5, device=device)
        ours = with_gradient(lambda each: layer(_tensor(each)).F, features)
        for actual, expected in zip(ours, with_gradient(twin, features), strict=True):
            assert_matches(actual, expected)
    assert list(layer.state_dict()) == [f"bn.{name}" for name in twin.state_dict()]
    for actual, expected in zip(layer.buffers(), twin.buffers(), strict=True):
        assert_matches(actual, expected)


def test_a_tensor_or_field_keeps_its_kind_and_key(device, assert_matches):
    layer, features = ME.MinkowskiBatchNorm(3).to(device), torch.randn(8, 3, device=device)
    for x in (_tensor(features), ME.TensorField(features, torch.rand(8, 3, device=device))):
        out = pickle.loads(pickle.dumps(layer))(x)
        assert type(out) is type(x)
        assert out.coordinate_key == x.coordinate_key
        assert out.coordinate_manager is x.coordinate_manager
        assert_matches(out.F, layer.bn(features))


def test_hooks_on_the_child_run(device):
    layer = ME.MinkowskiBatchNorm(3).to(device)
    layer.bn.register_forward_hook(lambda module, inputs, out: out * 0 + 7)
    assert (layer(_tensor(torch.randn(8, 3, device=device))).F == 7).all()


def test_errors(device):
    layer = ME.MinkowskiBatchNorm(3).to(device)
    with pytest.raises(TypeError, match="expected a SparseTensor"):
        layer(torch.randn(8, 3, device=device))
    with pytest.raises(ValueError, match="4 channels, expected num_features, 3"):
        layer(_tensor(torch.randn(8, 4, device=device)))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(_tensor(torch.randn(1, 3, device=device)))
    with pytest.raises(RuntimeError):
        layer(_tensor(torch.randn(8, 3, device=device).double()))


def test_a_layer_on_another_device(cuda):
    with pytest.raises(RuntimeError, match="same device"):
        ME.MinkowskiBatchNorm(3)(_tensor(torch.randn(8, 3, device=cuda)))
