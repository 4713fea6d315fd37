"""The baselines of the segments' benchmark compute what our functions do."""

import importlib
from pathlib import Path

import pytest
import torch

scatter = pytest.importorskip("geomops.scatter")


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("bench_scatter")


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "std"])
def test_statistics(bench, name, device, assert_matches):
    src, index = torch.randn(500, 5, device=device), torch.arange(500, device=device) % 7
    assert_matches(bench.plain_statistic(src, index, 7, name), getattr(scatter, f"scatter_{name}")(src, index, 0))


@pytest.mark.parametrize("how", ["sum", "mean", "max"])
def test_segments(bench, how, device, assert_matches):
    src, indptr = torch.randn(50, 5, device=device), torch.tensor([0, 3, 4, 50], device=device)
    pooled = scatter.segment_csr(src, indptr, reduce=how)
    assert_matches(bench.plain_segments(src, indptr, how), pooled)
    assert_matches(bench.plain_repeat(pooled, indptr), scatter.gather_csr(pooled, indptr))
