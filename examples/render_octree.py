"""Turns a mesh into an octree, fits colours on it from a few pictures, and renders it from a new side.

The pictures to learn from show the mesh in striped paint. The model is a colour at each corner of the octree's leaves.
A pixel's ray is traced through the octree, colours are interpolated in the cells that it crosses, and those are
blended by how far it travels in each. All of that is differentiable, so the colours follow from the pixels.
"""

from __future__ import annotations

import argparse
import math
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import mse_loss, normalize
from tqdm import tqdm

from geomops import spc

VIEWS = 12
THICKNESS = 5.0  # a ray that crosses a whole cell is dimmed by exp(-THICKNESS)
NEW_EYE = (1.2, 1.0, 2.6)


class MeshError(Exception):
    """A file that cannot be used. The message says what to do."""


def read_obj(path: Path) -> Tensor:
    """The [F, 3, 3] triangles of a Wavefront .obj file. A polygon becomes a fan of them."""
    if path.suffix.lower() != ".obj":
        raise MeshError(f"{path} is not an .obj file: export the mesh as one, or name no file to use a generated knot")
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise MeshError(f"{path} cannot be read ({error.strerror}): check the path") from None
    verts: list[list[float]] = []
    triangles = []
    for number, line in enumerate(lines, 1):
        kind, *fields = line.partition("#")[0].split() or [""]
        try:
            if kind == "v":
                x, y, z = map(float, fields[:3])
                verts.append([x, y, z])
            elif kind == "f":
                # Vertices count from 1, or back from the latest.
                indices = [int(field.partition("/")[0]) for field in fields]
                if not all(0 < abs(index) <= len(verts) for index in indices):
                    raise ValueError(f"there are {len(verts)} vertices before it")
                first, *others = (verts[index - (index > 0)] for index in indices)
                triangles += [[first, *others[i : i + 2]] for i in range(len(others) - 1)]
        except ValueError as error:
            raise MeshError(f"{path}, line {number}, is damaged ({error}): export the mesh again") from None
    if not triangles:
        raise MeshError(f"{path} has no faces: export a mesh, not a point cloud")
    faces = torch.tensor(triangles, dtype=torch.float64)
    if not faces.isfinite().all() or (faces == faces[0, 0]).all():
        raise MeshError(f"{path} has vertices that are not finite, or all in one place: export the mesh again")
    return faces


def make_knot(along: int = 240, around: int = 24) -> Tensor:
    """The triangles of a tube around a trefoil knot."""
    t, turn = (torch.arange(count) * 2 * math.pi / count for count in (along, around))
    path = torch.stack([t.sin() + 2 * (2 * t).sin(), t.cos() - 2 * (2 * t).cos(), -(3 * t).sin()], 1)
    ahead = normalize(path.roll(-1, 0) - path.roll(1, 0))
    side = normalize(torch.linalg.cross(ahead, torch.tensor([[0, 0, 1.0]])))
    ring = turn.cos()[:, None, None] * side + turn.sin()[:, None, None] * torch.linalg.cross(ahead, side)
    a = path + 0.55 * ring
    b, c, d = a.roll(1, 0), a.roll((1, 1), (0, 1)), a.roll(1, 1)
    return torch.stack([a, b, c, a, c, d], 2).view(-1, 3, 3)


def into_cube(faces: Tensor) -> Tensor:
    """The mesh, centred and scaled to lie within the unit ball, in float32."""
    low, high = faces.flatten(0, 1).aminmax(dim=0)
    faces = (faces - (low + high) / 2) / (high - low).max()
    return (faces * 0.98 / faces.norm(dim=2).max()).float()


