"""Calls from several threads, each on its own stream, give the bits of one thread."""

import contextlib
import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from geomops import correlation, graphconv, scatter, spc
from geomops import sparsetensor as ME

THREADS = 4


@pytest.fixture(autouse=True)
def _switching_often(deterministic):
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def at_once(work, device, own_streams=True):
    """The results of `work(0)`, `work(1)` and so on, which start together."""
    start, on_streams = threading.Barrier(THREADS), own_streams and device.type == "cuda"
    if on_streams:
        torch.cuda.synchronize()

    def run(number):
        with torch.cuda.stream(torch.cuda.Stream()) if on_streams else contextlib.nullcontext():
            start.wait()
            return [each.detach().cpu() for each in work(number)]

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, [each.detach().cpu() for each in expected], rtol=0, atol=0, equal_nan=True)


def with_gradients(result, *inputs):
    return [result, *torch.autograd.grad(result, inputs, result.detach().cos())]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_every_public_call(public_calls, device, tensors_in):
    """On the CPU every thread makes every call. On a GPU they share them out."""

    def work(number):
        calls = list(public_calls.values())[slice(None) if device.type == "cpu" else slice(number, None, THREADS)]
        return [each for call in calls for each in tensors_in(call.function(**call.on(device)))]

    for number, results in enumerate(at_once(work, device)):
        assert_same_bits(results, work(number))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_kernels_that_overlap(dtype, device):
    """Each thread has its own values, and all share the structures that are built to be used again."""
    rows = 80_000 if device.type == "cuda" else 4000
    index, edges = torch.randint(50, [rows], device=device), torch.randint(rows, [3 * rows, 2], device=device)
    groups, graph, boundaries = scatter.Groups(index, 50), graphconv.Adjacency(edges, rows), index == index[0]
    cells = (
        torch.randint(64, [rows, 4], device=device, dtype=torch.int32) // torch.tensor([32, 1, 1, 1]).to(index).int()
    )
    table = spc.NeighbourTable(torch.stack([torch.randperm(rows, device=device) for _ in range(3)]), rows)
    inputs = torch.randn(THREADS, rows, 32).to(device, dtype)
    weight = torch.randn(3, 32, 64).to(device, dtype).requires_grad_()
    block = ME.modules.resnet_block.BasicBlock(32, 32, dimension=3).to(device, dtype)
    calls = [
        lambda x: scatter.scatter_sum(x, index, 0),
        lambda x: scatter.dynamic_scatter(x, cells, "mean")[0],
        lambda x: groups.reduce(x, "max"),
        lambda x: graphconv.gather_scatter(x, edges),
        lambda x: graphconv.gather_scatter(x, graph),
        lambda x: correlation.Correlation(max_displacement=3)(*x.view(2, 2, 32, -1, 40)),
        lambda x: spc.sum_reduce(x, boundaries),
        lambda x: spc.convolve(x, weight, table),
        lambda x: copy.deepcopy(block)(ME.SparseTensor(x, cells)).F,
    ]

    def work(number):
        x = inputs[number].detach().requires_grad_()
        return [each for call in calls for each in with_gradients(call(x), x)]

    for number, results in enumerate(at_once(work, device)):
        assert_same_bits(results, work(number))


def test_threads_may_share_a_manager_on_one_stream(device):
    """As an ensemble does that is given one input. All threads ask for the same maps and tables first."""
    cells = torch.cat([torch.randint(3, [6000, 1]), torch.randint(40, [6000, 3])], 1).int().to(device)
    features = torch.randn(6000, 8, device=device, requires_grad=True)
    down = ME.MinkowskiConvolution(8, 8, 2, 2, dimension=3).to(device)
    up = ME.MinkowskiConvolutionTranspose(8, 8, 2, 2, dimension=3).to(device)

    def model(x):
        skip = down(x)
        joined = ME.cat(skip, up(down(skip)))
        field = ME.TensorField(features, cells.float(), coordinate_manager=x.coordinate_manager)
        pruned = ME.MinkowskiPruning()(joined, joined.F[:, 0] > 0)
        pooled = ME.MinkowskiBroadcastAddition()(pruned, ME.MinkowskiGlobalAvgPooling()(joined))
        result = torch.cat([pooled.F.flatten(), joined.slice(field).F.flatten()])
        return [result, pooled.C, *torch.autograd.grad(result.sum(), [down.kernel, up.kernel])]

    expected = model(ME.SparseTensor(features.detach(), cells))
    for _ in range(10 if device.type == "cpu" else 2):
        shared = ME.SparseTensor(features.detach(), cells)
        for results in at_once(lambda _, x=shared: model(x), device, own_streams=False):
            assert_same_bits(results, expected)


def test_threads_that_add_maps_to_one_manager_get_their_own():
    manager = ME.CoordinateManager(1)

    def work(number):
        rows = [torch.tensor([[number, step]], dtype=torch.int32) for step in range(300)]
        keys = [manager.insert_and_map(each)[0] for each in rows]
        return [torch.cat(rows), torch.cat([manager.get_coordinates(key) for key in keys])]

    for given, kept in at_once(work, torch.device("cpu")):
        assert torch.equal(given, kept)
