"""Local pooling, against windows that are found by comparing every pair of coordinates, and torch's dense pooling."""

import itertools
import pickle
import random

import pytest
import torch
import torch.nn.functional as F

import geomops.sparsetensor as ME
from geomops.sparsetensor._core import pooling_ops
from geomops.sparsetensor._core.kernel_maps import KernelMap
from geomops.sparsetensor.minkowski.kernel import offsets_of

SUM, MEAN, MAX = ME.MinkowskiSumPooling, ME.MinkowskiAvgPooling, ME.MinkowskiMaxPooling
KINDS = SUM, MEAN, MAX, ME.MinkowskiPoolingTranspose


def cloud(count, dimension, channels, device, reach=4, tensor_stride=1, unit=1, dtype=torch.float64, manager=None):
    axes = torch.randint(-reach, reach + 1, (count, dimension)) * unit
    coordinates = torch.cat([torch.randint(2, (count, 1)), axes], 1).int()
    x = ME.SparseTensor(torch.randn(count, channels), coordinates, tensor_stride, None, manager, device=device)
    return on(x, x.F.to(dtype).requires_grad_())


def on(x, features):
    return ME.SparseTensor(features, coordinate_map_key=x.coordinate_map_key, coordinate_manager=x.coordinate_manager)


def covers(generator, coarse, fine):
    """bool [coarse rows, fine rows]"""
    centres, points = coarse.C.cpu()[:, None], fine.C.cpu()[None]
    if generator.kernel_size == generator.kernel_stride:
        cell = torch.tensor([1, *coarse.tensor_stride])
        return (points // cell * cell == centres).all(-1)
    axes = [range(-(n // 2), n // 2 + 1) if n % 2 else range(n) for n in generator.kernel_size]
    units = torch.tensor(generator.kernel_dilation) * torch.tensor(fine.tensor_stride)
    offsets = F.pad(torch.tensor(list(itertools.product(*axes))) * units, (1, 0))
    return ((points - centres)[:, :, None] == offsets).all(-1).any(-1)


def expected_result(layer, x, y, features):
    inside = covers(layer.kernel_generator, x, y).T if layer.is_transpose else covers(layer.kernel_generator, y, x)
    if type(layer) is MAX:
        return torch.where(inside[..., None], features, -torch.inf).amax(1).where(inside.any(1, True), 0)
    return inside.double() @ features / (inside.sum(1, True).clamp(min=1) if type(layer) is MEAN else 1)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", KINDS)
def test_random_settings(device, assert_matches, kind, seed):
    rng = random.Random(f"{kind.__name__} {seed}")
    dimension, fine_stride = rng.randint(1, 3), rng.randint(1, 2)
    sizes, stride, dilation = ([rng.randint(1, top) for _ in range(dimension)] for top in (4, 3, 2))
    layer = kind(stride if seed % 2 else sizes, stride, dilation, dimension=dimension)
    # Some of these are off their tensor stride's grid.
    x = cloud(90, dimension, rng.randint(1, 20), device, tensor_stride=fine_stride, unit=rng.choice([1, fine_stride]))
    if layer.is_transpose:
        coarse = SUM(1, stride, dimension=dimension)(x)
        x = on(coarse, torch.randn_like(coarse.F).requires_grad_())
    target = cloud(50, dimension, 1, device, 5, 2, manager=x.coordinate_manager) if seed >= 6 else None
    y = layer(x, target)
    assert target is None or y.coordinate_map_key == target.coordinate_map_key
    expected, grad = expected_result(layer, x, y, x.F.cpu()), torch.randn_like(y.F)
    assert_matches(y.F, expected)
    assert_matches(torch.autograd.grad(y.F, x.F, grad)[0], torch.autograd.grad(expected, x.F, grad.cpu())[0])


@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (2, 2, 0), (3, 3, 0), (7, 2, 3)])
def test_a_full_grid_matches_dense_pooling(device, assert_matches, size, stride, padding):
    image = torch.randn(2, 3, 12, 12, dtype=torch.float64, device=device)
    x = ME.to_sparse_all(image)
    mean = F.avg_pool2d(image, size, stride, padding, count_include_pad=False)
    assert_matches(MEAN(size, stride, dimension=2)(x).dense()[0], mean)
    assert_matches(MAX(size, stride, dimension=2)(x).dense()[0], F.max_pool2d(image, size, stride, padding))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("channels", [3, 16, 88, 600])
def test_every_dtype_width_and_layout(device, float_dtype, assert_matches, kind, channels):
    x, layer = cloud(60, 2, channels, device), kind(3, 1, dimension=2)
    ranks = torch.rand(len(x), channels, device=device).argsort(0)  # exact in every dtype, and without ties
    grad = torch.randn(channels, len(x), device=device).to(float_dtype)
    exact = (ranks.cpu().double() / 8 - 4).requires_grad_()
    expected = expected_result(layer, x, x, exact)
    (expected_grad,) = torch.autograd.grad(expected, exact, grad.T.cpu().double())
    for arrange in (torch.Tensor.contiguous, lambda matrix: matrix.T.contiguous().T):
        features = arrange(exact.detach().to(device, float_dtype)).requires_grad_()
        y = layer(on(x, features))
        assert y.dtype == float_dtype
        assert_matches(y.F, expected)
        assert_matches(torch.autograd.grad(y.F, features, arrange(grad.T))[0], expected_grad)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (2, 1), (3, 2), (2, 2)])
