"""Quantization, batching, hashes and initialisation."""

import logging
import pickle

import numpy as np
import pytest
import torch

from geomops.sparsetensor import reference, utils

arrays = pytest.mark.parametrize("array", [np.asarray, torch.as_tensor], ids=["numpy", "torch"])


@arrays
@pytest.mark.parametrize("count", [0, 300])
@pytest.mark.parametrize("size", [None, 0.7, [0.5, 1, 2], np.array([0.5, 1, 2]), torch.tensor(2)], ids=str)
def test_the_first_point_of_each_voxel_is_kept(array, count, size, device):
    points, features = torch.randn(count, 3, dtype=torch.float64), np.arange(count * 2).reshape(count, 2)
    voxels, kept, index, inverse = utils.sparse_quantize(
        array(points.numpy()), array(features), None, -100, True, True, quantization_size=size, device=device
    )
    cells = (points / torch.as_tensor(1 if size is None else size, dtype=torch.float64)).floor().int().to(device)
    expected, first_rows = reference.quantize(cells, torch.arange(count, device=device)[:, None], "first")
    assert (voxels.dtype, index.dtype, inverse.dtype) == (torch.int32, torch.int64, torch.int64)
    assert torch.equal(voxels, expected)
    assert torch.equal(index, first_rows[:, 0])
    assert torch.equal(voxels[inverse], cells)
    assert type(kept) is type(array(features))
    assert kept.tolist() == features[index.tolist()].tolist()
    assert all(map(torch.equal, utils.unique_coordinate_map(cells), (index, inverse)))


def test_division_is_in_the_inputs_precision(device):
    for dtype in (np.float32, np.float64):
        points = (np.arange(-500, 500, dtype=dtype) * dtype(0.1))[:, None]
        voxels, inverse = utils.sparse_quantize(points, return_inverse=True, quantization_size=0.1, device=device)
        assert voxels[inverse].tolist() == np.floor(points / dtype(0.1)).tolist()
    assert utils.sparse_quantize(np.array([[16777219]]), quantization_size=1, device=device).item() == 16777219


def test_results_come_in_a_fixed_order():
    points = torch.tensor([[1.5], [0], [1]])
    assert utils.sparse_quantize(points).tolist() == [[1], [0]]
    assert utils.sparse_quantize(points, points, return_maps_only=True).tolist() == [0, 1]
    for options, expected in [
        ({"return_index": True}, [[[1], [0]], [0, 1]]),
        ({"return_inverse": True}, [[[1], [0]], [0, 1, 0]]),
        ({"return_maps_only": True, "return_inverse": True}, [[0, 1], [0, 1, 0]]),
        ({"features": points, "labels": torch.tensor([4, 5, 4])}, [[[1], [0]], [[1.5], [0]], [4, 5]]),
    ]:
        assert [each.tolist() for each in utils.sparse_quantize(points, **options)] == expected


@arrays
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.int64, np.float32])
def test_labels_that_disagree_are_ignored(array, dtype, device):
    points, labels = np.array([[7], [3], [7], [3], [7]])[::-1], np.array([1, 2, 9, 2, 1], dtype)
    results = utils.sparse_quantize(points, None, array(labels), return_index=True, return_inverse=True, device=device)
    assert [(type(each), each.dtype) for each in results] == [(np.ndarray, np.int32)] * 4
    assert results[1].tolist() == [-100, 2]
    assert utils.sparse_quantize(torch.tensor(points.copy()), None, array(labels), device=device)[1].tolist() == [
        -100,
        2,
    ]
    assert labels.tolist() == [1, 2, 9, 2, 1]


@arrays
def test_batched_coordinates(array, device):
    samples = [array(np.array([[-0.5, 1.5]])), np.zeros((0, 2)), torch.tensor([[2, 3]], device=device)]
    floored, exact = utils.batched_coordinates(samples), utils.batched_coordinates(samples, torch.float32, device)
    assert (floored.tolist(), floored.dtype, floored.device.type) == ([[0, -1, 1], [2, 2, 3]], torch.int32, "cpu")
    assert (exact.tolist(), exact.dtype, exact.device.type) == ([[0, -0.5, 1.5], [2, 2, 3]], torch.float32, device.type)


def sample(count, label=None):
    return np.zeros((count, 3)), np.ones((count, 2), np.float16), np.arange(count) if label is None else label


