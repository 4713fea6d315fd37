"""The octree baselines compute what our ops do. No time is asserted."""

import importlib
from pathlib import Path

import pytest
import torch

pytest.importorskip("geomops.spc")


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("bench_spc")


@pytest.mark.parametrize(
    "kind", ["build", "decode", "query", "corners", "interpolate", "mesh", "raytrace", "integrate", "conv3d"]
)
def test_baselines(bench, device, kind, assert_matches):
    scene = bench.Scene(device, None, 4, 24)
    ours, baseline, inputs = scene.conv3d(5) if kind == "conv3d" else getattr(scene, kind)()
    if kind == "mesh":  # the model touches the cube's walls, where float32 cannot tell
        faces = torch.randn(9, 3, 3, dtype=torch.float64, device=device)
        ours, baseline = (lambda each=each: each.func(faces, 4) for each in (ours, baseline))
    results = [each if isinstance(each, tuple) else (each,) for each in (baseline(*inputs), ours(*inputs))]
    assert len(results[0][0]) > 50
    for theirs, mine in zip(*results, strict=False):
        assert_matches(theirs, mine)
