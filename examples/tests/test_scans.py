"""The demo's reader gives the points that were written, or says what to do."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[1])
    scans = importlib.import_module("scans")

ON_A_MAP = np.random.default_rng(0).normal((512_345, 5_412_345, 300), 20, (40, 3)).round(3)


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


def refused(path, advice, **options):
    with pytest.raises(scans.ScanError, match=advice):
        scans.read_scan(path, **options)


@pytest.mark.parametrize("columns", [3, 4, 5, 6])
def test_bin_layout_comes_from_the_values_not_the_name_or_size(write, columns):
    np.testing.assert_array_equal(scans.read_scan(write("kitti.bin", table(columns))), table(columns)[:, :3])


@pytest.mark.parametrize(
    "rows",
    [table(8), table(4, rows=30), np.random.default_rng(0).random((3000, 4), np.float32)],
    ids=["eight columns", "few rows", "columns all alike"],
)
def test_bin_in_doubt_needs_columns(write, rows):
    path = write("scan.bin", rows)
    refused(path, "in doubt.*pass --columns")
    np.testing.assert_array_equal(scans.read_scan(path, rows.shape[1]), rows[:, :3])


def test_bin_with_packed_colours(write):
    colours = np.random.default_rng(0).integers(1 << 24, size=3000, dtype=np.uint32).view(np.float32)
    np.testing.assert_array_equal(scans.read_scan(write("scan.bin", np.c_[table(3), colours])), table(3))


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
        (b"CCB2" + table(4).tobytes(), "CloudCompare's own format"),
        (b"<html>Not found</html>\r\n" * 1000, "in doubt|does not hold"),
    ],
    ids=["empty", "cut in a value", "cut in a row", "float64", "big-endian", "zeros", "CloudCompare", "text"],
)
def test_damaged_bin(write, contents, advice):
    refused(write("scan.bin", contents), advice)


def test_wrong_arguments(write, tmp_path):
    refused(tmp_path / "absent.bin", "check the path")
    refused(tmp_path, "not a file")
    refused(write("scan.e57", table(4)), "none of .bin .*numpy.save")
    refused(write("scan.bin", table(4)), "leave out --key", key="points")
    refused(write("scan.bin", table(4)), "expected 3 to 32", columns=0)
    refused(write("scan.npy", table(4)), "leave out --columns", columns=4)


def test_points_that_are_not_finite_are_counted_and_left_out(write):
    rows = table(4)
    rows[:3, 0] = np.nan, np.inf, np.finfo(np.float32).max
    with pytest.warns(UserWarning, match="leaving out 3 points"):
        np.testing.assert_array_equal(scans.read_scan(write("scan.bin", rows)), rows[3:, :3])


def test_numpy_files(tmp_path):
    rows = table(5)
    np.save(tmp_path / "plain.npy", np.asfortranarray(rows))
    np.save(tmp_path / "fields.npy", np.rec.fromarrays(rows.T[::-1], names="ring,intensity,z,y,x"))
    np.savez(tmp_path / "named.npz", colours=rows + 1, points=rows)
    np.savez_compressed(tmp_path / "only.npz", labels=np.arange(9), cloud=rows)
    np.savez(tmp_path / "alone.npz", rows[None])
    np.savez(tmp_path / "axes.npz", pose=np.eye(4), z=rows[:, 2], Y=rows[:, 1], x=rows[:, 0])
    np.savez(tmp_path / "labelled.npz", scan=rows, labels=np.arange(3000), intensity=rows[:, 3], pose=np.eye(4))
    np.savez(tmp_path / "with a mesh.npz", points=rows, vertices=rows + 1, x=1, y=2, z=3)
    np.savez(tmp_path / "pointcept.npz", coord=rows[:, :3], color=rows[:, 2:])
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(scans.read_scan(path), rows[:, :3], path.name)


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_float32_map_coordinates_get_a_warning(tmp_path, dtype):
    np.save(tmp_path / "scan.npy", ON_A_MAP.astype(dtype))
    with pytest.warns(UserWarning, match="steps of 0.5"):
        scans.read_scan(tmp_path / "scan.npy")


@pytest.mark.parametrize(
    ("array", "advice"),
    [
        (table(3).T, r"\[3, 3000\].*one row of numbers a point"),
        (table(3).ravel(), "one row of numbers a point"),
        (table(3)[:, :2], "one row of numbers a point"),
        (table(3)[:0], "no point"),
        (table(3) * np.nan, "no point"),
        (table(3) * 1e30, "no point"),
        (np.eye(4), "may be a pose"),
        (np.c_[np.arange(3000), table(3)], "seems to number the points"),
        (np.c_[np.arange(3000) // 1000, table(4)], "or their batches"),
        (np.array([{"points": 1}]), "Object arrays"),
    ],
    ids=["transposed", "flat", "two columns", "no rows", "all NaN", "huge", "pose", "numbered", "batched", "pickled"],
)
def test_array_that_is_no_cloud(tmp_path, array, advice):
    np.save(tmp_path / "scan.npy", array)
    refused(tmp_path / "scan.npy", advice)


@pytest.mark.parametrize(
    "others",
    [
        {"target": table(4, rows=10)},
        {"transposed": table(3).T},
        dict(zip("uvw", table(3).T, strict=True)),
        {"points": table(4), "xyz": table(5)},
    ],
    ids=lambda others: "+".join(others),
)
def test_npz_is_never_guessed(tmp_path, others):
    path = tmp_path / "scan.npz"
    np.savez(path, source=table(3), **others)
    refused(path, "source, .*unclear.*--key")
    refused(path, "and no scan", key="scan")
    np.testing.assert_array_equal(scans.read_scan(path, key="source"), table(3))


def test_npz_with_axes_of_a_grid(tmp_path):
    np.savez(tmp_path / "scan.npz", x=np.arange(4), y=np.arange(5), z=np.ones((5, 4)))
    refused(tmp_path / "scan.npz", r"\[5, 4\]: save one number a point")


@pytest.mark.parametrize(("name", "save"), [("scan.npy", np.save), ("scan.npz", np.savez_compressed)])
def test_damaged_numpy_file(write, tmp_path, name, save):
    save(tmp_path / name, table(4))
    whole = (tmp_path / name).read_bytes()
    for contents in (whole[:-100], whole[:20], whole[:10] + bytes(200) + whole[210:], b"x,y,z\n1,2,3\n"):
        refused(write(name, contents), "cannot be read as|does not start as")


@pytest.mark.parametrize("layout", [{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}], ids=str)
def test_ply(write, tmp_path, layout):
    plyfile = pytest.importorskip("plyfile")
    rows, path = table(4, rows=50), tmp_path / "scan.PLY"
    vertices = np.rec.fromarrays(rows.T[::-1], names="intensity,z,y,x")
    plyfile.PlyData([plyfile.PlyElement.describe(vertices, "vertex")], **layout).write(path)
    np.testing.assert_array_equal(scans.read_scan(path), rows[:, :3])
    refused(write("cut.ply", path.read_bytes()[:-200]), "early end-of")
    refused(write("flat.ply", path.read_bytes().replace(b"float z", b"float w")), "fields intensity, w, y, x")
    refused(write("other.ply", path.read_bytes().replace(b"vertex", b"camera")), "no vertex element")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "shift_jis"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", " \n"], ids=repr)
@pytest.mark.parametrize("layout", ["ascii", "binary_little_endian"])
def test_ply_keeps_its_digits_whatever_its_comments(write, encoding, newline, layout):
    pytest.importorskip("plyfile")
    properties = [f"property {'float' if layout == 'ascii' else 'double'} {axis}" for axis in "xyz"]
    comment = "comment TextureFile Küche台所.png, before end_header"
    header = newline.join(["ply", f"format {layout} 1.0", comment, "element vertex 40", *properties, "end_header", ""])
    body = text("{x} {y} {z}" + newline).encode() if layout == "ascii" else ON_A_MAP.tobytes()
    path = write("scan.ply", header.encode(encoding, "ignore") + body)
    np.testing.assert_array_equal(scans.read_scan(path), ON_A_MAP)


def test_ply_text_as_scripts_write_it(write):
    pytest.importorskip("plyfile")
    header = """ply
        format ascii 1.0
        element vertex 40
        property float x
        property float y
        obj_info in the midst of an element
        property float z
        property uchar 强度
        property int64 高度
        end_header

    """
    path = write("scan.ply", (header + text("{x} {y} {z} 255.0 {i}\n")).encode("utf-8-sig"))
    np.testing.assert_array_equal(scans.read_scan(path), ON_A_MAP)


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd(write, tmp_path, encoding):
    pypcd4 = pytest.importorskip("pypcd4")
    path, rows = tmp_path / "scan.pcd", np.c_[np.zeros(40), ON_A_MAP]
    cloud = pypcd4.PointCloud.from_points(rows, ("ring", "x", "y", "z"), (np.uint16, *[np.float64] * 3))
    cloud.save(path, pypcd4.Encoding(encoding))
    whole = "# Küche\n".encode("cp1252") + path.read_bytes()
    np.testing.assert_allclose(scans.read_scan(write("scan.pcd", whole)), ON_A_MAP, rtol=0, atol=1e-8)
    refused(write("cut.pcd", whole[:-26]), "cut short|cannot be read as .pcd")
    refused(write("cut.pcd", whole[:40]), "no DATA line")


def test_pcd_text_keeps_its_digits(write):
    pytest.importorskip("pypcd4")
    header = (
        "VERSION .5\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nWIDTH 40\nHEIGHT 1\nPOINTS 40\nDATA ascii\n"
    )
    path = write("scan.pcd", (header + text("{x}\t{y}  {z} \r\n")).encode())
    np.testing.assert_array_equal(scans.read_scan(path), ON_A_MAP)


@pytest.mark.parametrize("name", ["scan.las", "scan.laz"])
@pytest.mark.parametrize(("version", "point_format"), [("1.2", 3), ("1.4", 6)])
def test_las(write, tmp_path, name, version, point_format):
    laspy = pytest.importorskip("laspy")
    pytest.importorskip("lazrs")
    cloud = laspy.create(point_format=point_format, file_version=version)
    cloud.header.scales, cloud.header.offsets = np.full(3, 0.001), np.array([5e5, 5.4e6, 0])
    cloud.x, cloud.y, cloud.z = ON_A_MAP.T
    cloud.write(tmp_path / name)
    np.testing.assert_allclose(scans.read_scan(tmp_path / name), ON_A_MAP, rtol=0, atol=1e-8)
    refused(write(name, (tmp_path / name).read_bytes()[: -cloud.point_format.size]), "cut short|cannot be read as")


def text(line):
    return "".join(line.format(i=i, x=x, y=y, z=z) for i, (x, y, z) in enumerate(ON_A_MAP))


TEXTS = {
    "plain.xyz": text("{x} {y} {z}\n"),
    "aligned.txt": text("  {x:14} {y:14}\t{z:9} 255 0 0 \r\n\r\n"),
    "counted.pts": "40\n" + text("{x} {y} {z} -1024\n"),
    "two scans.pts": ("20\n" + text("{x} {y} {z} {i}\n")).replace(" 19\n", " 19\n20\n"),
    "exponents.txt": "# scanned on 1 2 2024\n" + text("{x:.18e}, {y:.18e}, {z:.18e}\n"),
    "cloudcompare.asc": "//X Y Z Scalar field\n40\n" + text("{x} {y} {z} 1\n"),
    "savetxt.txt": "# id z y x\n" + text("{i} {z} {y} {x}\n"),
    "other separator.csv": "# time px py pz\n" + text("0.5,{x},{y},{z}\n"),
    "returns.csv": "# RANGE (mm),X1 (m),Y1 (m),Z1 (m)\n" + text("7,{x},{y},{z}\n"),
    "origin.csv": "Origin,512000,5412000,0\nid,X,Y,Z\n" + text("{i},{x},{y},{z}\n"),
    "ellipsis.csv": "x,y,z,note\n" + text("{x},{y},{z},and…more\n"),
    "units.txt": "Time [s] X [m] Y [m] Z [m]\n" + text("0.5 {x} {y} {z}\n"),
    "survey.csv": "Küche\n\nPoint,Northing,Easting,Elevation,Note\n" + text('P{i},{y},{x},{z},"Tür, #{i}"\n') + ",,,,",
    "paraview.csv": '"t","Points:0","Points:1","Points:2"\n' + text("7,{x},{y},{z}\n"),
    "titled.csv": "North yard,,\n,,\n" + text("{x},{y},{z}\n"),
    "pandas.csv": "0,1,2\n" + text("{x},{y},{z}\n"),
    "pandas with index.csv": ",0,1,2\n" + text("{i}7,{x},{y},{z}\n"),
    "r.csv": '"V1","V2","V3"\n' + text("{x},{y},{z}\n"),
    "indexed.csv": ",x,y,height,z,0,1,2\n" + text("{i},{x},{y},,{z},1,1,1\n"),
    "german.csv": "X;Y;Z;Intensität\n" + text("{x};{y};{z};0.5\n").replace(".", ","),
    "german.xyz": text("{x} {y} {z}\n").replace(".", ","),
    "tabs.tsv": "scan name\tx\ty\tz\n" + text("front door\t{x}\t{y}\t{z}\n"),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text(write, name, encoding):
    pytest.importorskip("charset_normalizer")
    np.testing.assert_array_equal(scans.read_scan(write(name, TEXTS[name].encode(encoding))), ON_A_MAP)


@pytest.mark.parametrize(
    ("contents", "advice"),
    [
        ("lon,lat,height\n8.1,49.2,300\n", "line 1 names the columns lon, lat, height"),
        ("x,y,z,x\n1,2,3,4\n", "which are the coordinates is unclear"),
        ('"x" "y" "z"\n"1" 0.5 2 3\n', "line 1 names 3 columns, but the points have 4"),
        (text("{i},{x},{y},{z}\n"), "seems to number the points"),
        (text("{i}07,{y},{x},{z},TOPO\n"), "seems to number the points"),
        (" x y z\n" + text("{i} {x} {y} {z}\n"), "seems to number the points.*name every column"),
        (text("16{i:02}.5 {x} {y} {z}\n"), "may be a time"),
        ("# time tx ty tz\n" + text("0.5 {x} {y} {z}\n"), "line 1 names the columns time, tx, ty, tz"),
        ('"21,554",28,938\n', "may separate thousands or decimals"),
        ("512 366,5\t5 412 345,1\t300,9\n", "line 1, .* no number"),
        ("1 2 3\n\n# next\n4 5\n6 7 8\n", "line 4, '4 5', has 2 values"),
        ("x,y,z\n1,two,3\n4,5,6\n", "line 2, .* no number"),
        ("1,2,3\n#DIV/0!,5,6\n", "line 2, .* no number"),
        ("1.5;2;3\n1,234;5;6\n", "line 2, .* mixes dots and commas"),
        ("id,x,y,z\n1,4,5,6\nTotal,4,5,6\n", "line 3 starts with 'Total'"),
        ("x,y\n1,2\n", "no line of three numbers"),
    ],
    ids=lambda value: value[:16],
)
def test_text_that_is_unclear(write, contents, advice):
    pytest.importorskip("charset_normalizer")
    refused(write("scan.csv", contents.encode()), advice)


@pytest.mark.parametrize("suffix", ["xyz", "xyzrgb", "pts"])
def test_a_format_that_starts_with_x_may_be_sorted_by_it(tmp_path, suffix):
    pytest.importorskip("charset_normalizer")
    points = np.unique(ON_A_MAP, axis=0)
    np.savetxt(path := tmp_path / f"scan.{suffix}", np.c_[points, np.ones((len(points), 3))], "%.3f")
    np.testing.assert_array_equal(scans.read_scan(path), points)


@pytest.mark.parametrize(
    ("note", "encoding"), [("台所の点群", "shift_jis"), ("Облако точек", "cp1251"), ("20 °C", "cp1252")]
)
def test_text_in_any_code_page(write, note, encoding):
    pytest.importorskip("charset_normalizer")
    path = write("scan.xyz", (f"# {note}\n" + text("{x},{y},{z}\n")).encode(encoding))
    np.testing.assert_array_equal(scans.read_scan(path), ON_A_MAP)


def test_a_grid_of_heights_is_not_taken_for_numbered_points(write):
    pytest.importorskip("charset_normalizer")
    rows = [[x, y, x / 8 + y / 4] for x in range(100, 104) for y in range(5)]
    path = write("scan.xyz", "".join(f"{x} {y} {z} 0.5\n" for x, y, z in rows).encode())
    assert scans.read_scan(path).tolist() == rows


def test_blank_coordinates_are_counted(write):
    pytest.importorskip("charset_normalizer")
    with pytest.warns(UserWarning, match="leaving out 2 points"):
        assert scans.read_scan(write("scan.csv", b"1,,3\n4,5,6\n#N/A,8,9\n")).tolist() == [[4, 5, 6]]


@pytest.mark.parametrize(
    "strays",
    [np.full((1, 3), 1e9), np.random.default_rng(0).normal(0, 1e4, (150, 3)), np.zeros((3000, 3))],
    ids=["one", "scattered", "no echo"],
)
def test_strays_go_and_the_scan_stays(strays):
    room = np.random.default_rng(0).random((2000, 3)) * (8, 6, 3) + ON_A_MAP[0]
    np.testing.assert_array_equal(scans.without_strays(np.r_[strays, room]), room)


@pytest.mark.parametrize(("suffix", "library"), [("ply", "plyfile"), ("pcd", "pypcd4"), ("las", "laspy")])
def test_missing_library(write, monkeypatch, suffix, library):
    for name in (library, f"{library}.{library}"):
        monkeypatch.setitem(sys.modules, name, None)
    refused(write(f"scan.{suffix}", b"points"), f"pip install {library}")
