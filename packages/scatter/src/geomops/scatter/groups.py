"""A grouping of rows that is made once and used many times."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _ops
from ._call import size_of
from ._rows import INTEGERS
from ._runtime.checks import FLOATING, require_device, require_dtype, require_same_device
from ._runtime.storage import rebuild, require_format
from ._runtime.watchers import outside_inference_mode

_FORMAT_VERSION = 1


def reduce_rows(feats: Tensor, layout: Tensor, how: str) -> Tensor:
    if how in ("max", "min"):
        return _ops.extremum_values(feats, layout, None, how == "max", False)
    return _ops.group_sum(feats, layout, None, None, how == "mean")


def group_of_rows(layout: Tensor, rows: int, size: int) -> Tensor:
    group, row = layout.narrow(0, 0, 2 * rows).view(rows, 2).unbind(1)
    return group.new_empty(rows).scatter_(0, row.long(), group.masked_fill(group == size, -1))


def sizes_of_groups(layout: Tensor, rows: int, size: int) -> Tensor:
    return layout.narrow(0, 2 * rows + 1, size) - layout.narrow(0, 2 * rows, size)


class Groups:
    """N rows sorted into M groups, for pooling and un-pooling with no further sort or wait for the device.

    Args:
        keys: int32 or int64. Either ``[N, D]`` coordinates: each distinct row is a group, in lexicographic order,
            and a row with a negative entry is dropped. Or an ``[N]`` index: group g holds the rows whose index is
            g, and may be empty.
        dim_size: M, for an index. With it, building the groups does not wait for the device either.

    Later changes to `keys` do not affect the groups.

    Example:
        >>> import torch
        >>> from geomops.scatter import Groups
        >>> groups = Groups(torch.tensor([[3, 1], [0, 2], [3, 1]]))
        >>> groups.keys.tolist(), groups.counts.tolist()
        ([[0, 2], [3, 1]], [1, 2])
        >>> groups.gather(groups.reduce(torch.tensor([1.0, 5, 3]), "mean"))
        tensor([2., 5., 2.])
    """

    @outside_inference_mode
    def __init__(self, keys: Tensor, dim_size: int | None = None) -> None:
        require_dtype(keys, "keys", INTEGERS)
        if keys.dim() not in (1, 2) or keys.shape[1:] == (0,):
            raise ValueError(f"keys has shape {list(keys.shape)}, expected [N, D] coordinates or an [N] index")
        self._rows, self._dtype = keys.shape[0], keys.dtype
        self._coordinates: Tensor | None = None
        self._layout: Tensor
        if keys.dim() == 1:
            self._size = size_of(keys, dim_size)
            self._layout = _ops.group_index(keys, self._size)
        elif dim_size is None:
            coordinates, self._layout = _ops.group_rows(keys)
            self._coordinates, self._size = coordinates, coordinates.shape[0]
        else:
            raise ValueError("dim_size is for an [N] index; coordinates have as many groups as distinct rows")

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"Groups({self._rows} rows in {self._size} groups, device={self.device})"

    @property
    def device(self) -> torch.device:
        """The device of the rows that were grouped."""
        return self._layout.device

    @property
    def keys(self) -> Tensor:
        """The ``[M, D]`` distinct coordinates, or ``arange(M)`` for an index."""
        if self._coordinates is None:
            return torch.arange(self._size, dtype=self._dtype, device=self.device)
        return self._coordinates.clone()

    @property
    def counts(self) -> Tensor:
        """The int32 ``[M]`` number of rows in each group."""
        return sizes_of_groups(self._layout, self._rows, self._size)

    @property
    def inverse(self) -> Tensor:
        """The int32 ``[N]`` group of each row, -1 where it was dropped."""
        return group_of_rows(self._layout, self._rows, self._size)

    def reduce(self, feats: Tensor, how: str = "sum") -> Tensor:
        """Pools the rows of each group.

        Args:
            feats: ``[N, ...]``, floating.
            how: "sum", "mean", "max" or "min". Max and min skip NaN, as `dynamic_scatter` does, and send their
                gradient to the first row that wins.

        Returns:
            ``[M, ...]``. An empty group gives 0.
        """
        if how not in ("sum", "mean", "max", "min"):
            raise ValueError(f"how is {how!r}, expected 'sum', 'mean', 'max' or 'min'")
        result = reduce_rows(self._as_matrix(feats, "feats", self._rows), self._layout, how)
        return result if feats.dim() <= 2 else result.unflatten(1, feats.shape[1:])

    def gather(self, voxel_feats: Tensor) -> Tensor:
        """Gives each row its group's features.

        Args:
            voxel_feats: ``[M, ...]``, floating.

        Returns:
            ``[N, ...]``. A dropped row gets 0.
        """
        result = _ops.gather(self._as_matrix(voxel_feats, "voxel_feats", self._size), self._layout, self._rows, False)
        return result if voxel_feats.dim() <= 2 else result.unflatten(1, voxel_feats.shape[1:])

    @outside_inference_mode
    def to(self, device: torch.device | str | int) -> Groups:
        """The same groups on `device`."""
        require_device(device)
        layout = self._layout.to(device)
        if layout is self._layout:
            return self
        moved = object.__new__(type(self))
        vars(moved).update(vars(self))
        moved._layout = layout
        moved._coordinates = None if self._coordinates is None else self._coordinates.to(device)
        return moved

    def _as_matrix(self, feats: Tensor, name: str, rows: int) -> Tensor:
        require_dtype(feats, name, FLOATING)
        require_same_device(feats, name, self._layout, "the groups")
        if feats.dim() == 0 or feats.shape[0] != rows:
            raise ValueError(f"{name} has shape {list(feats.shape)}, expected {rows} rows")
        return feats if feats.dim() <= 2 else feats.flatten(1)

    def __getstate__(self) -> dict[str, Any]:
        """Arguments that build the same groups, so that the layout itself is free to change."""
        if self._coordinates is None:
            return {"version": _FORMAT_VERSION, "keys": self.inverse.to(self._dtype), "dim_size": self._size}
        dropped = self._coordinates.new_full((1, self._coordinates.shape[1]), -1)
        keys = torch.cat([self._coordinates, dropped])[self.inverse]
        return {"version": _FORMAT_VERSION, "keys": keys, "dim_size": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(self, state.get("version"), _FORMAT_VERSION)
        rebuild(self, Groups.__init__, state["keys"], state["dim_size"])
