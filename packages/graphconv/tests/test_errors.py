"""Bad input is refused with a message that names the cause."""

import re

import pytest
import torch

from geomops.graphconv import _C, Adjacency, GraphConv, gather_scatter, gather_scatter_python


def floats(*shape):
    return torch.ones(shape)


def longs(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def exactly(message):
    return f"^{re.escape(message)}$"


def raw(input, edges, directed=False):
    return _C.gather_scatter(input, edges, directed, False)


def weighted(weights):
    device = weights.device if torch.is_tensor(weights) else "cpu"
    return gather_scatter(floats(3, 2).to(device), longs(5, 2).to(device), weights=weights)


# Each has the faults of the ones after it too, since the order of the checks is part of the interface.
FAULTS = {
    "batched_input": (longs(2, 3, 4), floats(3), exactly("input can only have 2 dimensions.")),
    "vector_input": (longs(3), floats(3), exactly("input can only have 2 dimensions.")),
    "vector_edges": (longs(3, 4), floats(3), exactly("edges can only have 2 dimensions.")),
    "batched_edges": (longs(3, 4), floats(1, 2, 2), exactly("edges can only have 2 dimensions.")),
    "untransposed_edges": (longs(3, 4), floats(2, 5), exactly("edges must be of shape (num_edges, 2).")),
    "input_dtype": (longs(3, 4), longs(5, 2), "input.*float16.*float32"),
    "edges_dtype": (floats(3, 4), floats(5, 2), "(?=edges)(?=.*int32)(?=.*int64)"),
}


@pytest.mark.parametrize("case", FAULTS)
@pytest.mark.parametrize("function", [gather_scatter, gather_scatter_python])
def test_pytorch3d_messages_in_order(function, case, device):
    input, edges, message = FAULTS[case]
    with pytest.raises(ValueError, match=message):
        function(input.to(device), edges.to(device))


@pytest.mark.parametrize("case", FAULTS)
def test_the_raw_entry_point_checks_too(case, device):
    input, edges, _ = FAULTS[case]
    with pytest.raises(ValueError, match=r"input|edges"):
        raw(input.to(device), edges.to(device))


REFUSALS = {
    "input_array": (TypeError, "input.*ndarray", gather_scatter, floats(3, 2).numpy(), longs(1, 2)),
    "edges_list": (TypeError, "edges.*list", gather_scatter, floats(3, 2), [[0, 1]]),
    "unknown_reduction": (
        ValueError,
        "max",
        lambda *args: gather_scatter(*args, reduce="max"),
        floats(3, 2),
        longs(1, 2),
    ),
    "weights_length": (ValueError, r"(?=.*weights)(?=.*4)(?=.*5)", weighted, floats(4)),
    "weights_axes": (ValueError, "weights", weighted, floats(5, 1)),
    "weights_dtype": (ValueError, "weights.*float64", weighted, floats(5).double()),
    "weights_list": (TypeError, "weights", weighted, [1.0] * 5),
    "init": (ValueError, exactly('Invalid GraphConv initialization "x"'), GraphConv, 2, 2, "x"),
    "adjacency_shape": (ValueError, "edges", Adjacency, longs(2, 5), 3),
    "adjacency_dtype": (ValueError, "edges.*float32", Adjacency, floats(5, 2), 3),
    "adjacency_list": (TypeError, "edges", Adjacency, [[0, 1]], 3),
    "num_verts_negative": (ValueError, "num_verts|vertices", Adjacency, longs(0, 2), -1),
    "num_verts_past_limit": (ValueError, str(2**40), Adjacency, longs(1, 2), 2**40),
    "num_verts_float": (TypeError, "num_verts|float", Adjacency, longs(1, 2), 2.5),
    "faces_shape": (ValueError, "faces", Adjacency.from_faces, longs(5, 2), 3),
    "faces_dtype": (ValueError, "faces.*float32", Adjacency.from_faces, floats(5, 3), 3),
    "faces_list": (TypeError, "faces", Adjacency.from_faces, [[0, 1, 2]], 3),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals(case, device):
    error, message, function, *args = REFUSALS[case]
    with pytest.raises(error, match=message):
        function(*[each.to(device) if torch.is_tensor(each) else each for each in args])


def test_the_layer_refuses_a_batch(device):
    with pytest.raises(ValueError, match="only have 2 dimensions"):
        GraphConv(4, 4).to(device)(floats(2, 3, 4).to(device), longs(1, 2).to(device))


@pytest.mark.parametrize("count", [2**30, 2**31])
def test_more_edges_than_the_limit(count, device):
    with pytest.raises(ValueError, match="edges"):
        gather_scatter(floats(1, 1).to(device), longs(1, 2).to(device).expand(count, 2))


def test_a_tensor_without_storage(graph, device):
    input = floats(4, 2).to(device)
    input.untyped_storage().resize_(0)
    with pytest.raises((RuntimeError, ValueError), match=r"storage|memory|data"):
        gather_scatter(input, graph(longs(1, 2).to(device), 4))


@pytest.mark.parametrize("other", ["meta", "cuda"])
def test_mixed_devices(other, graph, request):
    if other == "cuda":
        request.getfixturevalue("cuda")
    input, edges = floats(3, 2), graph(longs(5, 2), 3)
    with pytest.raises(RuntimeError, match="same device"):
        gather_scatter(input.to(other), edges)
    with pytest.raises(RuntimeError, match="same device"):
        gather_scatter(input, longs(5, 2).to(other))
    with pytest.raises(RuntimeError, match="same device"):
        gather_scatter(input, edges, weights=floats(5).to(other))


@pytest.mark.parametrize("rows", [0, 3])
def test_the_layer_checks_devices_first(rows, graph, cuda):
    verts, edges = floats(rows, 2), graph(longs(0, 2), rows)
    for args in [(verts.to(cuda), edges), (verts, edges.to(cuda))]:
        with pytest.raises(ValueError, match=exactly("verts and edges tensors must be on the same device.")):
            GraphConv(2, 2)(*args)


@pytest.mark.parametrize("function", [gather_scatter, raw])
@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize("bad", [-1, 3, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize(("count", "width"), [(5, 1), (40_000, 64)], ids=["small", "large"])
def test_a_bad_edge_is_named(function, column, bad, count, width, directed):
    edges = longs(count, 2)
    edges[-2, column] = bad
    with pytest.raises(IndexError, match=rf"edges\[{count - 2}\b.*{bad}\b"):
        function(floats(3, width), edges, directed)


@pytest.mark.parametrize("edge", [[0, -1], [-1, 0], [0, 3], [3, 0]], ids=str)
def test_bad_edges_elsewhere(edge, directed):
    edges = torch.tensor([edge])
    with pytest.raises(IndexError):
        gather_scatter_python(floats(3, 2), edges, directed)
    with pytest.raises(IndexError, match="edges"):
        gather_scatter(floats(3, 2), edges, directed, reduce="mean", weights=floats(1))
    with pytest.raises(IndexError, match="edges"):
        GraphConv(2, 2, directed=directed)(floats(3, 2), edges)
    with pytest.raises(IndexError, match="edges"):
        gather_scatter(floats(0, 2), edges, directed)


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(("edge", "deterministic"), [([3, 0], False), ([0, -1], False), ([0, 3], True)], ids=str)
def test_a_bad_edge_on_cuda_is_a_device_assertion(edge, deterministic, run_python):
    result = run_python(f"""
        import torch
        from geomops.graphconv import gather_scatter
        torch.use_deterministic_algorithms({deterministic})
        gather_scatter(torch.ones(3, 8, device="cuda"), torch.tensor([[0, 1], {edge}], device="cuda"), True)
        torch.cuda.synchronize()
    """)
    assert result.returncode != 0
    assert "device-side assert" in result.stderr