def camera_rays(eyes: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The origins and unit directions, picture by picture and row by row, of cameras that look at the centre."""
    forward = normalize(-eyes)
    right = normalize(torch.linalg.cross(forward, eyes.new_tensor([[0, 1, 0]])))
    steps = torch.linspace(-0.35, 0.35, size, device=eyes.device)
    plane = torch.stack([torch.linalg.cross(forward, right), right], 1)
    directions = normalize(forward[:, None] + torch.cartesian_prod(steps, steps) @ plane, dim=2)
    return eyes.repeat_interleave(size * size, 0), directions.flatten(0, 1)


def training_eyes(device: torch.device) -> Tensor:
    """A spiral of places all around the mesh."""
    views = torch.arange(VIEWS, device=device)
    height, turn = 1 - (2 * views + 1) / VIEWS, views * math.pi * (3 - math.sqrt(5))
    radius = (1 - height.square()).sqrt()
    return 3 * torch.stack([radius * turn.cos(), height, radius * turn.sin()], 1)


class Hits(NamedTuple):
    """The cells that some rays cross. Each ray that hits anything has a pack of consecutive rows."""

    ray: Tensor
    point: Tensor
    middle: Tensor  # of the ray's way through the cell
    tau: Tensor  # the optical thickness of that way
    boundaries: Tensor
    depth: Tensor


class Scene:
    """A mesh as an octree, with a place for a colour at each corner of its leaves."""

    def __init__(self, faces: Tensor, level: int) -> None:
        octree, face_idx, weights = spc.unbatched_mesh_to_spc(faces, level)
        self.level, self.tree = level, spc.Spc.from_list([octree])
        self.points, self.pyramid = self.tree.point_hierarchies, self.tree.pyramids[0]
        dual, dual_pyramid = spc.unbatched_make_dual(self.points, self.pyramid)
        self.trinkets, _ = spc.unbatched_make_trinkets(self.points, self.pyramid, dual, dual_pyramid)
        self.num_corners = int(dual_pyramid[0, level])

        # The paint of each leaf: stripes by the nearest point of its face, shaded by that face's normal.
        a, b, c = faces[face_idx].unbind(1)
        nearest = c + weights[:, :1] * (a - c) + weights[:, 1:] * (b - c)
        light = (normalize(torch.linalg.cross(a - c, b - c)) @ normalize(a.new_tensor([0.3, 1, 0.8]), dim=0)).abs()
        stripes = (9 * nearest[:, 1:2] + 4 * nearest[:, :1] + a.new_tensor([0, 2, 4])).sin()
        self.paint = (0.55 + 0.4 * stripes) * (0.35 + 0.65 * light[:, None])

    def trace(self, origin: Tensor, direction: Tensor) -> Hits:
        structure = self.tree.octrees, self.points, self.pyramid, self.tree.exsum
        ray, point, depth = spc.unbatched_raytrace(*structure, origin, direction, self.level, with_exit=True)
        middle = origin[ray] + depth.mean(1, keepdim=True) * direction[ray]
        tau = THICKNESS * depth.diff(dim=1) * 2 ** (self.level - 1)
        return Hits(ray, point, middle, tau, spc.mark_pack_boundaries(ray), depth[:, :1])

    def photograph(self, hits: Hits) -> Tensor:
        """The pixels that the paint gives. A point index counts the coarser levels too."""
        return blend(self.paint[hits.point - self.pyramid[1, self.level]], hits)

    def render(self, hits: Hits, colours: Tensor) -> Tensor:
        """The pixels that colours at the corners give."""
        structure = hits.point, self.points, self.trinkets
        inside = spc.unbatched_interpolate_trilinear(hits.middle[:, None], *structure, colours, self.level)
        return blend(inside[:, 0], hits)


def blend(colours: Tensor, hits: Hits) -> Tensor:
    """A pixel for each ray that hits, against white."""
    darkness, _ = spc.exponential_integration(1 - colours, hits.tau, hits.boundaries)
    return 1 - darkness


def fit(scene: Scene, hits: Hits, steps: int) -> Tensor:
    """The corners' colours that best explain the pictures."""
    pixels = scene.photograph(hits)
    colours = pixels.new_full((scene.num_corners, 3), 0.5, requires_grad=True)
    optimizer = torch.optim.Adam([colours], lr=0.05, betas=(0.5, 0.99), eps=1e-15)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in tqdm(range(steps), desc="Fitting", unit="step"):
        optimizer.zero_grad()
        mse_loss(scene.render(hits, colours), pixels).backward()
        optimizer.step()
        schedule.step()
    return colours.detach()


def draw(path: Path, size: int, hits: Hits, panels: dict[str, Tensor]) -> None:
    figure = Figure(figsize=(4 * len(panels), 4.3), layout="constrained")
    for axes, (title, pixels) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        image = pixels.new_ones((size * size, 3)).index_put((hits.ray[hits.boundaries],), pixels)
        axes.imshow(image.view(size, size, 3).clamp(0, 1).cpu().numpy())
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(path, dpi=120)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mesh", nargs="?", type=Path, help="an .obj file, with y up (default: a generated knot)")
    parser.add_argument("--level", type=int, default=7, choices=range(1, 11), help="the depth (default: %(default)s)")
    parser.add_argument("--size", type=int, default=200, help="pixels a side (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=20, help="training steps (default: %(default)s)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("render_octree.png"), help="default: %(default)s")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}, expected 1 or more")
    if not 16 <= options.size <= 2048:
        parser.error(f"--size is {options.size}, expected 16 to 2048")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU: pass --device cpu")
    if options.output.suffix != ".png" or not options.output.parent.is_dir():
        parser.error(f"--output is {options.output}, expected a .png file in a folder that exists")
    return options


def main() -> None:
    options = parse_options()
    try:
        faces = into_cube(read_obj(options.mesh) if options.mesh else make_knot()).to(options.device)
    except MeshError as error:
        sys.exit(f"error: {error}")
    scene = Scene(faces, options.level)
    print(f"{len(faces):,} triangles touch {len(scene.paint):,} cells of level {options.level}")
    seen = scene.trace(*camera_rays(training_eyes(faces.device), options.size))
    new = scene.trace(*camera_rays(faces.new_tensor([NEW_EYE]), options.size))
    if len(seen.ray) == 0 or len(new.ray) == 0:
        sys.exit("error: the mesh is too thin for any ray to hit: pass a larger --size or a smaller --level")
    colours = fit(scene, seen, options.steps)

    truth, fitted, grey = scene.photograph(new), scene.render(new, colours), torch.full_like(colours, 0.5)
    before, after = (-10 * mse_loss(each, truth).log10() for each in (scene.render(new, grey), fitted))
    print(f"PSNR from a new side: {before:.1f} dB before, {after:.1f} dB after")
    depth = blend(((new.depth - 2) / 2).expand(-1, 3), new)
    try:
        panels = {"Depth": depth, "Painted mesh, from a new side": truth, f"Fitted to {VIEWS} other pictures": fitted}
        draw(options.output, options.size, new, panels)
    except OSError as error:
        sys.exit(f"error: {options.output} cannot be written ({error.strerror}): pass another --output")
    print(f"Picture: {options.output.resolve()}")


if __name__ == "__main__":
    main()
