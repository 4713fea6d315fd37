"""The benchmarks' inputs. NumPy only, and deterministic.

`data` is a folder that holds ``lidar_198k.npz`` (``test/data/benchmark-pc.npz`` of spconv), ``cow.obj`` (Keenan
Crane's model, from the PyTorch3D tutorials) and ``scannet_scene0000_00.bin`` (from the demo data of mmdetection3d).
Given None, look-alikes of similar sizes and skew are generated.
``python benchmarks/workloads.py [FOLDER]`` prints each workload's size.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Size = tuple[float, float, float]
Graph = tuple[int, Array]  # the vertex count, and int64 [E, 2] edges
Mesh = tuple[Array, Array]  # float32 [V, 3] vertices, and int64 [F, 3] triangles

LIDAR_RANGE = (-74.88, -74.88, -2.0, 74.88, 74.88, 4.0)
PILLAR = (0.32, 0.32, 6.0)
VOXEL = (0.1, 0.1, 0.15)
SCENES = ("room", "lidar", "surface")


def _real(data: Path, name: str) -> Path:
    if not (data / name).is_file():
        sys.exit(f"{data} holds no {name}: put it there, or leave out --data to use generated inputs")
    return data / name


def _generated_sweep(count: int = 198_130) -> Array:
    """A 64-beam sensor 2 m above rough ground, ringed by walls and bushes at varied distances."""
    rng = np.random.default_rng(0)
    turn = rng.random(count)
    slope = np.tan(np.radians(rng.choice(2.4 - 20 * np.linspace(0, 1, 64) ** 1.6, count)))
    walls = rng.lognormal(3.3, 0.45, 150)[(turn * 150).astype(int)] + rng.exponential(0.9, count)
    reach = np.minimum(walls, 2 / np.maximum(-slope, 1e-3))
    points = np.column_stack([reach * np.cos(2 * np.pi * turn), reach * np.sin(2 * np.pi * turn), 2 + reach * slope])
    return (points + rng.normal(0, 0.03, points.shape)).astype(np.float32)


@cache
def lidar_sweep(data: Path | None, item: int = 0) -> Array:
    """A 198,130-point sweep, turned about z and shuffled per batch item, as training pipelines do."""
    cos, sin = np.cos(0.7 * item), np.sin(0.7 * item)
    turned = _unturned_sweep(data) @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    return np.random.default_rng(item).permutation(turned).astype(np.float32)


@cache
def _unturned_sweep(data: Path | None) -> Array:
    return np.load(_real(data, "lidar_198k.npz"))["pc"] if data else _generated_sweep()


def lidar_point_coors(data: Path | None, batch: int, voxel_size: Size) -> Array:
    """One int32 row (batch, z, y, x) a point, with z = y = x = -1 where it is out of range."""
    low, high = np.array(LIDAR_RANGE[:3]), np.array(LIDAR_RANGE[3:])
    grid = np.round((high - low) / voxel_size)
    rows = []
    for item in range(batch):
        cell = np.floor((lidar_sweep(data, item) - low) / voxel_size).astype(np.int32)
        cell[((cell < 0) | (cell >= grid)).any(1)] = -1
        rows.append(np.column_stack([np.full(len(cell), item, np.int32), cell[:, ::-1]]))
    return np.concatenate(rows)


def _unique_rows(rows: Array) -> tuple[Array, Array]:
    """Sorted distinct rows of a non-negative array, and each row's place among them."""
    extent = rows.max(0).astype(np.int64) + 1
    keys, inverse = np.unique(np.ravel_multi_index(tuple(rows.T), extent), return_inverse=True)
    return np.column_stack(np.unravel_index(keys, extent)).astype(rows.dtype), inverse


def _sides(faces: Array) -> Array:
    return np.sort(np.concatenate([faces[:, [0, 1]], faces[:, [1, 2]], faces[:, [2, 0]]]), axis=1)


