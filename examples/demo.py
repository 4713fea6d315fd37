"""Runs a pillar encoder over a LiDAR scan, forward and backward, with geomops.scatter and with plain PyTorch.

It checks that the two agree, prints both times, and draws the scan from above.
"""

from __future__ import annotations

import argparse
import copy
import math
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from scans import PASS_COLUMNS, Array, ScanError, read_scan, street_scene
from torch import Tensor, nn

from geomops.scatter import Groups, voxelization

TOLERANCE = 1e-3  # of the largest value: the two sides add float32 numbers in different orders


class Grid(NamedTuple):
    """Square pillars that stand on a rectangle. Points are measured from its lowest corner, `origin`."""

    origin: list[float]
    pillar: tuple[float, float, float]
    shape: tuple[int, int]  # along x, then y


def fit_grid(scan: Array) -> tuple[Grid, Tensor]:
    """A grid around all but the stray points, finer for a denser scan, and the float32 points on it."""
    points = torch.from_numpy(scan)
    strays = len(points) // 5000
    low, high = points.kthvalue(1 + strays, 0).values, points.kthvalue(len(points) - strays, 0).values
    length, width, height = (high - low).tolist()
    size = float(f"{max(length, width, 1e-3) / min(1.5 * len(points) ** 0.5, 500):.2g}")
    origin = low - size / 2
    grid = Grid(origin.tolist(), (size, size, height + size), (int(length / size) + 2, int(width / size) + 2))
    return grid, (points - origin).float()  # shifted first, since float32 is too coarse for map coordinates


def find_pillars(points: Tensor, grid: Grid) -> Groups:
    """Groups the points once. Every pooling and un-pooling after that reuses the grouping."""
    (size, _, height), (along_x, along_y) = grid.pillar, grid.shape
    cells = voxelization(points, grid.pillar, (0, 0, 0, along_x * size, along_y * size, height), max_points=-1)
    assert isinstance(cells, Tensor)  # with no limit on points, the result is just each point's cell
    return Groups(cells)


class PlainPillars:
    """The same as `find_pillars`, in plain PyTorch."""

    def __init__(self, points: Tensor, grid: Grid) -> None:
        cells = (points / points.new_tensor(grid.pillar)).floor()
        self.kept = ((cells >= 0) & (cells < cells.new_tensor([*grid.shape, 1]))).all(1).nonzero()[:, 0]
        self.keys, self.pillar = cells[self.kept].int().flip(1).unique(dim=0, return_inverse=True)
        self.num_points = len(points)

    def reduce(self, feats: Tensor, how: str) -> Tensor:
        kept, out = feats.index_select(0, self.kept), feats.new_zeros(len(self.keys), feats.shape[1])
        index = self.pillar[:, None].expand_as(kept)
        return out.scatter_reduce(0, index, kept, "amax" if how == "max" else how, include_self=False)

    def gather(self, feats: Tensor) -> Tensor:
        out = feats.new_zeros(self.num_points, feats.shape[1])
        return out.index_copy_(0, self.kept, feats.index_select(0, self.pillar))


class PillarEncoder(nn.Module):
    """A two-layer PointNet in every pillar, as in PointPillars with dynamic voxelization."""

    def __init__(self, channels: int = 32) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, channels), nn.ReLU())
        self.second = nn.Sequential(nn.Linear(2 * channels, channels), nn.ReLU())

    def forward(self, points: Tensor, pillars: Groups | PlainPillars) -> Tensor:
        offsets = points - pillars.gather(pillars.reduce(points, "mean"))
        feats = self.first(torch.cat([offsets, points[:, 2:]], 1))
        context = pillars.gather(pillars.reduce(feats, "max"))
        return pillars.reduce(self.second(torch.cat([feats, context], 1)), "max")


class Step(NamedTuple):
    cells: Tensor
    feats: Tensor
    gradients: tuple[Tensor, ...]


def train_step(encoder: PillarEncoder, points: Tensor, pillars: Groups | PlainPillars) -> Step:
    feats = encoder(points, pillars)
    return Step(pillars.keys, feats.detach(), torch.autograd.grad(feats.square().mean(), list(encoder.parameters())))


def difference(encoder: PillarEncoder, points: Tensor, grid: Grid) -> float:
    """How far our features and gradients are from plain PyTorch's, each relative to its largest value."""
    both: list[Groups | PlainPillars] = [find_pillars(points, grid), PlainPillars(points, grid)]
    if not torch.equal(both[0].keys, both[1].keys):
        return math.inf
    # Gradients are compared in float64. In float32 a rounding can change which point holds a maximum.
    precise = copy.deepcopy(encoder).double()
    ours, plain = (
        [encoder(points, pillars).detach(), *train_step(precise, points.double(), pillars).gradients]
        for pillars in both
    )
    gaps = [(a - b).abs().max() / b.abs().max().clamp(min=1e-30) for a, b in zip(ours, plain, strict=True)]
    return torch.stack(gaps).max().item()


