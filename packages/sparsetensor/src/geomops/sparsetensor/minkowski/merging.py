"""How rows that fall on one coordinate become one row."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._core.groups import Groups, as_floating
from .enums import SparseTensorQuantizationMode as Mode
from .errors import AssertedValueError


def merging_mode(mode: Any) -> Mode:
    mode = mode if isinstance(mode, Mode) else Mode(mode)
    if mode is Mode.SPLAT_LINEAR_INTERPOLATION:
        raise AssertedValueError("SPLAT_LINEAR_INTERPOLATION does not merge rows: use TensorField.splat()")
    return mode


def copy_distinct(features: Tensor, mode: Mode) -> Tensor:
    """What `merge` gives when nothing repeats."""
    return (as_floating(features) if mode is Mode.UNWEIGHTED_AVERAGE else features).clone()


def merge(features: Tensor, mode: Mode, groups: Groups, first_rows: Tensor | None = None) -> Tensor:
    """A row for each group. Give `first_rows` if they are known."""
    if mode is Mode.UNWEIGHTED_AVERAGE:
        return groups.mean(features)
    if mode is Mode.UNWEIGHTED_SUM:
        return groups.sum(features)
    if mode is Mode.MAX_POOL:
        return groups.max(features)
    if mode is Mode.NO_QUANTIZATION and (repeats := groups.count_repeats()):
        raise AssertedValueError(f"{repeats} rows repeat an earlier row's coordinates, which NO_QUANTIZATION forbids")
    return groups.first(features) if first_rows is None else features.index_select(0, first_rows)
