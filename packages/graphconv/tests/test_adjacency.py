"""A graph that is built and checked once."""

import copy
import io
import pickle

import pytest
import torch

from geomops.graphconv import Adjacency, GraphConv, gather_scatter, reference


@pytest.fixture
def assert_holds(values):
    """The adjacency has these edges in this order, which is the order of their weights."""

    def check(adjacency, edges, num_verts, directed):
        assert (adjacency.num_verts, adjacency.num_edges, adjacency.directed) == (num_verts, len(edges), directed)
        assert adjacency.device == edges.device
        assert adjacency.edges.tolist() == edges.tolist()
        input, weights = values(num_verts, 3).to(edges.device).requires_grad_(), values(len(edges)).to(edges.device)
        outputs = (
            gather_scatter(input, adjacency, weights=weights),
            reference.gather_scatter(input, edges, directed, weights=weights),
        )
        assert torch.equal(*outputs)
        assert torch.equal(*[torch.autograd.grad(each, input, input.detach())[0] for each in outputs])

    return check


@pytest.fixture
def edges(device):
    return torch.randint(20, [50, 2], device=device)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_attributes(dtype, directed, edges, assert_holds):
    assert_holds(Adjacency(edges=edges.to(dtype), num_verts=25, directed=directed), edges, 25, directed)
    assert Adjacency(edges, 20).directed is False


def test_later_edits_change_nothing(directed, edges, assert_holds):
    given = edges.clone()
    adjacency = Adjacency(given, 20, directed)
    given.zero_()
    adjacency.edges.zero_()
    assert_holds(adjacency, edges, 20, directed)
    assert_holds(pickle.loads(pickle.dumps(adjacency)), edges, 20, directed)


def test_copies(directed, edges, assert_holds):
    adjacency, file = Adjacency(edges, 25, directed), io.BytesIO()
    torch.save(adjacency, file)
    file.seek(0)
    for twin in (pickle.loads(pickle.dumps(adjacency)), copy.deepcopy(adjacency), torch.load(file, weights_only=False)):
        assert_holds(twin, edges, 25, directed)


def test_a_pickle_holds_only_the_inputs_and_a_version(edges):
    state = Adjacency(edges, 20).__getstate__()
    assert [each.tolist() for each in state.values() if torch.is_tensor(each)] == [edges.tolist()]
    assert state["version"] == 1
    with pytest.raises(ValueError, match="version"):
        Adjacency.__new__(Adjacency).__setstate__(state | {"version": 2})


def test_to(directed, edges, assert_holds):
    adjacency = Adjacency(edges, 20, directed)
    on_cpu = adjacency.to("cpu")
    assert_holds(on_cpu, edges.cpu(), 20, directed)
    assert_holds(on_cpu.to(edges.device), edges, 20, directed)
    assert_holds(adjacency, edges, 20, directed)


def test_a_cpu_adjacency_with_a_hub_moves_to_the_gpu(directed, cuda):
    edges = torch.randint(-3000, 3000, [30_000, 2]).clamp(min=0)
    input = torch.randint(9, [3000, 8], device=cuda).float()
    output = gather_scatter(input, Adjacency(edges, 3000, directed).to(cuda))
    assert torch.equal(output, reference.gather_scatter(input, edges.to(cuda), directed))


def test_a_contradicting_direction_is_refused(directed, edges):
    adjacency, input = Adjacency(edges, 20, directed), torch.ones(20, 2, device=edges.device)
    with pytest.raises(ValueError, match="directed"):
        gather_scatter(input, adjacency, not directed)
    with pytest.raises(ValueError, match="directed"):
        GraphConv(2, 2, directed=not directed).to(edges.device)(input, adjacency)


@pytest.mark.parametrize("rows", [19, 21])
def test_another_vertex_count_is_refused(rows, edges):
    with pytest.raises(ValueError, match=rf"(?=.*{rows})(?=.*20)"):
        gather_scatter(torch.ones(rows, 2, device=edges.device), Adjacency(edges, 20))


@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize("bad", [-1, 20, 2**32 + 1])
def test_a_bad_edge_is_named(column, bad, directed, edges):
    edges[37, column] = bad
    with pytest.raises(IndexError, match=rf"edges\[37\b.*{bad}\b"):
        Adjacency(edges, 20, directed)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_from_faces_has_each_mesh_edge_once(dtype, device, assert_holds):
    faces = torch.stack([torch.randperm(12)[:3] for _ in range(30)])
    sides = {tuple(sorted([face[corner - 1], face[corner]])) for face in faces.tolist() for corner in range(3)}
    adjacency = Adjacency.from_faces(faces.to(device, dtype).t().contiguous().t(), 14)
    assert sorted(tuple(sorted(edge)) for edge in adjacency.edges.tolist()) == sorted(sides)
    assert_holds(adjacency, adjacency.edges, 14, False)


def test_from_faces_with_vertex_pairs_past_32_bits(device):
    faces = torch.tensor([[99_999, 99_998, 0], [99_998, 99_999, 70_000]], dtype=torch.int32, device=device)
    degree = gather_scatter(torch.ones(100_000, 1, device=device), Adjacency.from_faces(faces=faces, num_verts=100_000))
    assert degree[[0, 70_000, 99_998, 99_999], 0].tolist() == [2, 2, 3, 3]
    assert degree.sum() == 10


@pytest.mark.parametrize("num_verts", [0, 3])
def test_from_no_faces(num_verts, device, assert_holds):
    nothing = torch.zeros(0, 3, dtype=torch.int64, device=device)
    assert_holds(Adjacency.from_faces(nothing, num_verts), nothing[:, :2], num_verts, False)


@pytest.mark.parametrize("bad", [-1, 4])
def test_a_bad_face_is_named(bad, device):
    with pytest.raises(IndexError, match=r"faces\[1\b"):
        Adjacency.from_faces(torch.tensor([[0, 1, 2], [1, bad, 3]], device=device), 4)
