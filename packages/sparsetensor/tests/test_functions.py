"""The classes that models call by `apply`, and the helpers in MinkowskiEngine's files."""

import numpy as np
import pytest
import torch
from torch import nn

import geomops.sparsetensor as ME
from geomops.sparsetensor.MinkowskiBroadcast import MinkowskiBroadcastBase
from geomops.sparsetensor.MinkowskiConvolution import ConvolutionMode, MinkowskiConvolutionBase
from geomops.sparsetensor.MinkowskiFunctional import _wrap_tensor
from geomops.sparsetensor.MinkowskiNonlinearity import MinkowskiNonlinearityBase
from geomops.sparsetensor.MinkowskiPooling import MinkowskiPoolingBase
from geomops.sparsetensor.MinkowskiTensor import Tensor
from geomops.sparsetensor.sparse_matrix_functions import spmm_average
from geomops.sparsetensor.utils.coords import get_coords_map
from geomops.sparsetensor.utils.init import _calculate_correct_fan, _calculate_fan_in_and_fan_out
from geomops.sparsetensor.utils.quantization import quantize, quantize_label

index_dtypes = pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=["int32", "int64"])


def entries(count, device, dtype):
    """Rows and columns of a 9 by 6 matrix, with repeats. Its last two rows are empty."""
    return [torch.randint(size, [count], dtype=dtype).to(device) for size in (7, 6)]


def matrix_of(rows, cols, vals, size=(9, 6)):
    zeros = torch.zeros(size, dtype=torch.float64, device=rows.device)
    return zeros.index_put((rows.long(), cols.long()), vals.double(), accumulate=True)


def leaf(rows, device, dtype):
    return torch.randn(rows, 5).to(device, dtype).requires_grad_()


@index_dtypes
@pytest.mark.parametrize("shape", [(40,), (40, 1), (0,)], ids=str)
def test_spmm(shape, index_dtype, float_dtype, device, assert_same_function):
    (rows, cols), mat = entries(shape[0], device, index_dtype), leaf(6, device, float_dtype)
    vals = torch.randn(shape).to(device, float_dtype)
    out = ME.MinkowskiSPMMFunction().apply(rows, cols, vals, torch.Size([9, 6]), mat)
    assert out.dtype == float_dtype
    assert_same_function(out, lambda mat: matrix_of(rows, cols, vals.flatten()) @ mat, mat)


@index_dtypes
@pytest.mark.parametrize("count", [0, 40])
def test_spmm_average(count, index_dtype, float_dtype, device, assert_same_function, assert_matches):
    (rows, cols), mat = entries(count, device, index_dtype), leaf(6, device, float_dtype)
    counts = matrix_of(rows, cols, torch.ones(count, device=device))
    matrix = counts / counts.sum(1, keepdim=True).clamp(min=1)
    out = ME.MinkowskiSPMMAverageFunction().apply(rows, cols, torch.Size([9, 6]), mat)
    assert_same_function(out, lambda mat: matrix @ mat, mat)
    again, places, vals = spmm_average(rows, cols, (9, 6), mat)
    assert torch.equal(again, out)
    assert torch.equal(places[0], rows.long().sort().values)
    assert_matches(matrix_of(*places, vals).to(float_dtype), matrix)


@index_dtypes
@pytest.mark.parametrize("count", [0, 40])
def test_direct_max_pooling(count, index_dtype, float_dtype, device, assert_same_function):
    targets, sources = entries(count, device, index_dtype)
    features = (torch.randperm(30).view(6, 5) - 20).to(device, float_dtype).requires_grad_()  # no ties
    sources[:3], targets[3:6] = -1, -1
    kept = (sources >= 0) & (targets >= 0)
    joined = matrix_of(targets[kept], sources[kept], torch.ones_like(sources[kept])) > 0

    def formula(features):
        return torch.where(joined[..., None], features, -100).amax(1) * joined.any(1, keepdim=True)

    assert_same_function(ME.MinkowskiDirectMaxPoolingFunction().apply(sources, targets, features, 9), formula, features)


def test_floating_indices(device):
    (rows, cols), mat = entries(40, device, torch.int64), leaf(6, device, torch.float32)
    for function, vals in ((ME.MinkowskiSPMMFunction, [rows.float()]), (ME.MinkowskiSPMMAverageFunction, [])):
        expected = function.apply(rows, cols, *vals, [9, 6], mat)
        assert torch.equal(function.apply(rows.float(), cols.double(), *vals, [9, 6], mat), expected)


def test_indices_out_of_range_are_refused_on_the_cpu():
    inside, mat = torch.tensor([0, 1]), torch.ones(2, 3)
    for pair in ((inside + 1, inside), (inside, inside + 1), (inside - 2, inside), (inside, inside - 2)):
        with pytest.raises(IndexError):
            ME.MinkowskiSPMMAverageFunction.apply(*pair, (2, 2), mat)
        with pytest.raises(IndexError):
            ME.MinkowskiDirectMaxPoolingFunction.apply(*pair, mat, 2)


@pytest.mark.parametrize("stride", [1, 2])
def test_interpolation_lists_its_terms(stride, scattered_tensor, scattered_points, assert_same_function):
    x, points = scattered_tensor(60, dimension=2, stride=stride), scattered_points(50, 2)
    nearness = (1 - (points[:, None, 1:] - x.C[:, 1:]).abs() / stride).clamp(min=0).prod(2)
    expected = nearness * (points[:, None, 0] == x.C[:, 0])
    key, manager = x.coordinate_map_key, x.coordinate_manager
    out, *terms = ME.MinkowskiInterpolationFunction().apply(x.F, points, key, manager)
    assert_same_function(out, lambda features: expected @ features, x.F)
    for rows, queries, weights in (terms, manager.interpolation_map_weight(key, points)):
        torch.testing.assert_close(matrix_of(queries, rows, weights, expected.shape), expected)


