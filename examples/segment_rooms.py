"""Trains a small MinkUNet to label the floors, walls and furniture of generated rooms, and draws its labels.

    python examples/segment_rooms.py                     # train, then label a room that it has not seen
    python examples/segment_rooms.py scan.ply            # and your scan, in metres with z up
    python examples/segment_rooms.py --save rooms.pt
    python examples/segment_rooms.py scan.ply --load rooms.pt --steps 0
    torchrun --nproc-per-node 2 examples/segment_rooms.py

The network sees only which voxels are occupied and how high they are, and has met only furniture made of boxes, so
its labels for a real room are rough. Needs geomops-sparsetensor, matplotlib and tqdm.
"""

from __future__ import annotations

import argparse
import os
import pickle
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from scans import Array, add_scan_options, chosen_scan, without_strays
from torch import Tensor, distributed, nn
from tqdm import tqdm

import geomops.sparsetensor as ME
from geomops.sparsetensor.modules.resnet_block import BasicBlock

COLOURS = {"floor": "#c9b79c", "wall": "#9db4c8", "table": "#d1495b", "chair": "#2a9d4f", "cabinet": "#6a4c93"}
FLOOR, WALL, TABLE, CHAIR, CABINET = range(len(COLOURS))
VOXEL = 0.08  # metres
ROOMS_A_STEP = 2  # in each process

Box = tuple[float, ...]  # x and y of the centre, z of the base; length, width, height


def furniture(rng: np.random.Generator, kind: int) -> list[Box]:
    if kind == CABINET:
        return [(0, 0, 0, *rng.uniform((0.6, 0.4, 0.8), (1.3, 0.6, 1.9)))]
    low, high = ((0.9, 0.7, 0.68), (1.4, 0.9, 0.8)) if kind == TABLE else ((0.4, 0.4, 0.4), (0.55, 0.55, 0.5))
    length, width, height = rng.uniform(low, high)
    legs: list[Box] = [(x * length, y * width, 0, 0.04, 0.04, height) for x in (-0.45, 0.45) for y in (-0.45, 0.45)]
    back = [(0, width / 2, height, length, 0.04, rng.uniform(0.35, 0.55))] if kind == CHAIR else []
    return [(0, 0, height, length, width, 0.03), *legs, *back]


def on_surface(rng: np.random.Generator, box: Box, density: float, top: bool = True) -> Array:
    """Random points on a box's sides and top, `density` to the square metre."""
    size = np.array(box[3:])
    areas = np.array([2 * size[1] * size[2], 2 * size[0] * size[2], top * size[0] * size[1]])
    axis = np.repeat(range(3), rng.poisson(areas * density))
    within = rng.random((len(axis), 3))
    within[np.arange(len(axis)), axis] = np.where(axis == 2, 1, rng.integers(2, size=len(axis)))
    return (within - (0.5, 0.5, 0)) * size + box[:3]


def turned(points: Array, angle: float) -> Array:
    return points @ np.array([[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]])


def generated_room(rng: np.random.Generator) -> tuple[Array, Array]:
    """[N, 3] points and their [N] labels."""
    length, width, height = rng.uniform((3.5, 3.5, 1.9), (5.5, 5.5, 2.7))
    density = rng.uniform(150, 500)
    parts = [
        (on_surface(rng, (0, 0, 0, length, width, 0), density), FLOOR),
        (on_surface(rng, (0, 0, 0, length, width, height), density, top=False), WALL),
    ]
    spots = [(x * length, y * width, 0) for x in (-0.3, 0, 0.3) for y in (-0.3, 0, 0.3)]
    for spot, kind in zip(rng.permutation(spots), [TABLE, CHAIR, CABINET, CHAIR, TABLE, CHAIR, CABINET], strict=False):
        piece = np.concatenate([on_surface(rng, box, density) for box in furniture(rng, kind)])
        parts.append((turned(piece, rng.uniform(0, 2 * np.pi)) + spot, kind))
    points = turned(np.concatenate([piece for piece, _ in parts]), rng.uniform(0, 2 * np.pi))
    return rng.normal(points, 0.01), np.concatenate([np.full(len(piece), kind) for piece, kind in parts])


def as_field(clouds: list[Array], device: torch.device) -> ME.TensorField:
    """A batch of points in units of voxels, whose features are 1 and the height above the floor."""
    clouds = [points - (*np.median(points[:, :2], axis=0), np.quantile(points[:, 2], 0.02)) for points in clouds]
    heights = torch.from_numpy(np.concatenate(clouds)[:, 2]).float().clamp(-1, 4)
    coordinates = ME.utils.batched_coordinates([points / VOXEL for points in clouds], dtype=torch.float32)
    return ME.TensorField(torch.stack([torch.ones_like(heights), heights], 1), coordinates, device=device)


def unit(convolution: nn.Module, channels: int) -> nn.Sequential:
    return nn.Sequential(convolution, ME.MinkowskiBatchNorm(channels), ME.MinkowskiReLU(inplace=True))


