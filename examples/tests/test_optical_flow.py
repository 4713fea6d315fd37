"""The optical flow example, run as a user runs it."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("geomops.correlation")
image = pytest.importorskip("matplotlib.image")

SCRIPT = Path(__file__).parents[1] / "optical_flow.py"


@pytest.fixture
def example(monkeypatch, tmp_path, capsys):
    """Runs the script in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, *map(str, arguments)])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr().out

    return run


def _median_flow(printed):
    return [float(each) for each in re.search(r"median (\S+) pixels right and (\S+) down", printed).groups()]


def test_generated_frames(example, device):
    error, share = re.search(r"median (\S+) pixels; (\d+)%", example("--device", device)).groups()
    assert float(error) < 0.2
    assert int(share) >= 90
    assert (np.ptp(image.imread("optical_flow.png")[..., :3], axis=2) > 0.3).mean() > 0.1, "the flow has no colour"


@pytest.mark.parametrize(("size", "expected"), [(512, [4, -2]), (40, [2, -1])])
def test_a_users_frames(example, size, expected):
    scene = np.random.default_rng(0).random((70, 90, 3))
    image.imsave("first.png", scene[5:65, 5:85])
    image.imsave("second.png", scene[7:67, 1:81])
    assert _median_flow(example("first.png", "second.png", "--size", size)) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("side", [1, 30])
def test_blank_frames_do_not_move(example, side):
    image.imsave("blank.png", np.full((side, side, 3), 0.5))
    assert _median_flow(example("blank.png", "blank.png")) == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["small.png", "missing.png"], "missing.png cannot be read"),
        (["small.png", "text.png"], "text.png cannot be read"),
        (["small.png", "wide.png"], "4x4 and 6x4"),
        (["small.png", "small.png", "--output", "missing/flow.png"], "cannot be written"),
    ],
)
def test_bad_files(example, arguments, message):
    image.imsave("small.png", np.zeros((4, 4, 3)))
    image.imsave("wide.png", np.zeros((4, 6, 3)))
    Path("text.png").write_text("not a picture")
    with pytest.raises(SystemExit, match=message):
        example(*arguments)
