"""A tour of the five packages on one scan, which ends in a picture and a table of times.

Each package draws one panel (see tour.py). Then one op of each is checked against plain PyTorch, and both are timed.
"""

from __future__ import annotations

import argparse
import math
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[1] / "benchmarks"))  # for the timer and the plain PyTorch ops

import plain_spc
import torch
import tour
from bench_correlation import layer, plain_correlation
from bench_graphconv import plain_sum
from bench_scatter import plain_pool
from matplotlib import colormaps
from matplotlib.figure import Figure
from scans import Array, add_scan_options, chosen_scan, street_scene, without_strays
from timer import device_name, format_table, time_call
from torch import Tensor
from workloads import CorrelationCase

import geomops.sparsetensor as ME
from geomops.graphconv import gather_scatter
from geomops.scatter import dynamic_scatter

TOLERANCE = 1e-3  # of the largest value: the two sides add float32 numbers in different orders
WIDTH = 800  # of a rendered view, in pixels
CHANNELS = 32
BACKGROUND = "#14181f"


def into_cube(scan: Array) -> Tensor:
    """All but the stray points, in the cube [-1, 1]^3. float32 comes last, being too coarse for map coordinates."""
    points = torch.from_numpy(without_strays(scan))
    low, high = points.aminmax(dim=0)
    size = 0.501 * ((high - low).max() or 1)
    corner = ((low - high) / size * 8).floor() / 16  # on a cell's face, so that level ground is one layer of cells
    return ((points - low) / size + corner).float()


def fit_octree(points: Tensor) -> tour.Octree:
    """The finest octree, up to level 8, in which most points share their cell."""
    for level in range(8, 4, -1):
        octree = tour.Octree(points, level)
        if len(octree.cells) < 0.6 * len(points):
            break
    return octree


def colours(name: str, values: Tensor) -> Tensor:
    """[..., 3] colours for values from 0 to 1, and grey for NaN."""
    mapped = colormaps[name].with_extremes(bad="#8b93a1")(values.cpu().numpy())
    return torch.from_numpy(mapped[..., :3]).float().to(values.device)


def panels(points: Tensor, octree: tour.Octree) -> dict[str, Tensor]:
    """[H, W, 4] images, by their titles."""
    cells, centres = octree.cells, (octree.cells + 0.5) * 2 / 2**octree.level - 1
    ground, top = centres[:, 2].quantile(centres.new_tensor([0.01, 0.999]))
    camera = tour.Camera(centres, 2 / 2**octree.level, WIDTH)
    view, other = (octree.view(*camera.rays(aside)) for aside in (0, camera.baseline))
    seen, grain = view.cell >= 0, torch.rand(len(cells)).to(points)

    def by_height(z: Tensor) -> Tensor:
        return colours("Spectral_r", 0.1 + 0.9 * ((z - ground) / (top - ground + 1e-6)).clamp(min=0) ** 0.7)

    def image(pixels: Tensor, shown: Tensor = seen) -> Tensor:
        return torch.cat([pixels.clamp(0, 1), shown[..., None]], 2).cpu()

    def painted(paint: Tensor) -> Tensor:
        return image(paint[view.cell] * view.light[..., None])

    heights = tour.height_map(points, octree.level).flip(0)
    nearness = tour.disparity(*(grain[each.cell] * (each.cell >= 0) for each in (view, other)))
    return {
        "spc: rays and shadows through an octree": painted(by_height(centres[:, 2])),
        "scatter: each pillar's height": image(by_height(heights), heights.isfinite()),
        "sparsetensor: normals by convolution": image(0.2 + 0.75 * tour.normals(cells).abs()[view.cell]),
        "graphconv: objects by diffusion": painted(0.25 + 0.75 * colours("hsv", tour.object_hues(cells))),
        "correlation: depth from two views": image(colours("turbo", nearness / tour.STEREO_SHIFTS + 0.5)),
    }


def draw(path: Path, title: str, images: dict[str, Tensor]) -> None:
    figure = Figure(figsize=(15, 6.4), layout="constrained", facecolor=BACKGROUND)
    places = figure.subplot_mosaic("AABC;AADE").values()
    for axes, (name, pixels) in zip(places, images.items(), strict=True):
        axes.imshow(pixels.numpy())
        axes.set_title(name, color="white")
        axes.set_axis_off()
    figure.supxlabel(title, color="#8b93a1", parse_math=False)
    figure.savefig(path, format="png", dpi=110)


