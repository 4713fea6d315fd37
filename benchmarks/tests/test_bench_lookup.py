"""The look-up's baseline computes what our blocks do. No time is asserted."""

import importlib
from pathlib import Path

import pytest
import torch

pytest.importorskip("geomops.correlation")


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("bench_lookup")


@pytest.mark.parametrize("motion", ["flow", "stereo", "random"])
def test_the_baseline(bench, device, assert_matches, motion):
    case, stereo = bench.LookupCase((2, 5, 9, 17), 3, motion), motion == "stereo"
    inputs = *torch.randn(2, *case.shape, device=device), torch.from_numpy(bench.lookup_coords(case)).to(device)
    found = []
    for build in (bench.CorrBlock1D if stereo else bench.CorrBlock, lambda *maps: bench.PlainBlock(*maps, stereo)):
        torch.manual_seed(0)
        forward, both = bench.passes(build, *inputs)
        found.append([forward(), *both()])
    for ours, plain in zip(*found, strict=True):
        assert_matches(ours, plain)


def test_a_row_has_the_quickest_peer_of_each_pass(bench, monkeypatch):
    monkeypatch.setattr(bench, "LOOKUP", {"chairs": bench.LookupCase((1, 2, 8, 8), 2)})
    monkeypatch.setitem(bench.RECORDED, "chairs float32", bench.Peers((9, 9), (1, 4), (2, 3)))
    table = bench.Bench(torch.device("cpu"), cases="float32")
    bench.targets(table)
    (row,) = table.rows
    assert (row["best other"], len(row["ours"]), len(row["PyTorch"])) == ((1, 3), 2, 2)
