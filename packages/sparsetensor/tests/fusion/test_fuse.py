"""`fuse` on the block styles of real projects: the same results, in fewer calls."""

import copy
import inspect
import io
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import geomops.sparsetensor as ME
from geomops.sparsetensor import MinkowskiFunctional as MEF
from geomops.sparsetensor import explain_fusion, fuse, spconv

WIDTH = 8


def conv(size=3, stride=1, **options):
    return ME.MinkowskiConvolution(WIDTH, WIDTH, size, stride, dimension=2, **options)


def norm():
    return ME.MinkowskiBatchNorm(WIDTH)


def subm(size=3, **options):
    return spconv.SubMConv2d(WIDTH, WIDTH, size, **options)


class ResNet(nn.Module):
    def __init__(self, stride=1, bias=False):
        super().__init__()
        self.conv1, self.norm1, self.conv2, self.norm2 = conv(3, stride, bias=bias), norm(), conv(bias=bias), norm()
        self.relu = ME.MinkowskiReLU(inplace=True)
        self.downsample = nn.Sequential(conv(1, stride), norm()) if stride > 1 else None

    def forward(self, x):
        residual = x
        out = self.relu(self.norm1(self.conv1(x)))
        out = self.norm2(self.conv2(out))
        if self.downsample is not None:
            residual = self.downsample(x)
        out += residual
        return self.relu(out)


class Functional(ResNet):
    def forward(self, x):
        return MEF.relu(x + self.norm2(self.conv2(MEF.relu(self.norm1(self.conv1(x))))))


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = conv(), norm()

    def forward(self, x):
        return self.norm(self.conv(x))


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.shortcut = nn.Sequential(conv(), norm(), ME.MinkowskiReLU(), Unit()), nn.Identity()
        self.relu = ME.MinkowskiReLU()

    def forward(self, x):
        return self.relu(self.body(x) + self.shortcut(x))


class Excited(ResNet):
    """Squeeze and excitation: a part that is not followed gives the value that is added to."""

    def __init__(self):
        super().__init__()
        self.gate = Gate()

    def forward(self, x):
        out = self.gate(self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x))))))
        out += x
        return self.relu(out)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.weigh = nn.Sequential(ME.MinkowskiGlobalAvgPooling(), ME.MinkowskiLinear(WIDTH, WIDTH))
        self.multiply = ME.MinkowskiBroadcastMultiplication()

    def forward(self, x):
        return self.multiply(x, self.weigh(x))


class Inherited(ResNet):
    """A head on its parent's forward, which imports what it needs and scales its rows to length one."""

    def forward(self, x):
        import geomops.sparsetensor as sparse

        out = sparse.cat(super().forward(x), x)
        features = out.F / torch.norm(out.F, dim=1, keepdim=True).clamp(min=0.1)
        return x.__class__(features, coordinate_map_key=out.coordinate_map_key, coordinate_manager=x.coordinate_manager)


def replace_feature(tensor, features):
    """The helper of projects that serve both generations of spconv."""
    if "replace_feature" in tensor.__dir__():
        return tensor.replace_feature(features)
    tensor.features = features
    return tensor


class Detector(spconv.SparseModule):
    def __init__(self, projects=False):
        super().__init__()
        self.conv1, self.conv2, self.relu = subm(indice_key="a"), subm(indice_key="a"), nn.ReLU()
        self.bn1, self.bn2, self.second = nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH), "bn2"
        layers = (subm(1, bias=False), nn.BatchNorm1d(WIDTH)) if projects else (nn.Identity(),)
        self.shortcut = spconv.SparseSequential(*layers)

    @property
    def norm2(self):
        return getattr(self, self.second)

    def forward(self, x):
        assert x.features.dim() == 2, f"x has {x.features.dim()} axes"
        out = self.conv1(x)
        out = replace_feature(out, self.bn1(out.features))
        out = self.conv2(replace_feature(out, self.relu(out.features)))
        out = replace_feature(out, self.norm2(out.features))
        out = replace_feature(out, out.features + self.shortcut(x).features)
        return replace_feature(out, self.relu(out.features))


class OnFeatures(Detector):
    def forward(self, x):
        out = self.conv1(x)
        out = self.conv2(out.replace_feature(functional.relu(self.bn1(out.features), inplace=True)))
        features = self.bn2(out.features)
        features += x.features
        return out.replace_feature(features.relu_())


class PreActivation(Detector):
    def forward(self, x):
        out = self.conv1(x.replace_feature(self.relu(self.bn1(x.features))))
        return self.conv2(out.replace_feature(self.relu(self.bn2(out.features)))) + x


def _is_nested(event):
    """An op that needs a gradient is dispatched again, below autograd."""
    parent = event.cpu_parent
    while parent is not None and parent.name != event.name:
        parent = parent.cpu_parent
    return parent is not None