class Race(NamedTuple):
    package: str
    job: str
    ours: Callable[[], Tensor]
    plain: Callable[[], Tensor]

    def difference(self) -> float:
        ours, plain = self.ours(), self.plain()
        if ours.shape != plain.shape:
            return math.inf
        return ((ours - plain).abs().max() / plain.abs().max().clamp(min=1e-30)).item() if plain.numel() else 0.0


def races(points: Tensor, octree: tour.Octree) -> Iterator[Race]:
    device, cells = points.device, octree.cells
    pillars, point_feats = tour.pillars_of(points, octree.level), torch.randn(len(points), CHANNELS, device=device)
    yield Race(
        "scatter",
        f"pool {len(points):,} points into pillars",
        lambda: dynamic_scatter(point_feats, pillars, "max")[0],
        lambda: plain_pool(point_feats, pillars, "max")[0],
    )
    edges, feats = tour.touching(cells), torch.randn(len(cells), CHANNELS, device=device)
    job = f"sum over {len(edges):,} edges"
    yield Race("graphconv", job, lambda: gather_scatter(feats, edges), lambda: plain_sum(feats, edges))

    case = CorrelationCase((1, CHANNELS, 150, 200), max_displacement=4)
    first, second = torch.randn(2, *case.shape, device=device)
    correlate, job = layer(case), "match 200 x 150 pixels at 81 shifts"
    yield Race("correlation", job, lambda: correlate(first, second), lambda: plain_correlation(first, second, case))

    convolve = ME.MinkowskiConvolution(CHANNELS, CHANNELS, kernel_size=3, dimension=3).to(device)
    yield Race(
        "sparsetensor",
        f"index and convolve {len(cells):,} voxels",
        lambda: convolve(tour.as_sparse(cells, feats)).F,
        lambda: plain_spc.conv3d(feats, convolve.kernel, cells, tour.steps(3, device)),
    )
    # In float64, so that the two sides agree on the rays that graze a cell.
    origin, direction = (each.flatten(0, 1) for each in tour.Camera(points.double(), 0.01, 200).rays())
    yield Race(
        "spc",
        f"trace {len(origin):,} rays",
        lambda: octree.trace(origin, direction)[2],
        lambda: plain_spc.raytrace(octree.tree.octrees, octree.nodes, origin, direction, octree.level)[2],
    )


def check_and_time(race: Race, device: torch.device) -> dict[str, str]:
    gap = race.difference()
    if not gap <= TOLERANCE:
        sys.exit(f"error: geomops.{race.package} and plain PyTorch differ by {gap:.1e}: please report this")
    ours, plain = (time_call(call, device) / 1000 for call in (race.ours, race.plain))
    times = {"geomops, ms": f"{ours:.2f}", "plain PyTorch, ms": f"{plain:.2f}", "speed-up": f"{plain / ours:.1f}x"}
    return {"op": f"{race.package}: {race.job}", **times, "difference": f"{gap:.0e}"}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_scan_options(parser, "a scan to show in place of a generated street")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--output", type=Path, default=Path("tour.png"), help="default: %(default)s")
    options = parser.parse_args()
    if not re.fullmatch(r"cpu|cuda(:\d+)?", options.device):
        parser.error(f"--device is {options.device!r}, expected cpu, cuda or cuda:N")
    if options.device != "cpu" and int(options.device[5:] or 0) >= torch.cuda.device_count():
        parser.error(
            f"--device is {options.device}, but torch finds {torch.cuda.device_count()} GPUs: try --device cpu"
        )
    if options.output.suffix.lower() != ".png" or not options.output.parent.is_dir():
        parser.error(f"--output is {options.output}, expected a .png file in a folder that exists")
    return options


@torch.no_grad()
def main() -> None:
    options = parse_options()
    device = torch.device(options.device)
    scan = chosen_scan(options)
    if scan is None:
        scan = street_scene()
    torch.manual_seed(0)
    points = into_cube(scan).to(device)
    octree = fit_octree(points)
    name = options.file.name if options.file else "a generated street"
    title = f"{name}: {len(scan):,} points, {len(points):,} of them in view, in {len(octree.cells):,} voxels"
    print(f"Scan     {title}\nDevice   {device_name(device)}; torch {torch.__version__}", flush=True)

    try:
        draw(options.output, title, panels(points, octree))
    except OSError as error:
        sys.exit(f"error: {options.output} cannot be written ({error.strerror}): pass another --output")
    print(f"Picture  {options.output.resolve()}\n", flush=True)
    print(format_table([check_and_time(race, device) for race in races(points, octree)]))


if __name__ == "__main__":
    main()