class UNet(nn.Module):
    """Voxelises a field, and returns the scores of each of its points."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 48, 64)) -> None:
        super().__init__()
        self.stem = unit(ME.MinkowskiConvolution(2, widths[0], kernel_size=3, dimension=3), widths[0])
        self.downs, self.ups, self.joins = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for fine, coarse in pairwise(widths):
            down = unit(ME.MinkowskiConvolution(fine, coarse, kernel_size=2, stride=2, dimension=3), coarse)
            up = unit(ME.MinkowskiConvolutionTranspose(coarse, fine, kernel_size=2, stride=2, dimension=3), fine)
            self.downs.append(down.append(BasicBlock(coarse, coarse, dimension=3)))
            self.ups.insert(0, up)
            self.joins.insert(0, unit(ME.MinkowskiConvolution(2 * fine, fine, kernel_size=3, dimension=3), fine))
        self.head = ME.MinkowskiLinear(widths[0], len(COLOURS))

    def forward(self, field: ME.TensorField) -> Tensor:
        out, skips = self.stem(field.sparse()), []
        for down in self.downs:
            skips.append(out)
            out = down(out)
        for up, join in zip(self.ups, self.joins, strict=True):
            out = join(ME.cat(up(out), skips.pop()))
        return self.head(out).slice(field).F


def train(model: nn.Module, steps: int, device: torch.device, rank: int) -> None:
    rng = np.random.default_rng([1, rank])
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps + 1)
    weights = torch.tensor([1.0, 1, 2, 3, 1.5], device=device)  # furniture has few points
    progress = tqdm(range(steps), "Training", unit="step", disable=rank > 0)
    for _ in progress:
        clouds, labels = zip(*(generated_room(rng) for _ in range(ROOMS_A_STEP)), strict=True)
        with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
            scores = model(as_field(list(clouds), device))
            loss = nn.functional.cross_entropy(scores, torch.from_numpy(np.concatenate(labels)).to(device), weights)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


def train_together(model: nn.Module, steps: int, device: torch.device, rank: int) -> None:
    """Each process that torchrun started trains on rooms of its own."""
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(model)
    train(nn.parallel.DistributedDataParallel(model), steps, device, rank)
    distributed.destroy_process_group()


@torch.no_grad()
def label(model: nn.Module, points: Array, device: torch.device) -> Array:
    return model(as_field([points], device)).argmax(1).cpu().numpy()


def draw(path: Path, panels: dict[str, tuple[Array, Array]]) -> None:
    """Each room from above and aside, without the walls that would hide it."""
    figure = Figure(figsize=(6 * len(panels), 5.5), layout="constrained")
    for place, (title, (points, labels)) in enumerate(panels.items()):
        x, y, z = (points - np.median(points, axis=0)).T
        far_first = np.argsort(z - 1.2 * y)
        shown = far_first[((labels != WALL) | (y > 0))[far_first]][:: 1 + len(points) // 100_000]
        axes = figure.add_subplot(1, len(panels), place + 1, aspect="equal")
        colours = np.array(list(COLOURS.values()))[labels[shown]]
        axes.scatter(x[shown], (0.64 * y + 0.77 * z)[shown], s=min(2e5 / len(points) + 2, 30), c=colours, linewidths=0)
        axes.set_title(title, parse_math=False)
        axes.set_axis_off()
    legend = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, format="png", dpi=110)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_scan_options(parser, "a scan to label")
    parser.add_argument("--steps", type=int, default=200, help="training steps (default: 200)")
    parser.add_argument("--load", type=Path, metavar="FILE", help="start from weights that --save wrote")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the weights here")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("segment_rooms.png"))
    options = parser.parse_args()
    if options.steps < (0 if options.load else 1):
        parser.error("--steps must be at least 1, or 0 with --load")
    if options.device == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > torch.cuda.device_count():
        parser.error(f"each process needs a GPU, and torch finds {torch.cuda.device_count()}: pass --device cpu")
    for path in filter(None, (options.output, options.save)):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            parser.error(f"{path} cannot be written: name a file in a folder that exists")
    return options


def main() -> None:
    options, rank = parse_options(), int(os.environ.get("RANK", "0"))
    device = torch.device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    whole = chosen_scan(options)
    scan = None if whole is None else without_strays(whole)
    if scan is not None and not 1 <= (across := np.ptp(scan, axis=0).max()) <= 1000:
        sys.exit(f"error: {options.file} is {across:.3g} across, expected a room: save its points in metres")

    torch.manual_seed(0)
    model = UNet().to(device)
    if options.load:
        try:
            model.load_state_dict(torch.load(options.load, map_location=device))
        except (OSError, EOFError, KeyError, RuntimeError, TypeError, pickle.UnpicklingError) as error:
            sys.exit(f"error: {options.load} holds no weights that --save wrote ({type(error).__name__})")
    if options.steps:
        (train_together if "RANK" in os.environ else train)(model, options.steps, device, rank)
    if rank > 0:
        return
    if options.save:
        torch.save(model.state_dict(), options.save)

    folded = ME.fold_batch_norm(model.eval())
    points, truth = generated_room(np.random.default_rng(0))
    found = label(folded, points, device)
    overlaps = [((found == k) & (truth == k)).sum() / ((found == k) | (truth == k)).sum() for k in range(len(COLOURS))]
    print(f"Unseen   {(found == truth).mean():.1%} of {len(points):,} points right, on {device}")
    print("IoU      " + ", ".join(f"{name} {each:.2f}" for name, each in zip(COLOURS, overlaps, strict=True)))
    panels = {"An unseen room": (points, truth), "The network's labels": (points, found)}
    if whole is not None and scan is not None:
        found = label(folded, scan, device)
        panels[options.file.name] = scan, found
        print("Scan     " + ", ".join(f"{name} {(found == k).mean():.0%}" for k, name in enumerate(COLOURS)))
        print(f"Strays   {len(whole) - len(scan):,} of {len(whole):,} points left out")
    draw(options.output, panels)
    print(f"Picture  {options.output.resolve()}")


if __name__ == "__main__":
    main()
