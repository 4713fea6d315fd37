"""The segmentation example, run as a user runs it."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("geomops.sparsetensor")
pytest.importorskip("tqdm")
image = pytest.importorskip("matplotlib.image")

SCRIPT = Path(__file__).parents[1] / "segment_rooms.py"


@pytest.fixture
def example(monkeypatch, tmp_path, capsys):
    """Runs the script in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(SCRIPT.parent)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, *map(str, arguments)])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return "".join(capsys.readouterr())

    return run


def _accuracy(printed):
    return float(re.search(r"Unseen +(\S+)%", printed)[1])


def test_training_and_then_a_users_scan(example, device):
    printed = example("--steps", 40, "--save", "rooms.pt", "--device", device)
    assert "40/40" in printed
    assert _accuracy(printed) > 90
    assert (np.ptp(image.imread("segment_rooms.png")[..., :3], axis=2) > 0.3).mean() > 0.01, "no furniture is drawn"

    # Four parts of floor to three of wall, far from the origin, and two stray points.
    u, v = np.random.default_rng(0).random((2, 1000))
    floor, wall = np.tile([u * 4, v * 2, u * 0], 4), np.tile([u * 3, v * 0, v * 2], 3)
    np.save("scan.npy", np.concatenate([floor, wall, np.eye(3, 2) * 1e7], 1).T + np.array([5e5, 4e6, 300]))
    again = example("scan.npy", "--load", "rooms.pt", "--steps", 0, "--device", device)
    assert "2 of 7,002 points left out" in again
    assert _accuracy(again) == _accuracy(printed)
    assert int(re.search(r"Scan +floor (\d+)%", again)[1]) == pytest.approx(57, abs=8)


def test_two_processes_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launcher, SCRIPT, "--steps=3", "--device=cpu", "--save=rooms.pt"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Picture") == 1
    assert torch.load(tmp_path / "rooms.pt")["stem.1.bn.num_batches_tracked"] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.ply"], "missing.ply is not a file"),
        (["millimetres.npy"], "save its points in metres"),
        (["--load", "missing.pt"], "missing.pt holds no weights"),
        (["--load", "millimetres.npy"], "millimetres.npy holds no weights"),
        (["--load", "other.pt"], "other.pt holds no weights"),
        (["--steps", "0"], "--steps must be at least 1"),
        (["--output", "missing/rooms.png"], "cannot be written"),
    ],
)
def test_bad_input_is_refused_before_training(example, capsys, arguments, message):
    np.save("millimetres.npy", np.random.default_rng(0).random((50, 3)) * 4000)
    torch.save(torch.nn.Linear(2, 2).state_dict(), "other.pt")
    with pytest.raises(SystemExit) as refusal:
        example(*arguments)
    printed = capsys.readouterr().err
    assert message in f"{refusal.value} {printed}"
    assert "Training" not in printed