def test_collation_neither_casts_nor_moves_features(device):
    coordinates, features = utils.sparse_collate([torch.ones(2, 3, device=device)], [sample(2)[1]])
    assert (coordinates.device.type, features.device.type, features.dtype) == (device.type, "cpu", torch.float16)
    assert utils.batch_sparse_collate([sample(2), sample(1)])[2].tolist() == [0, 1, 0]
    assert utils.batch_sparse_collate([sample(2, "cow"), sample(1, "car")])[2] == ["cow", "car"]
    assert utils.batch_sparse_collate([sample(2, np.array([4])), sample(1, torch.tensor(5))])[2].tolist() == [4, 5]
    assert len(utils.batch_sparse_collate([sample(2)[:2]], torch.float32)) == 2


@pytest.mark.parametrize(("limit", "rows"), [(-1, 8), (8, 8), (7, 7), (6, 2), (1, 0)])
def test_a_limit_drops_a_sample_and_all_later_ones(limit, rows, caplog):
    collate = pickle.loads(pickle.dumps(utils.SparseCollation(limit)))
    with caplog.at_level(logging.WARNING):
        batch = collate([sample(2), sample(5), sample(1)])
    assert [each.shape for each in batch] == [(rows, 4), (rows, 2), (rows,)]
    assert ("exceeds the limit" in caplog.text) == (rows < 8)


def test_bad_arguments_are_named():
    points = np.zeros((2, 3))
    for error, message, call in [
        (TypeError, "coordinates is a list", lambda: utils.sparse_quantize(points.tolist())),
        (ValueError, "coordinates has shape", lambda: utils.sparse_quantize(points[0])),
        (ValueError, "features has shape", lambda: utils.sparse_quantize(points, points[:1])),
        (ValueError, "labels has shape", lambda: utils.sparse_quantize(points, labels=points[0])),
        (ValueError, "quantization_size", lambda: utils.sparse_quantize(points, quantization_size=[1, 2])),
        (ValueError, "quantization_size", lambda: utils.sparse_quantize(points, quantization_size=0)),
        (ValueError, "value nan", lambda: utils.sparse_quantize(points + np.nan)),
        (ValueError, "int32", lambda: utils.sparse_quantize(points + 1, quantization_size=1e-10)),
        (TypeError, "coords is a ndarray", lambda: utils.batched_coordinates(points)),
        (ValueError, "at least one sample", lambda: utils.batched_coordinates([])),
        (ValueError, "dtype", lambda: utils.batched_coordinates([points], torch.int64)),
        (ValueError, "one shape", lambda: utils.batched_coordinates([points, points[:, :2]])),
        (ValueError, "rows of features", lambda: utils.sparse_collate([points], [points[:1]])),
        (ValueError, "labels has 2", lambda: utils.sparse_collate([points], [points], [1, 2])),
        (ValueError, "all pairs", lambda: utils.batch_sparse_collate([sample(1), sample(1)[:2]])),
        (ValueError, "mode", lambda: utils.kaiming_normal_(torch.empty(2, 2, 2), mode="fan")),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    ("shape", "mode", "fan"),
    [((27, 4, 8), "fan_in", 108), ((27, 4, 8), "fan_out", 216), ((4, 8), "fan_in", 8), ((4, 8), "fan_out", 4)],
)
def test_kaiming_normal_counts_the_taps(shape, mode, fan, assert_matches):
    kernel = torch.nn.Parameter(torch.empty(shape))
    torch.manual_seed(1)
    assert utils.kaiming_normal_(kernel, mode=mode, nonlinearity="relu") is kernel
    torch.manual_seed(1)
    assert_matches(kernel, torch.randn(shape) * (2 / fan) ** 0.5)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_hashes(dtype):
    rows = np.array([[-1, 5], [3, 2], [3, 5]], dtype)

    def fnv(row):
        value = 14695981039346656037
        for each in row:
            value = (value * 1099511628211 ^ int(each)) % 2**64
        return value

    assert utils.fnv_hash_vec(rows).tolist() == [fnv(row) for row in rows]
    assert utils.ravel_hash_vec(rows).tolist() == [3, 16, 19]
    assert utils.fnv_hash_vec(rows).dtype == utils.ravel_hash_vec(rows[:0]).dtype == np.uint64
    assert rows[0, 0] == -1


def test_the_bounding_box_of_fractions_starts_at_their_least():
    assert utils.ravel_hash_vec(np.array([[0.5, 1.5], [1.2, 2.2], [-0.7, 0.6]])).tolist() == [2, 3, 0]
