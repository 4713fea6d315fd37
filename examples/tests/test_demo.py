"""The demo, run as a user runs it."""

import importlib
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

PACKAGES = ("scatter", "graphconv", "correlation", "sparsetensor", "spc")
for name in PACKAGES:
    pytest.importorskip(f"geomops.{name}")
imread = pytest.importorskip("matplotlib.image").imread

EXAMPLES = Path(__file__).parents[1]


@pytest.fixture
def demo(monkeypatch, tmp_path, capsys):
    """Runs the script in an empty folder, and returns what it printed."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)

    def run(*arguments, script="demo.py"):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr()

    return run


@pytest.fixture
def tour(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("tour")


def cloud(rows=2000):
    return np.random.default_rng(0).normal(0, (10, 10, 1), (rows, 3))


def test_generated_street(demo, device):
    printed = demo("--device", device).out
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "threads"
    for expected in ("a generated street", hardware, "tour.png", *(f"| {name}: " for name in PACKAGES)):
        assert expected in printed
    assert (np.ptp(imread("tour.png")[..., :3], axis=2) > 0.3).mean() > 0.2, "the picture has little colour"


def test_map_coordinates_give_the_same_voxels(demo):
    near = np.round(cloud() * 1024) / 1024
    np.save("scan.npy", near)
    first = demo("scan.npy").out
    np.save("scan.npy", near + np.array([500_000, 4_000_000, 100]))
    assert demo("scan.npy").out.splitlines()[0] == first.splitlines()[0]


@pytest.mark.parametrize("points", [cloud(1), cloud(100) * (0, 0, 1), cloud(100) * (1, 0, 0)], ids=["one", "z", "x"])
def test_degenerate_clouds(demo, points):
    np.save("scan.npy", points)
    assert "| spc: " in demo("scan.npy").out


def test_columns_and_output(demo):
    points = np.random.default_rng(0).random((2000, 3), np.float32)
    points[0] = np.nan
    points.tofile("scan.bin")
    with pytest.raises(SystemExit, match="in doubt"):
        demo("scan.bin")
    printed = demo("scan.bin", "--columns", 3, "--output", "other.png")
    assert "1,999 points" in printed.out
    assert "warning: scan.bin: leaving out 1 " in printed.err
    assert [file.name for file in Path().glob("*.png")] == ["other.png"]


@pytest.mark.parametrize("size", [(8, 6, 3), (40, 2, 2), (1, 1, 9)], ids=["room", "corridor", "tower"])
def test_a_scan_fills_its_panels_despite_strays(tour, size):
    script, rng = importlib.import_module("demo"), np.random.default_rng(0)
    points = script.into_cube(np.r_[rng.random((5000, 3)) * size, rng.normal(0, 1000, (200, 3))])
    for title, pixels in script.panels(points, script.fit_octree(points)).items():
        shown = pixels[..., 3] > 0
        assert max(shown.any(0).float().mean(), shown.any(1).float().mean()) > 0.85, title


def test_running_the_tour_starts_the_demo(demo):
    np.save("scan.npy", cloud())
    assert "| scatter: " in demo("scan.npy", script="tour.py").out


def test_a_wrong_result_stops_it(demo, monkeypatch):
    from geomops.correlation import Correlation

    forward = Correlation.forward
    monkeypatch.setattr(Correlation, "forward", lambda *arguments: forward(*arguments) * 1.02)
    np.save("scan.npy", cloud())
    with pytest.raises(SystemExit, match="correlation and plain PyTorch differ by"):
        demo("scan.npy")


@pytest.mark.parametrize("option", [("--device", "cuda:99"), ("--device", "gpu"), ("--output", "absent/out.png")])
def test_bad_option(demo, capsys, option):
    with pytest.raises(SystemExit):
        demo(*option)
    assert f"error: {option[0]} is " in capsys.readouterr().err


def test_normals_of_a_slope(tour, device):
    x, y = torch.cartesian_prod(torch.arange(12), torch.arange(12)).T
    normals = tour.normals(torch.stack([x, y, x], 1).int().to(device)).cpu()
    assert (normals @ torch.tensor([1, 0, -1]).div(2**0.5)).abs().min() > 0.99


def test_each_object_gets_one_hue(tour, device):
    ground = torch.cartesian_prod(torch.arange(20), torch.arange(20), torch.tensor([0]))
    post = torch.cartesian_prod(torch.arange(2), torch.arange(2), torch.arange(2, 7))
    cells = torch.cat([post, post + torch.tensor([9, 9, 0]), ground]).int().to(device)
    hues = tour.object_hues(cells)
    first, second = hues[:40].view(2, 20)
    assert max(first.std(), second.std()) < 1e-3 < (first[0] - second[0]).abs()
    assert hues[40:].isnan().all()


def test_disparity_finds_a_shift(tour, device):
    left = torch.rand(30, 80, device=device)
    assert (tour.disparity(left, left.roll(-3, 1))[:, 10:-10] == 3).all()
