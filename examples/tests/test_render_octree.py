"""The octree example, run as a user runs it."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("geomops.spc")
imread = pytest.importorskip("matplotlib.image").imread
pytest.importorskip("tqdm")

SCRIPT = str(Path(__file__).parents[1] / "render_octree.py")
SMALL = "--level", 5, "--size", 64, "--steps", 25
# Far from the origin, with a quad, a colour, a comment, texture and normal indices, and indices that count back.
PYRAMID = """
v 1000 0 0 1 0 0
v 1002 0 0
v 1002 0 2
v 1000 0 2
v 1001 2 1 # the top
vt 0 0
f 1/1 2/1 3/1 4/1
f 1//1 2//1 -1//1
f 2 3 5
f 3 4 5
f -2 -5 -1
"""


@pytest.fixture
def render(monkeypatch, tmp_path, capsys):
    """Runs the script in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["render_octree.py", *map(str, arguments)])
        runpy.run_path(SCRIPT, run_name="__main__")
        return capsys.readouterr().out

    return run


def gain(printed):
    before, after = map(float, re.search(r"([\d.]+) dB before, ([\d.]+) dB after", printed).groups())
    return after - before


def test_the_fitted_colours_predict_a_new_view(render, device):
    assert gain(render("--device", device, *SMALL)) > 10
    _, painted, fitted = np.array_split(imread("render_octree.png")[..., :3], 3, axis=1)
    for panel in (painted, fitted):
        assert (np.ptp(panel, axis=2) > 0.1).mean() > 0.15, "a panel has little colour"


def test_a_users_mesh(render, tmp_path):
    (tmp_path / "pyramid.obj").write_text(PYRAMID)
    printed = render("pyramid.obj", *SMALL)
    assert printed.startswith("6 triangles")
    assert gain(printed) > 10
    faces = runpy.run_path(SCRIPT)["read_obj"](tmp_path / "pyramid.obj")
    assert faces[-1].tolist() == [[1000, 0, 2], [1000, 0, 0], [1001, 2, 1]]


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("missing.obj", None, "cannot be read"),
        ("a.stl", "solid", "not an .obj file"),
        ("a.obj", "v 0 0 0\n", "has no faces"),
        ("a.obj", "v 0 0 0\nv 1 0\n", "line 2, is damaged"),
        ("a.obj", PYRAMID + "f 1 2 6\n", "5 vertices before it"),
        ("a.obj", PYRAMID + "f 0 1 2\n", "5 vertices before it"),
        ("a.obj", PYRAMID.replace("1001", "nan"), "not finite"),
        ("a.obj", "v 1 1 1\nf 1 1 1\n", "all in one place"),
    ],
    ids=range(8),
)
def test_a_bad_mesh_is_explained(render, tmp_path, name, text, complaint):
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit, match=complaint):
        render(name)


@pytest.mark.parametrize(("option", "value"), [("--steps", 0), ("--size", 3), ("--output", "missing/a.png")])
def test_bad_options_are_refused(option, value, render, capsys):
    with pytest.raises(SystemExit):
        render(option, value)
    assert f"{option} is {value}" in capsys.readouterr().err
