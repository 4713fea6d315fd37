"""Inputs and comparisons for the tests of geomops.scatter."""

import random
from contextlib import contextmanager

import pytest
import torch

import geomops.scatter
from geomops.scatter import reference


def _inside(tensor, before, after):
    """The same values as a slice of wider rows, between values that would spoil any result."""
    wider = tensor.new_full([*tensor.shape[:-1], before + tensor.shape[-1] + after], 99)
    return wider[..., before : before + tensor.shape[-1]].copy_(tensor)


LAYOUTS = {
    "contiguous": lambda tensor: tensor.contiguous(),
    "transposed": lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
    "padded_rows": lambda tensor: _inside(tensor, 0, 8),
    "odd_row_stride": lambda tensor: _inside(tensor, 0, 1),
    "misaligned_rows": lambda tensor: _inside(tensor, 1, 7),
    "misaligned_storage": lambda tensor: _inside(tensor.flatten(), 1, 0).view(tensor.shape),
    "every_other_column": lambda tensor: _inside(tensor[..., None], 0, 1)[..., 0],
    "one_row_expanded": lambda tensor: tensor[:1].expand_as(tensor),
    "one_column_expanded": lambda tensor: tensor[..., :1].expand_as(tensor),
    "one_value_expanded": lambda tensor: tensor.flatten()[0].expand_as(tensor),
}

TILE_EDGES = [32, 256, 1024, 2048, 7168]

GROUP_SIZES = {
    "one_row": [1],
    "singletons": [1] * 3000,
    "small": [size % 11 for size in range(0, 7000, 7)],
    "mostly_empty": [0] * 9000 + [3] + [0] * 20_000 + [1, 40] + [0] * 9000,
    "one_hub": [2, 0, 100_003, 1],
    "several_hubs": [9000, 1, 0, 20_000, 15_001, 3, 3, 0, 0, 8191],
    "on_tile_edges": [32] * 8 + [256] * 3 + [1024, 2048, 2048, 1024, 7168, 0, 7168],
    "around_tile_edges": [edge + step for edge in TILE_EDGES for step in (-1, 0, 1)],
}


@pytest.fixture(params=LAYOUTS)
def layout(request):
    """Lays a tensor out in memory in one way. The expanded layouts repeat some of its values."""
    return LAYOUTS[request.param]


@pytest.fixture(params=GROUP_SIZES)
def group_sizes(request, device):
    return torch.tensor(GROUP_SIZES[request.param], device=device)


@pytest.fixture
def shuffled_index(group_sizes):
    index = torch.repeat_interleave(group_sizes)
    return index[torch.randperm(len(index), device=index.device)]


@pytest.fixture(params=[1, 3, 4, 8, 64, 131, 260, 1028])
def width(request):
    return request.param


@pytest.fixture(params=["free", "deterministic"])
def either_mode(request):
    """Outside deterministic mode a small sum on CUDA adds atomically, and inside it sorts."""
    if request.param == "deterministic":
        request.getfixturevalue("deterministic")


@pytest.fixture
def values(device):
    """Makes inputs whose reduction float32 holds exactly in any order, so that one lost row in a hub shows."""

    def make(*shape, how="sum", dtype=torch.float32):
        if how in ("min", "max") and dtype.is_floating_point:
            return torch.randn(shape, device=device).to(dtype)
        if how == "mul":
            signs = torch.randint(2, shape, device=device) * 2 - 1 if dtype.is_signed else 1
            return (signs * (1 + (torch.rand(shape, device=device) * shape[0] < 8))).to(dtype)
        whole = torch.randint(-64 if dtype.is_signed else 0, 65, shape, device=device)
        return (whole / 8 if dtype.is_floating_point else whole).to(dtype)

    return make


def _assert_rounds_to(actual, expected, dtype, tolerance):
    assert actual.device == expected.device
    if not expected.is_floating_point():
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        return
    assert actual.dtype == dtype
    if not torch.equal(actual, expected.to(dtype)):
        info = torch.finfo(dtype)
        floor = info.tiny * info.eps if tolerance is None else tolerance
        torch.testing.assert_close(actual.double(), expected, rtol=tolerance or info.eps, atol=floor, equal_nan=True)


