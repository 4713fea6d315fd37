"""Takes a LiDAR scan through a voxelizer and SECOND's sparse backbone, and draws the bird's-eye map that comes out.

    python examples/birds_eye.py                    # a generated street
    python examples/birds_eye.py 000008.bin         # your scan, in metres with z up

The map is what a detector's 2-D head would read. The weights are random, so its colours, the first three principal
components of each cell's features, show only which places look alike. With geomops-spconv installed, the import could
also be `import spconv.pytorch as spconv`. Needs geomops-sparsetensor and matplotlib, and your scan's reader.
"""

from __future__ import annotations

import argparse
import os
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scans import Array, add_scan_options, chosen_scan
from street import street_scene
from torch import Tensor, nn

import geomops.sparsetensor.spconv as spconv

VOXEL = (0.1, 0.1, 0.2)  # metres
RANGE = (-51.2, -51.2, -2.0, 51.2, 51.2, 6.0)
STRIDE = 8  # voxels to a cell of the map


def block(convolution: spconv.SparseConvolution) -> nn.Module:
    return spconv.SparseSequential(convolution, nn.BatchNorm1d(convolution.out_channels, eps=1e-3), nn.ReLU())


def backbone() -> nn.Module:
    """Three strided levels, and a last convolution that only shrinks the height."""
    layers = [block(spconv.SubMConv3d(3, 16, 3, bias=False, indice_key="subm0"))]
    for level, (narrow, wide) in enumerate(pairwise((16, 32, 64, 64)), 1):
        layers.append(block(spconv.SparseConv3d(narrow, wide, 3, stride=2, padding=1, bias=False)))
        layers += [block(spconv.SubMConv3d(wide, wide, 3, bias=False, indice_key=f"subm{level}")) for _ in range(2)]
    layers.append(block(spconv.SparseConv3d(64, 128, (3, 1, 1), stride=(2, 1, 1), bias=False)))
    return spconv.SparseSequential(*layers)


def voxelize(points: Tensor) -> spconv.SparseConvTensor:
    """One sample, whose features are the mean of each voxel's points."""
    voxelizer = spconv.utils.PointToVoxel(VOXEL, RANGE, 3, 150_000, 5, points.device)
    voxels, cells, counts = voxelizer(points)
    means = voxels.sum(1) / counts[:, None] / points.new_tensor(RANGE[3:])
    return spconv.SparseConvTensor(means, nn.functional.pad(cells, (1, 0)), voxelizer.grid_size, batch_size=1)


def colours_of(features: Tensor) -> Array:
    """From a ``[C, H, W]`` map to an ``[H, W, 3]`` picture, which is white where the map is empty."""
    cells = features.movedim(0, -1).cpu()
    occupied, picture = cells.any(-1), torch.ones(*cells.shape[:2], 3)
    rows = cells[occupied] - cells[occupied].mean(0)
    components = rows @ torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -3:]
    picture[occupied] = components.argsort(0).argsort(0) / len(rows)
    return picture.numpy()


def draw(path: Path, points: Array, picture: Array) -> None:
    figure, (left, bottom, low, right, top, high) = Figure(figsize=(12, 6.5), layout="constrained"), RANGE
    scan, birds_eye = figure.subplots(1, 2, sharex=True, sharey=True)
    x, y, z = points[np.argsort(points[:, 2])].T
    scan.scatter(x, y, s=0.5, c=z, vmin=low, vmax=high, linewidths=0)
    scan.set(title="The scan, by height", xlabel="x (m)", ylabel="y (m)", aspect="equal")
    birds_eye.imshow(picture, origin="lower", extent=(left, right, bottom, top), interpolation="nearest")
    birds_eye.set(title="The backbone's bird's-eye map", xlabel="x (m)", xlim=(left, right), ylim=(bottom, top))
    figure.savefig(path, format="png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_scan_options(parser, "a scan")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("birds_eye.png"))
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU: pass --device cpu")
    if options.output.is_dir() or not os.access(options.output.parent, os.W_OK):
        parser.error(f"{options.output} cannot be written: name a file in a folder that exists")
    scan = chosen_scan(options)
    points = street_scene() if scan is None else scan

    voxels = voxelize(torch.from_numpy(points).float().to(options.device))
    if len(voxels.features) < 100:
        sys.exit(
            f"error: the scan fills {len(voxels.features)} voxels between {RANGE[:3]} and {RANGE[3:]}, expected at "
            "least 100: save its points in metres, with the sensor at the origin"
        )
    torch.manual_seed(0)
    # Random weights come with no running statistics, so the norms stay in training mode and use the scan's own.
    with torch.no_grad():
        encoded = backbone().to(options.device)(voxels)
        features = encoded.dense().flatten(1, 2)[0]  # height joins the channels
    draw(options.output, points, colours_of(features))

    print(f"Scan      {len(points):,} points, on {options.device}")
    print(f"Voxels    {len(voxels.features):,} in a grid of {voxels.spatial_shape}")
    print(f"Encoded   {len(encoded.features):,} in a grid of {encoded.spatial_shape}")
    print(f"Map       {list(features.shape)}, with cells of {VOXEL[0] * STRIDE:g} m")
    print(f"Picture   {options.output.resolve()}")


if __name__ == "__main__":
    main()
