"""A GPU's plan holds each column of its table once, in an order that lets bands of rows skip taps."""

import pytest
import torch

from geomops.sparsetensor.engine.table_ops import plan_table

BAND, TILE = 64, 256


def scan_like(taps, rows, device):
    """Rows range from lonely to crowded, and taps from rare to common."""
    chance = torch.rand(taps, 1, device=device) * torch.rand(rows, device=device)
    entries = torch.rand(taps, rows, device=device).argsort(1).int()
    return entries.where(torch.rand(taps, rows, device=device) < chance, -1)


def filling(device):
    """Enough rows to fill the chip."""
    return 2 * BAND * max(torch.cuda.get_device_properties(device).multi_processor_count, 128)


def parts(plan, taps, rows):
    padded = -(-rows // TILE) * TILE
    entries, masks = plan.split([(taps + 1) * padded, padded // BAND])
    return entries.view(taps + 1, padded)[:-1], entries[-padded:], masks


def in_bands(present):
    return present.unflatten(1, (-1, BAND)).any(2)


@pytest.mark.parametrize("extra", [0, 1, 63, 513, 1023])
@pytest.mark.parametrize("taps", [8, 17, 27, 32])
@pytest.mark.parametrize("kind", ["scan", "empty", "full", "one tap a row"])
def test_every_column_is_there_once(cuda, kind, taps, extra):
    rows = filling(cuda) + extra
    table, numbers = scan_like(taps, rows, cuda), torch.arange(rows, dtype=torch.int32, device=cuda)
    if kind != "scan":
        tap = torch.arange(taps, device=cuda)[:, None]
        table = numbers.where({"empty": tap < 0, "full": tap >= 0, "one tap a row": tap == numbers % taps}[kind], -1)
    inputs, outputs, masks = parts(plan_table(table, None, 1), taps, rows)
    assert torch.equal(outputs[:rows].sort().values, numbers)
    assert torch.equal(inputs[:, :rows], table[:, outputs[:rows]])
    assert (outputs[rows:] == -1).all()
    assert (inputs[:, rows:] == -1).all()
    assert torch.equal(masks >> torch.arange(taps, device=cuda)[:, None] & 1 > 0, in_bands(inputs >= 0))


def test_bands_have_fewer_taps_than_a_sort_alone_leaves(cuda):
    table = scan_like(27, filling(cuda), cuda)
    present = table >= 0
    digits = present[present.sum(1).argsort()].cumsum(0) % 2  # a Gray code, rarest tap first
    order = (digits << torch.arange(26, -1, -1, device=cuda)[:, None]).sum(0).argsort()
    inputs, _, _ = parts(plan_table(table, None, 1), *table.shape)
    assert in_bands(inputs >= 0).sum() < 0.98 * in_bands(present[:, order]).sum()
