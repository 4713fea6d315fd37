"""Ray tracing, against a test of every ray with every box."""

import math
from itertools import product

import pytest
import torch
from torch.nn.functional import normalize

from geomops import spc
from geomops.spc import reference


def octree_of(cells, level, device):
    """The first four arguments of unbatched_raytrace."""
    octree = spc.unbatched_points_to_octree(torch.as_tensor(cells).to(device, torch.int16), level)
    _, pyramids, exsum = spc.scan_octrees(octree, torch.tensor([len(octree)], dtype=torch.int32))
    return octree, spc.generate_points(octree, pyramids, exsum), pyramids[0], exsum


def dense(level, device):
    return octree_of(list(product(range(2**level), repeat=3)), level, device)


def sparse(count, level, device):
    return octree_of(torch.randint(2**level, (count, 3)), level, device)


def trace(tree, origin, direction, level, **options):
    origin, direction = (torch.as_tensor(each, device=tree[0].device).view(-1, 3) for each in (origin, direction))
    return spc.unbatched_raytrace(*tree, origin, direction, level, **({"with_exit": True} | options))


def check(tree, origin, direction, level):
    """The hits are exactly the reference's, and the depths are its depths, rounded. Returns how many."""
    ray, point, depth = trace(tree, origin, direction, level)
    expected = reference.unbatched_raytrace(tree[1].cpu(), tree[2], origin, direction, level)
    assert depth.device == tree[0].device
    torch.testing.assert_close((ray.cpu(), point.cpu()), expected[:2])
    torch.testing.assert_close(depth.cpu(), expected[2].to(origin.dtype), rtol=0, atol=0)
    return len(ray)


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.mark.parametrize("level", [0, 1, 3, 5])
def test_rays_from_inside_and_outside(device, dtype, level):
    origin = torch.randn(300, 3, dtype=dtype)
    direction = (torch.rand_like(origin) - 0.5 - origin) * torch.randn_like(origin[:, :1]).mul(3).exp()
    assert check(sparse(1500, 5, device), origin, direction, level) > 100


def test_rays_in_walls_and_through_edges_and_corners(device, dtype):
    origin = torch.randint(-6, 7, (1500, 3)).to(dtype) / 4
    direction = torch.tensor([0.0, -0.0, 0, 1, -1, 1, -1, 3, -3, 7], dtype=dtype)[torch.randint(10, (1500, 3))]
    assert check(dense(2, device), origin, direction, 2) > 2000
    assert check(sparse(150, 3, device), origin, direction * 0.3, 3) > 1000


def test_rays_that_graze_corners(device, dtype):
    origin, corners = torch.randn(1000, 3, dtype=dtype), torch.randint(-2, 3, (1000, 3)) / 2
    assert check(dense(2, device), origin, corners - origin, 2) > 2000


@pytest.mark.parametrize("distance", [1e-3, 3, 1e4])
def test_depth_15(device, dtype, distance):
    cells = torch.cat([torch.randint(2**15, (20, 3)), torch.tensor([[0, 0, 0], [2**15 - 1] * 3])])
    cells = (cells[:, None] + torch.randint(-1, 2, (22, 15, 3))).clamp(0, 2**15 - 1).view(-1, 3)
    target, away = (cells + torch.rand(330, 3, dtype=dtype)) / 2**14 - 1, normalize(torch.randn(330, 3, dtype=dtype))
    assert check(octree_of(cells, 15, device), target + distance * away, -away, 15) > (5 if distance > 3 else 300)


@pytest.mark.parametrize("rays", [3, 3000])
def test_rays_with_many_hits(device, rays):
    """The larger case has more hits than the first walk has room for."""
    tree = octree_of([(x, 0, z) for x in range(128) for z in range(2)], 7, device)
    origin = torch.tensor([-1.5, -0.99, -0.99]) + torch.rand(rays, 3) / 300
    assert check(tree, origin, torch.tensor([1, 0, 0.0]) + torch.randn(rays, 3) / 1000, 7) > 50 * rays


def test_many_rays_at_once(device):
    tree, origin, direction = sparse(300, 4, device), torch.randn(70, 3), torch.randn(70, 3)
    ray, point, depth = trace(tree, origin, direction, 4)
    many = trace(tree, origin.repeat(3000, 1), direction.repeat(3000, 1), 4)
    shifts = 70 * torch.arange(3000, dtype=torch.int32, device=device)[:, None]
    torch.testing.assert_close(many, ((ray + shifts).flatten(), point.repeat(3000), depth.repeat(3000, 1)))


