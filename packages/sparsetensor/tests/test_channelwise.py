"""The channel-wise convolution, against torch's grouped convolution in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F

import geomops.sparsetensor as ME

Channelwise = ME.MinkowskiChannelwiseConvolution


def cloud(count, side, channels, device, dtype=torch.float64):
    coordinates = torch.cat([torch.randint(2, (count, 1)), torch.randint(side, (count, 2))], 1).int()
    x = ME.SparseTensor(torch.randn(count, channels), coordinates, device=device)
    return on(x, x.F.to(dtype).requires_grad_())


def on(x, features):
    return ME.SparseTensor(features, coordinate_map_key=x.coordinate_map_key, coordinate_manager=x.coordinate_manager)


def dense_results(layer, x, y, grad):
    """The result, and the gradients of the features, the kernel and the bias."""
    features, kernel, bias = (each.detach().double().requires_grad_() for each in (x.F, layer.kernel, layer.bias))
    sizes, dilation = layer.kernel_generator.kernel_size, layer.kernel_generator.kernel_dilation[0]
    side = int(x.C.max()) + max(sizes) * dilation
    grid = features.new_zeros(2, side, side, x.shape[1]).index_put(tuple(x.C.long().T), features).movedim(-1, 1)
    weight = kernel.view(*sizes[::-1], 1, -1).permute(3, 2, 1, 0)
    padding = [n // 2 * dilation if n % 2 else 0 for n in sizes]
    out = F.conv2d(grid, weight, bias[0], 1, padding, dilation, x.shape[1]).movedim(1, -1)[tuple(y.C.long().T)]
    return out, *torch.autograd.grad(out, (features, kernel, bias), grad.double())


def results(layer, x, grad=None):
    y = layer(x)
    grad = torch.randn_like(y.F) if grad is None else grad
    return y, grad, (y.F, *torch.autograd.grad(y.F, (x.F, layer.kernel, layer.bias), grad))


@pytest.mark.parametrize(
    ("channels", "sizes", "stride", "dilation"),
    [(1, 1, 1, 1), (3, 3, 1, 1), (8, 2, 1, 1), (16, (4, 3), 2, 1), (88, 3, (1, 3), 2), (32, 9, 1, 1), (528, 2, 2, 1)],
)
def test_matches_a_grouped_convolution(device, float_dtype, assert_matches, channels, sizes, stride, dilation):
    x = cloud(200, 12, channels, device, float_dtype)
    layer = Channelwise(channels, sizes, stride, dilation, bias=True, dimension=2).to(device, float_dtype)
    y, grad, actual = results(layer, x)
    assert {each.dtype for each in actual} == {float_dtype}
    for pair in zip(actual, dense_results(layer, x, y, grad), strict=True):
        assert_matches(*pair)


def test_long_parts_and_any_strides_give_the_same_bits(device, assert_matches):
    x = cloud(60_000, 170, 8, device, torch.float32)
    layer = Channelwise(8, 9, bias=True, dimension=2).to(device)
    y, grad, actual = results(layer, x)
    for pair in zip(actual, dense_results(layer, x, y, grad), strict=True):
        assert_matches(*pair)
    again = ME.SparseTensor(x.F, x.C)
    _, _, repeated = results(layer, on(again, x.F.T.contiguous().T), grad.T.contiguous().T)
    assert all(torch.equal(*pair) for pair in zip(actual[:3], repeated[:3], strict=True))


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 1), (3, 2)])
def test_first_and_second_derivatives(device, size, stride):
    x, layer = cloud(15, 4, 2, device), Channelwise(2, size, stride, bias=True, dimension=2).to(device, torch.float64)

    def call(features, kernel, bias):
        return torch.func.functional_call(layer, {"kernel": kernel, "bias": bias}, on(x, features)).F

    for features in (x.F, x.F.detach()):
        assert torch.autograd.gradcheck(call, (features, layer.kernel, layer.bias), fast_mode=True)
        assert torch.autograd.gradgradcheck(call, (features, layer.kernel, layer.bias), fast_mode=True)


def test_autocast_casts_features_and_parameters(device):
    x, layer = cloud(50, 6, 8, device, torch.float32), Channelwise(8, 3, bias=True, dimension=2).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    assert torch.equal(y.F, copy.deepcopy(layer).bfloat16()(on(x, x.F.bfloat16())).F)
    assert torch.autograd.grad(y.F.sum(), layer.kernel)[0].dtype == torch.float32


def test_an_absent_neighbour_adds_nothing_even_under_an_infinite_tap(device):
    x = ME.SparseTensor(torch.tensor([[2.0], [3]]), torch.IntTensor([[0, 0], [0, 1]]), device=device)
    layer = Channelwise(1, 3, dimension=1).to(device)
    layer.kernel.data[:, 0] = torch.tensor([torch.inf, 1, 10])
    assert layer(x).F.flatten().tolist() == [32, torch.inf]


def test_parameters_are_drawn_as_a_convolutions_are():
    layer = Channelwise(4, 3, bias=True, dimension=2)
    torch.manual_seed(0)
    torch.testing.assert_close(layer.kernel.data, torch.empty(9, 4).uniform_(-1 / 6, 1 / 6))
    torch.testing.assert_close(layer.bias.data, torch.empty(1, 4).uniform_(-1 / 6, 1 / 6))


def test_zero_rows(device):
    layer = Channelwise(4, 3, 2, bias=True, dimension=2).to(device, torch.float64)
    _, _, (out, grad_features, grad_kernel, _) = results(layer, cloud(0, 4, 4, device))
    assert out.shape == grad_features.shape == (0, 4)
    assert torch.equal(grad_kernel, torch.zeros_like(layer.kernel))


def test_bad_inputs_are_named(device):
    layer = Channelwise(4, 3, dimension=2).to(device)
    with pytest.raises(ValueError, match="3 channels"):
        layer(cloud(5, 4, 3, device, torch.float32))
    with pytest.raises(ValueError, match=r"float32 like the layer.s kernel"):
        layer(cloud(5, 4, 4, device))
