"""Layers and functions that act on the features alone."""

import pickle

import pytest
import torch
from torch import nn

import geomops.sparsetensor as ME
import geomops.sparsetensor.MinkowskiFunctional as MF

NAMES = """ReLU ReLU6 LeakyReLU PReLU RReLU ELU SELU CELU GELU SiLU Sigmoid LogSigmoid Tanh Tanhshrink Hardshrink
Hardsigmoid Hardtanh Hardswish Softplus Softshrink Softsign Threshold Softmin Softmax LogSoftmax Dropout AlphaDropout"""
LAYERS = dict.fromkeys(NAMES.split(), ()) | dict.fromkeys(["Softmin", "Softmax", "LogSoftmax"], (1,))
LAYERS |= {"LeakyReLU": (0.3,), "Threshold": (0.1, 7), "Dropout": (0.3,)}


@pytest.fixture
def x(scattered):
    return scattered(20, 4, dtype=torch.float32)


def seeded(call, *args, **kwargs):
    torch.manual_seed(1)
    return call(*args, **kwargs)


def assert_holds(result, x, features):
    assert (type(result), result.coordinate_key, result.coordinate_manager) == (
        type(x),
        x.coordinate_key,
        x.coordinate_manager,
    )
    assert torch.equal(result.F, features)


def test_each_layer_wraps_torchs(x):
    for name, arguments in LAYERS.items():
        layer = pickle.loads(pickle.dumps(getattr(ME, f"Minkowski{name}")(*arguments))).to(x.device)
        plain = getattr(nn, name)(*arguments).to(x.device)
        assert (type(layer).__name__, type(layer.module)) == (f"Minkowski{name}", type(plain))
        assert list(layer.state_dict()) == [f"module.{key}" for key in plain.state_dict()]
        assert_holds(seeded(layer, x), x, seeded(plain, x.F))


def test_a_child_is_called_as_a_module(x):
    layer, seen = ME.MinkowskiReLU(inplace=True), []
    layer.module.register_forward_hook(lambda *call: seen.append(call[2]))
    assert layer(x.detach()).F is x.F is seen[0]
    layer.module = nn.Tanh()
    assert_holds(layer(x), x, x.F.tanh())


def test_linear_and_sinusoidal(x, assert_matches):
    linear, wave = ME.MinkowskiLinear(4, 2).to(x.device), ME.MinkowskiSinusoidal(4, 2).to(x.device)
    assert list(linear.state_dict()) == ["linear.weight", "linear.bias"]
    assert ME.MinkowskiLinear(4, 2, bias=False).linear.bias is None
    assert_holds(linear(x), x, linear.linear(x.F))
    assert {name: each.shape for name, each in wave.named_parameters()} == {
        "kernel": (4, 2),
        "bias": (1, 2),
        "coef": (1, 2),
    }
    assert all(0 <= each.min() <= each.max() < 1 for each in wave.parameters())
    assert_matches(wave(x).F, (x.F.double() @ wave.kernel.double() + wave.bias).sin() * wave.coef)
    for layer in (linear, wave):
        with pytest.raises(ValueError, match="8 channels, expected 4"):
            layer(ME.cat(x, x))


def test_each_function_wraps_torchs(x):
    ones, classes = torch.ones(4, device=x.device), torch.randint(4, [len(x)], device=x.device)
    x = MF.sigmoid(x)
    targets = x.F.detach().round()
    arguments = dict.fromkeys(["softmax", "softmin", "log_softmax"], (1,))
    arguments |= dict.fromkeys(["cross_entropy", "nll_loss", "multi_margin_loss"], (classes,))
    arguments |= {
        "batch_norm": (ones, ones),
        "linear": (torch.eye(4, device=x.device)[:2],),
        "prelu": (ones,),
        "threshold": (0.5, 7),
    }
    arguments |= {"multilabel_margin_loss": (targets.long(),), "gaussian_nll_loss": (targets, targets + 1)}
    for name in MF.__all__:
        is_loss = any(word in name for word in ("loss", "entropy", "kl_div"))
        given = arguments.get(name, (targets,) if is_loss else ())
        options = {"reduction": "sum"} if is_loss else {}
        function = pickle.loads(pickle.dumps(getattr(MF, name)))
        result, expected = (
            seeded(function, x, *given, **options),
            seeded(getattr(nn.functional, name), x.F, *given, **options),
        )
        if is_loss:
            assert torch.equal(result, expected)
        else:
            assert_holds(result, x, expected)
    assert MF.mse_loss(x, x + 2).item() == pytest.approx(4)


def test_bad_inputs_are_named(x):
    for call in (ME.MinkowskiReLU(), ME.MinkowskiLinear(4, 1), MF.relu):
        with pytest.raises(TypeError, match="input is a Tensor"):
            call(x.F)
    with pytest.raises(ValueError, match="linear gave shape"):
        MF.linear(x, x.F[0])
