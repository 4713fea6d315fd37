"""The bird's-eye example, run as a user runs it."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("geomops.sparsetensor")
image = pytest.importorskip("matplotlib.image")


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("birds_eye")


def test_the_generated_street(example, device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["birds_eye.py", "--device", device.type])
    example.main()
    assert "[256, 128, 128]" in capsys.readouterr().out
    picture = image.imread("birds_eye.png")[..., :3]
    assert (np.ptp(picture[:, picture.shape[1] // 2 :], axis=2) > 0.3).mean() > 0.1, "no map is drawn"


def test_the_map_is_filled_where_the_points_are(example, device):
    points = torch.rand(3000, 3, device=device) * torch.tensor([8, 1.6, 2], device=device)
    points[:, :2] += torch.tensor([16, -32], device=device)
    rows, columns = example.backbone().to(device)(example.voxelize(points)).dense().flatten(1, 2)[0].any(0).nonzero().T
    assert [each.item() for each in (*rows.aminmax(), *columns.aminmax())] == [24, 26, 84, 94]


def test_a_scan_out_of_range_is_refused(example, monkeypatch):
    np.save("far.npy", np.random.default_rng(0).random((500, 3)) + 1000)
    monkeypatch.setattr(sys, "argv", ["birds_eye.py", "far.npy"])
    with pytest.raises(SystemExit, match="fills 0 voxels"):
        example.main()