@contextmanager
def _outside_deterministic_mode():
    """For the reference: inside the mode, torch's own scatters on CUDA are slow on a hub, or refuse to run."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


@pytest.fixture
def agree(values):
    """Checks ``call(ops, *inputs)`` of the package against that of the reference in float64: every result, and the
    inputs' gradients. Unless a tolerance is given, each entry may be off by one rounding."""

    def run(call, ops, inputs, make_grad):
        leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in inputs]
        results = call(ops, *leaves)
        results = results if isinstance(results, tuple) else (results,)
        if not leaves[0].requires_grad:
            return results, None
        grad = make_grad(results[0])
        return (*results, *torch.autograd.grad(results[0], leaves, grad)), grad

    def check(call, *inputs, tolerance=None, grad_layout=lambda grad: grad):
        dtype = inputs[0].dtype
        actual, grad = run(
            call, geomops.scatter, inputs, lambda result: grad_layout(values(*result.shape, dtype=dtype))
        )
        wide = [each.double() if dtype.is_floating_point else each for each in inputs]
        with _outside_deterministic_mode():
            expected, _ = run(call, reference, wide, lambda _: grad.double())
        for ours, theirs in zip(actual, expected, strict=True):
            _assert_rounds_to(ours.detach(), theirs.detach(), dtype, tolerance)

    return check


def _by_index(how):
    return lambda src, index: geomops.scatter.scatter(src, index, 0, dim_size=16, reduce=how)


def _by_segment(how):
    def call(src, index):
        indptr = (index < torch.arange(17, device=index.device)[:, None]).sum(1)
        return geomops.scatter.segment_csr(src, indptr, reduce=how)

    return call


def _by_voxel(how):
    return lambda src, index: geomops.scatter.dynamic_scatter(src, torch.stack([index % 3, index - 1], 1), how)[0]


# Each takes [N, C] features and an [N] index below 16.
SIZED_CALLS = {
    **{f"scatter_{how}": _by_index(how) for how in ("sum", "mean", "mul", "min", "max")},
    **{f"segment_{how}": _by_segment(how) for how in ("sum", "mean", "max")},
    "softmax": lambda src, index: geomops.scatter.scatter_softmax(src, index, 0, dim_size=16),
    "log_softmax": lambda src, index: geomops.scatter.scatter_log_softmax(src, index, 0, 0.25, 16),
    "logsumexp": lambda src, index: geomops.scatter.scatter_logsumexp(src, index, 0, None, 16, 0.25),
    "std": lambda src, index: geomops.scatter.scatter_std(src, index, 0, dim_size=16),
    "gather_coo": lambda src, index: geomops.scatter.gather_coo(src, index.int()),
    "full_index": lambda src, index: geomops.scatter.scatter_max(
        src, (index[:, None] + torch.arange(src.shape[1], device=src.device)) % 16, 0, dim_size=16
    )[0],
    "out": lambda src, index: geomops.scatter.scatter_mean(src, index, 0, out=src[:16] * 2),
}
CALLS = SIZED_CALLS | {f"dynamic_{how}": _by_voxel(how) for how in ("sum", "mean", "max")}
CALLS["gather_csr"] = lambda src, index: geomops.scatter.gather_csr(src[:8], (index[:9] % 3).cumsum(0))


def _random_problem(seed, device):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 5]) for _ in range(rng.randint(1, 4))]
    dim = rng.randrange(-len(shape), len(shape))
    index_shape = [rng.choice([size, size, 1]) for size in shape[: rng.randint(1, len(shape))]]
    if len(index_shape) == 1:
        index_shape = [rng.choice([shape[dim], shape[dim], 1])]
    return shape, dim, torch.randint(4, index_shape, device=device, dtype=rng.choice([torch.int32, torch.int64]))


@pytest.fixture
def random_problem(device):
    """From a seed: the shape of a source, an axis, and an index below 4 of one of the shapes that broadcast to it."""
    return lambda seed: _random_problem(seed, device)


@pytest.fixture
def uneven_index(device):
    """300 rows in 40 groups, of which one is large and some are empty."""
    return torch.randint(-20, 20, [300], device=device).clamp(min=0) * 2


@pytest.fixture(params=SIZED_CALLS)
def sized_call(request):
    """A differentiable ``call(src, index)`` whose result has a shape that is known beforehand."""
    return SIZED_CALLS[request.param]


@pytest.fixture(params=CALLS)
def call(request):
    """Any differentiable ``call(src, index)``."""
    return CALLS[request.param]


@pytest.fixture(scope="session")
def example():
    """Makes arguments for a ``call``."""

    def make(device, rows=40, columns=4, dtype=torch.float32):
        return torch.randn(rows, columns, dtype=dtype, device=device), torch.randint(16, [rows], device=device)

    return make
