"""Three common networks, written against spconv as their own projects write them, and a scene for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from workloads import Array, Size, lidar_sweep, voxel_scene

import geomops.sparsetensor.spconv as spconv
from geomops.sparsetensor.spconv import SparseConvTensor

Norm = partial(nn.BatchNorm1d, eps=1e-3, momentum=0.01)


def unit(kind: Callable[..., nn.Module], cin: int, cout: int, size: Any, key: str, **settings: Any) -> nn.Module:
    return spconv.SparseSequential(kind(cin, cout, size, bias=False, indice_key=key, **settings), Norm(cout), nn.ReLU())


class Residual(spconv.SparseModule):
    def __init__(self, cin: int, cout: int, key: str, bias: bool = False) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            spconv.SubMConv3d(width, cout, 3, padding=1, bias=bias, indice_key=key) for width in (cin, cout)
        )
        self.norms, self.relu = nn.ModuleList([Norm(cout), Norm(cout)]), nn.ReLU()
        shortcut = [] if cin == cout else [spconv.SubMConv3d(cin, cout, 1, bias=False), Norm(cout)]
        self.shortcut = spconv.SparseSequential(*shortcut)

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        y = self.convs[0](x)
        y = y.replace_feature(self.norms[0](y.features))
        y = self.convs[1](y.replace_feature(self.relu(y.features)))
        y = y.replace_feature(self.norms[1](y.features))
        y = y.replace_feature(y.features + self.shortcut(x).features)
        return y.replace_feature(self.relu(y.features))


class Backbone(nn.Module):
    """A detector's 3-D half, down to its bird's-eye map: SECOND's, or with residual blocks CenterPoint's."""

    def __init__(self, cin: int, residual: bool) -> None:
        super().__init__()
        layers, width = [unit(spconv.SubMConv3d, cin, 16, 3, "subm0", padding=1)], 16
        for level, out in enumerate((16, 32, 64, 128 if residual else 64)):
            if level:
                padding = (0, 1, 1) if level == 3 else 1
                layers.append(unit(spconv.SparseConv3d, width, out, 3, f"down{level}", stride=2, padding=padding))
            if residual:
                layers += [Residual(out, out, f"res{level}", bias=True) for _ in range(2)]
            else:
                layers += [unit(spconv.SubMConv3d, out, out, 3, f"subm{level}") for _ in range(2 if level else 1)]
            width = out
        layers.append(unit(spconv.SparseConv3d, width, 128, (3, 1, 1), "height", stride=(2, 1, 1)))
        self.layers = spconv.SparseSequential(*layers)

    def forward(self, x: SparseConvTensor) -> Tensor:
        return self.layers(x).dense().flatten(1, 2)


class SpUNet(nn.Module):
    """Pointcept's segmentation network: 20 logits a voxel."""

    def __init__(self, cin: int) -> None:
        super().__init__()

        def blocks(cin: int, cout: int, count: int, level: int) -> list[Residual]:
            return [Residual(cout if i else cin, cout, f"subm{level}") for i in range(count)]

        self.stem, widths = unit(spconv.SubMConv3d, cin, 32, 5, "stem", padding=1), [32]
        self.encode, self.up, self.decode = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for level, (out, count) in enumerate([(32, 2), (64, 3), (128, 4), (256, 6)], 1):
            down = unit(spconv.SparseConv3d, widths[-1], out, 2, f"down{level}", stride=2)
            self.encode.append(spconv.SparseSequential(down, *blocks(out, out, count, level)))
            widths.append(out)
        width = widths.pop()
        for level, out in zip((3, 2, 1, 0), (256, 128, 96, 96), strict=True):
            self.up.append(unit(spconv.SparseInverseConv3d, width, out, 2, f"down{level + 1}"))
            self.decode.append(spconv.SparseSequential(*blocks(out + widths[level], out, 2, level)))
            width = out
        self.head = spconv.SubMConv3d(width, 20, 1, padding=1)

    def forward(self, x: SparseConvTensor) -> Tensor:
        x, skips = self.stem(x), []
        for stage in self.encode:
            skips.append(x)
            x = stage(x)
        for up, stage in zip(self.up, self.decode, strict=True):
            x = up(x)
            x = stage(x.replace_feature(torch.cat([x.features, skips.pop().features], 1)))
        return self.head(x).features


class Task(NamedTuple):
    """A network and its input: int32 rows of (batch, z, y, x) on a grid, with so many channels."""

    model: nn.Module
    channels: int
    indices: Array
    shape: list[int]


def _voxels(clouds: Sequence[Array], low: Size, high: Size, size: Size, limit: int) -> tuple[Array, list[int]]:
    """Rows in order of first appearance, as a voxelizer gives them, and the detectors' grid."""
    grid, rows = np.round(np.subtract(high, low) / size).astype(int), []
    for item, points in enumerate(clouds):
        cells = np.floor((points - low) / size).astype(np.int32)
        cells = cells[((cells >= 0) & (cells < grid)).all(1)]
        first = np.sort(np.unique(np.ravel_multi_index(cells.T, grid), return_index=True)[1])[:limit]
        rows.append(np.column_stack([np.full(len(first), item, np.int32), cells[first, ::-1]]))
    return np.concatenate(rows), np.add(grid[::-1], [1, 0, 0]).tolist()


def _front_view(data: Path | None) -> Array:
    """KITTI's scan 000008 or, without it, as many points of a sweep that lie ahead of the sensor."""
    if data and (data / "kitti_000008.bin").is_file():
        return np.fromfile(data / "kitti_000008.bin", np.float32).reshape(-1, 4)[:, :3]
    points = lidar_sweep(data) - np.array([0, 0, 1.7], np.float32)
    return points[points[:, 0] > 1.2 * np.abs(points[:, 1])][:17_238]


def second(data: Path | None, small: bool = False) -> Task:
    """Four KITTI scans. A `small` scene is a crop."""
    scan, clouds = _front_view(data), []
    for item, angle in enumerate((0, 0.25, -0.25, 0.5)):
        turn = [[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]]
        clouds.append(np.random.default_rng(item).permutation(scan @ turn))
    length, side, limit = (8, 4, 200) if small else (70.4, 40, 16_000)
    return Task(Backbone(4, False), 4, *_voxels(clouds, (0, -side, -3), (length, side, 1), (0.05, 0.05, 0.1), limit))


def centerpoint(data: Path | None, small: bool = False) -> Task:
    """Four whole LiDAR sweeps."""
    clouds, (reach, limit) = [lidar_sweep(data, item) for item in range(4)], (8, 100) if small else (54, 120_000)
    cells = _voxels(clouds, (-reach, -reach, -5), (reach, reach, 3), (0.075, 0.075, 0.2), limit)
    return Task(Backbone(5, True), 5, *cells)


def spunet(data: Path | None, small: bool = False) -> Task:
    """A room."""
    rows = voxel_scene(data, "room")
    rows = rows[(rows[:, 1:3] < 48).all(1)] if small else rows
    return Task(SpUNet(6), 6, rows, (rows[:, 1:].max(0) + 96).tolist())


TASKS = {"second": second, "centerpoint": centerpoint, "spunet": spunet}
