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
    """Builds one octree from the cells of its leaves.

    Args:
        points: integer ``[n, 3]``, cells from 0 to ``2**level - 1``. They may come in any order, and repeat.
        level: the octree's depth.
        sorted: a promise that the cells are distinct and in Morton order, which saves the sort.

    Returns:
        uint8 ``[bytes]``. With no cells, that is the lone byte 0.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> spc.unbatched_points_to_octree(torch.tensor([[0, 0, 0], [0, 0, 1], [3, 3, 3]]), level=2).tolist()
        [129, 3, 128]
    """
    require_cells(points, "points")
    return _points_to_octree(as_cells(points), checked_level(level), bool(sorted))


def scan_octrees(octrees: Tensor, lengths: Tensor, legacy_exsum: bool = False) -> tuple[int, Tensor, Tensor]:
    """Reads the bytes of a batch, to find its depth and the tables that the other functions need.

    Args:
        octrees: uint8 ``[bytes]``, one octree after another.
        lengths: int32 ``[B]``, on the CPU: the number of bytes in each.
        legacy_exsum: whether to put a 0 before each octree's counts, as Kaolin 0.18.0 did. It is deprecated.

    Returns:
        The depth L, the pyramids and ``exsum``. The pyramids are int32 ``[B, 2, L + 2]`` on the CPU, and hold each
        level's number of nodes above its first point index. ``exsum`` is int32 ``[bytes]``, each octree's running count
        of set bits.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> depth, pyramids, exsum = spc.scan_octrees(torch.ByteTensor([129, 3, 128]), torch.IntTensor([3]))
        >>> depth, pyramids.tolist(), exsum.tolist()
        (2, [[[1, 2, 3, 0], [0, 1, 3, 6]]], [2, 4, 5])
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
    """Decodes the point hierarchies of a batch: the cell of every node, on its own level's grid.

    Args:
        octrees: uint8 ``[bytes]``.
        pyramids: int32 ``[B, 2, L + 2]``, from `scan_octrees`.
        exsum: int32 ``[bytes]``, from the same call.

    Returns:
        int16 ``[nodes, 3]``, in order of point index, one octree after another.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> octrees = torch.ByteTensor([129])
        >>> depth, pyramids, exsum = spc.scan_octrees(octrees, torch.IntTensor([1]))
        >>> spc.generate_points(octrees, pyramids, exsum).tolist()
        [[0, 0, 0], [0, 0, 0], [1, 1, 1]]
    """
    require_octree(octrees, "octrees")
    items = read_pyramids(pyramids)
    exsum = current_exsum(exsum, octrees.shape[0], stored_lengths(items, octrees.shape[0]))
    return _generate_points(octrees.contiguous(), exsum, all_starts(items), pyramids.shape[2] - 2)


def concatenate(octrees: list[Tensor], device: torch.device | str | int) -> tuple[Tensor, Tensor]:
    """A batch's bytes and lengths."""
    lengths = torch.tensor([octree.shape[0] for octree in octrees], dtype=torch.int32, device="cpu")
    return torch.cat(octrees) if octrees else torch.empty(0, dtype=torch.uint8, device=device), lengths


def create_dense_spc(level: int, device: torch.device | str | int) -> tuple[Tensor, Tensor]:
    """Builds one octree that has every cell.

    Args:
        level: its depth, at most 10.
        device: where to put its bytes.

    Returns:
        The octree, uint8 ``[bytes]``, and its length, int32 ``[1]`` on the CPU.
    """
    require_device(device)
    size = (8 ** checked_level(level, _MAX_DENSE_LEVEL) - 1) // 7
    octree = torch.full((size,), 255, dtype=torch.uint8, device=device)
    return octree, torch.tensor([size], dtype=torch.int32, device="cpu")


def random_spc_octrees(
    batch_size: int, max_level: int, device: torch.device | str | int = "cpu"
) -> tuple[Tensor, Tensor]:
    """Draws random octrees, in which every node above the leaves has a child.

    Args:
        batch_size: the number of octrees.
        max_level: their depth.
        device: where to put their bytes.

    Returns:
        The octrees, uint8 ``[bytes]``, and their lengths, int32 ``[batch_size]`` on the CPU.
    """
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
