"""The convolution layers, against torch's dense convolutions in float64."""

import copy
import itertools
import pickle
import random

import pytest
import torch
import torch.nn.functional as F

import geomops.sparsetensor as ME

CLASSES = ME.MinkowskiConvolution, ME.MinkowskiConvolutionTranspose, ME.MinkowskiGenerativeConvolutionTranspose
HALF_WIDTH = 18  # of the dense grid; a multiple of every stride, and past every kernel's reach


@pytest.fixture
def line(device):
    """One sample in 1-D, at -1, 0, 1 and 3."""
    coordinates = torch.IntTensor([[0, -1], [0, 0], [0, 1], [0, 3]])
    return ME.SparseTensor(torch.tensor([[1.0], [2], [3], [4]]), coordinates, device=device)


def with_taps(layer, taps, device):
    layer.kernel.data = torch.tensor(taps, dtype=torch.float32).view(layer.kernel.shape)
    return layer.to(device)


def by_position(x):
    return dict(zip(x.C[:, 1].tolist(), x.F[:, 0].tolist(), strict=True))


def cloud(count, dimension, channels, device, reach=3, tensor_stride=1, dtype=torch.float64, manager=None):
    axes = torch.randint(-reach, reach + 1, (count, dimension)) * torch.tensor(tensor_stride)
    coordinates = torch.cat([torch.randint(2, (count, 1)) * 2, axes], 1).int()
    x = ME.SparseTensor(torch.randn(count, channels), coordinates, tensor_stride, None, manager, device=device)
    return on(x, x.F.to(dtype).requires_grad_())


def on(x, features):
    return ME.SparseTensor(features, coordinate_map_key=x.coordinate_map_key, coordinate_manager=x.coordinate_manager)


def sites(x, unit):
    coordinates = x.C.long().cpu()
    return coordinates[:, 0] // 2, *(coordinates[:, 1:] // unit + HALF_WIDTH).T


