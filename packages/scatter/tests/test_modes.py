"""PyTorch's global switches, threads, and the promise of the same bits on every run."""

import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from geomops.scatter import Groups, dynamic_scatter, scatter, scatter_softmax, segment_csr, voxelization


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_inference_mode(call, device, example):
    src, index = example(device)
    with torch.inference_mode():
        result = call(src.clone(), index.clone())
    torch.testing.assert_close(result, call(src, index))


def test_no_grad(call, device, example):
    src, index = example(device)
    with torch.no_grad():
        assert not call(src.requires_grad_(), index).requires_grad


def test_inputs_are_left_alone(call, device, example, with_gradient):
    args = example(device)
    before = tuple(each.clone() for each in args)
    with_gradient(call, *args)
    torch.testing.assert_close(args, before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(call, dtype, device, example, assert_matches):
    src, index = example(device)
    linear = torch.nn.Linear(4, 8, device=device)
    with torch.autocast(device.type, dtype):
        hidden = linear(src)
        result = call(hidden, index)
        assert call(src, index).dtype == torch.float32
    assert result.dtype == dtype
    expected = call(hidden, index)
    assert_matches(result, expected)
    grad = torch.randn_like(result)
    gradients = [torch.autograd.grad(each, linear.weight, grad, retain_graph=True)[0] for each in (result, expected)]
    assert_matches(*gradients, tolerance=torch.finfo(dtype).eps)


def test_default_dtype_and_device_are_ignored(call, device, example, with_gradient):
    args = example(device)
    expected = with_gradient(call, *args)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            actual = with_gradient(call, *args)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(actual, expected)


def test_lazily_negated_input(call, device, example):
    src, index = example(device)
    torch.testing.assert_close(call(torch.complex(src, src).conj().imag, index), call(-src, index))


def test_deterministic_mode_repeats_bit_for_bit(call, deterministic, device, example, with_gradient):
    args = example(device, 20_000, 3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        first, *others = [with_gradient(call, *args) for _ in range(3)]
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def uneven_results(src, index):
    """Results whose rounding depends on the order of their sums."""
    indptr = torch.tensor([0, 5, len(src) // 3, len(src)], device=src.device)
    pooled = dynamic_scatter(src, index[:, None], "mean")[0], Groups(index).reduce(src, "sum")
    return *pooled, segment_csr(src, indptr)


def uneven_problem(rows, columns, device):
    return torch.randn(rows, columns, device=device), torch.randint(-900, 900, [rows], device=device).clamp(min=0)


@pytest.mark.parametrize("columns", [3, 32])
def test_sorted_reductions_repeat_bit_for_bit_in_any_mode(columns, device):
    args = uneven_problem(50_000, columns, device)
    torch.testing.assert_close(uneven_results(*args), uneven_results(*args), rtol=0, atol=0)


@pytest.mark.parametrize("how", ["sum", "mean"])
def test_large_wide_index_sums_repeat_bit_for_bit_in_any_mode(how, cuda, assert_matches):
    src, index = uneven_problem(450_000, 64, cuda)
    first, *others = [scatter(src, index, 0, dim_size=900, reduce=how) for _ in range(3)]
    assert all(torch.equal(other, first) for other in others)
    expected = src.new_zeros(900, 64, dtype=torch.float64).index_add_(0, index, src.double())
    assert_matches(first, expected / index.bincount()[:, None] if how == "mean" else expected)


@pytest.mark.parametrize("columns", [3, 32])
def test_cpu_results_do_not_depend_on_the_thread_count(columns, set_threads):
    src, index = uneven_problem(100_000, columns, "cpu")
    results = []
    for threads in (1, 2, 3):
        set_threads(threads)
        by_index = [scatter(src, index, 0, reduce=how) for how in ("sum", "mean", "max")]
        hard = voxelization(src, [0.1] * 3, [-2, -2, -2, 2, 2, 2], 3)
        results.append([*uneven_results(src, index), *by_index, scatter_softmax(src, index, 0), *hard])
    for other in results[1:]:
        assert all(map(torch.equal, other, results[0]))


def test_calls_from_several_python_threads(device):
    problems = [uneven_problem(20_000 + 1000 * each, 4, device) for each in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda args: uneven_results(*args), problems))
    torch.testing.assert_close(results, [uneven_results(*args) for args in problems], rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("threads", [1, 3])
def test_a_new_python_thread_follows_set_num_threads(threads, set_threads):
    points = torch.rand(500_000, 4)

    def helpers_started():
        before = set(os.listdir("/proc/self/task"))
        voxelization(points, [0.1] * 3, [0, 0, 0, 1, 1, 1], -1)
        return len(set(os.listdir("/proc/self/task")) - before)

    set_threads(threads)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(helpers_started).result() == threads - 1


def voxelize_sample(points):
    return voxelization(points, [0.1] * 3, [0, 0, 0, 1, 1, 1], 2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_data_loader_after_threads_have_run(set_threads):
    set_threads(2)
    points = torch.rand(200_000, 4)
    expected = voxelize_sample(points)
    loader = torch.utils.data.DataLoader(
        [points], None, num_workers=1, collate_fn=voxelize_sample, multiprocessing_context="fork", timeout=60
    )
    torch.testing.assert_close(list(loader), [expected])