def profile(call, device):
    """Counts of our native calls, of torch's norms and ReLUs, and of kernels."""
    kinds = [torch.profiler.ProfilerActivity.CPU] + [torch.profiler.ProfilerActivity.CUDA] * (device.type == "cuda")
    with torch.profiler.profile(activities=kinds) as profiler:
        call()
        torch.cuda.synchronize() if device.type == "cuda" else None
    events = profiler.events()
    wanted = "geomops_sparsetensor::", "aten::batch_norm", "aten::relu"
    calls = Counter(
        each.name.split("::")[1] for each in events if each.name.startswith(wanted) and not _is_nested(each)
    )
    return calls, sum(each.device_type == torch.autograd.DeviceType.CUDA for each in events)


WHOLE_BLOCKS = {
    "resnet": ResNet,
    "biased": lambda: ResNet(bias=True),
    "functional": Functional,
    "containers": Containers,
    "synchronised": lambda: ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(ResNet()),
    "detector": Detector,
    "synchronised detector": lambda: nn.SyncBatchNorm.convert_sync_batchnorm(Detector()),
    "on features": OnFeatures,
}
OTHER_BLOCKS = {
    "strided": lambda: ResNet(2),
    "projected": lambda: Detector(True),
    "pre-activation": PreActivation,
    "excited": Excited,
    "inherited": Inherited,
}


