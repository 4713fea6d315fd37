"""A new user's mistakes get messages that name the cause, and what MinkowskiEngine asserted is an AssertionError."""

import pytest
import torch

import geomops.sparsetensor as ME


@pytest.fixture
def run(on_line, device):
    """Runs a statement beside `x`, a tensor in 1-D; `y`, one of another manager; and a convolution for them."""
    x = on_line()
    names = {"ME": ME, "torch": torch, "x": x, "y": on_line(), "manager": x.coordinate_manager}
    names |= {
        "field": ME.TensorField(x.F, x.C.float()),
        "conv": ME.MinkowskiConvolution(1, 2, 3, dimension=1).to(device),
    }
    return lambda statement: exec(statement, names)


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("x + y", ValueError, "different coordinate managers"),
        ("x += y", ValueError, "different coordinate managers"),
        ("x *= ME.SparseTensor(x.F, x.C, coordinate_manager=manager)", ValueError, "keys .* differ"),
        ("ME.cat(x, y)", ValueError, "different coordinate managers"),
        ("ME.cat(x, x.F)", TypeError, "expected a SparseTensor"),
        ("ME.MinkowskiUnion()(x, y)", ValueError, "different coordinate managers"),
        ("ME.SparseTensor(x.F.cpu().numpy(), x.C)", TypeError, "features is a ndarray"),
        ("ME.SparseTensor(x.F[:, 0], x.C)", ValueError, r"expected \[N, C\]"),
        ("ME.SparseTensor(x.F[1:], x.C)", ValueError, "for each row of features"),
        ("ME.SparseTensor(x.F.to('meta'), x.C)", RuntimeError, "same device"),
        ("ME.SparseTensor(x.F, x.C, quantization_mode='mean')", ValueError, "UNWEIGHTED_AVERAGE"),
        ("ME.SparseTensor(x.F, x.C, tensor_stride=[1, 1])", ValueError, "tensor_stride"),
        ("ME.SparseTensor(x.F, coordinate_map_key=x.coordinate_map_key)", ValueError, "coordinate_manager"),
        ("ME.MinkowskiConvolution(1, 2, 3)", ValueError, "dimension is None"),
        ("ME.MinkowskiMaxPooling(dimension=3)", ValueError, "kernel_size is -1"),
        ("ME.KernelGenerator(2, region_type=1, dimension=3)", ValueError, "odd sizes"),
        ("ME.MinkowskiPruning()(x, x.F)", ValueError, "mask is torch.float32"),
        ("ME.utils.sparse_quantize([[0, 0]])", TypeError, "coordinates is a list"),
        ("ME.utils.sparse_collate([x.C], [x.F[1:]])", ValueError, "rows of features"),
        ("ME.spmm(x.C[0], x.C[0], x.F[0], (4, 4), x.F)", ValueError, "one length"),
        ("x.dense(shape=(1, 1), min_coordinate=-1)", ValueError, "shape is"),
        ("conv(x.F)", TypeError, "input is a Tensor"),
        ("conv(field)", TypeError, r"sparse\(\)"),
        ("conv(conv(x))", ValueError, "2 channels"),
        ("x.F = x.F[1:]", ValueError, r"features has shape \[3, 1\], expected \[4, C\]"),
        ("x.coordinate_map_key = manager.stride(1, 4)", ValueError, "4 rows, expected one for each of 2"),
        ("ME.cat(x, ME.MinkowskiMaxPooling(2, 2, dimension=1)(x))", ValueError, "tensor strides differ"),
        ("ME.cat(x, ME.MinkowskiPruning()(x, x.F > 0))", ValueError, r"a key of its own.*up\(y, skip\)"),
        ("manager.size(ME.CoordinateMapKey([1], 'pruned'))", ValueError, r"it has the ids \[''\]"),
        ("ME.MinkowskiGlobalMaxPooling(3)", ValueError, "If it is the dimension"),
        ("ME.MinkowskiMaxPooling(2, 1.5, dimension=1)", TypeError, "stride is 1.5"),
        ("ME.utils.sparse_quantize(x.C, labels=x.C[:, 0], ignore_label=None)", TypeError, "ignore_label is None"),
        ("x.features_at_coordinates(x.C.float().to('meta'))", RuntimeError, "query is on meta"),
        # The dtype
        ("conv(x.double())", ValueError, "features are torch.float64, expected torch.float32 like the layer's kernel"),
        ("conv.double()(x)", ValueError, r"features are torch.float32.*to\(torch.float64\)"),
        ("conv(x.to(torch.uint8))", ValueError, "features are torch.uint8"),
        ("ME.MinkowskiConvolution(1, 2, 1, dimension=1).to(x.device)(x.double())", ValueError, "features are"),
        ("ME.modules.resnet_block.BasicBlock(1, 1, dimension=1).to(x.device)(x.double())", ValueError, "features are"),
        # The batch column
        ("ME.MinkowskiConvolution(1, 2, 3, dimension=2).to(x.device)(x)", ValueError, "batch column missing"),
        ("ME.MinkowskiMaxPooling(2, dimension=2)(x)", ValueError, "batch column missing"),
        ("ME.SparseTensor(x.F, x.C[:, 1:])", ValueError, "batch column missing"),
        ("ME.SparseTensor(x.F, x.C, coordinate_manager=ME.CoordinateManager(2))", ValueError, "batch column missing"),
        ("ME.TensorField(x.F, x.C.flip(1).float()).decomposed_features", ValueError, "batch column missing"),
        ("x.features_at_coordinates(x.C[:, 1:].float())", ValueError, "batch column missing"),
        ("conv(x, x.C[:, 1:])", ValueError, "batch column missing"),
        ("manager.insert_and_map(x.C[:, 1:])", ValueError, "batch column missing"),
        ("ME.SparseTensor(x.C, x.F)", ValueError, "swapped"),
    ],
)
def test_an_error_has_its_type_and_is_an_assertion(statement, error, message, run):
    with pytest.raises(error, match=message) as caught:
        run(statement)
    assert isinstance(caught.value, AssertionError)
    assert "weight" not in str(caught.value)


