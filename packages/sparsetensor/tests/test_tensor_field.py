"""Fields: from points to cells, and back."""

import pytest
import torch

import geomops.sparsetensor as ME
from geomops.sparsetensor import reference

Mode = ME.SparseTensorQuantizationMode
MERGES = {
    Mode.RANDOM_SUBSAMPLE: "first",
    Mode.UNWEIGHTED_AVERAGE: "mean",
    Mode.UNWEIGHTED_SUM: "sum",
    Mode.MAX_POOL: "max",
}
modes = pytest.mark.parametrize("mode", MERGES, ids=lambda mode: mode.name)


def test_points_are_copied_and_never_merged(device):
    points, features = torch.tensor([[0, 0.5], [0, 0.5]], device=device), torch.ones(2, 1, device=device)
    field = ME.TensorField(features, points)
    points += 1
    field += 1
    assert (field.C.tolist(), features.tolist()) == ([[0, 0.5]] * 2, [[1]] * 2)
    assert field.quantization_mode is Mode.UNWEIGHTED_AVERAGE
    twin = ME.TensorField(
        features, coordinate_field_map_key=field.coordinate_field_map_key, coordinate_manager=field.coordinate_manager
    )
    assert twin.F is features
    assert torch.equal(twin.C, field.C)


@modes
@pytest.mark.parametrize(("count", "stride"), [(0, [1, 1]), (3, [1, 1]), (200, [1, 1]), (200, [3, 2])])
def test_sparse_merges_each_cell(mode, count, stride, scattered_field, assert_same_function):
    field = scattered_field(count, dimension=2)
    x, cells = field.sparse(stride, quantization_mode=mode), reference.cells(field.C, stride)
    assert (x.tensor_stride, x.coordinate_manager) == (stride, field.coordinate_manager)
    assert torch.equal(x.C.long(), reference.quantize(cells, field.F, "first")[0])
    assert torch.equal(x.C[field.inverse_mapping(x.coordinate_map_key)].long(), cells)
    assert_same_function(x.F, lambda wide: reference.quantize(cells, wide, MERGES[mode])[1], field.F)


@modes
def test_sparse_onto_a_given_map(mode, scattered_field, scattered_tensor, assert_same_function):
    field = scattered_field(60, dimension=2, extent=6)
    target = scattered_tensor(50, dimension=2, stride=2, manager=field.coordinate_manager)
    x = field.sparse(coordinate_map_key=target.coordinate_map_key, quantization_mode=mode)
    rows = reference.find(target.C, reference.cells(field.C, [2, 2]))
    assert x.coordinate_map_key == target.coordinate_map_key
    assert -1 in rows
    assert_same_function(x.F, lambda wide: reference.reduce(wide, rows, len(target), MERGES[mode]), field.F)


def test_features_made_of_a_fields_coordinates_pass_them_a_gradient(device):
    points = torch.tensor([[0, 0.25], [0, 0.75], [0, 3.5]], device=device, requires_grad=True)
    field = ME.TensorField(torch.ones(3, 1, device=device), points)
    (field * field.C[:, 1:].square()).sparse().F.sum().backward()
    assert points.grad.tolist() == [[0, 0.25], [0, 0.75], [0, 7]]


def test_a_field_keeps_its_mode_through_layers(device):
    points = torch.tensor([[0, 0.2], [0, 0.7]])
    field = ME.TensorField(torch.tensor([[1.0], [3]]), points, quantization_mode=Mode.MAX_POOL, device=device)
    assert ME.MinkowskiToSparseTensor()(ME.MinkowskiReLU()(field) * 2).F.tolist() == [[6]]
    assert field.sparse().coordinate_map_key != field.sparse().coordinate_map_key


@pytest.mark.parametrize("count", [0, 200])
@pytest.mark.parametrize(
    "pool", [ME.MinkowskiAvgPooling(1, dimension=3), ME.MinkowskiAvgPooling(3, 3, dimension=3)], ids=["1", "3"]
)
def test_slices(count, pool, float_dtype, scattered_field, assert_same_function):
    field = scattered_field(count, dtype=float_dtype)
    x = pool(field.sparse(2)).detach().requires_grad_()
    rows = reference.find(x.C, reference.cells(field.C, x.tensor_stride))
    assert x.slice(field).coordinate_field_map_key == field.coordinate_field_map_key
    assert torch.equal(field.inverse_mapping(x.coordinate_map_key), rows)
    assert_same_function(x.slice(field).F, lambda wide: wide[rows], x.F)
    assert_same_function(x.cat_slice(field).F, lambda wide, own: torch.cat([wide[rows], own], 1), x.F, field.F)


def test_a_pooled_sample_is_one_cell(scattered_field):
    field = scattered_field(samples=(0, 1, 2))
    pooled = ME.MinkowskiGlobalMaxPooling()(field)
    assert torch.equal(pooled.slice(field).F, pooled.F[field.C[:, 0].long()])


@pytest.mark.parametrize("positions", [[5, 2, 5], [5, 2, 7]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_slicing_by_a_sparse_tensor_gives_the_rows_it_was_built_from(positions, dtype, on_line):
    source = on_line(positions, positions, dtype=dtype)
    field = (source * 10).slice(source)
    assert isinstance(field, ME.TensorField)
    assert field.C.tolist() == [[0, each] for each in positions]
    assert field.F.tolist() == [[10 * each] for each in positions]
    assert (source * 10).cat_slice(source).F.tolist() == [[10 * each, each] for each in positions]


def test_bad_calls_are_named(scattered_field, on_line, device):
    field = scattered_field()
    x = field.sparse()
    pruned = ME.MinkowskiPruning()(x, torch.arange(len(x)) > 0)
    far = ME.TensorField(torch.ones(1, 1), torch.tensor([[0, 1e10]]), device=device)
    lowest = ME.TensorField(torch.ones(1, 1), torch.tensor([[0, -(2.0**31)]]), device=device)
    for message, call in [
        ("in no cell", lambda: pruned.slice(field)),
        ("managers", lambda: x.slice(scattered_field())),
        ("managers", lambda: x.interpolate(scattered_field())),
        ("keys", lambda: x.slice(pruned)),
        ("no map", lambda: field.inverse_mapping(ME.CoordinateMapKey([2, 2, 2], ""))),
        ("repeat", lambda: field.sparse(2, quantization_mode=Mode.NO_QUANTIZATION)),
        ("splat", lambda: field.sparse(quantization_mode=Mode.SPLAT_LINEAR_INTERPOLATION)),
        ("tensor_stride", lambda: field.sparse(0)),
        ("int32", far.sparse),
        ("int32", far.splat),
        ("int32", lambda: lowest.sparse(3)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="X is a Tensor"):
        x.slice(field.F)
