"""Trains a small graph network to deform a sphere into a teddy bear's head, and draws the result.

The network moves the vertices of a mesh towards a cloud of points. The mesh's graph never changes, so it is built
once, as an `Adjacency`, and serves both the `GraphConv` layers and the smoothness loss.
"""

from __future__ import annotations

import argparse
import math
import sys
from pathlib import Path

import torch
from matplotlib.colors import LightSource
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.functional import normalize
from tqdm import tqdm

from geomops.graphconv import Adjacency, GraphConv, gather_scatter

# The target is the surface of these balls, as x, y, z and radius: a head, two ears and a snout.
BALLS = [(0, 0, 0, 0.8), (-0.62, 0, 0.66, 0.33), (0.62, 0, 0.66, 0.33), (0, -0.68, -0.2, 0.36)]
OCTAVES = 3  # of the sines and cosines that tell the network where on the sphere a vertex is
SMOOTHNESS = 3.0  # the weight of the smoothness loss beside the distance to the target


def make_sphere(subdivisions: int) -> tuple[Tensor, Tensor]:
    """The vertices and triangles of an octahedron whose faces were cut in four, again and again."""
    verts = torch.cat([torch.eye(3), -torch.eye(3)])
    faces = torch.tensor([[0, 1, 2], [1, 3, 2], [3, 4, 2], [4, 0, 2], [1, 0, 5], [3, 1, 5], [4, 3, 5], [0, 4, 5]])
    for _ in range(subdivisions):
        sides = torch.stack([faces, faces.roll(-1, 1)], 2).sort().values
        edges, edge_of = sides.view(-1, 2).unique(dim=0, return_inverse=True)
        middles = len(verts) + edge_of.view(-1, 3)
        verts = torch.cat([verts, normalize(verts[edges].sum(1))])
        faces = torch.cat([torch.stack([faces, middles, middles.roll(1, 1)], 2).view(-1, 3), middles])
    return verts, faces


def make_target(count: int) -> Tensor:
    """Up to `count` points, spread evenly over those parts of the balls that no other ball hides."""
    centres, radii = torch.tensor(BALLS).split([3, 1], 1)
    ball = torch.multinomial(radii[:, 0].square(), count, replacement=True)
    points = centres[ball] + radii[ball] * normalize(torch.randn(count, 3))
    return points[(torch.cdist(points, centres) > radii.t() - 1e-3).all(1)]


class Deformer(nn.Module):
    """Moves each vertex by an offset that graph convolutions work out from the vertices around it."""

    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        self.embed = nn.Linear(6 * OCTAVES, width)
        self.convs = nn.ModuleList(GraphConv(width, width) for _ in range(depth))
        self.offset = nn.Linear(width, 3)
        nn.init.zeros_(self.offset.weight)
        nn.init.zeros_(self.offset.bias)

    def forward(self, verts: Tensor, adjacency: Adjacency) -> Tensor:
        angles = torch.cat([verts * 2**octave * math.pi / 2 for octave in range(OCTAVES)], 1)
        hidden = self.embed(torch.cat([angles.sin(), angles.cos()], 1))
        for conv in self.convs:
            hidden = hidden + nn.functional.silu(conv(hidden, adjacency))
        return verts + self.offset(hidden)


def chamfer(first: Tensor, second: Tensor) -> Tensor:
    """The mean squared distance from a point of each set to the nearest of the other, summed over both sets."""
    distances = torch.cdist(first.detach(), second)
    there, back = first - second[distances.min(1).indices], second - first[distances.min(0).indices]
    return there.square().sum(1).mean() + back.square().sum(1).mean()


def roughness(verts: Tensor, adjacency: Adjacency) -> Tensor:
    """The mean squared distance from a vertex to the centre of its neighbours."""
    return (verts - gather_scatter(verts, adjacency, reduce="mean")).square().sum(1).mean()


def fit(sphere: Tensor, faces: Tensor, target: Tensor, steps: int) -> Tensor:
    """The sphere's vertices, moved onto the target."""
    adjacency = Adjacency.from_faces(faces, len(sphere))
    model = Deformer().to(sphere.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    progress = tqdm(range(steps), desc="Deforming", unit="step")
    for step in progress:
        verts = model(sphere, adjacency)
        loss = chamfer(verts, target) + SMOOTHNESS * roughness(verts, adjacency)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 10 == 0:  # reading the loss waits for the device
            progress.set_postfix(loss=f"{loss.item():.4f}", refresh=False)
    return model(sphere, adjacency).detach()


def draw(path: Path, sphere: Tensor, faces: Tensor, target: Tensor, result: Tensor) -> None:
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    panels = {f"Start: {len(sphere):,} vertices": sphere, f"Target: {len(target):,} points": target, "Result": result}
    for column, (title, points) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, 3, column, projection="3d", elev=12, azim=-48, proj_type="ortho")
        x, y, z = points.cpu().numpy().T
        if points is target:
            axes.scatter(x, y, z, c=y, s=5, cmap="copper_r", linewidths=0)
        else:
            style = {"color": "burlywood", "edgecolor": (0, 0, 0, 0.25), "linewidth": 0.2}
            axes.plot_trisurf(x, y, z, triangles=faces.cpu().numpy(), lightsource=LightSource(150, 35), **style)
        axes.set_title(title, y=1.06)
        axes.set(xlim=(-1, 1), ylim=(-1, 1), zlim=(-1, 1))
        axes.set_box_aspect((1, 1, 1), zoom=1.4)
        axes.set_axis_off()
    figure.savefig(path, dpi=120)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="training steps (default: %(default)s)")
    parser.add_argument("--subdivisions", type=int, default=4, choices=range(1, 7), help="each makes 4x the faces")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("deform_sphere.png"), help="default: %(default)s")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}, expected 1 or more")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU: pass --device cpu")
    if options.output.suffix != ".png" or not options.output.parent.is_dir():
        parser.error(f"--output is {options.output}, expected a .png file in a folder that exists")
    return options


def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    sphere, faces = (each.to(options.device) for each in make_sphere(options.subdivisions))
    target = make_target(4000).to(options.device)
    result = fit(sphere, faces, target, options.steps)
    print(f"Chamfer distance to the target: {chamfer(sphere, target):.4f} before, {chamfer(result, target):.4f} after")
    try:
        draw(options.output, sphere, faces, target, result)
    except OSError as error:
        sys.exit(f"error: {options.output} cannot be written ({error.strerror}): pass another --output")
    print(f"Picture: {options.output.resolve()}")


if __name__ == "__main__":
    main()
