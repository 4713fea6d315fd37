"""Scans stored as bare float32 values, whose files do not say how many of them make a point."""

from __future__ import annotations

import warnings
from pathlib import Path

import numpy as np
from scan_tables import MOST_COLUMNS, Array, ScanError

LAYOUTS = {3: "x, y, z alone", 4: "KITTI", 5: "nuScenes", 6: "ScanNet"}
PASS_COLUMNS = f"pass --columns N ({'; '.join(f'{count} for {name}' for count, name in LAYOUTS.items())})"


def read_bin(path: Path, columns: int | None = None) -> Array:
    if columns is not None and not 3 <= columns <= MOST_COLUMNS:
        raise ScanError(f"--columns is {columns}, expected 3 to {MOST_COLUMNS}")
    if np.fromfile(path, "S4", 1).tolist() in ([b"CCB1"], [b"CCB2"]):
        raise ScanError("it is in CloudCompare's own format: save it from there as .ply or .las")
    if (size := path.stat().st_size) % 4:
        raise ScanError(
            f"its {size:,} bytes are no whole number of float32 values: it is cut short, or of another type"
        )
    values = np.fromfile(path, "<f4")
    period = column_period(values)

    # Other types read as float32 have random exponents. So may a column of packed colours, after the coordinates.
    coordinates = values[np.arange(len(values)) % (columns or period or 1) < 3]
    magnitudes = np.abs(coordinates[np.isfinite(coordinates) & (coordinates != 0)])
    if ((magnitudes > 1e19) | (magnitudes < 1e-25)).sum() > len(coordinates) / 100:
        raise ScanError("it does not hold little-endian float32 values: save its [N, 3] points with numpy.save")

    if columns is None:
        if period is None or period < 3:
            raise ScanError(f"its column count is in doubt, since its values show no clear pattern: {PASS_COLUMNS}")
        if period not in LAYOUTS:
            raise ScanError(f"its layout is in doubt: pass --columns {period} if x, y, z start each {period} values")
        columns = period
    elif period and columns % period:
        warnings.warn(f"{path}: reading {columns} columns as asked, but it looks like {period}", stacklevel=3)
    if len(values) % columns:
        raise ScanError(
            f"its {len(values):,} values are no whole number of {columns}-column rows: "
            f"if it was cut short, download it again; if it has other columns, {PASS_COLUMNS}"
        )
    return values.reshape(-1, columns)[:, :3]


def column_period(values: Array) -> int | None:
    """After how many values a flat table's pattern repeats, or None if the evidence is weak.

    The size of the file cannot tell: most nuScenes and ScanNet files also divide into KITTI's rows. But each column
    has a range of its own, so a value's place in its row predicts its rank among all values. A wrong count mixes the
    columns and predicts less, and a multiple of the right one predicts no more.
    """
    if len(values) < 1000:
        return None
    sample = np.nan_to_num(values[:200_000])
    ranks = np.stack([np.searchsorted(np.sort(each), each) for each in (sample, np.abs(sample))]).astype(np.float64)
    total = ranks.var(1).sum()
    if total == 0:
        return None

    def explained(count: int) -> float:
        rows = ranks[:, : len(sample) // count * count].reshape(2, -1, count)
        return 1 - rows.var(1, ddof=1).mean(1).sum() / total

    shares = {count: explained(count) for count in range(2, MOST_COLUMNS + 1)}
    best = max(shares.values())
    if best < 0.01 + 100 / len(sample):  # chance alone explains a few parts in len(sample)
        return None
    return next(count for count, share in shares.items() if share > best - min(0.02, best / 10))
