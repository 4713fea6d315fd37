"""Streams, CUDA graphs, waits, memory and sizes that only a GPU reaches."""

import copy

import pytest
import torch

from geomops.graphconv import Adjacency, GraphConv, gather_scatter


def capture(step):
    """Runs ``step`` once, then captures it. A wait for the device would fail the capture."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    recording = torch.cuda.CUDAGraph()
    with torch.cuda.graph(recording):
        results = step()
    return recording, results


def test_side_stream(call, graph, cuda, example, with_gradient):
    def step(input, edges):
        return with_gradient(call, input, graph(edges, 2000, call.directed))

    call.to(cuda)
    inputs = example(cuda, 2000, 10_000)
    late = [torch.zeros_like(each) for each in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A first allocation on this stream could wait for the whole device, and hide the fault.
        step(*inputs)
        edges = graph(late[1].copy_(inputs[1]), 2000, call.directed)
        late[1].zero_()
        # The inputs arrive late, so a kernel on any other stream would read zeros.
        torch.cuda._sleep(30_000_000)
        for target, source in zip(late, inputs, strict=True):
            target.copy_(source)
        results = with_gradient(call, late[0], edges)
    torch.cuda.synchronize()
    torch.testing.assert_close(results, step(*inputs))


@pytest.mark.parametrize(("verts", "count"), [(20, 50), (3000, 20_000)])
def test_cuda_graph(call, verts, count, graph, cuda, example, with_gradient):
    call.to(cuda)
    input, edges = example(cuda, verts, count)
    given = graph(edges, verts, call.directed)
    recording, results = capture(lambda: with_gradient(call, input, given))
    for _ in range(3):
        input.normal_()
        edges.random_(verts)  # which an Adjacency ignores, and raw edges must follow
        recording.replay()
        torch.testing.assert_close(results, with_gradient(call, input, given))


class Trainer:
    def __init__(self, layers):
        self.layers = layers
        self.optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)

    def step(self, verts, edges):
        self.optimizer.zero_grad()
        hidden = self.layers[0](verts, edges).tanh()
        loss = (self.layers[1](hidden, edges) - verts).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


@pytest.mark.parametrize(("verts", "count", "width"), [(100, 300, 16), (50_000, 400_000, 128)], ids=["small", "large"])
def test_a_whole_training_step_in_a_cuda_graph(verts, count, width, directed, graph, cuda, example):
    layers = torch.nn.ModuleList([GraphConv(4, width, directed=directed), GraphConv(width, 4, directed=directed)])
    layers.to(cuda, torch.float64)
    recorded, eager = Trainer(layers), Trainer(copy.deepcopy(layers))
    input, edges = example(cuda, verts, count)
    given = graph(edges, verts, directed)

    recording, loss = capture(lambda: recorded.step(input, given))
    eager.step(input, given)
    for _ in range(3):
        input.normal_()
        edges.random_(verts)
        recording.replay()
        torch.testing.assert_close(loss, eager.step(input, given))
    torch.testing.assert_close(recorded.layers.state_dict(), eager.layers.state_dict())


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nothing_waits_for_the_device(call, graph, cuda, example, with_gradient):
    input, edges = example(cuda)
    expected = with_gradient(call.to(cuda), input, edges)
    given = graph(edges, 20, call.directed)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = with_gradient(call, input, given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(results, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("star", [False, True], ids=["even", "star"])
@pytest.mark.parametrize("weighted", [False, True], ids=["sum", "weighted_mean"])
def test_scratch_does_not_grow_with_edges_times_channels(weighted, star, dtype, graph, cuda):
    input = torch.randn(2000, 512, dtype=dtype, device=cuda, requires_grad=True)
    edges = torch.randint(2000, [200_000, 2], device=cuda)
    edges[:, 0] *= not star
    weights = torch.rand(200_000, dtype=dtype, device=cuda, requires_grad=True) if weighted else None
    given = graph(edges, 2000)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = gather_scatter(input, given, reduce="mean" if weighted else "sum", weights=weights)
    output.backward(output.detach())
    # One byte for each channel of each edge would break this limit.
    assert torch.cuda.max_memory_allocated() - before < 200_000 * 512


def test_offsets_past_32_bits(graph, cuda):
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GB of free GPU memory")
    verts = 2**21 + 8
    input = torch.zeros(verts, 1024, dtype=torch.float16, device=cuda)
    input[-1], input[5] = 3, 2
    output = gather_scatter(input, graph(torch.tensor([[5, verts - 1]], device=cuda), verts))
    ends = output[[0, 5, -2, -1]].tolist()
    del input, output
    torch.cuda.empty_cache()
    assert ends == [[value] * 1024 for value in (0, 3, 0, 2)]


def test_a_gpu_that_is_not_the_current_one(call, example, with_gradient):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    input, edges = example("cpu")
    expected = with_gradient(call, input, edges)
    for given in (edges, Adjacency(edges, 20, call.directed)):
        actual = with_gradient(call.to("cuda:1"), input.to("cuda:1"), given.to("cuda:1"))
        torch.testing.assert_close(actual, expected, check_device=False)
    assert torch.cuda.current_device() == 0
