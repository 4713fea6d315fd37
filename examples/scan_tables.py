"""Which columns of a table are x, y and z. Every format of scan follows these rules."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MOST_COLUMNS = 32
NAME_THEM = "name every column, with one each x, y and z, or save those three alone"
UNIT = re.compile(r"\(.*?\)|\[.*?\]")
AXIS_NAMES = [
    re.compile(rf"((p|pos|position|point|coord)[._ ]?)?{axis}([._ ]?(1|m|mm|cm|ft|coord|coordinate))?|{others}")
    for axis, others in [
        ("x", "easting|east|points[:_]0"),
        ("y", "northing|north|points[:_]1"),
        ("z", "elevation|elev|height|altitude|points[:_]2"),
    ]
]


class ScanError(Exception):
    """A file that cannot be read with confidence. The message says why, and what to do."""


def named_axes(names: Sequence[str]) -> list[int] | None:
    """The places of x, y and z among `names`, or None unless each is there once. A plain `z` outranks `height`."""
    plain = [UNIT.sub("", name).strip().lower() for name in names]
    places = [
        [i for i, name in enumerate(plain) if name == axis or (axis not in plain and pattern.fullmatch(name))]
        for axis, pattern in zip("xyz", AXIS_NAMES, strict=True)
    ]
    return [each[0] for each in places] if all(len(each) == 1 for each in places) else None


def stacked(axes: Sequence[Array]) -> Array:
    """[N, 3] points from their x, y and z."""
    if any(axis.dtype.kind not in "fiu" or axis.shape != axes[0].shape for axis in axes):
        found = ", ".join(f"{axis.dtype} {list(axis.shape)}" for axis in axes)
        raise ScanError(f"its x, y and z are {found}: save one number a point in each")
    return np.stack([axis.ravel() for axis in axes], 1)


def points_of(table: Array) -> Array:
    """The [N, 3] coordinates in a table: the fields that are named so, or else the first three columns."""
    if names := table.dtype.names:
        if not (places := named_axes(names)):
            raise ScanError(f"it holds fields {', '.join(names)}: name one each x, y and z")
        return stacked([table[names[place]] for place in places])

    found = f"it holds {table.dtype} {list(table.shape)}"
    if table.ndim == 3 and len(table) == 1:  # a batch of one
        table = table[0]
    if table.dtype.kind not in "fiu" or table.ndim != 2 or not 3 <= table.shape[1] <= MOST_COLUMNS:
        raise ScanError(f"{found}: save one row of numbers a point, starting x, y, z, such as [N, 3]")
    if table.shape[1] > 3 and len(table) in (3, 4):
        raise ScanError(f"{found}, which may be a pose or one point a column: save the points alone, as [N, 3]")
    if table.shape[1] > 3 and len(table) > 4:
        whole = ~(table[:, :3] != table[:, :3].round()).any(0, where=np.isfinite(table[:, :3]))
        if whole.tolist() == [True, False, False] or (np.diff(table[:, 0]) == 1).mean() > 0.9:
            raise ScanError(f"its first column seems to number the points or their batches: {NAME_THEM}")
    return table[:, :3]
