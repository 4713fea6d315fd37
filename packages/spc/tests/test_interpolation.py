"""Trilinear weights and interpolation."""

import pytest
import torch

from geomops import spc
from geomops.spc import reference


class Field:
    """An octree's corners, and samples in and near its cells of one level. Every fifth row misses."""

    def __init__(self, tree, level, rows, samples):
        self.level, self.hierarchy, pyramid = level, tree.point_hierarchies, tree.pyramids[0]
        dual = spc.unbatched_make_dual(self.hierarchy, pyramid)
        self.trinkets = spc.unbatched_make_trinkets(self.hierarchy, pyramid, *dual)[0]
        self.corners = spc.unbatched_get_level_points(*dual, level)
        self.pidx = torch.randint(*pyramid[1, level : level + 2].tolist(), (rows,), device=self.hierarchy.device)
        offsets = torch.rand(rows, samples, 3, dtype=torch.float64, device=self.hierarchy.device) * 1.2 - 0.1
        self.coords = (self.hierarchy[self.pidx, None] + offsets) / 2 ** (level - 1) - 1
        self.pidx[4::5] = -1

    def feats(self, channels, spare=0):
        return torch.randn(len(self.corners) + spare, channels, dtype=torch.float64, device=self.corners.device)

    def __call__(self, coords, feats, function=spc.unbatched_interpolate_trilinear):
        return function(coords, self.pidx, self.hierarchy, self.trinkets, feats, self.level)

    def with_gradients(self, coords, feats, grad, *function):
        leaves = coords.detach().requires_grad_(), feats.detach().requires_grad_()
        out = self(*leaves, *function)
        return out, *torch.autograd.grad(out, leaves, grad)


@pytest.fixture
def field(device, spc_of, shell):
    return lambda depth, level, rows, samples: Field(spc_of([shell(depth, 200)], depth, device), level, rows, samples)


@pytest.mark.parametrize(
    ("depth", "level", "samples", "channels"), [(2, 0, 2, 1), (4, 3, 1, 32), (4, 4, 3, 85), (12, 12, 1, 8)]
)
@pytest.mark.parametrize("position_dtype", [torch.float32, torch.float64], ids=str)
def test_against_the_reference(field, float_dtype, assert_matches, position_dtype, depth, level, samples, channels):
    field = field(depth, level, 300, samples)
    coords, feats = field.coords.to(position_dtype), field.feats(channels, spare=3).to(float_dtype)
    grad = torch.randn(300, samples, channels, device=feats.device).to(float_dtype)
    out, grad_coords, grad_feats = field.with_gradients(coords, feats, grad)
    expected = field.with_gradients(coords.double(), feats.double(), grad.double(), reference.interpolate_trilinear)
    assert (out.dtype, grad_coords.dtype, grad_feats.dtype) == (float_dtype, position_dtype, float_dtype)
    assert_matches(out, expected[0])
    assert_matches(grad_coords, expected[1], None if float_dtype == torch.float64 else 1e-5)
    assert_matches(grad_feats, expected[2])
    assert not grad_feats[-3:].any()


def test_many_samples_repeat_bit_for_bit(field, assert_matches):
    field = field(3, 3, 40_000, 2)
    coords, feats = field.coords.float(), field.feats(16).float()
    grad = torch.randn(40_000, 2, 16, device=feats.device)
    first, second = (field.with_gradients(coords, feats, grad) for _ in range(2))
    expected = field.with_gradients(coords.double(), feats.double(), grad.double(), reference.interpolate_trilinear)
    for one, other, wanted in zip(first, second, expected, strict=True):
        assert torch.equal(one, other)
        assert_matches(one, wanted)


def test_any_strides_and_index_types(field, strided, assert_matches):
    field = field(3, 3, 50, 2)
    tensors = field.coords, field.feats(8), torch.randn(50, 2, 8, dtype=torch.float64, device=field.coords.device)
    expected = field.with_gradients(*tensors)
    field.pidx, field.trinkets = strided(field.pidx.int()), strided(field.trinkets.long())
    field.hierarchy = strided(field.hierarchy.int())
    for pair in zip(field.with_gradients(*map(strided, tensors)), expected, strict=True):
        assert_matches(*pair)


