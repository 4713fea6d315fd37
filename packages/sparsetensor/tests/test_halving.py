"""Maps at twice the stride, made from the finer map's bricks, against rounding and against the general way."""

import pytest
import torch

from geomops.sparsetensor._core import map_ops
from geomops.sparsetensor._core.maps import CoordinateMap
from geomops.sparsetensor._runtime.ops import Op

LOWEST, HIGHEST = -(2**31), 2**31 - 1


def cloud(low, high, stride, device, rows=3000):
    points = torch.randint(low // stride, high // stride + 1, (rows, 3)) * stride
    coordinates = torch.cat([torch.randint(3, (rows, 1)) * 5, points], 1).int().to(device)
    return CoordinateMap.inserted(coordinates, (stride,) * 3, ())[0]


def assert_is_rounded(coarse, fine):
    rounded = fine.coordinates.long()
    rounded[:, 1:] -= rounded[:, 1:] % coarse.stride[0]
    assert coarse.rows == len(rounded.unique(dim=0))
    assert torch.equal(coarse.coordinates[coarse.find(rounded.int()).long()], rounded.int())
    assert torch.equal(coarse.coordinates, map_ops.stride_coordinates(fine.coordinates, coarse.stride)[0])
    elsewhere = coarse.coordinates + torch.tensor([1, 0, 0, 0], dtype=torch.int32, device=rounded.device)
    assert (coarse.find(elsewhere) == -1).all()


@pytest.mark.parametrize(
    ("low", "high", "stride"),
    [
        (0, 12, 1),
        (0, 0, 1),
        (-40, 25, 1),
        (-900, -3, 2),
        (1000, 1100, 4),
        (HIGHEST - 70, HIGHEST, 1),
        (LOWEST, LOWEST + 70, 1),
        (LOWEST, HIGHEST, 1),
        (LOWEST, HIGHEST, 2**19),
    ],
)
def test_every_level_holds_the_rounded_rows_in_the_general_order(device, low, high, stride):
    fine = cloud(low, high, stride, device)
    for level in range(1, 12):
        coarse = fine.strided((stride << level,) * 3)
        assert_is_rounded(coarse, fine)
        fine = coarse


def test_rows_off_their_grid_are_rounded_too(device):
    fine = CoordinateMap.inserted(cloud(-30, 30, 1, device).coordinates, (2, 2, 2), ())[0]
    assert_is_rounded(fine.strided((4, 4, 4)), fine)


def test_an_empty_map_stays_empty(device):
    assert cloud(0, 9, 1, device, rows=0).strided((2, 2, 2)).rows == 0


def test_a_pyramid_waits_once(device, monkeypatch):
    level, names, call = cloud(-200, 200, 1, device), [], Op.__call__
    monkeypatch.setattr(Op, "__call__", lambda op, *args: names.append(op.registered.__name__) or call(op, *args))
    for stride in (2, 4, 8, 16, 32):
        level = level.strided((stride,) * 3)
    assert names == ["count_halvings.default"] + ["halve_coordinates.default"] * 5