def test_a_negative_first_column_suggests_the_batch_column(run):
    with pytest.raises(ValueError, match="batch column missing"):
        run("ME.SparseTensor(x.F, x.C.flip(1))")


def test_swapped_arguments_that_fit_get_a_warning(run):
    with pytest.warns(UserWarning, match="swapped"):
        run("ME.SparseTensor(x.C, x.F.repeat(1, 3))")


def test_a_model_on_another_device(cuda):
    x = ME.SparseTensor(torch.ones(1, 1), torch.IntTensor([[0, 0]]), device=cuda)
    with pytest.raises(RuntimeError, match=r"features are on cuda.*layer's kernel, cpu"):
        ME.MinkowskiConvolution(1, 2, 3, dimension=1)(x)


@pytest.mark.parametrize(
    ("statement", "error", "instead"),
    [
        ("ME.RegionType.HYPERCUBE", AttributeError, "RegionType.HYPER_CUBE"),
        ("ME.RegionType.HYPERCROSS", AttributeError, "RegionType.HYPER_CROSS"),
        ("ME.RegionType.HYBRID", AttributeError, "RegionType.CUSTOM"),
        ("ME.SparseTensorOperationMode.SHARE_COORDS_MANAGER", AttributeError, "SHARE_COORDINATE_MANAGER"),
        ("ME.CoordsKey", AttributeError, "CoordinateMapKey"),
        ("x.coords_man", AttributeError, "coordinate_manager"),
        ("x.coords", AttributeError, "coordinates"),
        ("field.feats", AttributeError, "features"),
        ("ME.SparseTensor(x.F, coords=x.C)", TypeError, "coordinates="),
        ("ME.SparseTensor(feats=x.F, coords=x.C)", TypeError, "features="),
        ("ME.SparseTensor(x.F, coords_key=x.coordinate_key, coords_manager=manager)", TypeError, "coordinate_map_key="),
        ("ME.utils.sparse_quantize(coords=x.C)", TypeError, "coordinates="),
        ("ME.MinkowskiConvolution(1, 2, 3, has_bias=True, dimension=3)", TypeError, "bias="),
        ("ME.MinkowskiChannelwiseConvolution(1, 3, has_bias=True, dimension=3)", TypeError, "bias="),
        ("ME.MinkowskiConvolutionTranspose(1, 2, 2, generate_new_coords=True)", TypeError, "expand_coordinates="),
        ("ME.MinkowskiGlobalPooling(average=False)", TypeError, "MinkowskiGlobalAvgPooling"),
    ],
)
def test_code_for_0_4_is_told_the_newer_name(statement, error, instead, run):
    with pytest.raises(error, match=f"use {instead}"):
        run(statement)


@pytest.mark.parametrize(("keyword", "advice"), [("padding", "leave it out"), ("groups", "Channelwise")])
def test_a_dense_layers_keyword_is_explained(keyword, advice):
    with pytest.raises(TypeError, match=advice):
        ME.MinkowskiConvolution(2, 2, 3, dimension=3, **{keyword: 1})
