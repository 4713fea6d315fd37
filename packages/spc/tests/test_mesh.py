"""Octrees from meshes, against a separation test of every triangle with every cell."""

import math
from itertools import product

import pytest
import torch

from geomops import spc
from geomops.spc import reference


def leaves_of(octree, level):
    octree = octree.cpu()
    depth, pyramids, exsum = spc.scan_octrees(octree, torch.tensor([len(octree)], dtype=torch.int32))
    assert depth == level
    assert octree.all(), "a node has no children"
    return spc.generate_points(octree, pyramids, exsum)[pyramids[0, 1, level] :]


def check(faces, level, device, candidates=None):
    """Compares with the reference over the candidate cells, by default all. Returns how many leaves there are."""
    octree, face_idx, weights = spc.unbatched_mesh_to_spc(faces.to(device), level)
    assert (octree.dtype, face_idx.dtype, weights.dtype) == (torch.uint8, torch.int64, faces.dtype)
    assert octree.device.type == face_idx.device.type == weights.device.type == device.type

    cells = torch.tensor(list(product(range(2**level), repeat=3))) if candidates is None else candidates
    cells = spc.morton_to_points(spc.points_to_morton(cells.short()).unique())
    meets = reference.triangles_meet_cells(faces, cells, level)
    cells, lowest = cells[meets.any(0)], meets.int().argmax(0)[meets.any(0)]
    if len(cells) == 0:
        assert (octree.shape, face_idx.shape, weights.shape) == ((0,), (0,), (0, 2))
        return 0
    assert torch.equal(leaves_of(octree, level), cells)
    assert torch.equal(face_idx.cpu(), lowest)

    # A face of no area has many weights for one point, so the points are compared.
    weights, vertices = weights.cpu().double(), faces[lowest].double()
    weights = torch.cat([weights, 1 - weights.sum(1, keepdim=True)], 1)
    expected = reference.nearest_weights(vertices, (cells.double() + 0.5) / 2 ** (level - 1) - 1)
    tolerance = 1e-6 if faces.dtype == torch.float32 else 1e-12
    assert weights.min() >= -tolerance
    size = (vertices - vertices[:, :1]).abs().max().item()
    errors = (weights - expected)[:, None] @ (vertices - vertices[:, :1])
    assert errors.abs().max() <= tolerance * size + 1e-15
    return len(cells)


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.mark.parametrize("level", [0, 1, 2, 4])
@pytest.mark.parametrize("size", [0.03, 0.5, 20])
def test_triangle_soups(device, dtype, level, size):
    faces = torch.randn(30, 3, 3, dtype=dtype)
    assert check(torch.randn(30, 1, 3, dtype=dtype) * 0.7 + size * (faces - faces.mean(1, True)), level, device) > 0


def test_triangles_in_walls_and_through_edges_and_corners(device, dtype):
    faces = torch.randint(-5, 6, (60, 3, 3)).to(dtype) / 4
    faces[:20, :, 1] = faces[:20, :1, 1]
    assert sum(check(face[None], 3, device) for face in faces) > 2000


def test_a_triangle_that_only_touches_the_cube(device):
    corner = torch.tensor([[[3.0, 0, 0], [0, 3, 0], [0, 0, 3]]])
    assert [check(corner, level, device) for level in (0, 3)] == [1, 1]
    assert [check(corner * (1 + 2**-22), level, device) for level in (0, 3)] == [0, 0]


def test_touching_counts_where_the_arithmetic_is_not_exact(device):
    """The plane x + y + z = 0 holds corners of cells, and these vertices, whose normal float64 must round."""
    flat = torch.tensor([[-7.0, -7], [9, -2], [-2, 9]]).double() + torch.randint(2**40, (20, 3, 2)).double() / 2**40
    expected = torch.tensor([cell for cell in product(range(8), repeat=3) if 9 <= sum(cell) <= 12], dtype=torch.int16)
    expected = spc.unbatched_points_to_octree(expected, 3)
    for face in torch.cat([flat, -flat.sum(2, keepdim=True)], 2):
        assert torch.equal(spc.unbatched_mesh_to_spc(face[None].to(device), 3)[0].cpu(), expected)


def test_faces_of_no_area(device, dtype):
    a, b = (torch.randint(-1000, 1000, (2, 10, 3)) / 1024).to(dtype)
    for vertices in [(a, a, a), (a, a, b), (a, b, a), (b, a, a), (a, (a + b) / 2, b), (a, b, (3 * a + b) / 4)]:
        assert check(torch.stack(vertices, 1), 4, device) >= 10
    assert check(torch.zeros(1, 3, 3, dtype=dtype), 3, device) == 8


def test_slivers(device):
    a, b = torch.rand(2, 20, 3) * 2 - 1
    assert check(torch.stack([a, a.lerp(b, 0.3), b], 1), 4, device) > 100


