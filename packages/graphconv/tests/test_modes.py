"""PyTorch's global switches, threads, and the promise of the same bits on every run."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from geomops.graphconv import Adjacency, gather_scatter, reference


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def uneven_problem(verts, count, width, device):
    """Vertex 0 is at half of all the edges' ends."""
    edges = torch.randint(-verts, verts, [count, 2], device=device).clamp(min=0)
    return torch.randn(verts, width, device=device), edges


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_without_gradients(call, mode, graph, device, example):
    input, edges = example(device)
    expected = call.to(device)(input.requires_grad_(), edges)
    with mode():
        result = call(input, graph(edges.clone(), 20, call.directed))
    assert not result.requires_grad
    torch.testing.assert_close(result, expected)


def test_inputs_are_left_alone(call, graph, device, example, with_gradient):
    input, edges = example(device)
    before = input.clone(), edges.clone()
    with_gradient(call.to(device), input, graph(edges, 20, call.directed))
    torch.testing.assert_close((input, edges), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_leaves_the_sum_in_its_inputs_dtype(dtype, float_dtype, graph, device, example, values):
    input, weights, edges = values(20, 4, dtype=float_dtype), values(50, dtype=float_dtype), example(device)[1]
    with torch.autocast(device.type, dtype):
        output = gather_scatter(input, graph(edges, 20), weights=weights)
    expected = reference.gather_scatter(input.double(), edges, weights=weights)
    torch.testing.assert_close(output, expected.to(float_dtype), rtol=0, atol=0)


def test_default_dtype_and_device_are_ignored(call, graph, device, example, with_gradient):
    call.to(device, torch.float32)
    input, edges = example(device, dtype=torch.float32)
    expected = with_gradient(call, input, edges)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            actual = with_gradient(call, input, graph(edges, 20, call.directed))
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_lazily_negated_input(call, device, example):
    input, edges = example(device)
    torch.testing.assert_close(call.to(device)(torch.complex(input, input).conj().imag, edges), call(-input, edges))


@pytest.mark.filterwarnings("error")
def test_deterministic_mode_repeats_bit_for_bit(call, deterministic, device, example, with_gradient):
    args = example(device, 1000, 20_000, torch.float32)
    first, *others = [with_gradient(call.to(device, torch.float32), *args) for _ in range(3)]
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_an_adjacency_repeats_bit_for_bit_in_any_mode(call, device, with_gradient):
    call.to(device, torch.float32)
    input, edges = uneven_problem(1000, 20_000, 4, device)
    first, *others = [with_gradient(call, input, Adjacency(edges, 1000, call.directed)) for _ in range(3)]
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_large_wide_sums_repeat_bit_for_bit_in_any_mode(directed, cuda, with_gradient, assert_matches):
    input, edges = uneven_problem(100_000, 600_000, 128, cuda)
    first, *others = [with_gradient(gather_scatter, input, edges, directed) for _ in range(3)]
    for other in others:
        assert all(map(torch.equal, other, first))
    expected = reference.gather_scatter(input.double(), edges, directed)
    assert_matches(first[0][:1], expected[:1])
    assert torch.allclose(first[0][1:].double(), expected[1:], atol=1e-4)


@pytest.mark.parametrize("width", [3, 32])
def test_cpu_results_do_not_depend_on_the_thread_count(width, directed, graph, set_threads):
    input, edges = uneven_problem(10_000, 60_000, width, "cpu")
    weights, grad = torch.randn(60_000, requires_grad=True), torch.randn_like(input)
    input.requires_grad_()
    results = []
    for threads in (1, 2, 3):
        set_threads(threads)
        given = graph(edges, 10_000, directed)
        plain = gather_scatter(input, given, directed)
        weighted = gather_scatter(input, given, directed, reduce="mean", weights=weights)
        results.append([plain, weighted, *torch.autograd.grad(plain + weighted, [input, weights], grad)])
    for other in results[1:]:
        assert all(map(torch.equal, other, results[0]))


def test_python_threads_share_an_adjacency(directed, device):
    input, edges = uneven_problem(5000, 30_000, 8, device)
    adjacency, inputs = Adjacency(edges, 5000, directed), [input + each for each in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda input: gather_scatter(input, adjacency), inputs))
    torch.testing.assert_close(results, [gather_scatter(each, adjacency) for each in inputs], rtol=0, atol=0)