def dense_result(layer, x, y, unit):
    """What torch's stride-1 convolution gives at the sites of `y`, on a grid whose cells are `unit` wide."""
    generator, dimension = layer.kernel_generator, x.D
    sizes, dilation = generator.kernel_size, generator.kernel_dilation
    grid = torch.zeros(2, *[2 * HALF_WIDTH] * dimension, x.shape[1], dtype=torch.float64)
    grid = grid.index_put(sites(x, unit), x.F.cpu()).movedim(-1, 1)
    kernel = layer.kernel.cpu().view(*sizes[::-1], layer.in_channels, layer.out_channels)
    weight = (kernel.mT if layer.is_transpose else kernel).permute(*range(dimension + 1, -1, -1))
    weight = weight.clone(memory_format=torch.contiguous_format)
    padding = [n // 2 * d if n % 2 else 0 for n, d in zip(sizes, dilation, strict=True)]
    if layer.is_transpose:
        out = getattr(F, f"conv_transpose{dimension}d")(grid, weight, None, 1, padding, 0, 1, dilation)
    else:
        out = getattr(F, f"conv{dimension}d")(grid, weight, None, 1, padding, dilation)
    return out.movedim(1, -1)[sites(y, unit)] + (0 if layer.bias is None else layer.bias.cpu())


def reached(layer, x, unit):
    """Each coordinate plus each offset."""
    generator = layer.kernel_generator
    axes = [range(-(n // 2), n // 2 + 1) if n % 2 else range(n) for n in generator.kernel_size]
    offsets = torch.tensor(list(itertools.product(*axes))) * torch.tensor(generator.kernel_dilation) * unit
    return (x.C.cpu()[:, None] + F.pad(offsets, (1, 0))).flatten(0, 1).int()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", ["ordinary", "expanding", "target", "transposed", "onto a map", "generative"])
def test_random_settings_match_dense_convolutions(device, assert_matches, kind, seed):
    rng = random.Random(f"{kind} {seed}")
    dimension, unit = 1 + seed % 3, rng.choice([1, 2, 3])
    sizes, stride, dilation = ([rng.randint(1, top) for _ in range(dimension)] for top in (4, 3, 2))
    sizes[0] = max(sizes[0], 2)
    channels, transposed = rng.randint(1, 3), kind in ("transposed", "onto a map", "generative")
    settings = {"expand_coordinates": True} if kind == "expanding" else {}
    layer = CLASSES[transposed + (kind == "generative")](
        channels, rng.randint(1, 3), sizes, stride, dilation, rng.random() < 0.5, dimension=dimension, **settings
    ).to(device, torch.float64)
    coarse = [unit * each for each in stride]
    x = cloud(80, dimension, channels, device, tensor_stride=coarse if transposed else unit)
    if kind in ("target", "onto a map", "generative"):
        other = cloud(200, dimension, 1, device, 6, unit, manager=x.coordinate_manager)
    y = layer(x, other) if kind == "target" else layer(x)

    if kind == "target" or (kind == "onto a map" and max(stride) > 1):
        expected = other.C.cpu()
    elif kind == "ordinary":
        expected = x.C.cpu() // torch.IntTensor([1, *coarse]) * torch.IntTensor([1, *coarse])
    elif kind == "expanding":
        expected = reached(layer, x, unit)
        expected = expected[(expected[:, 1:] % torch.tensor(coarse) == 0).all(1)]
    else:
        expected = x.C.cpu() if kind != "generative" and max(stride) == 1 else reached(layer, x, unit)
    assert sorted(y.C.tolist()) == expected.unique(dim=0).tolist()
    assert y.tensor_stride == ([unit] * dimension if transposed or kind == "target" else coarse)

    dense, leaves, grad = dense_result(layer, x, y, unit), [x.F, *layer.parameters()], torch.randn_like(y.F)
    assert_matches(y.F, dense)
    for pair in zip(
        torch.autograd.grad(y.F, leaves, grad), torch.autograd.grad(dense, leaves, grad.cpu()), strict=True
    ):
        assert_matches(*pair)


def test_the_worked_examples(line, device):
    def run(x, kind, taps, stride):
        return with_taps(kind(1, 1, len(taps), stride, dimension=1), taps, device)(x)

    assert run(line, CLASSES[0], [1, 10, 100], 1).F.flatten().tolist() == [210, 321, 32, 40]
    assert by_position(run(line, CLASSES[0], [1, 10, 100], 2)) == {-2: 100, 0: 321, 2: 403}
    coarse = run(line, CLASSES[0], [1, 10], 2)
    assert by_position(coarse) == {-2: 10, 0: 32, 2: 40}
    coarse = on(coarse, torch.tensor([[1.0], [5], [4]], device=device)[coarse.C[:, 1].long() // 2 + 1])
    back = run(coarse, CLASSES[1], [1, 10, 100], 2)
    assert back.coordinate_map_key == line.coordinate_map_key
    assert back.F.flatten().tolist() == [105, 50, 504, 400]


@pytest.mark.parametrize(("steps", "taps", "expected"), [([0, 2], [1, 10], [31, 2, 43, 4]), ([1], [1], [2, 3, 0, 0])])
def test_custom_regions(line, device, steps, taps, expected):
    offsets = torch.IntTensor(steps)[:, None]
    generator = ME.KernelGenerator(region_type=ME.RegionType.CUSTOM, region_offsets=offsets, dimension=1)
    layer = with_taps(ME.MinkowskiConvolution(1, 1, 7, 3, kernel_generator=generator), taps, device)
    assert layer(line).F.flatten().tolist() == expected


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize(("region_type", "size", "stride"), [(0, 3, 1), (0, 2, 1), (0, 3, 2), (1, 3, 1)])
def test_first_and_second_derivatives(device, kind, region_type, size, stride):
    generator = ME.KernelGenerator(size, stride, region_type=region_type, dimension=2)
    layer = kind(2, 2, bias=True, kernel_generator=generator).to(device, torch.float64)
    x = cloud(12, 2, 2, device, reach=1, tensor_stride=2)

    def call(features, kernel, bias):
        return torch.func.functional_call(layer, {"kernel": kernel, "bias": bias}, on(x, features)).F

    assert torch.autograd.gradcheck(call, (x.F, layer.kernel, layer.bias), fast_mode=True)
    assert torch.autograd.gradgradcheck(call, (x.F, layer.kernel, layer.bias), fast_mode=True)


@pytest.mark.parametrize("size", [1, 3])
def test_every_dtype_and_autocast(device, float_dtype, assert_matches, size):
    x = cloud(300, 3, 8, device, dtype=float_dtype)
    layer = ME.MinkowskiConvolution(8, 16, size, bias=True, dimension=3).to(device, float_dtype)
    expected = copy.deepcopy(layer).double()(on(x, x.F.double())).F
    assert_matches(layer(x).F, expected)
    if float_dtype.itemsize == 2:
        with torch.autocast(device.type, float_dtype):
            y = layer.float()(on(x, x.F.float()))
        assert y.dtype == float_dtype
        assert_matches(y.F, expected)


@pytest.mark.parametrize("kind", CLASSES)
def test_one_tap_at_stride_one_is_a_matrix_product(device, assert_matches, kind):
    x, layer = cloud(30, 2, 3, device), kind(3, 5, 1, bias=True, dimension=2).to(device, torch.float64)
    y = layer(x, torch.IntTensor([[0, 9, 9]]))
    assert (layer.kernel.shape, layer.bias.shape) == ((3, 5), (1, 5))
    assert y.coordinate_map_key == x.coordinate_map_key
    assert_matches(y.F, x.F @ layer.kernel + layer.bias)


def test_one_tap_loads_in_either_shape():
    plain, strided = (ME.MinkowskiConvolution(3, 5, 1, stride, dimension=1) for stride in (1, 2))
    assert strided.kernel.shape == (1, 3, 5)
    for source, target in ((plain, strided), (strided, plain)):
        source.reset_parameters()
        target.load_state_dict(source.state_dict())
        assert torch.equal(plain.kernel, strided.kernel[0])
    with pytest.raises(RuntimeError, match="size mismatch"):
        plain.load_state_dict({"kernel": torch.zeros(5, 3)})


@pytest.mark.parametrize(("kind", "fan"), list(zip(CLASSES, (9 * 4, 9 * 25, 9 * 25), strict=True)))
def test_parameters_are_drawn_in_order(kind, fan):
    layer, bound = kind(4, 25, 3, bias=True, dimension=2), fan**-0.5
    torch.manual_seed(0)
    torch.testing.assert_close(layer.kernel.data, torch.empty(9, 4, 25).uniform_(-bound, bound))
    torch.testing.assert_close(layer.bias.data, torch.empty(1, 25).uniform_(-bound, bound))
    assert [isinstance(layer, each) for each in CLASSES] == [each is kind for each in CLASSES]
    assert list(kind(4, 25, 3, dimension=2).state_dict()) == ["kernel"]


def test_a_transposed_layer_aims_at_the_first_map_unless_given_a_target(line, device):
    pruned = ME.MinkowskiPruning()(line, line.F[:, 0] > 1)
    coarse = ME.MinkowskiConvolution(1, 1, 2, 2, dimension=1).to(device)(pruned)
    up = ME.MinkowskiConvolutionTranspose(1, 1, 2, 2, dimension=1).to(device)
    assert up(coarse).coordinate_map_key == line.coordinate_map_key
    for target in (pruned, pruned.coordinate_map_key):
        assert up(coarse, target).coordinate_map_key == pruned.coordinate_map_key
        assert torch.equal(up(coarse, target).F, up(coarse).F[1:])


def test_target_rows_become_a_new_map_at_the_usual_stride(line, device):
    layer = with_taps(ME.MinkowskiConvolution(1, 1, 3, 2, dimension=1), [1, 10, 100], device)
    y = layer(line, torch.IntTensor([[0, 2], [1, 0], [0, 0], [0, 2]]))
    assert (y.C.tolist(), y.F.flatten().tolist(), y.tensor_stride) == ([[0, 2], [1, 0], [0, 0]], [403, 0, 321], [2])


def test_expansion_always_makes_a_new_map(device):
    x = cloud(20, 2, 1, device, tensor_stride=2)
    layer = ME.MinkowskiGenerativeConvolutionTranspose(1, 1, 2, 2, dimension=2).to(device, torch.float64)
    first, second = layer(x), layer(x)
    assert first.coordinate_map_key.get_key() == ([1, 1], "")
    assert second.coordinate_map_key != first.coordinate_map_key
    assert torch.equal(first.C, second.C)
    assert len(first) == 4 * len(x)


def test_expansion_beyond_int32_is_refused(device):
    x = ME.SparseTensor(torch.ones(1, 1), torch.IntTensor([[0, 2**31 - 1]]), device=device)
    with pytest.raises(ValueError, match="range of int32"):
        ME.MinkowskiConvolution(1, 1, 2, expand_coordinates=True, dimension=1).to(device)(x)


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (3, 1), (2, 2)])
def test_zero_rows(device, kind, size, stride):
    x = cloud(0, 3, 1, device, tensor_stride=2, dtype=torch.float32)
    layer = kind(1, 3, size, stride, bias=True, dimension=3).to(device)
    y = layer(x)
    y.F.sum().backward()
    assert (y.shape, x.F.grad.shape) == ((0, 3), (0, 1))
    assert not layer.kernel.grad.any()
    assert not layer.bias.grad.any()


def test_an_empty_input_gives_a_target_the_bias(line, device):
    layer = ME.MinkowskiConvolution(1, 3, 3, bias=True, dimension=1).to(device)
    empty = ME.MinkowskiPruning()(line, line.F[:, 0] < 0)
    assert torch.equal(layer(empty, line).F, layer.bias.expand(4, 3))


@pytest.mark.parametrize("kind", CLASSES)
def test_layers_copy_after_a_call(line, device, kind):
    layer = kind(1, 2, 3, bias=True, dimension=1).to(device)
    expected = layer(line).F
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert (type(other), other.in_channels) == (kind, 1)
        assert torch.equal(other(line).F, expected)


@pytest.mark.filterwarnings("error:Dynamo")
def test_compile_breaks_its_graph_around_maps(assert_matches):
    model = torch.nn.Sequential(
        ME.MinkowskiConvolution(2, 3, 3, 2, dimension=2),
        ME.MinkowskiMaxPooling(3, dimension=2),
        ME.MinkowskiChannelwiseConvolution(3, 2, dimension=2),
        ME.MinkowskiConvolutionTranspose(3, 2, 2, 2, dimension=2),
    ).double()
    compiled = torch.compile(model, backend="aot_eager")
    for count in (40, 25):
        x = cloud(count, 2, 2, "cpu")
        actual, expected = compiled(x).F, model(x).F
        assert_matches(actual, expected)
        assert_matches(*(torch.autograd.grad(each.square().sum(), x.F)[0] for each in (actual, expected)))


@pytest.mark.parametrize("size", [1, 3])
def test_bad_inputs_are_named(device, size):
    x, layer = cloud(10, 2, 3, device), ME.MinkowskiConvolution(3, 4, size, dimension=2).to(device, torch.float64)
    for bad, error, message in [
        (x.F, TypeError, "expected a SparseTensor"),
        (cloud(10, 3, 3, device), ValueError, "dimension 3"),
        (cloud(10, 2, 5, device), ValueError, "5 channels"),
        (on(x, x.F.float()), ValueError, "float32"),
        (on(x, x.F.long()), ValueError, "int64"),
    ]:
        with pytest.raises(error, match=message):
            layer(bad)


def test_bad_targets_and_settings_are_named(line, device):
    layer = ME.MinkowskiConvolution(1, 1, 3, dimension=1).to(device)
    generator = layer.kernel_generator
    for call, error, message in [
        (lambda: layer(line, cloud(3, 1, 1, device)), ValueError, "another coordinate manager"),
        (lambda: layer(line, ME.CoordinateMapKey([4], "")), ValueError, "no map with the key"),
        (lambda: layer(line, torch.IntTensor([[0, 1, 2]])), ValueError, r"shape \[1, 3\]"),
        (lambda: layer(line, [[0, 1]]), TypeError, "coordinates is a list"),
        (lambda: CLASSES[1](1, 1, 2, 2, dimension=1).to(device)(line), ValueError, "multiple of the layer's stride"),
        (lambda: CLASSES[0](1, 1, 3), ValueError, "dimension is None"),
        (lambda: CLASSES[0](1, 1, [3, 3], dimension=3), ValueError, "3 ints"),
        (lambda: CLASSES[0](0, 1, 3, dimension=3), ValueError, "in_channels is 0"),
        (lambda: CLASSES[0](1, 1, kernel_generator=generator, dimension=2), ValueError, "dimension is 2"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_layer_on_another_device_is_refused(cuda):
    with pytest.raises(RuntimeError, match="same device"):
        ME.MinkowskiConvolution(1, 1, 3, dimension=1).double()(cloud(5, 1, 1, cuda))
