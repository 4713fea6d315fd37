"""`fuse` on the block styles of real projects and on random blocks: the same results, in fewer calls."""

import copy
import inspect
import io
import random
import re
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


def make_input(model, device, rows=90, dtype=torch.float64, repeats=False):
    """A function from features to the model's kind of tensor, and features for it."""
    cells = torch.randint(200, [rows]) if repeats else torch.randperm(200)[:rows]
    indices = torch.stack([cells % 2, cells // 2 % 10, cells // 20], 1).int().to(device)
    features = torch.randn(rows, WIDTH, dtype=dtype, device=device)
    if any(isinstance(each, spconv.SparseModule) for each in model.modules()):
        return lambda features: spconv.SparseConvTensor(features, indices, [10, 10], 2), features
    return lambda features: ME.SparseTensor(features, indices), features


def prepared(model, device, dtype=torch.float64):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.SyncBatchNorm):
            for value in (module.weight, module.bias, module.running_mean, module.running_var):
                value.data.uniform_(0.5, 1.5)
    return model.to(device, dtype)


def results(model, make, features):
    """The output, the input afterwards, all gradients, and the running statistics."""
    model.zero_grad()
    leaf = features.clone().requires_grad_()
    x = make(leaf * 1)
    out = model(x).features
    if out.requires_grad:
        out.backward(out.detach().cos())
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in (leaf, *model.parameters())]
    return [out, x.features, *gradients, *model.buffers()]


@pytest.fixture
def assert_same(device, assert_matches):
    """Compares two models in each mode, with and without gradients."""

    def check(fused, plain, tolerance=1e-9, modes=(True, False), with_gradients=(True, False), **options):
        arguments = make_input(plain, device, **options)
        for training in modes:
            for gradients in with_gradients:
                fused.train(training), plain.train(training)
                with torch.set_grad_enabled(gradients):
                    pairs = zip(results(fused, *arguments), results(plain, *arguments), strict=True)
                for actual, expected in pairs:
                    assert actual.dtype == expected.dtype
                    assert_matches(actual, expected, tolerance)

    return check


@pytest.fixture
def pair(device):
    def make(model, dtype=torch.float64):
        plain = prepared(model, device, dtype)
        return fuse(copy.deepcopy(plain)), plain

    return make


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
OTHER_BLOCKS = {"strided": lambda: ResNet(2), "projected": lambda: Detector(True), "pre-activation": PreActivation}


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
def test_calls_and_launches_of_a_block(pair, device, style, frozen):
    model = pair(WHOLE_BLOCKS[style](), torch.float32)[0]
    make, features = make_input(model, device, dtype=torch.float32)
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


def test_calls_of_an_unedited_layer(device):
    layer = conv().to(device)
    make, features = make_input(layer, device, dtype=torch.float32)
    x = make(features.requires_grad_())
    grad = layer(x).F
    calls, kernels = profile(lambda: torch.autograd.grad(layer(x).F, (x.F, layer.kernel), grad), device)
    assert calls == {"convolve": 1, "both_gradients": 1}
    assert kernels <= 3 + 3 + 2


