"""Point clouds for the demo: read from a file, or generated. Each is a float64 [N, 3] array of x, y, z."""

from __future__ import annotations

import tokenize
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]

LAYOUTS = {4: "KITTI", 5: "nuScenes", 6: "ScanNet"}
MOST_COLUMNS = 32
POINT_KEYS = ("points", "pc", "xyz")
PASS_COLUMNS = f"pass --columns N ({', '.join(f'{count} for {name}' for count, name in LAYOUTS.items())})"


class ScanError(Exception):
    """A file that cannot be read with confidence. The message says what to do."""


def read_scan(path: Path, columns: int | None = None) -> Array:
    """The finite points of a .bin, .npy, .npz or .ply file. `columns` is the number of float32 values a .bin row."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise ScanError(f"{path} is not a file: check the path, or name no file to use a generated street")
    if suffix not in (".bin", ".npy", ".npz", ".ply"):
        raise ScanError(f"{path} is not a .bin, .npy, .npz or .ply file: save its [N, 3] points with numpy.save")
    if columns is not None and suffix != ".bin":
        raise ScanError(f"{path} records its own shape: leave out --columns, which is for .bin files")
    if path.stat().st_size == 0:
        raise ScanError(f"{path} is empty: download or export it again")
    try:
        table = (
            _read_bin(path, columns) if suffix == ".bin" else _read_ply(path) if suffix == ".ply" else _read_np(path)
        )
    except PermissionError:
        raise ScanError(f"{path} may not be read: check its permissions") from None
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        raise ScanError(f"{path} is damaged or no {suffix} file: download or export it again ({error})") from None

    points = _coordinates(table, path)
    finite = np.isfinite(points).all(1)
    if not finite.any():
        raise ScanError(f"{path} holds no point with finite coordinates: export it again")
    if not finite.all():
        warnings.warn(f"{path}: leaving out {(~finite).sum():,} points that are NaN or infinite", stacklevel=2)
    points = points[finite]
    if np.abs(points).max() > 1e12:
        raise ScanError(f"{path} has a coordinate of {np.abs(points).max():.0e}, so it is damaged: export it again")
    return points


def _is_table(array: Array) -> bool:
    if array.dtype.names:
        return {"x", "y", "z"} <= set(array.dtype.names)
    return array.dtype.kind in "fiu" and array.ndim == 2 and 3 <= array.shape[1] <= MOST_COLUMNS


def _coordinates(table: Array, path: Path) -> Array:
    if not _is_table(table):
        found = f"fields {', '.join(table.dtype.names)}" if table.dtype.names else f"{table.dtype} {list(table.shape)}"
        raise ScanError(f"{path} holds {found}: save one row of numbers a point, starting x, y, z, such as [N, 3]")
    if table.dtype.names:
        return np.stack([table[axis].ravel() for axis in "xyz"], 1).astype(np.float64)
    return table[:, :3].astype(np.float64)


def _read_np(path: Path) -> Array:
    with path.open("rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):  # or NumPy would advise unpickling it
            raise ValueError("it does not start as NumPy's files do")
        file.seek(0)
        contents = np.load(file)
        if isinstance(contents, np.ndarray):
            return contents
        keys = [key for key in contents if key in POINT_KEYS] or [key for key in contents if _is_table(contents[key])]
        if len(keys) != 1:
            raise ScanError(
                f"{path} holds {', '.join(contents) or 'no array'}, and which has the points is unclear: "
                "save them alone, as in numpy.savez(FILE, points=array) with an [N, 3] array"
            )
        return contents[keys[0]]


def _read_ply(path: Path) -> Array:
    try:
        import plyfile
    except ImportError:
        raise ScanError(f"reading {path} needs plyfile: pip install plyfile") from None
    try:
        contents = plyfile.PlyData.read(path)
    except plyfile.PlyParseError as error:
        raise ValueError(error) from None
    if "vertex" not in contents:
        raise ScanError(f"{path} has no vertex element: export it as a point cloud or a mesh")
    return contents["vertex"].data


def _read_bin(path: Path, columns: int | None) -> Array:
    if columns is not None and not 3 <= columns <= MOST_COLUMNS:
        raise ScanError(f"--columns is {columns}, expected 3 to {MOST_COLUMNS}")
    size = path.stat().st_size
    if size % 4:
        raise ScanError(f"{path} has {size:,} bytes, no whole number of float32 values: download or export it again")
    values = np.fromfile(path, "<f4")
    # Other types read as float32 have random exponents. Time stamps are large too, but stay below this bound.
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    if ((magnitudes > 1e19) | (magnitudes < 1e-25)).sum() > len(values) / 100:
        raise ScanError(f"{path} does not hold little-endian float32 values: save its [N, 3] points with numpy.save")

    period = column_period(values)
    if columns is None:
        if period not in LAYOUTS:
            evidence = f"its values repeat in a pattern of {period}" if period else "its values show no clear pattern"
            raise ScanError(f"the column count of {path} is in doubt, since {evidence}: {PASS_COLUMNS}")
        columns = period
    elif period and columns % period:
        warnings.warn(f"{path}: reading {columns} columns as asked, but it looks like {period}", stacklevel=3)
    if len(values) % columns:
        raise ScanError(
            f"{path} has {len(values):,} values, no whole number of {columns}-column rows: "
            f"if it was cut short, download it again; if it has other columns, {PASS_COLUMNS}"
        )
    return values.reshape(-1, columns)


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
    return next(count for count, share in shares.items() if share > best - 0.02) if best > 0.15 else None


def street_scene() -> Array:
    """A survey of a crossroads, in metres: the ground, houses, trees and cars, with a point about every 17 cm."""
    rng, spacing = np.random.default_rng(0), 0.17

    def patch(corner: ArrayLike, *sides: ArrayLike) -> Array:
        grid = np.meshgrid(*(np.linspace(0, 1, 2 + int(np.linalg.norm(side) / spacing)) for side in sides))
        return np.add(corner, np.reshape(grid, (2, -1)).T @ np.array(sides))

    def box(x: float, y: float, length: float, width: float, height: float, ridge: float = 0) -> Array:
        """Four walls, and a roof whose middle is `ridge` higher."""
        corner, (along, across, up) = np.array([x - length / 2, y - width / 2, 0]), np.diag([length, width, 1])
        walls = [(0, along), (0, across), (across, along), (along, across)]
        points = np.concatenate([patch(corner + start, side, (height + ridge) * up) for start, side in walls])
        roof = patch(corner, along, across)
        points_top, roof[:, 2] = (height + ridge * (1 - 2 * abs(each[:, 1] - y) / width) for each in (points, roof))
        return np.concatenate([points[points[:, 2] < points_top], roof])

    def tree(x: float, y: float, radius: float) -> Array:
        crown = rng.normal(size=(int(30 * (radius / spacing) ** 2), 3))
        crown *= radius / np.linalg.norm(crown, axis=1, keepdims=True)
        return np.concatenate([crown + np.array([x, y, 2 + radius]), box(x, y, 0.3, 0.3, 2.1)])

    parts = [patch((-30, -30, 0), (60, 0, 0), (0, 60, 0))]
    parts += [box(-22, 20, 10, 12, 13), box(-11.5, 19, 7, 9, 7, 3), box(14, 20, 11, 9, 6, 4), box(25, 21, 6, 8, 16)]
    parts += [box(-20, -20, 13, 8, 4, 3), box(22, -21, 8, 7, 3, 2.5)]
    for x, y in [(-25, 9), (-17, 9), (-9, 9), (10, 9), (18, 9), (26, 9), (-9, -11), (-9, -24), (11, -12), (12, -23)]:
        parts.append(tree(x, y, rng.uniform(1.5, 2.3)))
    for x, y in [(-24, 3), (-13, -3), (9, 3), (17, -3), (25, -3)]:
        parts += [
            box(x, y, 4.4, 1.8, 0.9),
            box(x, y, 2.2, 1.6, 1.5),
            box(y, x, 1.8, 4.4, 0.9),
            box(y, x, 1.6, 2.2, 1.5),
        ]
    return rng.normal(np.concatenate(parts), 0.01)
