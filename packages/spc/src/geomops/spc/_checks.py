"""Checks of the arguments that describe octrees. None of them waits for a device."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ._runtime.checks import plain_integer, require_count, require_dtype, require_tensor
from ._runtime.watchers import host_values

MAX_LEVEL = 15
INTEGERS = (torch.int16, torch.int32, torch.int64, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
POSITIONS = (torch.float32, torch.float64)
KEYS = frozenset({"octrees", "lengths", "max_level", "pyramids", "exsum", "point_hierarchies"})


class Pyramid(NamedTuple):
    """One octree's pyramid, on the host."""

    sizes: list[int]
    """The nodes of each level."""
    starts: list[int]
    """Each level's first point index, then the total."""

    @property
    def depth(self) -> int:
        return len(self.sizes) - 1

    @property
    def num_nodes(self) -> int:
        return self.starts[-1]

    @property
    def num_bytes(self) -> int:
        return self.starts[-2]


def require_known_keywords(function: str, kwargs: Mapping[str, object]) -> None:
    for name in kwargs:
        if name not in KEYS:
            raise TypeError(f"{function}() got an unexpected keyword argument '{name}'")


def checked_level(level: int, depth: int = MAX_LEVEL, name: str = "level") -> int:
    level = plain_integer(level, name)
    if not 0 <= level <= depth:
        raise ValueError(f"{name} is {level}, expected 0 to {depth}")
    return level


def require_octree(octree: Tensor, name: str = "octree") -> None:
    require_dtype(octree, name, (torch.uint8,))
    if octree.dim() != 1:
        raise ValueError(f"{name} has shape {list(octree.shape)}, expected [bytes]")
    require_count(octree.shape[0], "bytes of octrees")


def require_cells(cells: Tensor, name: str) -> None:
    require_dtype(cells, name, INTEGERS)
    if cells.dim() != 2 or cells.shape[1] != 3:
        raise ValueError(f"{name} has shape {list(cells.shape)}, expected [n, 3]")
    require_count(cells.shape[0], f"rows of {name}")


def as_cells(cells: Tensor) -> Tensor:
    """Integers in one of the three dtypes that the kernels read."""
    if cells.dtype in INTEGERS[:3]:
        return cells
    return cells.to(torch.int16 if cells.element_size() == 1 else torch.int64)


def require_triples(tensor: Tensor, name: str, allowed: tuple[torch.dtype, ...]) -> None:
    require_dtype(tensor, name, allowed)
    if tensor.dim() == 0 or tensor.shape[-1] != 3:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected [..., 3]")


def require_hierarchy(point_hierarchy: Tensor, num_nodes: int, name: str = "point_hierarchy") -> None:
    require_cells(point_hierarchy, name)
    if point_hierarchy.shape[0] != num_nodes:
        raise ValueError(f"{name} has {point_hierarchy.shape[0]} rows, but its pyramid counts {num_nodes}")


def _require_host_integers(tensor: Tensor, name: str) -> None:
    require_dtype(tensor, name, INTEGERS)
    if not tensor.is_cpu:
        raise RuntimeError(f"{name} is on {tensor.device}, expected the CPU")
    require_count(tensor.numel(), f"entries of {name}")


def read_lengths(lengths: Tensor, num_bytes: int) -> list[int]:
    _require_host_integers(lengths, "lengths")
    if lengths.dim() != 1:
        raise ValueError(f"lengths has shape {list(lengths.shape)}, expected [batch]")
    values: list[int] = host_values(lengths, "lengths")
    if sum(values) != num_bytes or min(values, default=0) < 0:
        raise ValueError(f"lengths is {values}, expected counts that add up to the {num_bytes} bytes of octrees")
    return values


