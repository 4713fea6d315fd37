"""The ops on octrees under the dispatcher, the compiler, side streams and CUDA graphs."""

import pytest
import torch

from geomops import spc

OPS = torch.ops.geomops_spc


@pytest.fixture
def scene(device, cube):
    """A function of positions and corner features that queries, interpolates and convolves, and its arguments."""
    tree = spc.Spc.make_dense(3, device)
    cells, pyramid = tree.point_hierarchies, tree.pyramids[0]
    trinkets = spc.unbatched_make_trinkets(cells, pyramid, *spc.unbatched_make_dual(cells, pyramid))[0]
    layer = spc.Conv3d(8, 8, cube(3, 1)).to(device)
    octrees, exsum, structure = tree.octrees, tree.exsum, tree.to_dict()

    def step(coords, feats, convolve=lambda rows: layer(**structure, level=3, input=rows)[0]):
        pidx = spc.unbatched_query(octrees, exsum, coords, 3)
        return convolve(spc.unbatched_interpolate_trilinear(coords[:, None], pidx, cells, trinkets, feats, 3)[:, 0])

    leaves = torch.randn(512, 3, device=device) / 2, torch.randn(729, 8, device=device)
    return step, [leaf.requires_grad_() for leaf in leaves], tree, layer


def with_gradients(step, leaves):
    out = step(*leaves)
    return out.detach(), *torch.autograd.grad(out.sin().sum(), leaves)


def test_fakes_and_schemas(device, cube):
    tree = spc.Spc(*spc.random_spc_octrees(1, 2, device))
    octree, exsum, cells, starts = tree.octrees, tree.exsum, tree.point_hierarchies, tree.pyramids[0, 1].tolist()
    dual, dual_pyramid = spc.unbatched_make_dual(cells, tree.pyramids[0])
    trinkets = spc.unbatched_make_trinkets(cells, tree.pyramids[0], dual, dual_pyramid)[0]
    coords, feats, grad = (
        torch.rand(*shape, device=device).requires_grad_() for shape in [(2, 2, 3), (125, 3), (4, 3)]
    )
    samples = coords, torch.tensor([starts[2], -1], device=device), cells, trinkets
    calls = {
        "points_to_morton": (cells,),
        "morton_to_points": (exsum,),
        "grid_places": (cells, starts, 2, 1),
        "points_to_octree": (cells, 2, False),
        "sum_rows": (grad, torch.tensor([0, 2, 2, 0], device=device), 3),
        "scan_octrees": (octree, [len(octree)]),
        "generate_points": (octree, exsum, starts, 2),
        "query": (octree, exsum, cells, 2, True),
        "make_dual": (cells, starts),
        "make_trinkets": (cells, dual, starts, dual_pyramid[1].tolist()),
        "blend": (*samples, feats, 2, 0),
        "spread": (*samples, grad, 125, 2, 0),
        "slopes": (*samples, feats, grad, 2, 0),
        "find_neighbours": (octree, exsum, cells, cube(2, 0, device), starts, 2, 2, 1, False, False),
    }
    for name, arguments in calls.items():
        torch.library.opcheck(getattr(OPS, name).default, arguments, test_utils=("test_schema", "test_faketensor"))


def test_compiles_whole_with_a_table(scene):
    step, leaves, tree, layer = scene
    table = spc.neighbour_table(**tree.to_dict(), level=3, kernel_vectors=layer.kernel_vectors)

    def whole(coords, feats):
        return step(coords, feats, lambda rows: spc.convolve(rows, layer.weight, table, layer.bias))

    compiled = torch.compile(whole, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, leaves), with_gradients(step, leaves))


def test_compiles_in_parts_with_a_layer(scene):
    step, leaves, *_ = scene
    compiled = torch.compile(step, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, leaves), with_gradients(step, leaves))


def test_deterministic_mode(device, deterministic, scene):
    step, leaves, *_ = scene
    torch.testing.assert_close(with_gradients(step, leaves), with_gradients(step, leaves), rtol=0, atol=0)
    tree = spc.unbatched_pointcloud_to_spc(leaves[0], 2, leaves[0])
    assert spc.Spc.from_features(spc.to_dense(**tree.to_dict(), input=tree.features)).features.equal(tree.features)


@pytest.mark.parametrize("device", ["cuda"])
def test_a_training_step_is_captured(cuda, scene):
    step, leaves, *_ = scene
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        with_gradients(step, leaves)
    with torch.cuda.graph(graph, stream=stream):
        captured = with_gradients(step, leaves)
    with torch.no_grad():
        leaves[0].neg_()
    graph.replay()
    torch.testing.assert_close(captured, with_gradients(step, leaves), rtol=0, atol=0)
