"""A batch of octrees, with what is derived from them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ._checks import KEYS, checked_level, current_exsum, read_lengths
from ._grids import feature_grids_to_spc
from ._octrees import concatenate, create_dense_spc, generate_points, scan_octrees
from ._runtime.watchers import constant, outside_tools

_CPU = torch.device("cpu")
_generate_points = outside_tools(generate_points)


def _expect(condition: bool, message: str) -> None:
    """Kaolin's constructor asserts. This raises the same error, under ``python -O`` too."""
    if not condition:
        raise AssertionError(message)


def _expect_tensor(value: object, name: str, dtype: torch.dtype, rank: int, device: torch.device | None) -> None:
    if not isinstance(value, Tensor):
        raise AssertionError(f"{name} is a {type(value).__name__}, expected a torch.Tensor")
    _expect(value.dtype == dtype, f"{name} is {value.dtype}, expected {dtype}")
    _expect(value.dim() == rank, f"{name} has shape {list(value.shape)}, expected {rank} axes")
    _expect(device is None or value.device == device, f"{name} is on {value.device}, expected {device}")


class Spc:
    """A structured point cloud: a batch of octrees of one depth, with the tables that are derived from them.

    The tables are computed on first use, unless they are given, and are then kept.

    Args:
        octrees: uint8 ``[bytes]``, one octree after another.
        lengths: int32 ``[B]``, on the CPU: the number of bytes in each.
        max_level: their depth, L.
        pyramids: int32 ``[B, 2, L + 2]``, on the CPU, as from `scan_octrees`.
        exsum: int32 ``[bytes]``, as from `scan_octrees`.
        point_hierarchies: int16 ``[nodes, 3]``, as from `generate_points`.
        features: ``[N, ...]``, a row for each node of one level.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> tree = spc.Spc(torch.ByteTensor([129, 3, 128]), torch.IntTensor([3]))
        >>> tree.max_level, tree.num_points(2).tolist()
        (2, [3])
        >>> tree.point_hierarchies[3:].tolist()
        [[0, 0, 0], [0, 0, 1], [3, 3, 3]]
    """

    KEYS: ClassVar[set[str]] = set(KEYS)

    def __init__(
        self,
        octrees: Tensor,
        lengths: Tensor,
        max_level: int | None = None,
        pyramids: Tensor | None = None,
        exsum: Tensor | None = None,
        point_hierarchies: Tensor | None = None,
        features: Tensor | None = None,
    ) -> None:
        _expect_tensor(octrees, "octrees", torch.uint8, 1, None)
        _expect_tensor(lengths, "lengths", torch.int32, 1, _CPU)
        _expect(max_level is None or isinstance(max_level, int), f"max_level is {max_level!r}, expected an int")
        if pyramids is not None:
            _expect_tensor(pyramids, "pyramids", torch.int32, 3, _CPU)
            max_level = pyramids.shape[2] - 2 if max_level is None else max_level
            shape = [lengths.shape[0], 2, max_level + 2]
            _expect(list(pyramids.shape) == shape, f"pyramids has shape {list(pyramids.shape)}, expected {shape}")
        if exsum is not None:
            _expect_tensor(exsum, "exsum", torch.int32, 1, octrees.device)
            exsum = current_exsum(exsum, octrees.shape[0], read_lengths(lengths, octrees.shape[0]))
        if point_hierarchies is not None:
            _expect_tensor(point_hierarchies, "point_hierarchies", torch.int16, 2, octrees.device)
            shape = list(point_hierarchies.shape)
            _expect(shape[1] == 3, f"point_hierarchies has shape {shape}, expected [nodes, 3]")
        if features is not None:
            _expect(isinstance(features, Tensor), f"features is a {type(features).__name__}, expected a torch.Tensor")
            _expect(features.dim() > 0, "features has shape [], expected a row for each node of a level")
            _expect(features.device == octrees.device, f"features is on {features.device}, expected {octrees.device}")
        self.octrees = octrees
        self.lengths = lengths
        self.features = features
        self._max_level = max_level
        self._pyramids = pyramids
        self._exsum = exsum
        self._point_hierarchies = point_hierarchies

    @classmethod
    def make_dense(cls, level: int, device: torch.device | str | int = "cuda") -> Spc:
        """One octree on `device` that has every cell of `level`."""
        return cls(*create_dense_spc(level, device))

    @classmethod
    def from_features(cls, feature_grids: Tensor, masks: Tensor | None = None) -> Spc:
        """Builds octrees and their leaves' features from `feature_grids` ``[B, C, X, Y, Z]``.

        `masks` chooses the cells, as in `feature_grids_to_spc`.
        """
        octrees, lengths, features = feature_grids_to_spc(feature_grids, masks)
        return cls(octrees, lengths, features=features)

    @classmethod
    def from_list(cls, octrees_list: Sequence[Tensor]) -> Spc:
        """Joins `octrees_list`, whose items are uint8 ``[bytes]`` octrees of one depth, into a batch."""
        for item, octree in enumerate(octrees_list):
            _expect_tensor(octree, f"octrees_list[{item}]", torch.uint8, 1, octrees_list[0].device if item else None)
        return cls(*concatenate(list(octrees_list), _CPU))

    def _scan(self) -> tuple[int, Tensor, Tensor]:
        return self._fill_in(constant(self.octrees, "octrees"), constant(self.lengths, "lengths"))

    @outside_tools
    def _fill_in(self, octrees: Tensor, lengths: Tensor) -> tuple[int, Tensor, Tensor]:
        """Finds whichever of the depth, pyramids and sums are missing."""
        depth, pyramids, exsum = scan_octrees(octrees, lengths)
        if self._max_level not in (None, depth):
            if self._max_level < 1 or pyramids[:, 0, 1].any() or depth != 1:
                raise ValueError(f"max_level is {self._max_level}, but the octrees have depth {depth}")
            # Empty octrees are as deep as they are said to be.
            depth = checked_level(self._max_level, name="max_level")
            pyramids = pyramids[:, :, [0] + [1] * (depth + 1)]
        self._max_level = depth
        self._pyramids = pyramids if self._pyramids is None else self._pyramids
        self._exsum = exsum if self._exsum is None else self._exsum
        return depth, self._pyramids, self._exsum

    @property
    def max_level(self) -> int:
        """L, the depth."""
        return self._scan()[0] if self._max_level is None else self._max_level

    @property
    def pyramids(self) -> Tensor:
        """int32 ``[B, 2, L + 2]``, on the CPU: each level's number of nodes, over its first point index."""
        return self._scan()[1] if self._pyramids is None else self._pyramids

    @property
    def exsum(self) -> Tensor:
        """int32 ``[bytes]``: each octree's inclusive running count of set bits."""
        return self._scan()[2] if self._exsum is None else self._exsum

    @property
    def point_hierarchies(self) -> Tensor:
        """int16 ``[nodes, 3]``: each node's cell on its own level's grid."""
        if self._point_hierarchies is None:
            given = [constant(getattr(self, name), name) for name in ("octrees", "pyramids", "exsum")]
            self._point_hierarchies = _generate_points(*given)
        return self._point_hierarchies

    @property
    def batch_size(self) -> int:
        """B, the number of octrees."""
        return self.lengths.shape[0]

    def num_points(self, lod: int) -> Tensor:
        """The number of nodes that each octree has on level `lod`: int32 ``[B]``."""
        return self.pyramids[:, 0, checked_level(lod, self.max_level, "lod")].clone()

    def to_dict(self, keys: Iterable[str] | None = None) -> dict[str, Any]:
        """The attributes named in `keys`, by default `KEYS`, for calls such as ``conv(**spc.to_dict(), ...)``."""
        return {key: getattr(self, key) for key in (sorted(KEYS) if keys is None else keys)}

    def to(
        self,
        device: torch.device | str | int,
        non_blocking: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> Spc:
        """`self` if it is on `device`, else a copy there. `lengths` and `pyramids` stay on the CPU."""

        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device=device, non_blocking=non_blocking, memory_format=memory_format)

        octrees = move(self.octrees)
        if octrees.device == self.octrees.device:
            return self
        others = [
            None if each is None else move(each) for each in (self._exsum, self._point_hierarchies, self.features)
        ]
        return type(self)(octrees, self.lengths, self._max_level, self._pyramids, *others)

    def cuda(
        self,
        device: torch.device | str | int = "cuda",
        non_blocking: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> Spc:
        """`to` a GPU."""
        return self.to(device, non_blocking, memory_format)

    def cpu(self, memory_format: torch.memory_format = torch.preserve_format, *, non_blocking: bool = False) -> Spc:
        """`to` the CPU."""
        return self.to(_CPU, non_blocking, memory_format)
