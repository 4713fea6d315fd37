"""Reads the points of a scan, as a float64 [N, 3] array of x, y, z, which keeps the digits of map coordinates.

A library reads each format, and is imported only when that format is read.
"""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from io import BufferedReader, BytesIO
from pathlib import Path

import numpy as np
from scan_bin import PASS_COLUMNS, read_bin
from scan_tables import Array, ScanError, named_axes, points_of, stacked
from scan_text import read_text
from street import street_scene

__all__ = [
    "PASS_COLUMNS",
    "Array",
    "ScanError",
    "add_scan_options",
    "chosen_scan",
    "read_scan",
    "street_scene",
    "without_strays",
]

POINT_KEYS = ("points", "pc", "xyz")
RARER_KEYS = ("cloud", "pointcloud", "point_cloud", "vertices", "coord")
FARTHEST = 1e12  # some scanners mark a missing point with the largest float


def _read_numpy(path: Path, key: str | None = None) -> Array:
    with path.open("rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):  # or NumPy would advise unpickling it
            raise ScanError("it does not start as NumPy's files do: give it the suffix of its real format")
        file.seek(0)
        contents = np.load(file)
        if isinstance(contents, np.ndarray):
            return points_of(contents)
        names = list(contents)
        if key is not None and key not in names:
            raise ScanError(f"it holds {', '.join(names)}, and no {key}: pass one of them as --key")
        clouds = [key] if key is not None else [name for name in names if name in POINT_KEYS or len(names) == 1]
        if not clouds and (places := named_axes(names)):
            return stacked([contents[names[place]] for place in places])
        clouds = clouds or [name for name in names if name.lower() in POINT_KEYS + RARER_KEYS] or _candidates(contents)
        if len(clouds) != 1:
            raise ScanError(
                f"it holds {', '.join(names) or 'no array'}, and which has the points is unclear: "
                "pass --key NAME, or save them as in numpy.savez(FILE, points=array) with an [N, 3] array"
            )
        return points_of(contents[clouds[0]])


def _candidates(archive: Mapping[str, Array]) -> list[str]:
    """The arrays that might hold points. A pose is too small, and vectors count only if they could be x, y and z."""
    large = {name: array for name, array in archive.items() if array.size > 16}
    vectors = [name for name, array in large.items() if array.squeeze().ndim == 1 and not array.dtype.names]
    floats = sum(large[name].dtype.kind == "f" for name in vectors)
    return [name for name in large if name not in vectors or floats >= 3]


def _header_and_body(path: Path, last_line: str) -> tuple[bytes, bytes]:
    """The libraries insist on ASCII, on single spaces and on comments in their place, and exporters do not."""
    contents = path.read_bytes()
    end = re.search(rf"[\r\n][ \t]*{last_line}[^\r\n]*(\r\n?|\n)".encode(), contents)
    if not end:
        raise ScanError(f"it has no {last_line} line: it is cut short, or of another format")
    header = contents[: end.end()].decode("utf-8-sig", "backslashreplace").encode("ascii", "backslashreplace")
    header, body = re.sub(rb"(?m)^(comment|obj_info|#|VERSION).*\n", b"", _tidy(header)), contents[end.end() :]
    return header, _tidy(body) if re.search(rb"(format|DATA) ascii", header) else body


def _tidy(text: bytes) -> bytes:
    return b"".join(b" ".join(line.split()) + b"\n" for line in text.splitlines() if line.strip())


def _read_ply(path: Path) -> Array:
    import plyfile

    header, body = _header_and_body(path, "end_header")
    if b"format ascii" in header:  # text may have more digits than the type that it is declared to be
        header = re.sub(rb"(?m)^property (?!list)\w+", b"property double", header)
    with tempfile.TemporaryFile() as file:  # plyfile maps a real file into memory, but reads a stream value by value
        file.writelines([header, body])
        file.seek(0)
        contents = plyfile.PlyData.read(file)
    if "vertex" not in contents:
        raise ScanError("it has no vertex element: export it as a point cloud or a mesh")
    return points_of(contents["vertex"].data)


def _read_pcd(path: Path) -> Array:
    from pypcd4.pypcd4 import PointCloud

    header, body = _header_and_body(path, "DATA")
    if b"DATA ascii" in header:  # as for PLY
        header = re.sub(rb"(?m)^SIZE.*", lambda sizes: sizes[0].replace(b"4", b"8"), header)
    cloud = PointCloud.from_fileobj(BufferedReader(BytesIO(header + body)))
    return _all_of(points_of(cloud.pc_data), cloud.metadata.points)


def _read_las(path: Path) -> Array:
    import laspy

    cloud = laspy.read(path)
    return _all_of(cloud.xyz, cloud.header.point_count)


def _all_of(points: Array, promised: int) -> Array:
    if len(points) < promised:
        raise ScanError(f"it is cut short, at {len(points):,} of {promised:,} points: download or export it again")
    return points


READERS: dict[str, Callable[..., Array]] = {
    ".bin": read_bin,
    **dict.fromkeys([".npy", ".npz"], _read_numpy),
    ".ply": _read_ply,
    ".pcd": _read_pcd,
    **dict.fromkeys([".las", ".laz"], _read_las),
    **dict.fromkeys([".xyz", ".xyzn", ".xyzrgb", ".txt", ".asc", ".csv", ".tsv", ".pts"], read_text),
}


def read_scan(path: Path, columns: int | None = None, key: str | None = None) -> Array:
    """A file's points. `columns` is the number of values in a row of a .bin, and `key` names an array of an .npz."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise ScanError(f"{path} is not a file: check the path")
    if suffix not in READERS:
        raise ScanError(f"{path} is none of {' '.join(READERS)}: export it as one, or save its points with numpy.save")
    if columns is not None and suffix != ".bin":
        raise ScanError(f"{path} records its own shape: leave out --columns, which is for .bin files")
    if key is not None and suffix != ".npz":
        raise ScanError(f"{path} is no archive of arrays: leave out --key, which is for .npz files")
    if path.stat().st_size == 0:
        raise ScanError(f"{path} is empty: download or export it again")
    try:
        stored = READERS[suffix](path, *(option for option in (columns, key) if option is not None))
    except ScanError as error:
        raise ScanError(f"{path}: {error}") from None
    except ModuleNotFoundError as error:
        raise ScanError(f"reading {path} needs a library: pip install {str(error.name).split('.')[0]}") from None
    except PermissionError:
        raise ScanError(f"{path} may not be read: check its permissions") from None
    except Exception as error:  # the libraries' errors share no narrower class
        raise ScanError(f"{path} cannot be read as {suffix} ({type(error).__name__}: {error})") from error

    points = stored.astype(np.float64)
    present = (np.abs(points) < FARTHEST).all(1)
    if not present.any():
        raise ScanError(f"{path} holds no point whose coordinates are numbers below {FARTHEST:.0e}")
    if not present.all():
        warnings.warn(f"{path}: leaving out {(~present).sum():,} points that are blank, NaN or huge", stacklevel=2)
    points = points[present]
    if stored.dtype.type is np.float32 and (step := np.spacing(np.float32(abs(np.median(points, 0)).max()))) > 0.01:
        warnings.warn(f"{path} has float32 coordinates, rounded to steps of {step:.2g}: export float64", stacklevel=2)
    return points


def without_strays(points: Array) -> Array:
    """The points in a cube around the bulk of a scan.

    The first pass drops what lies far away, up to a tenth of the points on each side. The second trims the fringe.
    """
    for share, reach in ((0.1, 3), (0.01, 0.55)):
        distinct = np.unique(points[:: 1 + len(points) // 100_000], axis=0)  # rays with no echo may all be at zero
        low, high = np.quantile(distinct, [share, 1 - share], axis=0, method="nearest")
        points = points[(np.abs(points - (low + high) / 2) <= reach * (high - low).max()).all(1)]
    return points


def add_scan_options(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("file", nargs="?", type=Path, help=f"{purpose}: {' '.join(READERS)}")
    parser.add_argument("--columns", type=int, metavar="N", help=f"if a .bin's layout is in doubt, {PASS_COLUMNS}")
    parser.add_argument("--key", metavar="NAME", help="the array of an .npz that has the points")


def chosen_scan(options: argparse.Namespace) -> Array | None:
    """The scan that the command line names, if any. Warnings are printed, and an error ends the program."""
    if not options.file:
        if options.columns is not None or options.key is not None:
            sys.exit("error: --columns and --key need a file")
        return None
    with warnings.catch_warnings(record=True) as notes:
        try:
            scan = read_scan(options.file, options.columns, options.key)
        except ScanError as error:
            sys.exit(f"error: {error}")
    for note in notes:
        print(f"warning: {note.message}", file=sys.stderr)
    return scan
