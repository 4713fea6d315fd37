"""The sphere example, run as a user runs it."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

graphconv = pytest.importorskip("geomops.graphconv")
imread = pytest.importorskip("matplotlib.image").imread
pytest.importorskip("tqdm")

SCRIPT = str(Path(__file__).parents[1] / "deform_sphere.py")


@pytest.fixture
def deform(monkeypatch, tmp_path, capsys):
    """Runs the script in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["deform_sphere.py", *map(str, arguments)])
        runpy.run_path(SCRIPT, run_name="__main__")
        return capsys.readouterr()

    return run


def test_the_sphere_reaches_the_target(deform, device):
    printed = deform("--device", device, "--steps", 60, "--subdivisions", 3)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed.out).groups())
    assert after < before / 3
    assert "60/60" in printed.err
    for panel in np.array_split(imread("deform_sphere.png")[..., :3], 3, axis=1):
        assert (np.ptp(panel, axis=2) > 0.1).mean() > 0.03, "a panel has little colour"


def test_the_sphere_is_a_closed_mesh_that_faces_outward():
    verts, faces = runpy.run_path(SCRIPT)["make_sphere"](2)
    edges = graphconv.Adjacency.from_faces(faces, len(verts)).num_edges
    assert (len(verts), edges, len(faces)) == (66, 192, 128)
    torch.testing.assert_close(verts.norm(dim=1), torch.ones(66))
    assert verts[faces].det().min() > 0


@pytest.mark.parametrize(("option", "value"), [("--steps", 0), ("--output", "missing/a.png"), ("--output", "a.txt")])
def test_bad_options_are_refused_before_training(option, value, deform, capsys):
    with pytest.raises(SystemExit):
        deform(option, value)
    complaint = capsys.readouterr().err
    assert f"{option} is {value}" in complaint
    assert "Deforming" not in complaint