def _subdivided(verts: Array, faces: Array) -> Mesh:
    edges, side = _unique_rows(_sides(faces))
    (a, b, c), (ab, bc, ca) = faces.T, side.reshape(3, -1) + len(verts)
    quarters = [(a, ab, ca), (b, bc, ab), (c, ca, bc), (ab, bc, ca)]
    return np.concatenate([verts, verts[edges].mean(1)]), np.concatenate([np.column_stack(f) for f in quarters])


def _generated_mesh(rings: int = 61, around: int = 12) -> Mesh:
    """A closed, bulging tube, subdivided once: the real model's counts and area, and as scattered a numbering."""
    here = np.arange(rings * around).reshape(rings, around)
    beside, pole = np.roll(here, 1, axis=1), np.full(around, rings * around)
    strips = [(here[:-1], beside[:-1], here[1:]), (beside[:-1], beside[1:], here[1:])]
    caps = [(pole, beside[0], here[0]), (pole + 1, here[-1], beside[-1])]
    faces = np.concatenate([np.stack(corners, -1).reshape(-1, 3) for corners in strips + caps])
    along, turn = np.meshgrid(np.linspace(0.01, 0.99, rings), 2 * np.pi * np.arange(around) / around, indexing="ij")
    radius = np.sqrt(along * (1 - along)) * (0.68 + 0.1 * np.sin(14 * along))
    wall = np.stack([0.8 * radius * np.cos(turn), 1.2 * radius * np.sin(turn) + 0.3 * along, along], -1)
    return _subdivided(np.concatenate([wall.reshape(-1, 3), [[0, 0, 0], [0, 0.3, 1]]]).astype(np.float32), faces)


def cow_mesh(data: Path | None, subdivisions: int = 0) -> Mesh:
    """A 2,930-vertex model. A subdivision quadruples the faces."""
    if data:
        lines = [line.split() for line in _real(data, "cow.obj").read_text().splitlines() if line.strip()]
        verts = np.array([line[1:4] for line in lines if line[0] == "v"], np.float32)
        faces = np.array([[int(corner.split("/")[0]) - 1 for corner in line[1:4]] for line in lines if line[0] == "f"])
    else:
        verts, faces = _generated_mesh()
    for _ in range(subdivisions):
        verts, faces = _subdivided(verts, faces)
    return verts, faces


def mesh_graph(data: Path | None, batch: int, subdivisions: int = 0) -> Graph:
    """A packed batch of meshes, each edge once and sorted."""
    verts, faces = cow_mesh(data, subdivisions)
    edges, _ = _unique_rows(_sides(faces))
    return batch * len(verts), np.concatenate([edges + item * len(verts) for item in range(batch)])


def hub_graph(num_verts: int = 200_000, num_edges: int = 2_000_000) -> Graph:
    """A graph with skewed degrees: its largest hub holds about 1.7% of the edges."""
    rng = np.random.default_rng(0)
    hubs = (num_verts * rng.random(num_edges) ** 3).astype(np.int64)
    return num_verts, np.column_stack([hubs, rng.integers(num_verts, size=num_edges)])


def _distinct(cells: Array) -> Array:
    return np.random.default_rng(0).permutation(_unique_rows(cells)[0])


def _in_unit_cube(verts: Array) -> Array:
    return (verts - verts.min(0)) / np.ptp(verts, axis=0).max()


@cache
def surface_voxels(data: Path | None, level: int) -> Array:
    """The int32 (x, y, z) cells of a 2**level grid that the model's surface touches, shuffled."""
    verts, _ = cow_mesh(data, max(level - 4, 0))
    return _distinct(np.minimum(_in_unit_cube(verts) * 2**level, 2**level - 1).astype(np.int32))


