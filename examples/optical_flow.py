"""Recovers the optical flow between two frames from a cost volume, and draws it.

    python examples/optical_flow.py                      # generated frames, whose true flow is known
    python examples/optical_flow.py first.png second.png

Nothing is learned. Each pixel is described by its normalised neighbourhood, Correlation scores every shift of those
descriptions over a small window, and the best shift wins. Needs geomops-correlation and matplotlib.
"""

from __future__ import annotations

import argparse
import math
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from PIL import Image, ImageOps  # installed with matplotlib
from torch import Tensor

from geomops.correlation import Correlation

NEIGHBOURHOOD = 5  # pixels across a description
WINDOW = 5  # descriptions across the window that votes for a shift


def generated_frames(height: int = 192, width: int = 256) -> tuple[Tensor, Tensor, Tensor]:
    """A disc that moves over a turning background: two [H, W] frames, and the true [2, H, W] flow as (dy, dx)."""
    generator = torch.Generator().manual_seed(0)

    def texture(y: Tensor, x: Tensor, waves: Tensor) -> Tensor:
        return (0.5 + torch.sin(y[..., None] * waves[0] + x[..., None] * waves[1] + 9 * waves[2]).sum(-1) / 30).clamp(
            0, 1
        )

    back, front = 0.6 * torch.randn(2, 3, 60, generator=generator)
    y, x = torch.meshgrid(torch.arange(height) - height / 2, torch.arange(width) - width / 2, indexing="ij")
    cos, sin, (down, right) = math.cos(0.03), math.sin(0.03), (-3.0, 5.0)

    def disc(y: Tensor, x: Tensor) -> Tensor:
        return torch.hypot(y, x) < height / 4

    first = torch.where(disc(y, x), texture(y, x, front) ** 0.5, texture(y, x, back))
    moved = (y - down, x - right)
    second = torch.where(
        disc(*moved), texture(*moved, front) ** 0.5, texture(cos * y - sin * x, sin * y + cos * x, back)
    )
    turn = torch.stack([cos * y + sin * x - y, cos * x - sin * y - x])
    return first, second, torch.where(disc(y, x), torch.tensor([down, right])[:, None, None], turn)


def read_frames(paths: list[Path], size: int) -> tuple[Tensor, Tensor]:
    """Two pictures in grey, from 0 to 1, shrunk to at most `size` pixels a side."""
    frames = []
    for path in paths:
        try:
            with Image.open(path) as picture:
                frames.append((ImageOps.exif_transpose(picture) or picture).convert("F"))
        except OSError as error:
            sys.exit(f"error: {path} cannot be read as a picture ({error.strerror or error})")
    if frames[0].size != frames[1].size:
        sys.exit("error: the frames are {}x{} and {}x{}, expected one size".format(*frames[0].size, *frames[1].size))
    for frame in frames:
        frame.thumbnail((size, size))
    both = torch.from_numpy(np.stack([np.asarray(frame) for frame in frames]))
    first, second = both / both.max().clamp(min=1)
    return first, second


def describe(frame: Tensor) -> Tensor:
    """[1, C, H, W] unit vectors whose dot products ignore brightness and contrast."""
    padded = F.pad(frame[None, None], [NEIGHBOURHOOD // 2] * 4, mode="replicate")
    around = F.unfold(padded, NEIGHBOURHOOD).unflatten(2, frame.shape)
    return F.normalize(around - around.mean(1, keepdim=True), dim=1, eps=1e-3)


def estimate_flow(first: Tensor, second: Tensor, reach: int) -> Tensor:
    """The [2, H, W] flow as (dy, dx), up to `reach` pixels each way."""
    correlation = Correlation(kernel_size=WINDOW, max_displacement=reach, padding=WINDOW // 2)
    scores = correlation(describe(first), describe(second)).flatten(0, 2)
    steps = torch.arange(-reach, reach + 1, device=first.device, dtype=first.dtype)
    shifts = torch.cartesian_prod(steps, steps)
    # Where nothing tells the shifts apart, the shortest wins.
    scores -= 1e-3 * shifts.norm(dim=1)[:, None, None]
    best, side = scores.argmax(0, keepdim=True), len(steps)
    flow = shifts[best[0]].movedim(-1, 0)
    # A parabola through the best score and its two neighbours finds the fraction of a pixel.
    for axis, step in enumerate((side, 1)):
        before, peak, after = (scores.gather(0, (best + k * step).clamp(0, side**2 - 1))[0] for k in (-1, 0, 1))
        fraction = (after - before) / (2 * (2 * peak - before - after)).clamp(min=1e-6)
        flow[axis] += fraction * (flow[axis].abs() < reach)
    return flow


def draw(path: Path, first: Tensor, second: Tensor, flow: Tensor) -> None:
    """The frames, and the flow with its direction as hue and its length as saturation."""
    dy, dx = flow.numpy()
    length = np.hypot(dy, dx)
    strength = np.clip(length / max(float(np.quantile(length, 0.95)), 1.0), 0, 1)
    colours = hsv_to_rgb(np.stack([np.arctan2(dy, dx) / (2 * np.pi) % 1, strength, np.ones_like(dy)], -1))
    figure = Figure(figsize=(13, 4), layout="constrained")
    panels = {"first frame": first.numpy(), "second frame": second.numpy(), "flow": colours}
    for place, (title, picture) in enumerate(panels.items()):
        axes = figure.add_subplot(1, 3, place + 1, title=title, xticks=[], yticks=[])
        axes.imshow(picture, cmap="gray", vmin=0, vmax=1)
    gap = max(1, max(dy.shape) // 20)
    y, x = np.mgrid[: dy.shape[0] : gap, : dy.shape[1] : gap]
    axes.quiver(x, y, dx[y, x], dy[y, x], angles="xy", scale_units="xy", scale=0.5)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("frames", nargs="*", type=Path, help="two pictures of one size (default: generated ones)")
    parser.add_argument("--reach", type=int, default=8, help="the longest shift tried, in pixels (default: 8)")
    parser.add_argument("--size", type=int, default=512, help="shrink pictures to this many pixels (default: 512)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("optical_flow.png"))
    options = parser.parse_args()
    if len(options.frames) not in (0, 2):
        parser.error(f"expected two frames or none, not {len(options.frames)}")
    if not 1 <= options.reach <= 32 or options.size < 1:
        parser.error("--reach must be 1 to 32, and --size at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU: pass --device cpu")

    first, second, truth = (*read_frames(options.frames, options.size), None) if options.frames else generated_frames()
    flow = estimate_flow(first.to(options.device), second.to(options.device), options.reach).cpu()
    dy, dx = flow.flatten(1).median(1).values.tolist()
    print(f"Frames   {first.shape[1]}x{first.shape[0]}, {(2 * options.reach + 1) ** 2} shifts, on {options.device}")
    print(f"Flow     median {dx:+.1f} pixels right and {dy:+.1f} down")
    if truth is not None:
        error = (flow - truth).norm(dim=0)
        print(f"Error    median {error.median():.2f} pixels; {(error < 1).float().mean():.0%} are within one pixel")
    try:
        draw(options.output, first, second, flow)
    except (OSError, ValueError) as problem:
        sys.exit(f"error: {options.output} cannot be written ({problem}): pass another --output")
    print(f"Picture  {options.output.resolve()}")


if __name__ == "__main__":
    main()
