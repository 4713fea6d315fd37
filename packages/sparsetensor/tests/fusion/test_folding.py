"""A model with its batch norms folded gives the results of the original, which is left as it was."""

import copy
import pickle

import pytest
import torch
from torch import nn

import geomops.sparsetensor as ME
from geomops.sparsetensor.modules.resnet_block import BasicBlock, Bottleneck


def _convolution(size=3, stride=1, kind=ME.MinkowskiConvolution, **options):
    return kind(8, 8, size, stride, dimension=2, **options)


def _trained(model, device="cpu"):
    for name, value in model.state_dict().items():
        if "bn." in name and value.is_floating_point():
            value.uniform_(0.5, 1.5)
    return model.to(device, torch.float64).eval()


def _norms(model):
    return sum(isinstance(each, ME.MinkowskiBatchNorm) for each in model.modules())


def _input(device="cpu"):
    return ME.SparseTensor(torch.randn(200, 8).double(), torch.randint(12, (200, 3)).int() // 2, device=device)


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = _convolution(), ME.MinkowskiBatchNorm(8)

    def forward(self, x):
        return self.norm(self.conv(x))


class Parallel(nn.Sequential):
    def forward(self, x):
        return self[0](x) + self[1](x)


class Reordered(BasicBlock):
    def forward(self, x):
        return self.conv2(self.norm2(self.conv1(self.norm1(x))))


@pytest.mark.parametrize("gradients", [False, True])
def test_sequences_and_blocks(device, assert_matches, gradients):
    shortcut = nn.Sequential(_convolution(1, 2), ME.MinkowskiBatchNorm(8))
    layers = [
        *(_convolution(bias=True), ME.MinkowskiBatchNorm(8, eps=0.3), ME.MinkowskiReLU()),
        BasicBlock(8, 8, 2, downsample=shortcut, dimension=2),
        Bottleneck(8, 2, dimension=2),
        *(_convolution(2, 2, ME.MinkowskiConvolutionTranspose), ME.MinkowskiSyncBatchNorm(8)),
        *(_convolution(2, 1, ME.MinkowskiGenerativeConvolutionTranspose), ME.MinkowskiBatchNorm(8, affine=False)),
    ]
    model, x = _trained(nn.Sequential(*layers), device), _input(device)
    before = copy.deepcopy(model.state_dict())
    folded = pickle.loads(pickle.dumps(ME.fold_batch_norm(model)))
    assert _norms(folded) == 0
    assert not any(each.training for each in folded.modules())
    with torch.set_grad_enabled(gradients):
        out = folded(x).F
        assert out.requires_grad == gradients
        assert_matches(out, model(x).F)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_half_model(device, assert_matches):
    model, x = _trained(BasicBlock(8, 8, dimension=2), device), _input(device)
    with torch.no_grad():
        expected = model(x).F
        assert_matches(ME.fold_batch_norm(model.half())(x.half()).F, expected)


def test_named_pairs(assert_matches):
    model, x = _trained(nn.Sequential(Joined())), _input()
    assert _norms(ME.fold_batch_norm(model)) == 1
    folded = ME.fold_batch_norm(model, [("0.conv", "0.norm")])
    assert _norms(folded) == 0
    assert_matches(folded(x).F, model(x).F)


def test_a_convolution_that_is_used_twice(assert_matches):
    shared = _convolution()
    model, x = _trained(nn.Sequential(shared, ME.MinkowskiBatchNorm(8), shared)), _input()
    folded = ME.fold_batch_norm(model)
    assert _norms(folded) == 0
    assert_matches(folded(x).F, model(x).F)


def _hooked():
    model = nn.Sequential(_convolution(), ME.MinkowskiBatchNorm(8))
    model[0].register_forward_hook(lambda module, inputs, out: out * out)
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(_convolution(), ME.MinkowskiReLU(), ME.MinkowskiBatchNorm(8)),
        lambda: nn.Sequential(_convolution(), ME.MinkowskiBatchNorm(8, track_running_stats=False)),
        lambda: Parallel(_convolution(), ME.MinkowskiBatchNorm(8)),
        lambda: Reordered(8, 8, dimension=2),
        _hooked,
    ],
)
def test_what_cannot_be_folded_is_left(assert_matches, build):
    model, x = _trained(build()), _input()
    folded = ME.fold_batch_norm(model)
    assert _norms(folded) == _norms(model)
    assert_matches(folded(x).F, model(x).F)


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([("conv", "missing")], "pairs names 'missing'"),
        ([("norm", "conv")], "expected one of our convolutions"),
        ([("conv", "norm.bn")], "expected a MinkowskiBatchNorm"),
        ([("conv", "norm"), ("conv", "norm")], "the second is a Identity"),
        (("conv", "norm"), "pairs holds 'conv'"),
    ],
)
def test_bad_pairs(pairs, message):
    with pytest.raises(ValueError, match=message):
        ME.fold_batch_norm(Joined().eval(), pairs)


def test_bad_models():
    with pytest.raises(ValueError, match="training mode"):
        ME.fold_batch_norm(Joined())
    with pytest.raises(TypeError, match="expected a torch"):
        ME.fold_batch_norm(Joined().state_dict())