def test_first_and_second_derivatives(device, kind, size, stride):
    x, layer = cloud(15, 2, 2, device, reach=2, tensor_stride=2, unit=2), kind(size, stride, dimension=2)
    assert torch.autograd.gradcheck(lambda features: layer(on(x, features)).F, x.F, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda features: layer(on(x, features)).F, x.F, fast_mode=True)


def test_a_cross_is_not_a_cube(device):
    generator = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=2)
    y = SUM(3, kernel_generator=generator, dimension=2)(ME.to_sparse_all(torch.ones(1, 1, 3, 3, device=device)))
    assert y.F.flatten().tolist() == [3, 4, 3, 4, 5, 4, 3, 4, 3]


def test_cells_may_be_of_any_size_but_taps_are_limited(device):
    x = ME.to_sparse_all(torch.ones(1, 1, 3, 3, 3, device=device))
    assert SUM(10_000, 10_000, dimension=3)(x).F.tolist() == [[27]]
    with pytest.raises(ValueError, match="taps, expected at most"):
        SUM(10_000, dimension=3)(x)


def test_sixteen_bit_sums_are_rounded_once(device):
    x = ME.to_sparse_all(torch.full((1, 8, 3), 40000.0, dtype=torch.float16, device=device))
    assert torch.equal(MEAN(3, dimension=1)(x).F, x.F)


@pytest.mark.parametrize("size", [4, 5])
def test_a_maximum_has_one_winner_and_keeps_special_values(device, size):
    values = torch.tensor([[1, -torch.inf, 0], [1, -torch.inf, torch.nan], [0, -torch.inf, 5]], device=device)
    x = ME.SparseTensor(values, torch.IntTensor([[0, 0], [0, 1], [0, 2]]), requires_grad=True, device=device)
    y = MAX(size, 4, dimension=1)(x, torch.IntTensor([[0, 0], [0, 40]]))
    torch.testing.assert_close(y.F.cpu(), torch.tensor([[1, -torch.inf, torch.nan], [0, 0, 0]]), equal_nan=True)
    assert torch.autograd.grad(y.F, x.F, torch.ones_like(y.F))[0].tolist() == [[1, 1, 0], [0, 0, 1], [0, 0, 0]]


def test_transposed_pooling_can_expand(device):
    x = ME.SparseTensor(torch.tensor([[1.0], [10]]), torch.IntTensor([[0, 0], [0, 2]]), 2, device=device)
    ME.SparseTensor(x.F, x.C, coordinate_manager=x.coordinate_manager)
    y = ME.MinkowskiPoolingTranspose(3, 2, expand_coordinates=True, dimension=1)(x)
    assert dict(zip(y.C[:, 1].tolist(), y.F[:, 0].tolist(), strict=True)) == {-1: 1, 0: 1, 1: 11, 2: 10, 3: 10}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(("rows", "channels"), [(0, 4), (9, 0)])
def test_empty_features(device, kind, size, rows, channels):
    x = cloud(rows, 3, channels, device, tensor_stride=2, unit=2)
    y = pickle.loads(pickle.dumps(kind(size, 2, dimension=3)))(x)
    assert y.shape == (len(y.C), channels)
    assert torch.autograd.grad(y.F.sum(), x.F)[0].shape == x.shape


def test_bad_inputs_are_named(device):
    x, layer = cloud(10, 2, 3, device), SUM(3, dimension=2)
    with pytest.raises(TypeError, match="expected a SparseTensor"):
        layer(x.F)
    with pytest.raises(ValueError, match="dimension 1"):
        layer(cloud(10, 1, 3, device))
    with pytest.raises(ValueError, match="bool"):
        layer(on(x, x.F > 0))


def test_ops_pass_opcheck():
    x = cloud(20, 2, 3, "cpu")
    fine, region = x.coordinate_manager._map(x.coordinate_map_key), ME.KernelGenerator(3, dimension=2)._region
    window = KernelMap(fine, fine.strided((2, 2)), offsets_of(region, fine.stride))
    tables, ops = (*window.ahead(), *window.back()), pooling_ops
    weight, bias, others = (torch.randn(n, 3, dtype=x.dtype, requires_grad=True) for n in (9, 1, window.coarse.rows))
    for op, arguments in [
        (ops.window_sum, (x.F, weight, bias, *tables)),
        (ops.window_sum, (x.F, None, None, *window.ahead(mean=True), *window.back())),
        (ops.window_products, (x.F, others, *tables)),
        (ops.window_max, (x.F, *tables)),
        (ops.window_max, (x.F.detach(), *window.ahead(), *ops.PoolingTable())),
        (ops.window_select, (x.F, ops.window_max(x.F, *tables)[1], False, *tables)),
    ]:
        assert set(torch.library.opcheck(op.registered, arguments).values()) == {"SUCCESS"}
