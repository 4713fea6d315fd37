"""Conv3d and ConvTranspose3d."""

import copy
import pickle

import pytest
import torch

from geomops import spc

BOTH = pytest.mark.parametrize("module", [spc.Conv3d, spc.ConvTranspose3d])


@pytest.fixture
def arguments(device):
    tree = spc.Spc(*spc.random_spc_octrees(2, 3, device))
    return tree.to_dict() | {"level": 2, "input": torch.randn(int(tree.num_points(2).sum()), 4, device=device)}


@pytest.fixture
def check(arguments, with_gradient, assert_matches):
    """Compares a layer with its function, and returns its output."""

    def run(layer, **extra):
        function = spc.conv3d if isinstance(layer, spc.Conv3d) else spc.conv_transpose3d
        state = layer.state_dict() | {"jump": layer.jump}
        actual = with_gradient(lambda x: layer(**arguments | {"input": x}, **extra)[0], arguments["input"])
        expected = with_gradient(lambda x: function(**arguments | {"input": x}, **state)[0], arguments["input"])
        for pair in zip(actual, expected, strict=True):
            assert_matches(*pair)
        return actual[0]

    return run


@pytest.mark.parametrize(("module", "fan"), [(spc.Conv3d, 27 * 4), (spc.ConvTranspose3d, 27 * 8)])
def test_attributes_and_initial_values(cube, module, fan):
    torch.manual_seed(1)
    layer = module(4, 8, cube(3, 1), jump=1)
    torch.manual_seed(1)
    for parameter in (layer.weight, layer.bias):
        torch.testing.assert_close(parameter.detach(), torch.empty_like(parameter).uniform_(-(fan**-0.5), fan**-0.5))
    assert list(layer.state_dict()) == ["weight", "bias", "kernel_vectors"]
    assert (layer.in_channels, layer.out_channels, layer.jump, layer.kernel_vectors_size) == (4, 8, 1, 27)
    assert layer.kernel_shape == layer.weight.shape == (27, 4, 8)
    assert repr(layer) == f"{module.__name__}(in=4, out=8, kernel_vector_size=27)"


@BOTH
def test_without_bias(device, cube, check, module):
    layer = module(4, 8, cube(2, 0), jump=1, bias=False).to(device)
    assert layer.bias is None
    assert list(layer.state_dict()) == ["weight", "kernel_vectors"]
    check(layer)


@BOTH
def test_new_kernel_vectors_are_noticed(device, cube, check, module):
    layer = module(4, 8, cube(3, 1)).to(device)
    check(layer)
    layer.load_state_dict(module(4, 8, cube(3, 0)).state_dict())
    check(layer)
    layer.kernel_vectors -= 1
    check(layer)
    layer.kernel_vectors = cube(3, 2, device)
    check(layer)


@BOTH
def test_a_shared_table(device, cube, arguments, check, module):
    layer = module(4, 8, cube(3, 1)).to(device)
    transposed = module is spc.ConvTranspose3d
    structure = {name: value for name, value in arguments.items() if name != "input"}
    check(layer, table=spc.neighbour_table(**structure, kernel_vectors=layer.kernel_vectors, transposed=transposed))


def test_copies(device, cube, check):
    layer = spc.Conv3d(4, 8, cube(3, 1)).to(device)
    expected, data = check(layer), pickle.dumps(layer)
    assert b"_layers" not in data
    assert torch.equal(check(pickle.loads(data)), expected)
    assert torch.equal(check(copy.deepcopy(layer)), expected)


def test_a_layer_made_in_inference_mode(device, cube, arguments):
    with torch.inference_mode():
        layer = spc.Conv3d(4, 8, cube(3, 1)).to(device).requires_grad_(False)
        expected = layer(**arguments)[0]
    assert torch.equal(layer(**arguments)[0], expected)


@BOTH
def test_autocast(device, cube, arguments, assert_matches, module):
    layer = module(4, 8, cube(3, 1)).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        out = layer(**arguments)[0]
    assert out.dtype == torch.bfloat16
    assert_matches(out, layer(**arguments)[0])
    assert [grad.dtype for grad in torch.autograd.grad(out.sum(), [layer.weight, layer.bias])] == [torch.float32] * 2
