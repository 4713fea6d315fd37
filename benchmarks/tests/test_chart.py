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
    {"case": "a peer without backward", "ours": [10, 30], "best other": [20]},
    {"case": "no peer", "ours": [1, 2], "PyTorch": [9, 9]},
]
REPORT = {"device": "a device", "torch": "2.6", "inputs": "real", "sections": {"targets": ROWS}}


@pytest.fixture
def chart(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("chart")


def test_each_pass_is_set_against_its_fastest_peer(chart):
    assert chart.speedups(REPORT) == {"two peers": [5, 3], "slower": [0.5], "a peer without backward": [2]}


def test_bars_end_at_their_speed_ups_and_the_peer_is_named(chart):
    figure = chart.draw({"spc": chart.speedups(REPORT)}, "a device")
    (axes,) = figure.axes
    assert [bar.get_x() + bar.get_width() for bar in axes.patches] == [5, 3, 0.5, 2]
    assert axes.get_xlim()[0] < 0.5
    assert "Kaolin" in axes.get_title("left")
    assert "recorded earlier" in figure.get_suptitle()


PAGE = """GPU figures are for a device with torch 2.6. More words.

## lookup

| case | ours | original | best other |
| --- | --- | --- | --- |
| 4k float32 | 2.5 / 20 | | 10 / 60 |

| width | PyTorch |
| --- | --- |
| 1 | 9 |

## The CPU

| case | ours | original |
| --- | --- | --- |
| small | 1 | 2 |
"""


def test_it_reads_the_tables_of_a_page(chart):
    assert chart.published(PAGE) == ({"lookup": {"4k float32": [4, 3]}}, "a device with torch 2.6")


def test_the_manual_gives_both_kinds_of_correlation(chart, monkeypatch):
    page = Path(__file__).parents[2] / "docs" / "performance.md"
    assert {"correlation", "lookup"} <= chart.published(page.read_text(encoding="utf-8"))[0].keys()
    monkeypatch.setattr(sys, "argv", ["chart", str(page)])
    chart.main()
    assert Path("speedups.png").read_bytes().startswith(b"\x89PNG")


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
        ("page.md", [], "no page of timings"),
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
