"""Reductions along the last axis of an index, and the gathers that reverse them and the CSR ones."""

import random

import pytest
import torch

import geomops.scatter
from geomops.scatter import broadcast, gather_coo, gather_csr, reference, segment_coo, segment_mean_coo

DTYPES = [torch.float16, torch.float32, torch.float64, torch.uint8, torch.int32, torch.int64]


def shapes(count):
    """The shape of a source, an axis, and the leading axes of an index."""
    rng = random.Random(0)
    for _ in range(count):
        shape = [rng.choice([1, 2, 3, 7]) for _ in range(rng.randint(1, 4))]
        dim = rng.randrange(len(shape))
        yield shape, dim, [rng.choice([size, size, 1]) for size in shape[:dim]]


def along(shape, dim, size):
    return [*shape[:dim], size, *shape[dim + 1 :]]


@pytest.mark.parametrize("how", ["sum", "add", "mean", "min", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_segment_coo(how, dtype, device, values, agree):
    for number, (shape, dim, leading) in enumerate(shapes(30)):
        index = torch.randint(4, [*leading, shape[dim]], device=device)
        index = index.sort().values if number % 3 else index.int()
        src, old = values(*shape, how=how, dtype=dtype), values(*along(shape, dim, 5), how=how, dtype=dtype)
        agree(lambda ops, src, index=index: ops.segment_coo(src, index, reduce=how), src)
        agree(lambda ops, src, old, index=index: ops.segment_coo(src, index, old.clone(), reduce=how), src, old)

        single = getattr(geomops.scatter, f"segment_{how}_coo")(src, index, dim_size=6)
        if how in ("min", "max"):
            torch.testing.assert_close(single, getattr(reference, f"scatter_{how}")(src, index, dim, dim_size=6))
        else:
            torch.testing.assert_close(single, segment_coo(src, index, None, 6, how))


def test_an_integer_mean_rounds_toward_zero(device):
    src, index = torch.tensor([[-1, -2, 1, 2], [0, 0, 1, 1]], device=device)
    assert segment_mean_coo(src, index).tolist() == [-1, 1]


def test_a_strided_out_is_updated_from_its_own_old_values(device):
    src, index = torch.tensor([[1, 2], [1, 1]], device=device)
    whole = torch.tensor([10, 0, 20, 0], device=device)
    segment_coo(src, index, whole[::2])
    assert whole.tolist() == [10, 0, 23, 0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gather_coo(dtype, device, values, agree):
    for number, (shape, dim, leading) in enumerate(shapes(30)):
        index = torch.randint(shape[dim], [*leading, number % 6], device=device)
        index = index.int() if number % 2 else index
        src, out = values(*shape, dtype=dtype), values(*along(shape, dim, number % 6), dtype=dtype)
        agree(lambda ops, src, index=index: ops.gather_coo(src, index), src)
        assert gather_coo(src, index, out) is out
        assert torch.equal(out, gather_coo(src, index))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gather_csr(dtype, device, values, agree):
    for number, (shape, dim, leading) in enumerate(shapes(30)):
        indptr = torch.randint(number % 9 + 1, [*leading, shape[dim] + 1], device=device).sort().values
        indptr = indptr.int() if number % 2 else indptr
        src, old = values(*shape, dtype=dtype), values(*along(shape, dim, 10), dtype=dtype)
        agree(lambda ops, src, indptr=indptr: ops.gather_csr(src, indptr), src)
        agree(lambda ops, src, old, indptr=indptr: ops.gather_csr(src, indptr, old.clone()), src, old)


def test_gathers_of_any_group_sizes(group_sizes, shuffled_index, values, agree):
    src, indptr = values(len(group_sizes), 4), torch.cat([group_sizes.new_zeros(1), group_sizes.cumsum(0)])
    agree(lambda ops, src: ops.gather_coo(src, shuffled_index), src)
    agree(lambda ops, src: ops.gather_csr(src, indptr + 3), src)


def test_gathers_keep_every_bit_of_an_integer(device):
    src, offsets = torch.tensor([[2**62 + 1, -(2**63)], [0, 2]], device=device)
    assert gather_coo(src, offsets.flip(0) // 2).tolist() == [-(2**63), 2**62 + 1]
    assert gather_csr(src[:1], offsets).tolist() == [2**62 + 1] * 2


def test_entries_outside_every_segment(device):
    src, indptr = torch.tensor([5, 6], device=device), torch.tensor([1, 3, 4], device=device)
    assert gather_csr(src, indptr).tolist() == [0, 5, 5, 6]
    assert gather_csr(src, indptr, src.new_full([5], 9)).tolist() == [9, 5, 5, 6, 9]


@pytest.mark.parametrize("offsets", [0, 1])
def test_nothing_to_gather(offsets, device):
    src, nothing = torch.ones(0, 3, device=device), torch.zeros(offsets, dtype=torch.int64, device=device)
    assert gather_csr(src, nothing).shape == gather_coo(src, nothing[:0]).shape == (0, 3)
    assert segment_coo(src, nothing[:0], reduce="max").shape == (0, 3)
    assert gather_csr(src, nothing, src.new_ones(2, 3)).eq(1).all()


def test_broadcast_is_a_view_that_reduces_as_its_index_does(random_problem, values):
    for seed in range(30):
        shape, dim, index = random_problem(seed)
        src = values(*shape)
        expanded = broadcast(index, src, dim)
        assert (expanded.shape, expanded.data_ptr()) == (src.shape, index.data_ptr())
        assert torch.equal(geomops.scatter.scatter(src, expanded, dim), reference.scatter(src, index, dim))
