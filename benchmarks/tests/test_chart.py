"""The chart shows what the benchmarks' reports say."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("matplotlib")

ROWS = [
    {"case": "two peers", "ours": [10, 20], "original": [100, 60], "best other": [50, 80]},
    {"case": "slower", "ours": [10], "original": [], "best other": [5]},
    {"case": "no peer", "ours": [1, 2], "PyTorch": [9, 9]},
]
REPORT = {"device": "a device", "torch": "2.6", "inputs": "real", "sections": {"targets": ROWS}}


@pytest.fixture
def chart(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("chart")


def test_each_pass_is_set_against_its_fastest_peer(chart):
    assert chart.speedups(REPORT) == {"two peers": [5, 3], "slower": [0.5]}


def test_bars_end_at_their_speed_ups_and_the_peer_is_named(chart):
    figure = chart.draw({"spc": chart.speedups(REPORT)}, "a device")
    (axes,) = figure.axes
    assert [bar.get_x() + bar.get_width() for bar in axes.patches] == [5, 3, 0.5]
    assert axes.get_xlim()[0] < 0.5
    assert "Kaolin" in axes.get_title("left")
    assert "recorded earlier" in figure.get_suptitle()


def test_it_reads_what_the_timer_writes(chart, monkeypatch):
    timer = importlib.import_module("timer")

    def targets(bench):
        bench.compare("relu", torch.relu, torch.relu, [torch.randn(9)], timer.Recorded((5, 9)), block_seconds=1e-4)

    threads = str(torch.get_num_threads())
    monkeypatch.setattr(sys, "argv", ["bench", "--device", "cpu", "--threads", threads, "--json", "spc.json"])
    timer.main("", [targets])
    monkeypatch.setattr(sys, "argv", ["chart", "spc.json"])
    chart.main()
    assert Path("speedups.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "report", "message"),
    [
        ("other.json", REPORT, "not named after its package"),
        ("scatter.json", [], "holds no benchmark"),
        ("scatter.json", REPORT | {"sections": {}}, "no case with a recorded peer"),
        ("scatter.json", REPORT | {"device": "another"}, "different runs"),
    ],
)
def test_bad_reports(chart, monkeypatch, capsys, name, report, message):
    Path("spc.json").write_text(json.dumps(REPORT))
    Path(name).write_text(json.dumps(report))
    monkeypatch.setattr(sys, "argv", ["chart", "spc.json", name])
    with pytest.raises(SystemExit):
        chart.main()
    assert message in capsys.readouterr().err