def test_interpolation_weights_have_the_features_dtype(on_line, float_dtype, device):
    x, points = on_line(dtype=float_dtype), torch.tensor([[0, 1.5]], device=device)
    out, rows, queries, weights = ME.MinkowskiInterpolationFunction.apply(x.F, points, x.coordinate_key, x._manager)
    assert (out.tolist(), rows.tolist(), queries.tolist(), weights.tolist()) == ([[1.5]], [2], [0], [0.5])
    assert weights.dtype == float_dtype


def test_depthwise_is_channelwise(scattered_tensor, device):
    x = scattered_tensor(dtype=torch.float32)
    depthwise = ME.MinkowskiDepthwiseConvolution(3, 3, 2, 1, True, None, ConvolutionMode.DEFAULT, 3, False).to(device)
    channelwise = ME.MinkowskiChannelwiseConvolution(3, 3, 2, bias=True, dimension=3).to(device)
    assert depthwise.kernel_shape == depthwise.kernel.shape == (27, 3)
    channelwise.load_state_dict(depthwise.state_dict())
    assert torch.equal(depthwise(x).F, channelwise(x, coords=None).F)


@pytest.mark.parametrize("kind", [ME.MinkowskiConvolution, ME.MinkowskiConvolutionTranspose])
def test_the_base_of_the_convolutions(kind, scattered_tensor, device):
    x, layer = scattered_tensor(stride=2), kind(3, 2, 2, 2, dimension=3).to(device).double()
    base = MinkowskiConvolutionBase(3, 2, 2, 2, is_transpose=layer.is_transpose, dimension=3).to(device).double()
    base.load_state_dict(layer.state_dict())
    assert isinstance(layer, MinkowskiConvolutionBase)
    assert torch.equal(base(x).F, layer(x).F)


def test_the_other_bases(on_line):
    class Mish(MinkowskiNonlinearityBase):
        MODULE = nn.Mish

    x = on_line()
    pooled = ME.MinkowskiGlobalSumPooling()(x)
    assert isinstance(x, Tensor)
    assert torch.equal(Mish()(x).F, nn.functional.mish(x.F))
    multiply = MinkowskiBroadcastBase(ME.BroadcastMode.ELEMENTWISE_MULTIPLICATION)
    assert multiply(x, pooled).F.flatten().tolist() == [10, 20, 30, 40]
    assert ME.MinkowskiBroadcastAddition().operation_type is ME.BroadcastMode.ELEMENTWISE_ADDITON
    for name, expected in (("Sum", [3, 6, 5, 4]), ("Avg", [1.5, 2, 2.5, 4]), ("Max", [2, 3, 3, 4])):
        mode = getattr(ME, f"Minkowski{name}Pooling")(3, dimension=1).pooling_mode
        assert mode is ME.PoolingMode[f"LOCAL_{name.upper()}_POOLING"]
        assert MinkowskiPoolingBase(3, pooling_mode=mode, dimension=1)(x).F.flatten().tolist() == pytest.approx(
            expected
        )
    coarse = ME.MinkowskiSumPooling(2, 2, dimension=1)(x)
    assert MinkowskiPoolingBase(2, 2, is_transpose=True, dimension=1)(coarse).F.flatten().tolist() == [1, 5, 5, 4]
    with pytest.raises(ValueError, match="local pooling"):
        MinkowskiPoolingBase(3, pooling_mode=ME.PoolingMode.GLOBAL_SUM_POOLING_DEFAULT, dimension=1)
    with pytest.raises(ValueError, match="global pooling"):
        ME.MinkowskiGlobalPooling(ME.PoolingMode.LOCAL_SUM_POOLING)


def test_wrapping_features(scattered):
    x = scattered()
    wrapped = _wrap_tensor(x, x.F[:, :1])
    assert (type(wrapped), wrapped.coordinate_key, wrapped.shape[1], x.shape[1]) == (type(x), x.coordinate_key, 1, 3)
    with pytest.raises(ValueError, match="shape"):
        _wrap_tensor(x, x.F[1:])


def test_the_map_between_two_tensors(on_line):
    x = on_line()
    y = ME.MinkowskiSumPooling(2, 2, dimension=1)(x)
    rows, cells = get_coords_map(x, y)
    assert (rows.tolist(), y.C[cells, 1].tolist()) == ([0, 1, 2, 3], [-2, 0, 0, 2])


def test_fans():
    assert _calculate_fan_in_and_fan_out(torch.empty(27, 2, 3)) == (54, 81)
    assert _calculate_fan_in_and_fan_out(torch.empty(2, 3)) == (3, 2)
    assert _calculate_correct_fan(torch.empty(27, 2, 3), "FAN_OUT") == 81


@pytest.mark.parametrize("make", [np.array, torch.tensor], ids=["numpy", "torch"])
def test_quantizing(make):
    points, labels = make([[0, 0], [0, 0], [5, 5], [1, 1], [1, 1]]), make([[1], [1], [2], [3], [4]])
    maps = [[0, 2, 3], [0, 0, 1, 2, 2]]
    for results, expected in (
        (quantize(points), maps),
        (quantize_label(points, labels[:, 0], 9), [*maps, [1, 2, 9]]),
        (ME.utils.sparse_quantize(points, labels=labels, ignore_label=9)[1:], [[1, 2, 9]]),
    ):
        assert [each.tolist() for each in results] == expected
        assert {type(each) for each in results} == {type(points)}