@pytest.mark.parametrize("style", WHOLE_BLOCKS | OTHER_BLOCKS)
def test_real_styles(pair, assert_same, style):
    fused, plain = pair((WHOLE_BLOCKS | OTHER_BLOCKS)[style]())
    assert_same(fused, plain)
    report = explain_fusion(fused)
    assert "fused" in report
    assert "because" not in report
    assert list(fused.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("style", WHOLE_BLOCKS)
def test_calls_and_launches_of_a_block(make_input, pair, device, style, frozen):
    model = pair(WHOLE_BLOCKS[style](), torch.float32)[0]
    make, features = make_input(model, dtype=torch.float32)
    x = make(features.requires_grad_())
    kept = model(x)  # and with it the tables
    with torch.no_grad():
        calls, kernels = profile(lambda: model.eval()(x), device)
    assert calls == {"convolve_normalize": 2}
    # A layer packs, multiplies, and adds up its parts if it is small. Indices that a program holds are compared.
    assert kernels <= 2 * 3 + 3 * isinstance(x, spconv.SparseConvTensor)

    model.train(not frozen)
    calls, _ = profile(lambda: torch.autograd.grad(model(x).features, x.features, kept.features), device)
    forward = "normalize" if frozen else "batch_norm"
    assert calls == {"convolve": 2, forward: 2, "batch_norm_gradients": 2, "both_gradients": 2}


def test_calls_of_an_unedited_layer(make_input, device):
    layer = conv().to(device)
    make, features = make_input(layer, dtype=torch.float32)
    x = make(features.requires_grad_())
    grad = layer(x).F
    calls, kernels = profile(lambda: torch.autograd.grad(layer(x).F, (x.F, layer.kernel), grad), device)
    assert calls == {"convolve": 1, "both_gradients": 1}
    assert kernels <= 3 + 3 + 2


def test_a_large_projection_has_an_epilogue(cuda, assert_matches):
    plain = nn.Sequential(conv(1, bias=True), norm(), ME.MinkowskiReLU()).to(cuda).eval()
    for value in (*plain[1].parameters(), plain[1].bn.running_mean, plain[1].bn.running_var):
        value.data.uniform_(0.5, 1.5)
    fused, at = fuse(copy.deepcopy(plain)), torch.arange(70_001, dtype=torch.int32, device=cuda)
    x = ME.SparseTensor(torch.randn(len(at), WIDTH, device=cuda), torch.stack([at * 0, at % 300, at // 300], 1))
    with torch.no_grad():
        assert_matches(fused(x).F, plain(x).F)
        assert "normalize" not in profile(lambda: fused(x), cuda)[0]


def test_the_input_of_a_frozen_convolution_may_be_written_to(pair, assert_same):
    class InPlace(Unit):
        def forward(self, x):
            x += self.norm(self.conv(x))
            return x

    block = InPlace()
    block.conv.requires_grad_(False)
    assert_same(*pair(block))


def test_repeated_coordinates_and_no_rows(pair, assert_same):
    assert_same(*pair(Detector(True)), repeats=True)
    assert_same(*pair(Detector(True)), rows=0, modes=[False])


@pytest.mark.parametrize("style", [ResNet, Detector, PreActivation])
def test_autocast(make_input, pair, device, assert_matches, style):
    fused, plain = pair(nn.Sequential(style(), style()), torch.float32)
    make, features = make_input(plain, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        for training in (True, False):
            actual, expected = (each.train(training)(make(features)).features for each in (fused, plain))
            assert actual.dtype == expected.dtype
            assert_matches(actual, expected, 0.05)


def test_second_derivatives(make_input, pair):
    model = pair(PreActivation())[0]
    make, features = make_input(model, rows=5)
    assert torch.autograd.gradgradcheck(lambda each: model(make(each)).features, features.requires_grad_())


def test_copies_and_files_are_models_of_their_own(pair, assert_same):
    fused, plain = pair(nn.Sequential(ResNet(), ResNet(2)))
    assert_same(fused, plain)
    torch.save(fused, file := io.BytesIO())
    copies = copy.deepcopy(fused), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for each in fused.parameters():
        each.data.zero_()
    for other in copies:
        assert other[0].forward.__wrapped__.__self__ is other[0]
        assert_same(other, copy.deepcopy(plain))


def test_folding_before_and_after(pair, assert_same):
    fused, plain = (each.eval() for each in pair(nn.Sequential(conv(), norm(), ME.MinkowskiReLU())))
    for model in (ME.fold_batch_norm(fused), fuse(ME.fold_batch_norm(plain))):
        assert type(model[1]) is nn.Identity
        assert_same(model, ME.fold_batch_norm(plain), modes=[False])


def test_a_replica_uses_its_own_layers():
    replica = fuse(ResNet())._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


def test_fusing_twice_and_the_signature():
    model = fuse(fuse(ResNet()))
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    with pytest.raises(TypeError, match="model is a dict"):
        fuse({})


def test_it_follows_later_changes(pair, assert_same):
    models = pair(ResNet())
    changes = [
        lambda model: model.conv1.kernel.data.mul_(2),
        lambda model: setattr(model.norm1.bn, "eps", 0.5),
        lambda model: model.norm1.bn.requires_grad_(False),
        lambda model: setattr(model, "downsample", ME.MinkowskiTanh()),
        lambda model: setattr(model.relu, "module", nn.LeakyReLU()),
        lambda model: setattr(model, "relu", ME.MinkowskiReLU()),
        lambda model: setattr(model, "__class__", Functional),
        lambda model: setattr(model, "__class__", ResNet),
        lambda model: model.norm2.bn.register_forward_hook(lambda *arguments: arguments[2] * 3),
        lambda model: model.conv1.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2),
        lambda model: setattr(model.norm1.bn, "momentum", None),
    ]
    for change in changes:
        for model in models:
            change(model)
        assert_same(*models)


def test_hooks_on_all_modules_and_on_containers_still_run(make_input, pair):
    model = pair(Containers())[0]
    make, features = make_input(model)
    model(make(features))
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(make(features))
    assert set(seen) == set(model.modules())
    seen.clear()
    model.body.register_forward_hook(lambda module, *_: seen.append(module))
    model(make(features))
    assert seen == [model.body]


def test_under_checkpointing_and_the_compiler(make_input, results, pair, assert_matches):
    fused, plain = (each.eval() for each in pair(ResNet()))
    make, features = make_input(plain)
    expected = results(plain, make, features)
    torch.compiler.reset()
    compiled = torch.compile(fused, backend="eager")
    for call in (lambda x: checkpoint(fused, x, use_reentrant=False), compiled):
        fused.zero_grad()
        out = call(make(features)).F
        out.backward(out.detach().cos())
        assert_matches(out, expected[0], 1e-9)
        assert_matches(fused.conv1.kernel.grad, plain.conv1.kernel.grad, 1e-9)


def test_features_of_another_rank(make_input, pair):
    model = pair(Detector())[0]
    make, features = make_input(model)
    model(x := make(features))
    with pytest.raises(AssertionError, match="x has 3 axes"):
        model(x.replace_feature(features[..., None]))


def test_arguments_by_name_and_several_results(pair, make_input, assert_matches):
    class Conditioned(ResNet):
        def forward(self, x, shift=None, *, scale=1.0):
            y = self.norm1(self.conv1(x))
            y = self.relu(y if shift is None else y + shift)
            return {"both": [y, y.F * scale]}

    fused, plain = pair(Conditioned().eval())
    make, features = make_input(plain)
    for arguments in ({}, {"shift": features}, {"shift": features[0], "scale": 2.0}, {"scale": 3.0}, {"shift": 1.5}):
        actual, expected = (each(x=make(features), **arguments)["both"] for each in (fused, plain))
        assert_matches(actual[0].F, expected[0].F)
        assert_matches(actual[1], expected[1])


def test_each_value_of_a_flag_has_its_own_trace(pair, make_input, device, assert_matches):
    class Flagged(ResNet):
        def forward(self, x, activate):
            y = self.norm1(self.conv1(x))
            return self.relu(y) if activate is True else y

    fused, plain = pair(Flagged().eval())
    make, features = make_input(plain)
    with torch.no_grad():
        for flag in (True, False, 1, True):
            assert_matches(fused(make(features), flag).F, plain(make(features), flag).F)
        assert "relu" not in profile(lambda: fused(make(features), True), device)[0]
        assert "convolve_normalize" in profile(lambda: fused(make(features), False), device)[0]