def _checked_pyramid(sizes: list[int], starts: list[int], name: str, dual: bool) -> Pyramid:
    total, most = 0, 8 if dual else 1
    sound = sizes[-1] == 0 and (dual or sizes[0] == 1)
    for size, start in zip(sizes, starts, strict=True):
        sound = sound and start == total and 0 <= size <= most
        total, most = total + size, 8 * size
    if not sound:
        raise ValueError(f"{name} is {[sizes, starts]}, expected an octree's level sizes over their running totals")
    return Pyramid(sizes[:-1], starts)


def read_pyramid(pyramid: Tensor, name: str = "pyramid", *, dual: bool = False) -> Pyramid:
    _require_host_integers(pyramid, name)
    if pyramid.dim() != 2 or pyramid.shape[0] != 2 or not 2 <= pyramid.shape[1] <= MAX_LEVEL + 2:
        raise ValueError(f"{name} has shape {list(pyramid.shape)}, expected [2, L + 2] with L from 0 to {MAX_LEVEL}")
    sizes, starts = host_values(pyramid, name)
    return _checked_pyramid(sizes, starts, name, dual)


def read_pyramids(pyramids: Tensor) -> list[Pyramid]:
    _require_host_integers(pyramids, "pyramids")
    if pyramids.dim() != 3 or pyramids.shape[1] != 2 or not 2 <= pyramids.shape[2] <= MAX_LEVEL + 2:
        raise ValueError(
            f"pyramids has shape {list(pyramids.shape)}, expected [batch, 2, L + 2] with L from 0 to {MAX_LEVEL}"
        )
    items = enumerate(host_values(pyramids, "pyramids"))
    return [_checked_pyramid(sizes, starts, f"pyramids[{item}]", False) for item, (sizes, starts) in items]


def all_starts(pyramids: list[Pyramid]) -> list[int]:
    """A batch's pyramids as the ops take them."""
    return [start for pyramid in pyramids for start in pyramid.starts]


def stored_lengths(pyramids: list[Pyramid], num_bytes: int) -> list[int]:
    """The bytes of each item, which must come to `num_bytes`. An empty item is one byte, whatever the depth."""
    lengths = [pyramid.num_bytes for pyramid in pyramids]
    if sum(lengths) != num_bytes:
        raise ValueError(f"the octree has {num_bytes} bytes, but its pyramid counts {sum(lengths)}")
    return lengths


def warn_of_legacy_exsum(stacklevel: int) -> None:
    message = "exsum with a 0 before each octree's sums is deprecated; scan_octrees returns the current layout"
    warnings.warn(message, DeprecationWarning, stacklevel=stacklevel + 1)


def current_exsum(exsum: Tensor, num_bytes: int, lengths: list[int] | None = None, stacklevel: int = 2) -> Tensor:
    """`exsum` in the current layout, contiguous. `lengths` are a batch's; without them there is one octree.

    `stacklevel` is the frame that the warning should name, counted from the caller.
    """
    require_tensor(exsum, "exsum")
    if exsum.dtype != torch.int32 or exsum.dim() != 1:
        raise ValueError(f"exsum is {exsum.dtype} of shape {list(exsum.shape)}, expected torch.int32 of shape [bytes]")
    if exsum.shape[0] == num_bytes:
        return exsum.contiguous()
    lengths = [num_bytes] if lengths is None else lengths
    if exsum.shape[0] != num_bytes + len(lengths):
        raise ValueError(
            f"exsum has {exsum.shape[0]} entries, expected {num_bytes}, one for each byte "
            f"(or {num_bytes + len(lengths)} in the old layout)"
        )
    warn_of_legacy_exsum(stacklevel + 1)
    return torch.cat([item[1:] for item in exsum.split([length + 1 for length in lengths])])


def require_rows(features: Tensor, name: str, num_nodes: int, level: int) -> None:
    require_tensor(features, name)
    if features.dim() != 2 or features.shape[0] != num_nodes:
        raise ValueError(
            f"{name} has shape {list(features.shape)}, expected [{num_nodes}, C]: a row for each node of level {level}"
        )
