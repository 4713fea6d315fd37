"""Streams, CUDA graphs, waits, memory and sizes that only a GPU reaches."""

import pytest
import torch

from geomops.scatter import Groups, dynamic_scatter, scatter, voxelization

GRID = [0.5, 0.5, 0.5], [-2, -2, -2, 2, 2, 2]


def encode(groups, feats):
    centred = feats - groups.gather(groups.reduce(feats, "mean"))
    return groups.reduce(centred, "max") + groups.reduce(feats, "sum") - groups.reduce(feats, "min")


def assert_replays(step, inputs, make_inputs):
    """Captures ``step(*inputs)`` and replays it on new inputs. A wait for the device would fail the capture."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(*inputs)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(*inputs)
    for _ in range(3):
        for static, fresh in zip(inputs, make_inputs(), strict=True):
            static.copy_(fresh)
        graph.replay()
        torch.testing.assert_close(results, step(*inputs), rtol=1e-9, atol=1e-9)


def on_a_busy_side_stream(step, inputs):
    """The inputs arrive late on a side stream, so a kernel on any other stream would read zeros."""
    late = [torch.zeros_like(each) for each in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A first allocation on this stream could wait for the whole device, and hide the fault.
        step(*inputs)
        torch.cuda._sleep(30_000_000)
        for target, source in zip(late, inputs, strict=True):
            target.copy_(source)
        results = step(*late)
    torch.cuda.synchronize()
    return results


@pytest.mark.usefixtures("either_mode")
def test_side_stream(call, cuda, example, with_gradient):
    inputs = example(cuda, 10_000, 8, torch.float64)
    results = on_a_busy_side_stream(lambda *args: with_gradient(call, *args), inputs)
    torch.testing.assert_close(results, with_gradient(call, *inputs))


@pytest.mark.parametrize("max_points", [-1, 5])
def test_voxelization_on_a_side_stream(max_points, cuda):
    points = torch.randn(10_000, 4, device=cuda)
    results = on_a_busy_side_stream(lambda points: voxelization(points, *GRID, max_points), [points])
    torch.testing.assert_close(results, voxelization(points, *GRID, max_points))


def test_two_streams_at_once(cuda, example):
    problems = [example(cuda, 100_000 + 9000 * each, 8) for each in range(6)]
    expected = [scatter(src, index, 0, dim_size=16, reduce="max") for src, index in problems]
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)
    for turn, (src, index) in enumerate(problems):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(scatter(src, index, 0, dim_size=16, reduce="max"))
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected)


@pytest.mark.usefixtures("either_mode")
@pytest.mark.parametrize("rows", [40, 20_000])
def test_cuda_graph(sized_call, rows, cuda, example, with_gradient):
    def make_inputs():
        return example(cuda, rows, 8, torch.float64)

    assert_replays(lambda *args: with_gradient(sized_call, *args), make_inputs(), make_inputs)


def test_dynamic_voxelization_in_a_cuda_graph(cuda):
    def make_inputs():
        return [torch.randn(1000, 4, device=cuda)]

    assert_replays(lambda points: voxelization(points, *GRID, -1), make_inputs(), make_inputs)


def test_groups_of_coordinates_are_used_in_a_cuda_graph(cuda, with_gradient):
    def make_inputs():
        return [torch.randn(20_000, 8, dtype=torch.float64, device=cuda)]

    groups = Groups(torch.randint(-1, 4, [20_000, 3], device=cuda))
    assert_replays(lambda feats: with_gradient(lambda x: encode(groups, x), feats), make_inputs(), make_inputs)


def test_groups_of_an_index_are_made_in_a_cuda_graph(cuda, example, with_gradient):
    def make_inputs():
        return example(cuda, 20_000, 8, torch.float64)

    def step(feats, index):
        groups = Groups(index, 20)
        return *with_gradient(lambda x: encode(groups, x), feats), groups.counts, groups.inverse, groups.keys

    assert_replays(step, make_inputs(), make_inputs)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_groups_never_wait_once_made(cuda, example, with_gradient):
    feats, index = example(cuda, 1000)
    by_coordinates = Groups(index[:, None])
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [
            (with_gradient(lambda x, groups=groups: encode(groups, x), feats), len(groups), groups.counts)
            for groups in (by_coordinates, Groups(index, 16))
        ]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(*results)


@pytest.mark.usefixtures("cuda")
def test_capturing_a_size_that_depends_on_the_data_is_refused(run_python):
    result = run_python("""
        import torch
        from geomops.scatter import dynamic_scatter, voxelization
        points, coors = torch.ones(9, 4, device="cuda"), torch.ones(9, 3, dtype=torch.int32, device="cuda")
        for call in (lambda: dynamic_scatter(points, coors), lambda: voxelization(points, [1] * 3, [0] * 3 + [4] * 3)):
            call()
            try:
                with torch.cuda.graph(torch.cuda.CUDAGraph()):
                    call()
            except RuntimeError as error:
                print("refused:", error)
            print("voxels:", len(call()[0]))
    """)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert lines[1::2] == ["voxels: 1"] * 2
    assert all(line.startswith("refused:") and "CUDA graph" in line for line in lines[::2])


def bytes_beyond_results(step):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = step()
    return torch.cuda.max_memory_allocated() - before - sum(each.nbytes for each in results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("groups", [1, 1000])
@pytest.mark.parametrize("how", ["sum", "mean", "max"])
@pytest.mark.parametrize("keyed_by", ["index", "coordinates"])
def test_scratch_does_not_grow_with_rows_times_channels(keyed_by, how, groups, dtype, cuda):
    src = torch.randn(200_000, 512, dtype=dtype, device=cuda, requires_grad=True)
    index = torch.randint(groups, [200_000], device=cuda)
    results = []

    def forward():
        by_index = keyed_by == "index"
        results.append(scatter(src, index, 0, reduce=how) if by_index else dynamic_scatter(src, index[:, None], how)[0])
        return results

    # Even a mask of one byte an entry would break this limit.
    limit = src.numel() // 2
    assert bytes_beyond_results(forward) < limit
    assert bytes_beyond_results(lambda: torch.autograd.grad(results[0], src, results[0].detach())) < limit


@pytest.mark.parametrize("how", ["sum", "max"])
def test_offsets_past_32_bits(how, cuda):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GB of free GPU memory")
    rows = 2**21 + 8
    src = torch.zeros(rows, 1024, dtype=torch.float16, device=cuda)
    src[-1] = 3
    index = torch.arange(rows, device=cuda) % 8
    result = scatter(src.requires_grad_(), index, 0, dim_size=8, reduce=how)
    assert result.tolist() == [[0] * 1024] * 7 + [[3] * 1024]
    (grad,) = torch.autograd.grad(result, src, result.detach())
    assert torch.equal(grad[-8:], result)
    del src, result, grad
    torch.cuda.empty_cache()


def test_a_gpu_that_is_not_the_current_one(call, example, with_gradient):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    args = example("cuda:1")
    expected = with_gradient(call, *[each.cpu() for each in args])
    torch.testing.assert_close(with_gradient(call, *args), expected, check_device=False)
    assert torch.cuda.current_device() == 0