def test_depth_15(device, dtype):
    bases = torch.cat([torch.randint(2**15 - 8, (3, 3)), torch.tensor([[0, 0, 0], [2**15 - 8] * 3])])
    faces = (bases[:, None] + 0.1 + 7.8 * torch.rand(5, 3, 3, dtype=dtype)) / 2**14 - 1
    candidates = bases[:, None] + torch.tensor(list(product(range(8), repeat=3)))
    assert check(faces, 15, device, candidates.view(-1, 3)) > 50


def test_one_face_over_many_cells(device):
    floor = torch.tensor([[[-9, -9, 0.3], [9, -9, 0.3], [0, 9, 0.3]]], device=device)
    octree, face_idx, weights = spc.unbatched_mesh_to_spc(floor, 10)
    cells = leaves_of(octree, 10).to(device)
    assert (len(cells), cells[:, 2].unique().tolist(), face_idx.unique().tolist()) == (2**20, [665], [0])
    nearest = floor[0, 2] + weights @ (floor[0, :2] - floor[0, 2])
    torch.testing.assert_close(nearest[:, :2], (cells[:, :2] + 0.5) / 512 - 1, rtol=0, atol=1e-5)


def test_many_faces_in_few_cells(device):
    faces = torch.randn(20, 3, 3, device=device)
    few, many = (spc.unbatched_mesh_to_spc(each, 2) for each in (faces, faces.repeat(2000, 1, 1)))
    torch.testing.assert_close(many, few, rtol=0, atol=0)


def test_faces_that_are_not_finite_are_ignored(device, dtype):
    faces = torch.rand(28, 3, 3, dtype=dtype, device=device) - 0.5
    for face, (place, value) in enumerate(product(range(9), (math.nan, math.inf, -math.inf))):
        faces[face].view(-1)[place] = value
    octree, face_idx, weights = spc.unbatched_mesh_to_spc(faces[27:], 3)
    torch.testing.assert_close(spc.unbatched_mesh_to_spc(faces, 3), (octree, face_idx + 27, weights))


@pytest.mark.parametrize("level", [0, 1, 15])
def test_no_cells(device, level):
    for faces in (torch.ones(0, 3, 3), 1.01 + torch.rand(4, 3, 3)):
        results = spc.unbatched_mesh_to_spc(faces.to(device), level)
        assert [each.shape for each in results] == [(0,), (0,), (0, 2)]


def test_any_strides_and_no_gradient(device):
    faces = torch.randn(3, 3, 20, device=device).permute(2, 1, 0)[::2].requires_grad_()
    results = spc.unbatched_mesh_to_spc(faces, 4)
    torch.testing.assert_close(results, spc.unbatched_mesh_to_spc(faces.contiguous(), 4))
    assert not results[2].requires_grad


def test_bad_arguments():
    faces = torch.ones(2, 3, 3)
    for error, message, *args in [
        (ValueError, r"face_vertices has shape \[3, 3\]", faces[0], 3),
        (ValueError, "face_vertices has shape", faces[..., :2], 3),
        (ValueError, "face_vertices is torch.int32", faces.int(), 3),
        (ValueError, "level is 16", faces, 16),
        (ValueError, "level is -1", faces, -1),
        (TypeError, "level is a float", faces, 2.0),
        (TypeError, "face_vertices is a list", faces.tolist(), 3),
    ]:
        with pytest.raises(error, match=message):
            spc.unbatched_mesh_to_spc(*args)


def test_compiles_whole(device):
    faces = torch.randn(5, 3, 3, device=device)
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(spc.unbatched_mesh_to_spc, fullgraph=True, backend="aot_eager")(faces, 3)
    torch.testing.assert_close(compiled, spc.unbatched_mesh_to_spc(faces, 3))


@pytest.mark.parametrize(("level", "size"), [(3, 2.0), (7, 0.1), (11, 0.005), (15, 3e-4), (6, 1e-12), (4, 1e12)])
@pytest.mark.parametrize("on_walls", [False, True])
def test_float32_decides_as_float64_does(device, level, size, on_walls):
    sides = torch.randn(400, 3, 3) * torch.tensor([[0], [size], [size]])
    faces = (torch.rand(400, 1, 3) * 2 - 1) * min(1, 5e3 * size) + sides
    if on_walls:  # on the grid, or a few roundings off it
        faces = (faces * 2**level).round() / 2**level * (1 + torch.randint(-2, 3, faces.shape) * 2**-23)
    single, double = (spc.unbatched_mesh_to_spc(each.to(device), level) for each in (faces, faces.double()))
    assert len(single[1]) > 0
    assert torch.equal(single[0], double[0])
    assert torch.equal(single[1], double[1])
    torch.testing.assert_close(single[2], double[2].float(), rtol=0, atol=2e-6)
