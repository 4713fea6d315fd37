"""Making octrees, and decoding their bytes."""

from __future__ import annotations

import torch
from torch import Tensor

from ._checks import (
    all_starts,
    as_cells,
    checked_level,
    current_exsum,
    read_lengths,
    read_pyramids,
    require_cells,
    require_octree,
    stored_lengths,
    warn_of_legacy_exsum,
)
from ._points import uint8_bits_sum
from ._runtime.checks import require_device, require_integer
from ._runtime.native import native
from ._runtime.ops import op, unknown_size

_MAX_DENSE_LEVEL = 10  # the next has more nodes than int32 can number


@op("points_to_octree(Tensor points, int level, bool sorted) -> Tensor", native.points_to_octree)
def _points_to_octree(points: Tensor, *_: object) -> Tensor:
    return points.new_empty(unknown_size(), dtype=torch.uint8)


@op("scan_octrees(Tensor octrees, SymInt[] lengths) -> (Tensor, Tensor)", native.scan_octrees)
def _scan_octrees(octrees: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
    shape = len(lengths), 2, unknown_size(2)
    return octrees.new_empty(shape, dtype=torch.int32, device="cpu"), torch.empty_like(octrees, dtype=torch.int32)


@op("generate_points(Tensor octrees, Tensor exsum, SymInt[] starts, int depth) -> Tensor", native.generate_points)
def _generate_points(octrees: Tensor, exsum: Tensor, starts: list[int], depth: int) -> Tensor:
    return octrees.new_empty((sum(starts[depth + 1 :: depth + 2]), 3), dtype=torch.int16)


def unbatched_points_to_octree(points: Tensor, level: int, sorted: bool = False) -> Tensor:
    """The octree whose leaves are the cells ``[n, 3]`` of `level`, which may come in any order and repeat.

    `sorted` promises distinct cells in Morton order, and saves the sort. No cells give the lone byte 0.
    """
    require_cells(points, "points")
    return _points_to_octree(as_cells(points), checked_level(level), bool(sorted))


def scan_octrees(octrees: Tensor, lengths: Tensor, legacy_exsum: bool = False) -> tuple[int, Tensor, Tensor]:
    """A batch's depth, its pyramids ``[B, 2, depth + 2]`` on the CPU, and its running counts of set bits.

    `legacy_exsum` puts a 0 before each octree's counts, which is deprecated.
    """
    require_octree(octrees, "octrees")
    sizes = read_lengths(lengths, octrees.shape[0])
    pyramids, exsum = _scan_octrees(octrees.contiguous(), sizes)
    if legacy_exsum:
        warn_of_legacy_exsum(stacklevel=2)
        if sizes:
            exsum = torch.cat([torch.nn.functional.pad(item, (1, 0)) for item in exsum.split(sizes)])
    return pyramids.shape[2] - 2, pyramids, exsum


def generate_points(octrees: Tensor, pyramids: Tensor, exsum: Tensor) -> Tensor:
    """Every node's cell on its own level's grid, int16 ``[nodes, 3]``, in order of point index, item after item."""
    require_octree(octrees, "octrees")
    items = read_pyramids(pyramids)
    exsum = current_exsum(exsum, octrees.shape[0], stored_lengths(items, octrees.shape[0]))
    return _generate_points(octrees.contiguous(), exsum, all_starts(items), pyramids.shape[2] - 2)


def concatenate(octrees: list[Tensor], device: torch.device | str | int) -> tuple[Tensor, Tensor]:
    """A batch's bytes and lengths."""
    lengths = torch.tensor([octree.shape[0] for octree in octrees], dtype=torch.int32, device="cpu")
    return torch.cat(octrees) if octrees else torch.empty(0, dtype=torch.uint8, device=device), lengths


def create_dense_spc(level: int, device: torch.device | str | int) -> tuple[Tensor, Tensor]:
    """The uint8 ``[bytes]`` and int32 lengths ``[1]`` of one octree that has every cell of `level`."""
    require_device(device)
    size = (8 ** checked_level(level, _MAX_DENSE_LEVEL) - 1) // 7
    octree = torch.full((size,), 255, dtype=torch.uint8, device=device)
    return octree, torch.tensor([size], dtype=torch.int32, device="cpu")


def random_spc_octrees(
    batch_size: int, max_level: int, device: torch.device | str | int = "cpu"
) -> tuple[Tensor, Tensor]:
    """The ``[bytes]`` and ``[batch_size]`` lengths of random octrees, in which every inner node has a child."""
    require_integer(batch_size, "batch_size")
    require_device(device)
    if batch_size < 0:
        raise ValueError(f"batch_size is {batch_size}, expected at least 0")
    depth = checked_level(max_level, name="max_level")

    def draw() -> Tensor:
        levels: list[Tensor] = []
        for _ in range(depth):
            nodes = int(uint8_bits_sum(levels[-1]).sum()) if levels else 1
            levels.append(torch.randint(1, 256, (nodes,), dtype=torch.uint8, device=device))
        return concatenate(levels, device)[0]

    return concatenate([draw() for _ in range(batch_size)], device)
