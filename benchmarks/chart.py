"""Draws the README's chart: each benchmark's speed-ups over the fastest peer that has a recorded figure.

python benchmarks/chart.py docs/performance.md --output docs/speedups.png

It also draws runs of your own:

nox -s bench -- scatter --data FOLDER --json scatter.json    # and so on, naming each file after its benchmark
python benchmarks/chart.py *.json
"""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

PEERS = {
    "scatter": "mmcv, torch_scatter, or torch.unique on packed keys",
    "graphconv": "PyTorch3D, or cuSPARSE for an adjacency",
    "correlation": "mmcv, spatial_correlation_sampler, or torch.compile",
    "lookup": "a stored volume, corr_sampler or localcorr",
    "sparsetensor": "FlexGEMM (mostly), spconv or MinkowskiEngine",
    "spconv": "spconv",
    "spc": "Kaolin",
}
TITLES = {"lookup": "RAFT look-up", "spconv": "spconv models"}
COLUMNS = ("scatter", "graphconv", "correlation", "lookup"), ("sparsetensor", "spconv", "spc")
PASSES = {"forward": "#1f6feb", "forward and backward": "#f0a03c"}

Speedups = dict[str, list[float]]  # by case, for each of the passes that it has


def speedups(report: dict[str, Any]) -> Speedups:
    """Of every row that has a recorded peer. The fastest one is picked for each pass."""
    found = {}
    for row in (row for rows in report["sections"].values() for row in rows):
        if peers := [row[column] for column in ("original", "best other") if row.get(column)]:
            found[row["case"]] = [min(theirs) / ours for ours, *theirs in zip(row["ours"], *peers, strict=False)]
    return found


def published(page: str) -> tuple[dict[str, Speedups], str]:
    """The speed-ups in each section that is named after a benchmark, and where they were measured."""

    def rows(table: str) -> list[dict[str, Any]]:
        names, _, *lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]
        if "ours" not in names:
            return []
        times = [[[float(each) for each in re.findall(r"\d[\d.]*", cell)] for cell in line] for line in lines]
        return [dict(zip(names, row, strict=True), case=line[0]) for row, line in zip(times, lines, strict=True)]

    sections = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", page, re.MULTILINE | re.DOTALL))
    found = {
        name: speedups({"sections": dict(enumerate(map(rows, re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE))))})
        for name, text in sections.items()
        if name in PEERS
    }
    setting = re.search(r"GPU figures are for (.*?)\.\s", page, re.DOTALL)
    if not setting or not any(found.values()):
        raise ValueError("expected 'GPU figures are for ...' and a table with a recorded peer")
    return {name: cases for name, cases in found.items() if cases}, " ".join(setting[1].split())


def draw_package(axes: Axes, package: str, cases: Speedups, limits: tuple[float, float]) -> None:
    for place, ratios in enumerate(cases.values()):
        for index, (ratio, colour) in enumerate(zip(ratios, PASSES.values(), strict=False)):
            axes.barh(place + 0.38 * (index - (len(ratios) - 1) / 2), ratio - 1, 0.38, left=1, color=colour)
        label = " / ".join(f"{ratio:,.{0 if ratio >= 20 else 1 if ratio >= 1.1 else 2}f}x" for ratio in ratios)
        axes.text(1.08 * max(1, *ratios), place, label, va="center", fontsize=9)
    axes.set(xscale="log", xlim=limits, ylim=(len(cases) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:,g}x")
    axes.set_yticks(range(len(cases)), list(cases), fontsize=9)
    axes.set_title(
        f"{TITLES.get(package, package)}, against {PEERS[package]}", loc="left", fontsize=10, fontweight="bold", x=-0.3
    )
    axes.tick_params(which="minor", bottom=False, labelbottom=False)
    axes.tick_params(left=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)


def draw(packages: dict[str, Speedups], setting: str) -> Figure:
    columns = [present for column in COLUMNS if (present := [name for name in column if name in packages])]
    rows = max(sum(len(packages[name]) + 3 for name in column) for column in columns)
    figure = Figure(figsize=(13, 1.2 + 0.21 * rows), layout="constrained")
    for part, column in zip(figure.subfigures(1, len(columns), squeeze=False)[0], columns, strict=True):
        panels = part.subplots(len(column), squeeze=False, height_ratios=[len(packages[name]) for name in column])
        for (axes,), name in zip(panels, column, strict=True):
            ratios = [ratio for case in packages[name].values() for ratio in case]
            draw_package(axes, name, packages[name], (0.9 * min(1, *ratios), max(20, *ratios) ** 1.25))
    figure.suptitle(
        f"Speed-up over the fastest released peer, on a log scale\ngeomops: measured on {setting}.\n"
        "Peers: figures recorded earlier, on an H100 80GB HBM3 and the real inputs.",
        fontsize=11,
    )
    legend = [Patch(color=colour, label=name) for name, colour in PASSES.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="+", type=Path, metavar="FILE", help="the page, or what --json wrote")
    parser.add_argument("--output", type=Path, default=Path("speedups.png"), help="default: %(default)s")
    options = parser.parse_args()
    packages: dict[str, Speedups] = {}
    settings = set()
    for path in options.reports:
        if path.suffix == ".md":
            try:
                tables, setting = published(path.read_text(encoding="utf-8"))
            except (OSError, ValueError) as error:
                parser.error(f"{path} is no page of timings ({error})")
            packages |= tables
            settings.add(setting)
            continue
        if path.stem not in PEERS:
            parser.error(f"{path} is not named after its package, one of {', '.join(PEERS)}")
        try:
            report = json.loads(path.read_text())
            packages[path.stem] = speedups(report)
            settings.add("{device}, torch {torch}, {inputs} inputs".format_map(report))
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} holds no benchmark's --json output ({error!r})")
        if not packages[path.stem]:
            parser.error(f"{path} has no case with a recorded peer: run the section `targets`")
    if len(settings) > 1:
        parser.error(f"the reports come from different runs: {'; '.join(sorted(settings))}")
    draw(packages, settings.pop()).savefig(options.output, dpi=110)


if __name__ == "__main__":
    main()
