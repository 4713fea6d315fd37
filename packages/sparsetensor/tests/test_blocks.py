"""The residual blocks do what their children do when called one by one, however a user has changed or watches them."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import geomops.sparsetensor as ME
from geomops.sparsetensor._core import fused
from geomops.sparsetensor.modules.resnet_block import BasicBlock, Bottleneck

pytestmark = pytest.mark.parametrize("kind", [BasicBlock, Bottleneck])
CHANNELS = 8


def _block(kind, device, stride=1, dtype=torch.float64, **options):
    shortcut = None
    if stride > 1:
        convolution = ME.MinkowskiConvolution(CHANNELS, CHANNELS, 1, stride, dimension=2)
        shortcut = nn.Sequential(convolution, ME.MinkowskiBatchNorm(CHANNELS))
    block = kind(CHANNELS, CHANNELS // kind.expansion, stride, downsample=shortcut, dimension=2, **options)
    for name, value in block.state_dict().items():
        if ".bn." in name and value.is_floating_point():
            value.uniform_(0.5, 1.5)
    return block.to(device, dtype)


def _input(device, rows=150, dtype=torch.float64):
    cells = torch.randperm(2 * 12 * 12)[:rows]
    coordinates = torch.stack([cells % 2, cells // 2 % 12 - 5, cells // 24], 1).int()
    return ME.SparseTensor(torch.randn(rows, CHANNELS, dtype=dtype), coordinates, device=device)


def _on(x, features):
    return ME.SparseTensor(features, coordinate_map_key=x.coordinate_key, coordinate_manager=x.coordinate_manager)


def _one_by_one(block, x):
    out = block.norm2(block.conv2(block.relu(block.norm1(block.conv1(x)))))
    if isinstance(block, Bottleneck):
        out = block.norm3(block.conv3(block.relu(out)))
    out += x if block.downsample is None else block.downsample(x)
    return block.relu(out)


def _whole(block, x):
    return block(x)


def _last_norm(block):
    return block.norm3 if isinstance(block, Bottleneck) else block.norm2


def _results(call, block, x, input_gradient=True):
    features = x.F.detach().requires_grad_(input_gradient)
    out = call(block, _on(x, features)).F
    if out.requires_grad:
        out.backward(out.detach().cos())
    gradients = [each.grad for each in (features, *block.parameters()) if each.grad is not None]
    return [out, *gradients, *block.buffers()]


@pytest.fixture
def assert_same(assert_matches):
    def check(block, x, call=_whole, tolerance=1e-10, **options):
        twin = copy.deepcopy(block)
        results = _results(call, block, x, **options), _results(_one_by_one, twin, x, **options)
        for actual, expected in zip(*results, strict=True):
            assert actual.dtype == expected.dtype
            assert_matches(actual, expected, tolerance)

    return check


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **kwargs or {})


def test_children(kind):
    block = kind(6, 4, 2, 3, nn.Identity(), 0.25, 2)
    depth = 3 if kind is Bottleneck else 2
    pairs = [f"{name}{number + 1}" for number in range(depth) for name in ("conv", "norm")]
    assert [name for name, _ in block.named_children()] == [*pairs, "relu", "downsample"]
    convolutions = [getattr(block, name) for name in pairs[::2]]
    found = [
        (tuple(each.kernel.shape), each.kernel_generator.kernel_stride[0], each.kernel_generator.kernel_dilation[0])
        for each in convolutions
    ]
    basic, bottleneck = [((9, 6, 4), 2, 3), ((9, 4, 4), 1, 3)], [((6, 4), 1, 1), ((9, 4, 4), 2, 3), ((4, 16), 1, 1)]
    assert (kind.expansion, found) == ((4, bottleneck) if kind is Bottleneck else (1, basic))
    assert all(each.bias is None for each in convolutions)
    assert {getattr(block, name).bn.momentum for name in pairs[1::2]} == {0.25}
    with pytest.raises(ValueError, match="dimension"):
        kind(6, 4)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("gradients", [True, False])
def test_results_gradients_and_statistics(kind, device, assert_same, stride, training, gradients):
    with torch.set_grad_enabled(gradients):
        assert_same(_block(kind, device, stride, dilation=2).train(training), _input(device))


@pytest.mark.parametrize("training", [True, False])
def test_a_plain_block_is_fused(kind, device, monkeypatch, training):
    for name in ("batch_norm", "relu"):
        monkeypatch.setattr(nn.functional, name, lambda *_, **__: pytest.fail("torch's own kernel ran"))
    with torch.set_grad_enabled(training):
        assert _block(kind, device).train(training)(_input(device)).F.min() == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast(kind, device, assert_matches, dtype):
    block, x = _block(kind, device, dtype=torch.float32), _input(device, dtype=dtype)
    twin, results = copy.deepcopy(block), []
    for call, each in ((_whole, block), (_one_by_one, twin)):
        with torch.autocast(device.type, torch.float16):
            results.append(call(each, x).F)
        results[-1].float().square().sum().backward()
    assert results[0].dtype == results[1].dtype == torch.float16
    assert_matches(*results, 5e-3)
    for actual, expected in zip(block.parameters(), twin.parameters(), strict=True):
        assert_matches(actual.grad, expected.grad, 0.05)


def test_no_rows(kind, device, assert_same):
    assert_same(_block(kind, device, 2), _input(device, 0))


def test_one_row_is_refused_in_training(kind, device):
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        _block(kind, device)(_input(device, 1))


def test_a_shortcut_on_another_map_is_refused(kind, device):
    block = _block(kind, device, 2)
    block.downsample = None
    with pytest.raises(ValueError, match="keys"):
        block(_input(device))


class Doubling(nn.BatchNorm1d):
    def forward(self, input):
        return super().forward(input) * 2


class Negating(ME.MinkowskiBatchNorm):
    def forward(self, input):
        return -super().forward(input)


def _doubled(module, inputs, out):
    return out * 2


CHANGES = {
    "norm hook": lambda block, norm: norm.register_forward_hook(_doubled),
    "bn hook": lambda block, norm: norm.bn.register_forward_hook(_doubled),
    "bn pre-hook": lambda block, norm: norm.bn.register_forward_pre_hook(lambda _, inputs: inputs[0].sin()),
    "relu hook": lambda block, norm: block.relu.register_forward_hook(_doubled),
    "inner relu hook": lambda block, norm: block.relu.module.register_forward_hook(_doubled),
    "convolution hook": lambda block, norm: block.conv2.register_forward_hook(_doubled),
    "convolution bias": lambda block, norm: setattr(
        block.conv1, "bias", nn.Parameter(torch.ones(1, block.conv1.out_channels))
    ),
    "no norm": lambda block, norm: setattr(block, "norm1", nn.Identity()),
    "backward hook": lambda block, norm: (
        setattr(block.relu.module, "inplace", False),
        block.norm1.bn.register_full_backward_hook(lambda _, grads, __: (grads[0] * 2,)),
    ),
    "other relu": lambda block, norm: setattr(block, "relu", ME.MinkowskiLeakyReLU(0.3)),
    "other inner relu": lambda block, norm: setattr(block.relu, "module", nn.Tanh()),
    "patched forward": lambda block, norm: setattr(norm.bn, "forward", torch.sin),
    "norm subclass": lambda block, norm: setattr(norm, "__class__", Negating),
    "bn subclass": lambda block, norm: setattr(norm.bn, "__class__", Doubling),
    "layer norm": lambda block, norm: setattr(norm, "bn", nn.LayerNorm(norm.bn.num_features)),
    "parametrized": lambda block, norm: parametrize.register_parametrization(norm.bn, "weight", nn.Softplus()),
    "frozen": lambda block, norm: norm.eval().requires_grad_(False),
    "frozen statistics": lambda block, norm: norm.bn.eval(),
    "frozen weight": lambda block, norm: norm.bn.weight.requires_grad_(False),
    "cumulative": lambda block, norm: setattr(norm.bn, "momentum", None),
    "untracked": lambda block, norm: setattr(norm.bn, "track_running_stats", False),
    "uncounted": lambda block, norm: setattr(norm.bn, "num_batches_tracked", None),
    "no statistics": lambda block, norm: [setattr(norm.bn, name, None) for name in ("running_mean", "running_var")],
    "no bias": lambda block, norm: setattr(norm.bn, "bias", None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_children(kind, device, assert_same, change):
    for pick in (lambda block: block.norm1, _last_norm):
        block = _block(kind, device)
        CHANGES[change](block, pick(block))
        assert_same(block.to(device, torch.float64), _input(device))


def test_only_the_shortcut_is_trained(kind, device, assert_same):
    block = _block(kind, device, 2).eval().requires_grad_(False)
    block.downsample.requires_grad_()
    assert_same(block, _input(device), input_gradient=False)
    assert block.downsample[0].kernel.grad.any()


def test_a_hook_on_all_modules_sees_each_in_order(kind, device):
    block, x, calls = _block(kind, device, 2), _input(device), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(module)):
        block(x)
        ours = calls[:-1]
        calls.clear()
        _one_by_one(block, x)
    assert ours == calls


def test_a_dispatch_mode_sees_the_norms(kind, device):
    block, x = _block(kind, device), _input(device)
    with Recorder() as recorder:
        block(x)
    assert sum("batch_norm" in name for name in recorder.names) == (3 if kind is Bottleneck else 2)


def test_pickles_and_inference_mode(kind, device, assert_same):
    block = pickle.loads(pickle.dumps(_block(kind, device, 2)))
    with torch.inference_mode():
        assert_same(block, _input(device), input_gradient=False)


@pytest.fixture(params=["kept", "recomputed"])
def hidden(request, monkeypatch):
    if request.param == "recomputed":
        monkeypatch.setattr(fused, "_RECOMPUTED_BYTES", 0)
    return request.param


def test_a_large_hidden_result_is_made_again(kind, device, assert_same, hidden):
    block, x, saved = _block(kind, device), _input(device), []
    assert_same(copy.deepcopy(block), x)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(len(each)) or each, lambda each: each):
        out = block(x).F
    depth = 3 if kind is Bottleneck else 2
    assert saved.count(len(x)) == 2 + depth + (depth - 1) * (hidden == "kept")
    first, second = (torch.autograd.grad(out.sum(), block.conv2.kernel, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("frozen", ["input", "conv1", "conv2", "norm1"])
def test_some_gradients_are_not_wanted(kind, device, assert_same, hidden, frozen):
    block = _block(kind, device, 2)
    if frozen != "input":
        getattr(block, frozen).requires_grad_(False)
    assert_same(block, _input(device), input_gradient=frozen != "input")


def test_gradcheck_of_a_block_that_is_used_twice(kind, device):
    block, x = _block(kind, device), _input(device, 5)
    inputs = x.F.requires_grad_(), block.norm1.bn.weight

    def call(features, _):
        return block(block(_on(x, features))).F

    assert torch.autograd.gradcheck(call, inputs, check_batched_grad=True, fast_mode=True)
    plain, differentiable = (
        torch.autograd.grad(call(*inputs).sum(), inputs, create_graph=each) for each in (False, True)
    )
    torch.testing.assert_close(plain, differentiable)


def test_a_changed_kernel_is_noticed(kind, device):
    block = _block(kind, device)
    out = block(_input(device)).F
    with torch.no_grad():
        block.conv2.kernel += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_shortcut_that_writes_to_its_input(kind, device, assert_matches):
    block, x = _block(kind, device).eval(), _input(device)
    block.downsample = nn.Sequential(ME.MinkowskiReLU(inplace=True))
    with torch.no_grad():
        assert_matches(block(_on(x, x.F.clone())).F, _one_by_one(block, x).F)


def test_bad_input(kind, device):
    block, x = _block(kind, device), _input(device)
    with pytest.raises(TypeError, match="expected a SparseTensor"):
        block(x.F)
    with pytest.raises(ValueError, match="expected in_channels"):
        block(_on(x, x.F[:, 1:]))
    with pytest.raises(ValueError, match="float32"):
        block(_on(x, x.F.float()))
    with pytest.raises(ValueError, match="dimension"):
        block(ME.SparseTensor(x.F, x.C[:, :2]))


def test_second_derivatives(kind, device, assert_same, hidden):
    def penalty(call):
        def run(block, x):
            gradients = torch.autograd.grad(call(block, x).F.sin().sum(), [x.F, block.conv2.kernel], create_graph=True)
            return _on(x, gradients[0] * gradients[1].square().mean())

        return run

    block, x = _block(kind, device), _input(device)
    twin = copy.deepcopy(block)
    for actual, expected in zip(
        _results(penalty(_whole), block, x), _results(penalty(_one_by_one), twin, x), strict=True
    ):
        torch.testing.assert_close(actual, expected)


def test_checkpointing(kind, device, hidden):
    block = _block(kind, device, bn_momentum=0.0)  # since the forward pass runs twice
    twin, x = copy.deepcopy(block), _input(device)
    ours = _results(lambda block, x: checkpoint(block, x, use_reentrant=False), block, x)
    for actual, expected in zip(ours, _results(_one_by_one, twin, x), strict=True):
        if actual.is_floating_point():
            torch.testing.assert_close(actual, expected)


def test_saved_tensor_hooks(kind, device, assert_same, hidden):
    with torch.autograd.graph.save_on_cpu():
        assert_same(_block(kind, device), _input(device))


def test_compiling(kind, device, assert_same):
    assert_same(_block(kind, device), _input(device), lambda block, x: torch.compile(block, backend="aot_eager")(x))
