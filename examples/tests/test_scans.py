"""The demo's reader gives the points that were written, or says what to do."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

scans = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "scans.py")))


def table(columns, rows=3000):
    """Rows laid out as a data set's are. 3,000 of any width also divide into rows of 3, 4, 5 and 6."""
    rng = np.random.default_rng(columns)
    outdoors = rng.normal((0, 0, -1), (20, 20, 1), (rows, 3))
    parts = {
        3: [outdoors],
        4: [outdoors, rng.random(rows)],
        5: [outdoors, rng.integers(256, size=rows), np.arange(rows) % 32],
        6: [rng.random((rows, 3)) * (8, 8, 3), rng.integers(256, size=(rows, 3))],
        8: [outdoors, rng.random(rows), rng.normal(size=(rows, 3)), rng.integers(20, size=rows)],
    }
    return np.column_stack(parts[columns]).astype(np.float32)


@pytest.fixture
def write(tmp_path):
    def written(name, contents):
        (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.tobytes())
        return tmp_path / name

    return written


def refused(path, advice, columns=None):
    with pytest.raises(scans.ScanError, match=advice):
        scans.read_scan(path, columns)


@pytest.mark.parametrize("columns", [4, 5, 6])
def test_bin_layout_comes_from_the_values_not_the_name_or_size(write, columns):
    np.testing.assert_array_equal(scans.read_scan(write("kitti.bin", table(columns))), table(columns)[:, :3])


@pytest.mark.parametrize(
    "rows",
    [table(3), table(8), table(4, rows=30), np.random.default_rng(0).random((3000, 4), np.float32)],
    ids=["three columns", "eight columns", "few rows", "columns all alike"],
)
def test_bin_in_doubt_needs_columns(write, rows):
    path = write("scan.bin", rows)
    refused(path, "in doubt.*pass --columns")
    np.testing.assert_array_equal(scans.read_scan(path, rows.shape[1]), rows[:, :3])


def test_columns_against_the_evidence_are_obeyed_with_a_warning(write):
    with pytest.warns(UserWarning, match="looks like 5"):
        assert len(scans.read_scan(write("scan.bin", table(5)), 4)) == 3750


@pytest.mark.parametrize(
    ("contents", "advice"),
    [
        (b"", "is empty"),
        (table(4).tobytes()[:-1], "no whole number of float32"),
        (table(5).tobytes()[:-16], "5-column rows.*cut short"),  # what is left divides into KITTI's rows
        (table(4).astype(np.float64), "does not hold little-endian float32"),
        (table(4).astype(">f4"), "does not hold little-endian float32"),
        (bytes(48_000), "in doubt"),
        (b"<html>Not found</html>\r\n" * 1000, "in doubt|does not hold"),
    ],
    ids=["empty", "cut in a value", "cut in a row", "float64", "big-endian", "zeros", "text"],
)
def test_damaged_bin(write, contents, advice):
    refused(write("scan.bin", contents), advice)


def test_wrong_arguments(write, tmp_path):
    refused(tmp_path / "absent.bin", "check the path")
    refused(tmp_path, "not a file")
    refused(write("scan.las", table(4)), "numpy.save")
    refused(write("scan.bin", table(4)), "expected 3 to 32", columns=0)
    refused(write("scan.npy", table(4)), "leave out --columns", columns=4)


def test_points_that_are_not_finite_are_counted_and_left_out(write):
    rows = table(4)
    rows[:2, 0] = np.nan, np.inf
    with pytest.warns(UserWarning, match="leaving out 2 points"):
        np.testing.assert_array_equal(scans.read_scan(write("scan.bin", rows)), rows[2:, :3])


def test_numpy_files(tmp_path):
    rows = table(5)
    np.save(tmp_path / "plain.npy", np.asfortranarray(rows))
    np.save(tmp_path / "fields.npy", np.rec.fromarrays(rows.T[::-1], names="ring,intensity,z,y,x"))
    np.savez(tmp_path / "named.npz", colours=rows + 1, points=rows)
    np.savez_compressed(tmp_path / "only.npz", labels=np.arange(9), cloud=rows)
    for name in ("plain.npy", "fields.npy", "named.npz", "only.npz"):
        np.testing.assert_array_equal(scans.read_scan(tmp_path / name), rows[:, :3])


@pytest.mark.parametrize(
    ("array", "advice"),
    [
        (table(3).T, r"\[3, 3000\].*one row of numbers a point"),
        (table(3).ravel(), "one row of numbers a point"),
        (table(3)[:, :2], "one row of numbers a point"),
        (table(3)[:0], "no point"),
        (table(3) * np.nan, "no point"),
        (table(3) * 1e30, "damaged"),
        (np.array([{"points": 1}]), "export it again"),
    ],
    ids=["transposed", "flat", "two columns", "no rows", "all NaN", "huge", "pickled"],
)
def test_array_that_is_no_cloud(tmp_path, array, advice):
    np.save(tmp_path / "scan.npy", array)
    refused(tmp_path / "scan.npy", advice)


def test_npz_with_two_clouds(tmp_path):
    np.savez(tmp_path / "scan.npz", source=table(3), target=table(4))
    refused(tmp_path / "scan.npz", "source, target.*unclear")


@pytest.mark.parametrize(("name", "save"), [("scan.npy", np.save), ("scan.npz", np.savez_compressed)])
def test_damaged_numpy_file(write, tmp_path, name, save):
    save(tmp_path / name, table(4))
    whole = (tmp_path / name).read_bytes()
    for contents in (whole[:-100], whole[:20], whole[:10] + bytes(200) + whole[210:], b"x,y,z\n1,2,3\n"):
        refused(write(name, contents), "damaged.*download or export it again")


@pytest.mark.parametrize("layout", [{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}], ids=str)
def test_ply(write, tmp_path, layout):
    plyfile = pytest.importorskip("plyfile")
    rows, path = table(4, rows=50), tmp_path / "scan.PLY"
    vertices = np.rec.fromarrays(rows.T[::-1], names="intensity,z,y,x")
    plyfile.PlyData([plyfile.PlyElement.describe(vertices, "vertex")], **layout).write(path)
    np.testing.assert_array_equal(scans.read_scan(path), rows[:, :3])
    refused(write("cut.ply", path.read_bytes()[:-200]), "damaged")
    refused(write("flat.ply", path.read_bytes().replace(b"float z", b"float w")), "fields intensity, w, y, x")
    refused(write("other.ply", path.read_bytes().replace(b"vertex", b"camera")), "no vertex element")


def test_ply_without_plyfile(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "plyfile", None)
    refused(write("scan.ply", b"ply\n"), "pip install plyfile")
