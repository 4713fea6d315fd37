"""Building a sparse tensor, its attributes, and its samples."""

import contextlib
import gc
import weakref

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


@pytest.mark.parametrize("mode", MERGES, ids=lambda mode: mode.name)
@pytest.mark.parametrize(("count", "dimension"), [(0, 2), (1, 1), (300, 1), (300, 3), (40, 6)])
def test_repeats_merge(mode, count, dimension, float_dtype, scattered_points, device, assert_same_function):
    coordinates = scattered_points(count, dimension, extent=2).floor().int()
    features = torch.randn(count, 5, device=device).to(float_dtype).requires_grad_()
    x = ME.SparseTensor(features, coordinates, quantization_mode=mode)
    assert (x.dtype, x.quantization_mode) == (float_dtype, mode)
    assert torch.equal(x.C, reference.quantize(coordinates, features, "first")[0])
    assert torch.equal(x.C[x.inverse_mapping], coordinates)
    assert x.unique_index.tolist() == [x.inverse_mapping.tolist().index(row) for row in range(len(x))]
    assert x.unique_index.dtype == x.inverse_mapping.dtype == torch.int64
    assert_same_function(x.F, lambda wide: reference.quantize(coordinates, wide, MERGES[mode])[1], features)


@pytest.mark.parametrize(
    ("mode", "values", "expected"),
    [
        (Mode.RANDOM_SUBSAMPLE, [False, True, True], [False, True]),
        (Mode.RANDOM_SUBSAMPLE, [1j, 2, 3], [1j, 2]),
        (Mode.MAX_POOL, [False, False, True], [True, False]),
        (Mode.MAX_POOL, [-7, -2, -5], [-5, -2]),
        (Mode.UNWEIGHTED_SUM, [2**60, 2, 1], [2**60 + 1, 2]),
        (Mode.UNWEIGHTED_AVERAGE, [1, 5, 2], [1.5, 5.0]),
    ],
)
def test_features_of_any_type_merge(mode, values, expected, on_line):
    x = on_line([4, 2, 4], values, dtype=torch.tensor(values).dtype, quantization_mode=mode)
    assert (x.F.flatten().tolist(), x.dtype) == (expected, torch.tensor(expected).dtype)


def test_no_quantization_refuses_only_repeats(on_line):
    assert len(on_line(quantization_mode=Mode.NO_QUANTIZATION)) == 4
    with pytest.raises(ValueError, match="1 rows repeat"):
        on_line([1, 2, 1], [0, 0, 0], quantization_mode=Mode.NO_QUANTIZATION)


def test_inputs_are_copied_but_features_on_a_key_are_not(device):
    features, coordinates = torch.ones(2, 1, device=device), torch.IntTensor([[0, 1], [0, 2]]).to(device)
    x = ME.SparseTensor(features, coordinates)
    x += 1
    coordinates += 5
    assert features.tolist() == [[1], [1]]
    assert x.C.tolist() == [[0, 1], [0, 2]]
    x.C[:] = 9
    y = ME.SparseTensor(features, None, 7, x.coordinate_map_key, x.coordinate_manager)
    assert y.F is features
    assert (y.C.tolist(), y.tensor_stride) == ([[0, 1], [0, 2]], [1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode, torch.autograd.profiler.profile])
def test_other_coordinates_are_floored_with_a_warning(dtype, device, mode):
    coordinates = (
        torch.tensor([[0, -1.5], [1, 2.5]]).floor() if dtype == torch.int64 else torch.tensor([[0, -1.5], [1, 2.5]])
    )
    with pytest.warns(UserWarning, match="floored") as caught, mode():
        x = ME.SparseTensor(torch.ones(2, 1), coordinates.to(dtype), tensor_stride=4, device=device)
    assert caught[0].filename == __file__
    assert (x.C.tolist(), x.C.dtype, x.tensor_stride) == ([[0, -2], [1, 2]], torch.int32, [4])


@pytest.mark.filterwarnings("ignore:coordinates of")
@pytest.mark.parametrize("value", [float("nan"), float("inf"), 2.0**31, -(2**31) - 1])
def test_coordinates_beyond_int32_are_refused(value, device):
    with pytest.raises(ValueError, match="int32"):
        ME.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 1], [0, value]]), device=device)


def test_attributes(on_line, device):
    x = on_line(tensor_stride=torch.IntTensor([2]), requires_grad=True)
    assert x.features is x.F
    assert x.coordinates is x.C
    assert (x.D, x.dimension, x.tensor_stride, len(x)) == (1, 1, [2], 4)
    assert x.shape == x.size() == (4, 1)
    assert x.coordinate_key == x.coordinate_map_key == ME.CoordinateMapKey([2], "")
    assert (x.device.type, x.dtype, x.requires_grad, x.F.is_leaf) == (device.type, torch.float32, True, True)
    for part in (x.C, x.F, x.coordinate_map_key):
        assert f"{part}" in repr(x)


def test_conversions_change_the_object(on_line):
    x = on_line()
    assert x.requires_grad_() is x.double() is x
    assert (x.dtype, x.requires_grad) == (torch.float64, True)
    assert x.detach() is x.float() is x
    assert (x.dtype, x.requires_grad) == (torch.float32, False)