def _generated_room(count: int = 56_000) -> Array:
    """Points on the floor and walls of a room, and on the boxes that furnish it."""
    rng = np.random.default_rng(0)
    sizes = np.concatenate([[[5.6, 5.6, 2.4]], rng.uniform((0.5, 0.5, 0.4), (1.8, 1.8, 1.6), (9, 3))])
    corners = rng.random(sizes.shape) * (sizes[0] - sizes) * (1, 1, 0)
    areas = sizes.prod(1, keepdims=True) / sizes * (2, 2, 1)
    box, axis = np.divmod(rng.choice(areas.size, count, p=areas.ravel() / areas.sum()), 3)
    within = rng.random((count, 3))
    within[np.arange(count), axis] = np.where(axis == 2, box > 0, rng.integers(2, size=count))
    return (corners[box] + within * sizes[box] + rng.normal(0, 0.003, (count, 3))).astype(np.float32)


def voxel_scene(data: Path | None, name: str) -> Array:
    """Distinct, non-negative int32 rows (batch, x, y, z) for sparse convolution."""

    def cells(points: Array, size: float) -> Array:
        return _distinct(((points - points.min(0)) / size).astype(np.int32))

    if name == "room":  # one indoor scan at 5 cm: small enough for launch cost to show
        scan = np.fromfile(_real(data, "scannet_scene0000_00.bin"), np.float32) if data else None
        clouds = [cells(_generated_room() if scan is None else scan.reshape(-1, 6)[:, :3], 0.05)]
    elif name == "lidar":  # four outdoor sweeps at 10 cm: few neighbours a voxel
        clouds = [cells(lidar_sweep(data, item), 0.1) for item in range(4)]
    elif name == "surface":  # four closed surfaces in a 256-cell grid: many neighbours a voxel
        clouds = [np.roll(surface_voxels(data, 8), item, axis=1) for item in range(4)]
    else:
        raise ValueError(f"the scene is {name!r}, expected one of {', '.join(SCENES)}")
    return np.concatenate([np.column_stack([np.full(len(c), item, np.int32), c]) for item, c in enumerate(clouds)])


def surface_positions(data: Path | None, level: int, count: int = 1_000_000) -> Array:
    """Positions in [-1, 1], in random order, each inside a cell of `surface_voxels`."""
    cells, rng = surface_voxels(data, level), np.random.default_rng(1)
    inside = cells[rng.integers(len(cells), size=count)] + rng.uniform(0.05, 0.95, (count, 3))
    return (inside / 2 ** (level - 1) - 1).astype(np.float32)


def cow_triangles(data: Path | None) -> Array:
    """The model's [F, 3, 3] triangles, scaled into [-1, 1]."""
    verts, faces = cow_mesh(data)
    return (_in_unit_cube(verts) * 2 - 1)[faces]


def camera_rays(size: int = 1024) -> tuple[Array, Array]:
    """Origins and unit directions, in row order, of a camera that looks at the cube's centre."""
    eye = np.array([1.9, 0.9, 1.6])
    forward = -eye / np.linalg.norm(eye)
    right = np.cross(forward, (0, 1, 0))
    right /= np.linalg.norm(right)
    steps = (np.arange(size) + 0.5) / size - 0.5
    rays = (forward + steps[None, :, None] * right - steps[:, None, None] * np.cross(right, forward)).reshape(-1, 3)
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    return np.tile(eye, (len(rays), 1)).astype(np.float32), rays.astype(np.float32)


class CorrelationCase(NamedTuple):
    shape: tuple[int, int, int, int]  # batch, channels, height, width
    max_displacement: int
    dilation_patch: int = 1
    kernel_size: int = 1
    padding: int = 0


CORRELATION = {
    "pwc_fine": CorrelationCase((8, 32, 96, 112), 4),
    "pwc_coarse": CorrelationCase((8, 128, 12, 14), 4),
    "flownetc": CorrelationCase((8, 256, 48, 64), 10, dilation_patch=2),
    "hd": CorrelationCase((2, 64, 270, 480), 4),
    "patch3": CorrelationCase((4, 64, 64, 96), 4, kernel_size=3, padding=1),
}
SCATTER = {  # batch, voxel size, channels
    "pillars_1x4": (1, PILLAR, 4),
    "pillars_4x64": (4, PILLAR, 64),
    "voxels_16x64": (16, VOXEL, 64),
}
GRAPHS: dict[str, tuple[Callable[[Path | None], Graph], int]] = {  # builder, channels
    "one_mesh": (lambda data: mesh_graph(data, 1), 128),
    "mesh_batch": (lambda data: mesh_graph(data, 32), 128),
    "big_mesh": (lambda data: mesh_graph(data, 1, 4), 128),
    "hubs": (lambda data: hub_graph(), 64),
}