@pytest.mark.parametrize("scale", [1e-42, 1e-30, 1e30])
def test_directions_of_extreme_length(device, scale):
    origin = torch.randn(100, 3) * 2
    assert check(dense(2, device), origin, (torch.rand(100, 3) - origin) * scale, 2) > 100


def test_a_ray_that_barely_leaves_a_wall_is_on_one_side(device):
    assert check(dense(1, device), torch.tensor([[-2, 0, 0.5]]), torch.tensor([[1, 1e-42, 0]]), 1) == 2


def test_rays_that_are_not_finite_or_do_not_move_hit_nothing(device, dtype):
    rays = torch.tensor([-2, 0.1, 0.2, 1, 0.01, 0], dtype=dtype).repeat(21, 1)
    for row, (column, value) in enumerate(product(range(6), (math.nan, math.inf, -math.inf))):
        rays[row, column] = value
    rays[18, 3:], rays[19] = 0, 0
    assert trace(dense(2, device), rays[:, :3], rays[:, 3:], 2)[0].tolist() == [20] * 4


def test_options_strides_and_dtypes(device):
    octree, points, pyramid, exsum = tree = sparse(200, 3, device)
    origin, direction = torch.tensor([2.0, 1, 3], device=device).expand(50, 3), -torch.rand(3, 50, device=device).T
    ray, point, depth = expected = trace(tree, origin.contiguous(), direction.contiguous(), 3)
    assert len(ray) > 10
    strided = octree.repeat_interleave(2)[::2], points.T.contiguous().T.long(), pyramid, exsum.repeat_interleave(2)[::2]
    torch.testing.assert_close(trace(strided, origin, direction, 3), expected)
    torch.testing.assert_close(spc.unbatched_raytrace(*tree, origin, direction, 3), (ray, point, depth[:, :1]))
    torch.testing.assert_close(trace(tree, origin, direction, 3, return_depth=False), (ray, point))
    assert trace(tree, origin, direction.double(), 3)[2].dtype == torch.float64
    assert not trace(tree, origin, direction.requires_grad_(), 3)[2].requires_grad
    with pytest.warns(DeprecationWarning, match="exsum"):
        old = trace((octree, points, pyramid, torch.cat([exsum.new_zeros(1), exsum])), origin, direction, 3)
    torch.testing.assert_close(old, expected)


@pytest.mark.parametrize(("x", "depths"), [(0.1, [0.4, 0.9]), (0.0, [0.5, 1])])
def test_a_camera_inside_the_scene(device, x, depths):
    _, point, depth = trace(dense(2, device), [x, 0.1, 0.1], [1.0, 0, 0], 2)
    assert point.tolist() == [69]
    assert depth[0].tolist() == pytest.approx(depths)


def test_a_ray_between_two_cells_hits_both(device):
    _, point, depth = trace(dense(1, device), [0, 0.5, 3], [0, 0, -1.0], 1)
    assert (point.tolist(), depth[:, 0].tolist()) == ([4, 3, 8, 7], [2, 3, 2, 3])


def test_training_goes_on_when_no_ray_hits(device):
    ray, point, depth = trace(dense(2, device), [6.0, 6, 6], [1.0, 0, 0], 2)
    assert (ray.shape, point.shape, depth.shape) == ((0,), (0,), (0, 2))
    feats = torch.rand(73, 4, device=device, requires_grad=True)
    colours, tau = feats[point].split([3, 1], 1)
    spc.exponential_integration(colours, tau, spc.mark_pack_boundaries(ray))[0].sum().backward()
    assert feats.grad.count_nonzero() == 0


def test_no_rays_and_no_cells(device):
    assert trace(dense(1, device), torch.ones(0, 3), torch.ones(0, 3), 1)[2].shape == (0, 2)
    empty = octree_of(torch.zeros(0, 3), 1, device)
    assert [len(trace(empty, [-2.0, 0, 0], [1.0, 0, 0], level)[0]) for level in (0, 1)] == [1, 0]


