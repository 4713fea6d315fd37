"""The behaviour that users of the originals rely on, and the errors."""

import pickle
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

import geomops.correlation
from geomops.correlation import Correlation, SpatialCorrelationSampler, reference, spatial_correlation_sample

VECTORS = Path(__file__).parent / "correlation.npz"
with np.load(VECTORS) as file:
    CASES = sorted({key.split("/")[0] for key in file.files})


@pytest.mark.parametrize("case", CASES)
def test_recorded_vectors(device, load_vectors, assert_matches, case):
    args, tensors = load_vectors(VECTORS, case, device)
    op = getattr(geomops.correlation, args.pop("op"))
    inputs = [tensors[name].requires_grad_() for name in ("input1", "input2")]
    output = op(*inputs, **args) if op is spatial_correlation_sample else op(**args)(*inputs)
    results = (output, *torch.autograd.grad(output, inputs, tensors["grad_output"]))
    for result, name in zip(results, ("output", "grad_input1", "grad_input2"), strict=True):
        assert result.dtype == inputs[0].dtype
        assert_matches(result, tensors[name], 0 if case == "float16" else None)


def test_reference_is_the_formula():
    input1, input2 = torch.randn(2, 1, 2, 5, 6, dtype=torch.float64)
    output = reference.spatial_correlation_sample(input1, input2, (2, 3), (4, 3), (1, 2), (1, 2), (2, 1), (2, 7))
    expected = torch.zeros(1, 4, 3, 5, 4, dtype=torch.float64)
    for i, j, y, x, u, v in product(*map(range, (4, 3, 5, 4, 2, 3))):
        row, column, dy, dx = y - 1 + 2 * u, 2 * x - 2 + v, (i - 1) * 2, (j - 1) * 7
        if 0 <= row < 5 and 0 <= row + dy < 5 and 0 <= column < 6 and 0 <= column + dx < 6:
            expected[0, i, j, y, x] += input1[0, :, row, column] @ input2[0, :, row + dy, column + dx]
    torch.testing.assert_close(output, expected)


def test_modules_keep_their_arguments_and_read_them_at_every_call():
    x = torch.ones(1, 1, 4, 4)
    layer, sampler = Correlation(stride=[1, 2]), SpatialCorrelationSampler(patch_size=(1, 3))
    assert (layer.stride, sampler.patch_size) == ([1, 2], (1, 3))
    assert not layer.state_dict()
    assert not sampler.state_dict()
    layer.max_displacement, sampler.padding = np.int64(2), 1
    assert layer(x, x).shape == (1, 5, 5, 4, 2)
    assert sampler(x, x).shape == (1, 1, 3, 6, 6)


def test_repr_and_pickle():
    rest = "stride=1, padding=0, dilation=1, dilation_patch=1)"
    assert repr(Correlation()) == f"Correlation(kernel_size=1, max_displacement=1, {rest}"
    assert repr(SpatialCorrelationSampler()) == f"SpatialCorrelationSampler(kernel_size=1, patch_size=1, {rest}"
    for layer in (Correlation(3, 2), SpatialCorrelationSampler(3, 2)):
        assert b"._correlation" not in pickle.dumps(layer)
        assert repr(pickle.loads(pickle.dumps(layer))) == repr(layer)


def test_sizes_not_divisible_by_four(device):
    ones = torch.ones(1, 32, 11, 11, device=device)
    inside = torch.tensor([[0 <= at + shift < 11 for at in range(11)] for shift in (-1, 0, 1)], device=device)
    assert torch.equal(Correlation()(ones, ones)[0], 32.0 * (inside[:, None, :, None] & inside[None, :, None, :]))


def test_runs_on_the_inputs_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    ones = torch.ones(1, 512, 12, 27, device="cuda:1")
    with torch.cuda.device(0):
        assert (spatial_correlation_sample(ones, ones) == 512).all()
        assert torch.cuda.current_device() == 0


def test_no_shift_is_a_product(device):
    input1, input2 = torch.tensor([[[[[2.0, 3.0]]]], [[[[4.0, 5.0]]]]], device=device)
    assert Correlation(max_displacement=0)(input1, input2).tolist() == [[[[[8.0, 15.0]]]]]


def test_long_sums(device, float_dtype):
    ones = torch.ones(1, 16384, 1, 1, device=device, dtype=float_dtype)
    assert spatial_correlation_sample(ones, ones).item() == 16384


def test_flownet_settings(device):
    x = torch.randn(1, 2, 48, 64, device=device)
    assert SpatialCorrelationSampler(patch_size=21, dilation_patch=2)(x, x).shape == (1, 21, 21, 48, 64)


