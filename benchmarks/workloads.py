"""The benchmarks' inputs. NumPy only, and deterministic.

`data` is a folder that holds ``lidar_198k.npz`` (``test/data/benchmark-pc.npz`` of spconv) and ``cow.obj`` (Keenan
Crane's model, from the PyTorch3D tutorials). Given None, look-alikes of similar sizes and skew are generated.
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

LIDAR_RANGE = (-74.88, -74.88, -2.0, 74.88, 74.88, 4.0)
PILLAR = (0.32, 0.32, 6.0)
VOXEL = (0.1, 0.1, 0.15)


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


def _subdivided(faces: Array) -> Array:
    _, side = _unique_rows(_sides(faces))
    (a, b, c), (ab, bc, ca) = faces.T, side.reshape(3, -1) + faces.max() + 1
    return np.concatenate([np.column_stack(f) for f in [(a, ab, ca), (b, bc, ab), (c, ca, bc), (ab, bc, ca)]])


def _generated_faces(rings: int = 61, around: int = 12) -> Array:
    """A closed tube, subdivided once: the real model's vertex and face counts, and as scattered a numbering."""
    here = np.arange(rings * around).reshape(rings, around)
    beside, pole = np.roll(here, 1, axis=1), np.full(around, rings * around)
    strips = [(here[:-1], beside[:-1], here[1:]), (beside[:-1], beside[1:], here[1:])]
    caps = [(pole, beside[0], here[0]), (pole + 1, here[-1], beside[-1])]
    return _subdivided(np.concatenate([np.stack(corners, -1).reshape(-1, 3) for corners in strips + caps]))


def mesh_graph(data: Path | None, batch: int, subdivisions: int = 0) -> Graph:
    """A packed batch of 2,930-vertex meshes, each edge once and sorted. A subdivision quadruples the faces."""
    if data:
        lines = [line.split() for line in _real(data, "cow.obj").read_text().splitlines() if line.startswith("f ")]
        faces = np.array([[int(corner.split("/")[0]) - 1 for corner in line[1:4]] for line in lines])
    else:
        faces = _generated_faces()
    for _ in range(subdivisions):
        faces = _subdivided(faces)
    num_verts, (edges, _) = int(faces.max()) + 1, _unique_rows(_sides(faces))
    return batch * num_verts, np.concatenate([edges + item * num_verts for item in range(batch)])


def hub_graph(num_verts: int = 200_000, num_edges: int = 2_000_000) -> Graph:
    """A graph with skewed degrees: its largest hub holds about 1.7% of the edges."""
    rng = np.random.default_rng(0)
    hubs = (num_verts * rng.random(num_edges) ** 3).astype(np.int64)
    return num_verts, np.column_stack([hubs, rng.integers(num_verts, size=num_edges)])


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

if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else None
    for name, (batch, size, _) in SCATTER.items():
        coors = lidar_point_coors(folder, batch, size)
        counts = np.bincount(_unique_rows(coors[coors.min(1) >= 0])[1])
        print(f"{name}: {len(coors):,} points in {len(counts):,} voxels, the fullest with {counts.max():,}")
    for name, (build, _) in GRAPHS.items():
        num_verts, edges = build(folder)
        print(f"{name}: {num_verts:,} vertices, {len(edges):,} edges")
