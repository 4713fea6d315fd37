"""Coordinate maps and their searches, against dictionaries."""

import itertools

import pytest
import torch

import geomops.sparsetensor as ME
from geomops.sparsetensor._core.map_ops import distinct_rows

LOW, HIGH = -(2**31), 2**31 - 1


def scattered(rows, dimension, device, reach=6, samples=3, unit=1):
    """Coordinates with repeats, negative values, and unsorted batch indices that have gaps."""
    batch = torch.randint(samples, (rows, 1)) * 2
    return torch.cat([batch, torch.randint(-reach, reach + 1, (rows, dimension)) * unit], 1).int().to(device)


def at_the_edges(dimension, device):
    values = [LOW, LOW + 1, LOW + 4, -1, 0, 2**24 + 1, HIGH - 4, HIGH - 1, HIGH]
    rows = torch.tensor([(batch, *point) for batch in (0, HIGH) for point in itertools.product(*[values] * dimension)])
    return rows[torch.randperm(len(rows))].int().to(device)


def tuples(coordinates):
    return list(map(tuple, coordinates.tolist()))


def inserted(coordinates, tensor_stride=1):
    manager = ME.CoordinateManager(coordinates.shape[1] - 1)
    return manager, manager.insert_and_map(coordinates, tensor_stride)[0]


def first_appearances(rows):
    numbers, firsts = {}, []
    for position, row in enumerate(tuples(rows)):
        if numbers.setdefault(row, len(numbers)) == len(firsts):
            firsts.append(position)
    return firsts, [numbers[row] for row in tuples(rows)]