def test_requires_grad_leaves_the_callers_tensor_alone():
    features, coordinates = torch.ones(1, 1), torch.IntTensor([[0, 0]])
    assert ME.SparseTensor(features, coordinates, requires_grad=True).requires_grad
    assert not features.requires_grad
    assert not ME.SparseTensor(features.requires_grad_(), coordinates, requires_grad=False).requires_grad
    assert features.requires_grad


@pytest.mark.parametrize("kind", [ME.SparseTensor, ME.TensorField])
def test_operation_modes(kind):
    def make(dimension=1):
        return kind(torch.ones(1, 1), torch.zeros(1, 1 + dimension, dtype=torch.int32))

    assert make().coordinate_manager is not make().coordinate_manager
    assert ME.global_coordinate_manager() is None
    ME.set_sparse_tensor_operation_mode(ME.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    a, b = make(), make()
    assert a.coordinate_manager is b.coordinate_manager is ME.global_coordinate_manager()
    assert a.coordinate_key.get_key()[1] == "" != b.coordinate_key.get_key()[1]
    with pytest.raises(ValueError, match="2 axes"):
        make(2)
    ME.clear_global_coordinate_manager()
    assert make(2).coordinate_manager is not a.coordinate_manager


def test_samples_keep_their_order(scattered, assert_same_function):
    x = scattered()
    masks = [x.C[:, 0] == batch for batch in range(4)]
    coordinates, features = x.decomposed_coordinates_and_features
    assert len(coordinates) == len(features) == 4
    for batch, mask in enumerate(masks):
        assert torch.equal(x.decomposition_permutations[batch], mask.nonzero()[:, 0])
        for each in (coordinates[batch], x.coordinates_at(batch), x.coordinates_and_features_at(batch)[0]):
            assert torch.equal(each, x.C[mask, 1:])
        for each in (features[batch], x.features_at(batch), x.coordinates_and_features_at(batch)[1]):
            assert torch.equal(each, x.F[mask])
    features[0] *= 2  # as if each were a tensor of its own
    assert_same_function(torch.cat(features[:2]), lambda wide: torch.cat([wide[masks[0]] * 2, wide[masks[1]]]), x.F)
    with pytest.raises(IndexError, match="below 4"):
        x.features_at(4)


def test_a_sample_that_was_pruned_away_keeps_its_entry(scattered_tensor, on_line):
    x = scattered_tensor()
    pruned = ME.MinkowskiPruning()(x, x.C[:, 0] == 1)
    assert [len(each) for each in pruned.decomposed_features] == [0, len(pruned), 0, 0]
    assert on_line([], []).decomposed_coordinates_and_features == ([], [])


@pytest.mark.parametrize("kind", [ME.SparseTensor, ME.TensorField])
def test_bad_arguments_are_named(kind):
    features, coordinates = torch.ones(2, 1), torch.IntTensor([[0, 1], [0, 2]])
    x = kind(features, coordinates)
    key, manager = x.coordinate_key, x.coordinate_manager
    for error, message, arguments in [
        (TypeError, "features is a ndarray", (features.numpy(), coordinates)),
        (TypeError, "coordinates is a list", (features, coordinates.tolist())),
        (ValueError, r"features has shape \[2\]", (features[:, 0], coordinates)),
        (ValueError, r"coordinates has shape \[1, 2\]", (features, coordinates[:1])),
        (ValueError, r"coordinates has shape \[2, 1\]", (features, coordinates[:, :1])),
        (ValueError, "tensor_stride", (features, coordinates, [1, 1])),
        (ValueError, "tensor_stride", (features, coordinates, -1)),
        (ValueError, "either coordinates", (features,)),
        (ValueError, "either coordinates", (features, None, 1, key)),
        (ValueError, "both", (features, coordinates, 1, key, manager)),
        (ValueError, "1 rows", (features[:1], None, 1, key, manager)),
        (ValueError, "with the key", (features, None, 1, ME.CoordinateMapKey([2], ""), manager)),
        (ValueError, "manager's 2", (features, coordinates, 1, None, ME.CoordinateManager(2))),
        (TypeError, "coordinate_manager is a str", (features, coordinates, 1, None, "manager")),
        (RuntimeError, "same device", (features.to("meta"), coordinates)),
        (RuntimeError, "device of its coordinates", (features.to("meta"), None, 1, key, manager)),
    ]:
        with pytest.raises(error, match=message):
            kind(*arguments)


def test_a_manager_is_freed_by_reference_counting(scattered_field):
    gc.disable()
    try:
        field = scattered_field()
        x = field.sparse()
        y = ME.MinkowskiBroadcast()(x + field.splat(), ME.MinkowskiGlobalMaxPooling()(field)).slice(field)
        assert y.decomposed_features
        references = [weakref.ref(each) for each in (x.coordinate_manager, field._points, x._sites())]
        del field, x, y
        assert [each() for each in references] == [None] * 3
    finally:
        gc.enable()
