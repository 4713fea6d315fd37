"""Cells, Morton codes and bits."""

import pytest
import torch

from geomops import spc
from geomops.spc import reference

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16]


def test_morton_codes_round_trip(device, strided):
    points = torch.randint(2**15, (4, 50, 3), dtype=torch.int16, device=device)
    codes = spc.points_to_morton(strided(points))
    assert torch.equal(codes, reference.points_to_morton(points))
    assert torch.equal(spc.morton_to_points(strided(codes)), points)


def test_x_has_the_highest_bit(device):
    assert spc.points_to_morton(torch.eye(3, dtype=torch.int16, device=device)).tolist() == [4, 2, 1]


def test_only_fifteen_bits_count(device):
    points = torch.randint(-(2**62), 2**62, (100, 3), device=device)
    assert torch.equal(spc.points_to_morton(points), reference.points_to_morton(points & 0x7FFF))
    assert spc.morton_to_points(torch.tensor(-1, device=device)).tolist() == [32767] * 3


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_cells_of_any_integer_type(device, dtype):
    points = torch.randint(100, 128, (2, 5, 3), device=device)
    assert torch.equal(spc.points_to_morton(points.to(dtype)), reference.points_to_morton(points))
    offsets = torch.tensor([[j >> 2, j >> 1 & 1, j & 1] for j in range(8)], device=device)
    assert torch.equal(spc.points_to_corners(points.to(dtype)).long(), points[:, :, None] + offsets)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (1,) * 9])
def test_any_leading_shape(device, shape):
    points = torch.ones((*shape, 3), dtype=torch.int16, device=device)
    assert spc.points_to_morton(points).shape == shape
    assert torch.equal(spc.morton_to_points(spc.points_to_morton(points)), points)
    assert spc.points_to_corners(points).shape == (*shape, 8, 3)


@pytest.mark.parametrize("level", [0, 1, 7, 15])
def test_quantize(device, float_dtype, level):
    x = torch.cat([torch.randn(300), torch.tensor([-1, 1, -1e-8, torch.inf, -torch.inf])]).to(device, float_dtype)
    wide = x if float_dtype == torch.float64 else x.float()
    cells = spc.quantize_points(x.requires_grad_(), level)
    assert cells.dtype == torch.int16
    assert torch.equal(cells, (2**level * (wide + 1) / 2).floor().clamp(0, 2**level - 1).short())


def test_nan_is_quantized_to_zero(device):
    assert spc.quantize_points(torch.tensor([torch.nan], device=device), 4).tolist() == [0]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16], ids=str)
def test_bits_of_every_byte(device, dtype):
    values = torch.arange(256, device=device).to(torch.uint8)
    bits = spc.uint8_to_bits(values)
    assert bits.tolist() == [[bool(value >> j & 1) for j in range(8)] for value in range(256)]
    assert torch.equal(spc.bits_to_uint8(bits.to(dtype)), values)
    assert spc.uint8_bits_sum(values).tolist() == [value.bit_count() for value in range(256)]


def test_level_points_are_a_view(device):
    tree = spc.Spc.make_dense(2, device)
    leaves = spc.unbatched_get_level_points(tree.point_hierarchies, tree.pyramids[0], 2)
    assert leaves.shape == (64, 3)
    assert leaves.data_ptr() == tree.point_hierarchies[9].data_ptr()