def milliseconds(step: Callable[[], Step], device: torch.device) -> float:
    times = []
    with torch.autograd.set_multithreading_enabled(False):  # autograd's own thread makes short times erratic
        for _ in range(21 if device.type == "cuda" else 3):
            start = time.perf_counter()
            step()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def draw(path: Path, title: str, grid: Grid, step: Step, heights: Tensor) -> None:
    """Each pillar's height, and its features' three principal components as a colour."""
    feats = step.feats.cpu() - step.feats.cpu().mean(0)
    components = feats @ torch.linalg.eigh(feats.T @ feats).eigenvectors[:, -3:].flip(1)
    colours = (0.6 + 0.3 * components / components.std(0, correction=0).clamp(min=1e-9)).clamp(0, 1)
    (_, y, x), (along_x, along_y) = step.cells.long().cpu().T, grid.shape
    top, picture = torch.full((along_y, along_x), math.nan), torch.zeros(along_y, along_x, 3)
    top[y, x], picture[y, x] = heights.cpu() + grid.origin[2], colours

    figure = Figure(figsize=(14, 1.2 + 6 * min(max(along_y / along_x, 0.3), 1.2)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    (x0, y0, _), size = grid.origin, grid.pillar[0]
    extent = (x0, x0 + along_x * size, y0, y0 + along_y * size)
    bright = ListedColormap(colormaps["turbo"](torch.linspace(0.12, 0.92, 256).numpy()))  # its ends vanish on black
    figure.colorbar(left.imshow(top.numpy(), bright, origin="lower", extent=extent), ax=left, shrink=0.8, label="z")
    right.imshow(picture.numpy(), origin="lower", extent=extent)
    left.set(title="The highest point of each pillar", xlabel="x", ylabel="y", facecolor="black")
    right.set(title="The untrained encoder's features", xlabel="x")
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, format="png", dpi=130)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", nargs="?", type=Path, help="a .bin, .npy, .npz or .ply scan (default: a made-up street)"
    )
    parser.add_argument("--columns", type=int, metavar="N", help=f"if a .bin's layout is in doubt, {PASS_COLUMNS}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--output", type=Path, default=Path("birds_eye.png"), help="default: %(default)s")
    options = parser.parse_args()
    if not re.fullmatch(r"cpu|cuda(:\d+)?", options.device):
        parser.error(f"--device is {options.device!r}, expected cpu, cuda or cuda:N")
    if options.device != "cpu" and int(options.device[5:] or 0) >= torch.cuda.device_count():
        parser.error(
            f"--device is {options.device}, but torch finds {torch.cuda.device_count()} GPUs: try --device cpu"
        )
    if options.output.suffix.lower() != ".png" or not options.output.parent.is_dir():
        parser.error(f"--output is {options.output}, expected a .png file in a folder that exists")
    if options.columns is not None and not options.file:
        parser.error("--columns needs a .bin file")
    return options


def main() -> None:
    options = parse_options()
    device = torch.device(options.device)
    with warnings.catch_warnings(record=True) as notes:
        try:
            scan = read_scan(options.file, options.columns) if options.file else street_scene()
        except ScanError as error:
            sys.exit(f"error: {error}")
    for note in notes:
        print(f"warning: {note.message}", file=sys.stderr)
    grid, points = fit_grid(scan)
    points = points.to(device)
    torch.manual_seed(0)
    encoder = PillarEncoder().to(device)

    def ours() -> Step:
        return train_step(encoder, points, find_pillars(points, grid))

    def plain() -> Step:
        return train_step(encoder, points, PlainPillars(points, grid))

    step, name = ours(), options.file.name if options.file else "a generated street"
    title = f"{name}: {len(points):,} points, {len(step.cells):,} pillars {grid.pillar[0]:g} wide"
    hardware = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    )
    print(f"Scan     {title}\nDevice   {hardware}; torch {torch.__version__}", flush=True)

    gap = difference(encoder, points, grid)
    if not gap <= TOLERANCE:
        sys.exit(f"error: geomops and plain PyTorch differ by {gap:.1e}, more than {TOLERANCE:.0e}: please report this")
    print(f"Check    the same pillars as plain PyTorch; features and gradients agree to {gap:.1e}", flush=True)

    our_time, plain_time = milliseconds(ours, device), milliseconds(plain, device)
    print(
        f"Time     geomops {our_time:.2f} ms, plain PyTorch {plain_time:.2f} ms ({plain_time / our_time:.1f}x),", end=""
    )
    print(" for grouping, forward and backward")

    try:
        draw(options.output, title, grid, step, find_pillars(points, grid).reduce(points[:, 2], "max"))
    except OSError as error:
        sys.exit(f"error: {options.output} cannot be written ({error.strerror}): pass another --output")
    print(f"Picture  {options.output.resolve()}")


if __name__ == "__main__":
    main()