def test_bad_arguments():
    names = "octree", "point_hierarchy", "pyramid", "exsum", "origin", "direction", "level"
    good = dict(zip(names, (*dense(2, "cpu"), torch.ones(5, 3), torch.ones(5, 3), 2), strict=True))
    for error, message, name, value in [
        (ValueError, "level is 3", "level", 3),
        (ValueError, "level is -1", "level", -1),
        (ValueError, "origin has shape", "origin", torch.ones(5, 2)),
        (ValueError, "origin has shape", "origin", torch.ones(())),
        (ValueError, r"direction has shape \[4, 3\]", "direction", torch.ones(4, 3)),
        (ValueError, "direction is torch.float16", "direction", torch.ones(5, 3).half()),
        (TypeError, "origin is a list", "origin", [[0, 0, 0]]),
        (ValueError, "8 bytes", "octree", good["octree"][:8]),
        (ValueError, "exsum has 5", "exsum", good["exsum"][:5]),
        (ValueError, "point_hierarchy has 9 rows", "point_hierarchy", good["point_hierarchy"][:9]),
        (RuntimeError, "same device", "origin", torch.ones(5, 3, device="meta")),
    ]:
        with pytest.raises(error, match=message):
            spc.unbatched_raytrace(**(good | {name: value}))


def test_damaged_octrees_raise_or_stay_in_range():
    tree, origin, refused = sparse(60, 4, "cpu"), torch.randn(400, 3) * 2, 0
    for trial in range(300):
        octree, points, pyramid, exsum = damaged = [each.clone() for each in tree]
        target = damaged[trial % 4].view(-1)
        scale = 2 ** (trial % 31 + 1)
        target[torch.randint(len(target), (2,))] = torch.randint(-scale, scale, (2,)).to(target.dtype)
        if trial % 8 == 0:  # sums that agree with the damaged bytes
            exsum.copy_(spc.uint8_bits_sum(octree).cumsum(0))
        try:
            point = trace((octree, points, pyramid, exsum), origin, torch.rand(400, 3) - 0.5 - origin, 4)[1]
        except ValueError:
            refused += 1
        else:
            assert ((point >= 0) & (point < len(points))).all()
    assert refused > 150


def test_sums_that_make_a_loop_do_not_hang():
    """The ray takes only odd children, and from so far away all of them. Nodes 11 to 17 are their own children."""
    octree, _, _, exsum = tree = sparse(50, 15, "cpu")
    octree[0], octree[2], exsum[:3] = 0b11, 255, torch.tensor([2, 9, 17])
    octree[10:18], exsum[10:18:2], exsum[11:18:2] = 255, 9, 17
    with pytest.raises(ValueError, match="more nodes than the pyramid has"):
        trace(tree, [1e30, 1e30, 1], [-1.0, -1, 0], 15)


@pytest.mark.parametrize("damage", ["exsum[0] = 2**30", "octree[1:] = 1"])
def test_damaged_octrees_assert_in_a_subprocess(cuda, run_python, damage):
    result = run_python(f"""
        import torch
        from geomops import spc
        tree = spc.Spc.make_dense(3)
        octree, points, pyramid, exsum = tree.octrees, tree.point_hierarchies, tree.pyramids[0], tree.exsum
        {damage}
        origin = torch.full((1, 3), 2.0, device="cuda")
        print(spc.unbatched_raytrace(octree, points, pyramid, exsum, origin, -origin, 3)[0].cpu())
    """)
    assert result.returncode != 0
    assert "exsum is not the running count" in result.stdout + result.stderr


def test_the_op_agrees_with_its_fake(device):
    octree, points, _, exsum = dense(2, device)
    origin = torch.randn(20, 3, device=device)
    checks = "test_schema", "test_faketensor", "test_aot_dispatch_dynamic"
    args = octree, points, exsum, origin, -origin, 2, 2
    torch.library.opcheck(torch.ops.geomops_spc.raytrace.default, args, test_utils=checks)


@pytest.mark.parametrize("scale", [1, 1e-15, 1e15])
def test_float32_depths_are_those_of_float64_rounded(device, scale):
    origin = torch.randn(20_000, 3) * torch.tensor([2, 1e-3, 1])
    direction = (torch.rand(20_000, 3) * 2 - 1 - origin) * scale
    single, double = (
        trace(dense(3, device), origin.to(each), direction.to(each), 3) for each in (torch.float32, torch.float64)
    )
    assert len(single[2]) > 50_000
    assert torch.equal(single[2], double[2].float())