def test_derivatives_up_to_the_fourth(field, assert_matches):
    field = field(2, 2, 10, 2)

    def derivatives(function):
        leaves = field.coords.clone().requires_grad_(), feats.clone().requires_grad_()
        results = [field(*leaves, function)]
        for _ in range(4):
            loss = sum((result / (1 + result.detach().abs().max())).sin().sum() for result in results[-2:])
            results += torch.autograd.grad(loss, leaves, create_graph=True)
        return results

    feats = field.feats(3)
    actual, expected = derivatives(spc.unbatched_interpolate_trilinear), derivatives(reference.interpolate_trilinear)
    for pair in zip(actual, expected, strict=True):
        assert_matches(*pair, 1e-11)


@pytest.mark.parametrize(("rows", "samples", "channels"), [(0, 2, 4), (6, 0, 4), (6, 2, 0)])
def test_empty_inputs(field, rows, samples, channels):
    field = field(2, 2, rows, samples)
    feats = field.feats(channels)
    out, grad_coords, grad_feats = field.with_gradients(field.coords, feats, feats.new_ones(rows, samples, channels))
    assert out.shape == (rows, samples, channels)
    assert torch.equal(grad_coords, torch.zeros_like(field.coords))
    assert torch.equal(grad_feats, torch.zeros_like(feats))


def test_rows_that_miss_ignore_their_values(field):
    field = field(2, 2, 10, 1)
    feats = field.feats(4)
    grad = feats.new_ones(10, 1, 4)
    expected = field.with_gradients(field.coords, feats, grad)
    field.coords[4::5] = grad[4::5] = torch.nan
    torch.testing.assert_close(field.with_gradients(field.coords, feats, grad), expected, rtol=0, atol=0)


def test_positions_get_their_true_gradient_even_if_one_misses(device, assert_matches):
    tree = spc.Spc.make_dense(3, device)
    field = Field(tree, 3, 2, 1)
    coords = torch.tensor([[0.1, 0.2, 0.3], [2, 0, 0]], device=device)
    field.pidx = spc.unbatched_query(tree.octrees, tree.exsum, coords, 3)
    out, slopes, _ = field.with_gradients(coords[:, None], field.corners[:, :1].float(), coords.new_ones(2, 1, 1))
    assert_matches(out.flatten(), [4.4, 0])
    assert_matches(slopes[:, 0], [[4, 0, 0], [0, 0, 0]])


@pytest.mark.parametrize("index", [-2, 10**6, 2**32])
def test_a_point_index_out_of_range(index):
    field = Field(spc.Spc.make_dense(1, "cpu"), 1, 3, 1)
    field.pidx[1] = index
    with pytest.raises(IndexError, match=rf"pidx\[1\] has the value {index}"):
        field(field.coords, field.feats(2))


def test_too_few_features():
    field = Field(spc.Spc.make_dense(1, "cpu"), 1, 100, 1)
    with pytest.raises(IndexError, match="trinkets"):
        field(field.coords, field.feats(2, spare=-1))


@pytest.mark.parametrize("shape", [(), (0,), (5, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_coefficients(device, assert_matches, with_gradient, shape, dtype):
    coords = torch.rand(*shape, 3, device=device, dtype=dtype) * 2 - 1
    points = spc.quantize_points(coords, 6) + torch.randint(-1, 2, coords.shape, device=device, dtype=torch.int16)
    actual = with_gradient(spc.coords_to_trilinear_coeffs, coords, points, 6)
    expected = with_gradient(reference.trilinear_coeffs, coords.double(), points, 6)
    assert actual[0].dtype == dtype
    for pair in zip(actual, expected, strict=True):
        assert_matches(*pair)
    with pytest.warns(DeprecationWarning, match="coords_to_trilinear_coeffs"):
        assert torch.equal(spc.coords_to_trilinear(coords, points, 6), actual[0])