class LookupCase(NamedTuple):
    shape: tuple[int, int, int, int]  # of both feature maps: batch, channels, height, width
    iterations: int
    motion: str = "flow"  # or "stereo", or "random"


LOOKUP = {  # 4 levels and radius 4 throughout
    "chairs": LookupCase((6, 256, 46, 62), 12),  # RAFT's training crops
    "things": LookupCase((6, 256, 50, 90), 12),
    "sintel": LookupCase((1, 256, 55, 128), 32),
    "1080p": LookupCase((1, 256, 135, 240), 32),
    "4k": LookupCase((1, 256, 270, 480), 32),
    "1080p_random": LookupCase((1, 256, 135, 240), 32, "random"),
    "sceneflow": LookupCase((8, 256, 80, 180), 22, "stereo"),  # RAFT-Stereo's training crops
    "middlebury": LookupCase((1, 256, 496, 720), 32, "stereo"),  # full size, at a quarter
}


def lookup_coords(case: LookupCase) -> Array:
    """The float32 [iterations, batch, 2, height, width] (x, y) positions that a model asks for.

    A background and twelve ellipses each move in their own affine way. The estimate starts at rest and closes in on
    that motion, with a ripple that dies down and a little noise that does not. "random" has no order at all.
    """
    (batch, _, height, width), rng = case.shape, np.random.default_rng(0)
    size = np.array([width, height], np.float32)[:, None, None]
    if case.motion == "random":
        return rng.random((case.iterations, batch, 2, height, width), np.float32) * (size - 1)
    grid = np.mgrid[:height, :width][::-1].astype(np.float32)
    motion = np.empty((batch, 2, height, width), np.float32)
    for item in motion:
        for layer in range(13):
            offset = grid - rng.random((2, 1, 1)) * size
            inside = ((offset / (rng.uniform(0.04, 0.2, (2, 1, 1)) * size)) ** 2).sum(0) < (1 if layer else np.inf)
            shift = rng.normal(0, 0.04 if layer else 0.015, (2, 1, 1)) * width
            if case.motion == "stereo":
                shift[0] = -(0.04 + 0.01 * layer) * width
            stretch = rng.normal(0, 0.06 if layer else 0.02, (2, 2))
            item[:, inside] = (shift + np.tensordot(stretch, offset, 1))[:, inside]
    coords = np.tile(grid, (case.iterations, batch, 1, 1, 1))
    axes = 1 if case.motion == "stereo" else 2
    for step in range(1, case.iterations):
        ripple = np.sin(np.tensordot(rng.normal(0, 0.15, (2, 2)), grid, 1) + rng.uniform(0, 6.28, (batch, 2, 1, 1)))
        noise = rng.standard_normal(motion.shape, np.float32)
        coords[step, :, :axes] += ((1 - 0.5**step) * motion + 2 * 0.7**step * ripple + 0.05 * noise)[:, :axes]
    return coords


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else None
    for name, (batch, size, _) in SCATTER.items():
        coors = lidar_point_coors(folder, batch, size)
        counts = np.bincount(_unique_rows(coors[coors.min(1) >= 0])[1])
        print(f"{name}: {len(coors):,} points in {len(counts):,} voxels, the fullest with {counts.max():,}")
    for name, (build, _) in GRAPHS.items():
        num_verts, edges = build(folder)
        print(f"{name}: {num_verts:,} vertices, {len(edges):,} edges")
    for name in SCENES:
        print(f"{name}: {len(voxel_scene(folder, name)):,} voxels")