def test_a_large_projection_has_an_epilogue(cuda, assert_matches):
    plain = prepared(nn.Sequential(conv(1, bias=True), norm(), ME.MinkowskiReLU()), cuda, torch.float32).eval()
    fused, at = fuse(copy.deepcopy(plain)), torch.arange(70_001, dtype=torch.int32, device=cuda)
    x = ME.SparseTensor(torch.randn(len(at), WIDTH, device=cuda), torch.stack([at * 0, at % 300, at // 300], 1))
    with torch.no_grad():
        assert_matches(fused(x).F, plain(x).F)
        assert "normalize" not in profile(lambda: fused(x), cuda)[0]


def test_repeated_coordinates_and_no_rows(pair, assert_same):
    assert_same(*pair(Detector(True)), repeats=True)
    assert_same(*pair(Detector(True)), rows=0, modes=[False])


@pytest.mark.parametrize("style", [ResNet, Detector, PreActivation])
def test_autocast(pair, device, assert_matches, style):
    fused, plain = pair(nn.Sequential(style(), style()), torch.float32)
    make, features = make_input(plain, device, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        for training in (True, False):
            actual, expected = (each.train(training)(make(features)).features for each in (fused, plain))
            assert actual.dtype == expected.dtype
            assert_matches(actual, expected, 0.05)


def test_second_derivatives(pair, device):
    model = pair(PreActivation())[0]
    make, features = make_input(model, device, rows=5)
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
        lambda model: model.norm2.bn.register_forward_hook(lambda *arguments: arguments[2] * 3),
        lambda model: model.conv1.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2),
        lambda model: setattr(model.norm1.bn, "momentum", None),
    ]
    for change in changes:
        for model in models:
            change(model)
        assert_same(*models)


def test_hooks_on_all_modules_and_on_containers_still_run(pair, device):
    model = pair(Containers())[0]
    make, features = make_input(model, device)
    model(make(features))
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(make(features))
    assert set(seen) == set(model.modules())
    seen.clear()
    model.body.register_forward_hook(lambda module, *_: seen.append(module))
    model(make(features))
    assert seen == [model.body]


def test_under_checkpointing_and_the_compiler(pair, device, assert_matches):
    fused, plain = (each.eval() for each in pair(ResNet()))
    make, features = make_input(plain, device)
    expected = results(plain, make, features)
    torch.compiler.reset()
    compiled = torch.compile(fused, backend="eager")
    for call in (lambda x: checkpoint(fused, x, use_reentrant=False), compiled):
        fused.zero_grad()
        out = call(make(features)).F
        out.backward(out.detach().cos())
        assert_matches(out, expected[0], 1e-9)
        assert_matches(fused.conv1.kernel.grad, plain.conv1.kernel.grad, 1e-9)


# Forwards that must be left, wholly or in part

CALLS = 0


def _head(self, x):
    return self.norm1(self.conv1(x))


def used_twice(self, x):
    y = _head(self, x)
    return self.relu(y * 1) + y + self.relu(y)


def changes_its_input(self, x):
    y = _head(self, x)
    self.relu(x)
    return self.relu(y + x)


def adds_into_its_input(self, x):
    x += _head(self, x)
    return MEF.relu(x)


def branches_on_data(self, x):
    y = _head(self, x)
    return self.relu(y) if y.F.sum() > 0 else y


def branches_on_mode(self, x):
    y = _head(self, x)
    return self.relu(y) if self.training else y * 2


def counts(self, x):
    self.calls += 1
    return self.relu(_head(self, x)) * self.calls


def appends(self, x):
    self.seen.append(1)
    return self.relu(_head(self, x)) * len(self.seen)


def counts_globally(self, x):
    global CALLS
    CALLS += 1
    return self.relu(_head(self, x))


def asks_for_none(self, x):
    extra = self.nothing(x)
    y = self.relu(_head(self, x))
    return y if extra is None else y + extra


def asks_for_identity(self, x):
    other = self.same(x)
    return self.relu(_head(self, x)) * (2 if other is x else 3)


def asks_for_the_class(self, x):
    y = self.same(x)
    return self.relu(_head(self, y)) * (2 if isinstance(y, ME.SparseTensor) else 3)


def catches(self, x):
    y = self.relu(_head(self, x))
    try:
        return self.wrong(y)
    except ValueError:
        return y


def reads_what_a_child_left(self, x):
    self.same(x)
    y = self.relu(_head(self, x))
    return y if self.same.last is None else y + self.same.last


def reads_a_shared_list(self, x):
    self.same(x)
    return self.relu(_head(self, x)) * len(self.same_log)


def shares_a_norm(self, x):
    y = _head(self, x)
    return MEF.relu(y + self.norm1(self.conv2(x)))


def adds_on_other_coordinates(self, x):
    return self.relu(self.norm1(self.down(x)) + self.spread(x))


def goes_without_gradients(self, x):
    with torch.no_grad():
        y = self.conv1(x)
    return self.relu(self.norm1(y))


class Nothing(nn.Module):
    def forward(self, x):
        return None


class Same(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.log = None, []

    def forward(self, x):
        self.last = x.F.detach() * 2
        self.log.append(1)
        return x


class Awkward(ResNet):
    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.nothing, self.same = 0, [], Nothing(), Same()
        self.same_log, self.wrong = self.same.log, ME.MinkowskiConvolution(3, 3, 1, dimension=2)
        self.down, self.spread = conv(2, 2), conv(3, 2, expand_coordinates=True)


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (used_twice, "used twice"),
        (changes_its_input, "might change its input"),
        (adds_into_its_input, "fused conv1, norm1$"),
        (branches_on_data, "branches on its data"),
        (branches_on_mode, "fused conv1, norm1$"),
        (counts, "assigns to calls"),
        (appends, "uses append"),
        (counts_globally, "assigns to a variable"),
        (asks_for_none, "with `is`"),
        (asks_for_identity, "with `is`"),
        (asks_for_the_class, "what kind"),
        (catches, "catches errors"),
        (reads_what_a_child_left, "with `is`"),
        (reads_a_shared_list, "reads a list"),
        (shares_a_norm, "fused conv2, norm1, add, relu"),
        (adds_on_other_coordinates, "fused down, norm1$"),
        (goes_without_gradients, "a `with` block"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_what_cannot_be_proved_is_left(pair, assert_same, forward, words):
    before = CALLS
    fused, plain = pair(type("Block", (Awkward,), {"forward": forward})())
    writes = forward in (changes_its_input, adds_into_its_input)  # to a value that backward would need
    assert_same(fused, plain, with_gradients=[False] if writes else [True, False])
    assert re.search(words, explain_fusion(fused), re.MULTILINE)
    assert CALLS - before == (8 if forward is counts_globally else 0)


def test_subclasses_and_hooks_are_left(pair, assert_same):
    class Doubled(ME.MinkowskiBatchNorm):
        def forward(self, x):
            return super().forward(x) * 2

    block = Functional()
    block.norm1 = Doubled(WIDTH)
    block.norm2.register_forward_hook(lambda *arguments: arguments[2] * 3)
    assert_same(*pair(block))
    assert explain_fusion(block).splitlines() == [
        "(model): left norm1, because it is a subclass",
        "(model): left norm2, because it has a hook, or holds something unusual",
    ]


def test_features_of_another_rank(pair, device):
    model = pair(Detector())[0]
    make, features = make_input(model, device)
    model(x := make(features))
    with pytest.raises(AssertionError, match="x has 3 axes"):
        model(x.replace_feature(features[..., None]))


def test_arguments_by_name_and_several_results(device, assert_matches):
    class Conditioned(ResNet):
        def forward(self, x, shift=None, *, scale=1.0):
            y = _head(self, x)
            y = self.relu(y if shift is None else y + shift)
            return {"both": [y, y.F * scale]}

    plain = prepared(Conditioned(), device).eval()
    fused = fuse(copy.deepcopy(plain))
    make, features = make_input(plain, device)
    for arguments in ({}, {"shift": features}, {"shift": features[0], "scale": 2.0}, {"scale": 3.0}, {"shift": 1.5}):
        actual, expected = (each(x=make(features), **arguments)["both"] for each in (fused, plain))
        assert_matches(actual[0].F, expected[0].F)
        assert_matches(actual[1], expected[1])


class RandomBlock(nn.Module):
    """Each step mostly takes the newest value, and sometimes an older one."""

    def __init__(self, draw, is_spconv):
        super().__init__()
        self.is_spconv, self.steps = is_spconv, []
        make = subm if is_spconv else conv
        self.convs = nn.ModuleList(make(draw.choice((1, 3)), bias=draw.random() < 0.3) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm1d(WIDTH) if is_spconv else norm() for _ in range(3))
        relu = nn.ReLU if is_spconv else ME.MinkowskiReLU
        self.relus = nn.ModuleList([relu(), relu(), relu(inplace=True)])
        follows = {"conv": "norm", "norm": "add", "add": "relu", "relu": "conv", "iadd": "relu", "scale": "conv"}
        kind = "relu"
        for count in range(1, draw.randint(4, 14)):
            kind = follows[kind] if draw.random() < 0.6 else draw.choice(list(follows))
            source = count - 1 if draw.random() < 0.8 else draw.randrange(count)
            self.steps.append((kind, draw.randrange(3), source, draw.randrange(count), draw.random() < 0.5))

    def on_features(self, function, x):
        return x.replace_feature(function(x.features)) if self.is_spconv else function(x)

    def forward(self, x):
        values = [x]
        for kind, number, source, other, swapped in self.steps:
            y, z = values[source], values[other]
            if kind == "conv":
                y = self.convs[number](y)
            elif kind in ("norm", "relu"):
                y = self.on_features(getattr(self, kind + "s")[number], y)
            elif kind == "scale":
                y = self.on_features(lambda each: each * 0.5, y)
            elif kind == "iadd":
                y += z
            elif self.is_spconv and number:
                y = y.replace_feature(z.features + y.features if swapped else y.features + z.features)
            else:
                y = z + y if swapped else y + z
            values.append(y)
        return values[-1]


@pytest.mark.parametrize("is_spconv", [False, True])
def test_random_blocks(pair, device, assert_matches, assert_same, is_spconv):
    fused_blocks = 0
    for seed in range(60):
        fused, plain = pair(RandomBlock(random.Random(seed), is_spconv))
        fused_blocks += "fused" in explain_fusion(fused)
        make, features = make_input(plain, device, rows=30)
        try:
            results(copy.deepcopy(plain), make, features)
        except RuntimeError:  # it writes to a value that its own backward needs
            with torch.no_grad():
                for actual, expected in zip(*(results(each, make, features) for each in (fused, plain)), strict=True):
                    assert_matches(actual, expected, 1e-9)
        else:
            assert_same(fused, plain, rows=30)
    assert fused_blocks > 40