def cube(sizes):
    axes = [range(-(n // 2), n // 2 + 1) if n % 2 else range(n) for n in sizes]
    return [step[::-1] for step in itertools.product(*axes[::-1])]


def shifted(point, step, units):
    return point[0], *(value + each * unit for value, each, unit in zip(point[1:], step, units, strict=True))


def floored(point, stride):
    return point[0], *(value // each * each for value, each in zip(point[1:], stride, strict=True))


def pairs_of(kernel_map):
    assert all(pairs.dtype == torch.int32 for pairs in kernel_map.values())
    return {tap: sorted(tuples(pairs.T)) for tap, pairs in kernel_map.items()}


def expected_pairs(manager, in_key, out_key, steps, dilation=1):
    rows = {point: row for row, point in enumerate(tuples(manager.get_coordinates(in_key)))}
    outputs, units = tuples(manager.get_coordinates(out_key)), [dilation * t for t in in_key.get_tensor_stride()]
    found = {
        tap: sorted((rows[p], row) for row, q in enumerate(outputs) if (p := shifted(q, step, units)) in rows)
        for tap, step in enumerate(steps)
    }
    return {tap: pairs for tap, pairs in found.items() if pairs}


@pytest.mark.parametrize("dimension", [1, 2, 3, 4, 7, 9])
@pytest.mark.parametrize("rows", [0, 1, 2, 65, 3000])
def test_insertion_keeps_the_order_of_first_appearance(device, dimension, rows):
    coordinates = scattered(rows, dimension, device, reach=6 if dimension < 5 else 1)
    manager = ME.CoordinateManager(dimension)
    key, (unique_index, inverse) = manager.insert_and_map(coordinates)
    assert (unique_index.tolist(), inverse.tolist()) == first_appearances(coordinates)
    assert unique_index.dtype == inverse.dtype == torch.int64
    assert torch.equal(manager.get_coordinates(key), coordinates[unique_index])
    assert manager.size(key) == len(unique_index)


@pytest.mark.parametrize("width", [1, 2, 3, 12])
@pytest.mark.parametrize("rows", [0, 1, 2000])
def test_distinct_rows_of_any_matrix(device, width, rows):
    matrix = torch.tensor([LOW, -1, 0, 1, HIGH], dtype=torch.int32, device=device)[torch.randint(5, (width, rows))].T
    unique_index, inverse = distinct_rows(matrix)
    assert (unique_index.tolist(), inverse.tolist()) == first_appearances(matrix)


@pytest.mark.parametrize("spread", ["one voxel", "dense", "sparse", "all of int32"])
def test_large_maps_are_complete_and_repeat_exactly(device, spread):
    reach = {"one voxel": 0, "dense": 15, "sparse": 300, "all of int32": HIGH}[spread]
    coordinates = scattered(700_000 if device.type == "cuda" else 60_000, 3, device, reach)
    results = []
    for _ in range(2):
        manager = ME.CoordinateManager(3)
        key, (unique_index, inverse) = manager.insert_and_map(coordinates)
        strided = manager.get_coordinates(manager.stride(key, 4))
        results.append((unique_index, inverse, manager._map(key).order, strided))
    assert all(torch.equal(*pair) for pair in zip(*results, strict=True))

    distinct, rows = manager.get_coordinates(key), torch.arange(len(coordinates), device=device)
    assert len(distinct) == len(coordinates.unique(dim=0))
    assert torch.equal(distinct[inverse], coordinates)
    assert torch.equal(unique_index, torch.full_like(unique_index, HIGH).scatter_reduce(0, inverse, rows, "amin"))
    assert (unique_index.diff() > 0).all()
    assert torch.equal(manager._map(key).find(coordinates).long(), inverse)
    cells = torch.cat([distinct[:, :1], distinct[:, 1:] & ~3], 1).unique(dim=0)
    assert len(strided) == len(cells)
    assert torch.equal(strided.unique(dim=0), cells)


@pytest.mark.parametrize("outlier", [0, HIGH])
def test_spatial_order_keeps_samples_and_neighbours_together(device, outlier):
    grid = torch.cartesian_prod(torch.arange(2), *[torch.arange(32)] * 3)
    points = torch.cat([grid[torch.randperm(len(grid))], torch.tensor([[2, outlier, 0, outlier]])]).int().to(device)
    manager, key = inserted(points)
    ordered = points[manager._map(key).order.long()]
    assert (ordered[:, 0].diff() >= 0).all()
    runs = ordered[:-1].view(-1, 512, 4)
    assert (runs.amax(1) - runs.amin(1)).unique(dim=0).tolist() == [[0, 7, 7, 7]]


@pytest.mark.parametrize("dimension", [1, 2, 3, 7])
@pytest.mark.parametrize("tensor_stride", [1, 2, 3, 2**30])
def test_find_is_exact_on_and_off_the_grid(device, dimension, tensor_stride):
    reach = 5 if dimension < 5 else 1
    manager, key = inserted(scattered(1500, dimension, device, reach), tensor_stride)
    rows = {point: row for row, point in enumerate(tuples(manager.get_coordinates(key)))}
    queries = scattered(3000, dimension, device, reach + 1) - 1
    assert manager._map(key).find(queries).tolist() == [rows.get(point, -1) for point in tuples(queries)]
    queries[:, 0] += 1
    assert manager._map(key).find(queries).tolist() == [rows.get(point, -1) for point in tuples(queries)]


@pytest.mark.parametrize(("tensor_stride", "stride"), [(1, 2), (2, 2), (1, 3), (3, (1, 2, 5)), (1, 1000)])
def test_strided_maps_round_down(device, tensor_stride, stride):
    manager, key = inserted(scattered(1000, 3, device, reach=20), tensor_stride)
    strided = manager.stride(key, stride)
    cells = [floored(point, strided.get_tensor_stride()) for point in tuples(manager.get_coordinates(key))]
    made = tuples(manager.get_coordinates(strided))
    assert sorted(made) == sorted(set(cells))
    rows, found = manager.stride_map(key, strided)
    assert rows.dtype == found.dtype == torch.int64
    assert rows.tolist() == list(range(len(cells)))
    assert [made[cell] for cell in found.tolist()] == cells


@pytest.mark.parametrize(
    ("sizes", "dilation", "tensor_stride", "stride"),
    [
        ((3,), 1, 1, 1),
        ((130,), 1, 2, 3),
        ((3, 4), 2, 1, 2),
        ((1, 1, 1), 1, 1, 2),
        ((2, 2, 2), 1, 1, 2),
        ((3, 3, 3), 1, 1, 1),
        ((3, 3, 3), 1, 4, 2),
        ((3, 3, 3), 1, 3, 1),
        ((3, 3, 3), 2, 2, 1),
        ((5, 5, 5), 1, 1, 1),
        ((5, 1, 4), 1, (2, 1, 8), (2, 3, 1)),
        ((6, 2, 2), 1, 1, 1),
        ((7, 7, 7), 1, 1, 2),
        ((3, 3, 3, 3), 1, 1, 1),
        ((3, 1, 1, 2, 1, 1, 3), 1, 1, 1),
    ],
)
@pytest.mark.parametrize("on_grid", [True, False])
def test_cube_kernel_maps(device, sizes, dilation, tensor_stride, stride, on_grid):
    unit = torch.tensor(tensor_stride) if on_grid else 1
    points = scattered(250, len(sizes), device, reach=[40, 8, 4, 2, 1, 1, 1][len(sizes) - 1], samples=2, unit=unit)
    manager, key = inserted(points, tensor_stride)
    out_key = manager.stride(key, stride)
    expected = expected_pairs(manager, key, out_key, cube(sizes), dilation)
    assert expected
    assert pairs_of(manager.kernel_map(key, out_key, stride, sizes, dilation)) == expected
    swapped = {tap: sorted(pair[::-1] for pair in pairs) for tap, pairs in expected.items()}
    assert pairs_of(manager.get_kernel_map(out_key, key, stride, sizes, dilation, is_transpose=True)) == swapped


def test_cross_kernel_map_has_the_documented_order(device):
    manager, key = inserted(scattered(300, 2, device))
    steps = [(0, 0), (1, 0), (2, 0), (-2, 0), (-1, 0), (0, 1), (0, -1)]
    found = manager.kernel_map(key, key, kernel_size=(5, 3), region_type=ME.RegionType.HYPER_CROSS)
    assert pairs_of(found) == expected_pairs(manager, key, key, steps)


@pytest.mark.parametrize(
    "steps",
    [
        [(0, 0, 1), (-3, 2, 0), (0, 0, 1), (HIGH, 0, 0)],
        [(x + 2, y - 3, z) for x, y, z in cube((2, 3, 2))],
        cube((3, 3, 3))[::-1],
        [(0, 0, 0), (0, 1, 0), (1, 0, 0), (1, 1, 0)],
    ],
)
def test_custom_kernel_maps(device, steps):
    manager, key = inserted(scattered(800, 3, device, reach=4))
    found = manager.kernel_map(key, key, region_type=ME.RegionType.CUSTOM, region_offset=torch.IntTensor(steps))
    assert pairs_of(found) == expected_pairs(manager, key, key, steps)


@pytest.mark.parametrize("is_transpose", [False, True])
def test_the_cell_rule_uses_tap_zero(device, is_transpose):
    manager, key = inserted(scattered(300, 2, device))
    strided = manager.stride(key, 3)
    cells = tuples(manager.get_coordinates(strided))
    pairs = [(row, cells.index(floored(p, (3, 3)))) for row, p in enumerate(tuples(manager.get_coordinates(key)))]
    order = -1 if is_transpose else 1
    found = manager.kernel_map(*(key, strided)[::order], 3, 3, is_transpose=is_transpose, is_pool=True)
    assert pairs_of(found) == {0: sorted(pair[::order] for pair in pairs)}


@pytest.mark.parametrize("dimension", [1, 3])
@pytest.mark.parametrize(
    ("size", "dilation", "tensor_stride"), [(3, 1, 1), (2, 1, 4), (3, 1, 2**25), (3, HIGH, 1), (3, HIGH, HIGH)]
)
def test_neighbours_never_wrap_around_int32(device, dimension, size, dilation, tensor_stride):
    manager, key = inserted(at_the_edges(dimension, device), tensor_stride)
    expected = expected_pairs(manager, key, key, cube([size] * dimension), dilation)
    assert pairs_of(manager.kernel_map(key, key, 1, size, dilation)) == expected


def test_strides_are_exact_or_refused_at_the_ends_of_int32(device):
    points = at_the_edges(2, device)
    manager, key = inserted(points)
    for stride in (2, 2**30):
        made = tuples(manager.get_coordinates(manager.stride(key, stride)))
        assert sorted(made) == sorted({floored(point, (stride, stride)) for point in tuples(points)})
    with pytest.raises(ValueError, match="range of int32"):
        manager.stride(key, 3)
    with pytest.raises(ValueError, match="tensor stride would be"):
        manager.stride(manager.stride(key, 2**30), 2)


def test_empty_maps_have_no_neighbours(device):
    manager, full = inserted(scattered(50, 3, device))
    empty = manager.insert_and_map(scattered(0, 3, device))[0]
    assert manager.size(manager.stride(empty, 2)) == 0
    for size in (3, 7):
        assert manager.kernel_map(empty, full, 1, size) == manager.kernel_map(full, empty, 1, size) == {}
    assert [len(each) for each in manager.stride_map(full, empty)] == [0, 0]


def test_threads_change_nothing():
    points, before, results = scattered(100_000, 3, "cpu", reach=25), torch.get_num_threads(), []
    try:
        for threads in (1, 4):
            torch.set_num_threads(threads)
            manager, key = inserted(points)
            results.append([manager.get_coordinates(each) for each in (key, manager.stride(key, 2))])
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(*pair) for pair in zip(*results, strict=True))


def test_maps_are_built_on_the_current_stream(cuda):
    points = scattered(5000, 3, cuda)
    manager, key = inserted(points)
    expected = pairs_of(manager.kernel_map(key, manager.stride(key, 2), 2, 3, 2))
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(points)
        torch.cuda._sleep(20_000_000)
        manager, key = inserted(late.copy_(points))
        assert pairs_of(manager.kernel_map(key, manager.stride(key, 2), 2, 3, 2)) == expected