@pytest.mark.parametrize(
    ("shape", "padding", "expected"),
    [((0, 3, 4, 5), 0, (0, 3, 3, 4, 5)), ((2, 0, 4, 5), 0, (2, 3, 3, 4, 5)), ((1, 2, 0, 5), 1, (1, 3, 3, 2, 7))],
)
def test_empty_inputs(device, float_dtype, shape, padding, expected):
    x = torch.ones(shape, device=device, dtype=float_dtype, requires_grad=True)
    output = Correlation(padding=padding)(x, x)
    assert torch.equal(output, x.new_zeros(expected))
    assert torch.autograd.grad(output.sum(), x)[0].shape == shape


def test_settings_at_their_limits(device, check):
    input1, input2 = torch.randn(2, 1, 2, 3, 4, device=device)
    check(input1, input2, patch_size=3, dilation_patch=2**27)
    far = spatial_correlation_sample(input1, input2, stride=2**28, padding=2**28)
    expected = torch.zeros(1, 1, 1, 3, 3, device=device)
    expected[..., 1, 1] = input1[0, :, 0, 0] @ input2[0, :, 0, 0]
    torch.testing.assert_close(far, expected)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(device, half):
    wide = torch.randn(1, 4, 5, 6, device=device)
    narrow, layer = wide.to(half).requires_grad_(), Correlation()
    with torch.autocast(device.type, half):
        assert layer(wide, wide).dtype == torch.float32
        assert layer(narrow, narrow).dtype == half
        mixed = layer(narrow, wide)
    assert torch.equal(mixed, layer(narrow.float(), wide))
    assert torch.autograd.grad(mixed.sum(), narrow)[0].dtype == half
    with pytest.raises(RuntimeError, match=r"input2 is .*float32, expected input1's dtype"):
        layer(narrow, wide)


@pytest.mark.parametrize("where", ["real", "meta"])
@pytest.mark.parametrize(
    ("shapes", "settings", "message"),
    [
        ([(2, 4, 4), (2, 4, 4)], {}, "input1 has shape .* expected 4 axes"),
        ([(1, 2, 4, 4), (1, 2, 4, 5)], {}, r"input2 has shape \[1, 2, 4, 5\]"),
        ([(1, 2, 0, 4), (1, 2, 0, 4)], {}, "padded height, 0"),
        (None, {"kernel_size": 0}, "kernel_size is 0"),
        (None, {"patch_size": (3, 0)}, "patch_size is 0 along the width"),
        (None, {"stride": -1}, "stride is -1"),
        (None, {"padding": (-1, 0)}, "padding is -1 along the height"),
        (None, {"dilation": 0}, "dilation is 0"),
        (None, {"dilation_patch": 0}, "dilation_patch is 0"),
        (None, {"kernel_size": (1, 3), "dilation": 2}, "span 5 pixels.* width, 4"),
        (None, {"stride": (1, 2, 3)}, "stride has 3 entries"),
        (None, {"stride": 2**70}, "stride is .* too large"),
    ],
)
def test_bad_shapes_and_settings(device, where, shapes, settings, message):
    inputs = [torch.ones(shape, device=device if where == "real" else where) for shape in shapes or [(1, 2, 4, 4)] * 2]
    with pytest.raises(ValueError, match=message):
        spatial_correlation_sample(*inputs, **settings)


def test_other_errors(device):
    x = torch.ones(1, 2, 4, 4, device=device)
    with pytest.raises(ValueError, match="max_displacement is -1"):
        Correlation(max_displacement=-1)(x, x)
    with pytest.raises(TypeError, match="max_displacement has a tuple"):
        Correlation(max_displacement=(1, 2))(x, x)
    with pytest.raises(TypeError, match="stride has a float"):
        Correlation(stride=1.0)(x, x)
    with pytest.raises(TypeError, match="input2 is a list"):
        Correlation()(x, [1])
    with pytest.raises(ValueError, match="input1 is int64"):
        Correlation()(x.long(), x.long())
    with pytest.raises(ValueError, match="padding is 4294967296"):
        Correlation(padding=2**32)(x, x)
    with pytest.raises(ValueError, match="patch_size and dilation_patch span"):
        Correlation(max_displacement=2, dilation_patch=2**28)(x, x)
    with pytest.raises(ValueError, match=r"grad is float32 of shape \[1, 2, 4, 4\]"):
        torch.ops.geomops_correlation.correlate_backward(x, x, x, [1] * 12, True, True)
    with pytest.raises(RuntimeError, match="input2 is on"):
        Correlation()(x, x.cpu() if x.is_cuda else x.to("meta"))
