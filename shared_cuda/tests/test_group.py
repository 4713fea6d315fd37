"""The group-and-reduce engine, at sizes around the edges of its tiles."""

import numpy as np
import pytest
import torch

COUNTS = [0, 1, 31, 33, 1023, 1025, 7168, 7169, 135_169, 1_000_003]


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("bits", [0, 1, 5, 10, 11, 21, 32])
def test_the_sort_is_stable(probe, count, bits, device):
    keys = torch.randint(2**bits, [count], device=device)
    keys[::3] = 2**bits - 1
    sorted_keys, rows = probe.sort(keys, 2**bits - 1).long().unbind(1)
    expected = keys.sort(stable=True)
    assert torch.equal(rows, expected.indices)
    assert torch.equal(sorted_keys % 2**32, expected.values)


def test_the_first_bad_index_is_reported_whichever_thread_meets_it(probe):
    keys = torch.zeros(200_000, dtype=torch.int64)
    keys[70_000], keys[150_000:] = 9, -1
    with pytest.raises(IndexError, match=r"keys\[70000\] has the value 9"):
        probe.sort(keys, 8)


@pytest.mark.parametrize("count", COUNTS)
def test_marked_items_are_numbered(probe, count, device):
    marks = torch.randint(2, [count], device=device)
    before, total = probe.number(marks)
    assert torch.equal(before.long(), marks.cumsum(0) - marks)
    assert total == marks.sum()


@pytest.mark.parametrize(
    "highest",
    [[0], [9, 0, 9], [2**16 - 1] * 2, [2**16, 2**16 - 1], [2**32 - 1], [2**32, 3], [2**63 - 1] * 3, [1] * 40],
    ids=lambda highest: f"{len(highest)}x{highest[0]}",
)
@pytest.mark.parametrize("dropped", [0, 0.3, 1])
def test_rows_are_grouped_whatever_the_length_of_their_key(probe, highest, dropped, device):
    choices = torch.tensor([[0, top // 2, max(top - 1, 0), top] for top in highest]).t()
    matrix = choices.gather(0, torch.randint(4, [3000, len(highest)]))
    kept = torch.rand(3000) >= dropped
    matrix[~kept, torch.randint(len(highest), [3000])[~kept]] = -1
    slots, groups = probe.group_rows(matrix.to(device))

    distinct = sorted(set(map(tuple, matrix[kept].tolist())))
    number = {key: group for group, key in enumerate(distinct)}
    expected = sorted([number[tuple(key)], row] for row, key in enumerate(matrix.tolist()) if min(key) >= 0)
    assert groups == len(distinct)
    assert slots[: len(expected)].tolist() == expected
    assert sorted(slots[len(expected) :].tolist()) == [[groups, row] for row in range(3000) if not kept[row]]


def hashes(values, index, groups):
    """As Probe::hash_groups: a row counts 31 to the power of the number after it in its group."""
    order = np.argsort(index, kind="stable")
    sizes = np.bincount(index, minlength=groups + 1)
    after = np.cumsum(sizes)[index[order]] - 1 - np.arange(len(index))
    powers = np.cumprod(np.r_[1, np.full(len(index), 31)].astype(np.uint32), dtype=np.uint32)
    totals = np.zeros((groups + 1, values.shape[1]), np.uint32)
    np.add.at(totals, index[order], values[order].astype(np.uint32) * powers[after, None])
    return (totals + sizes[:, None].astype(np.uint32))[:groups].view(np.int32)


SIZES = {
    "none": [0, 0, 0],
    "single rows": [1] * 3000,
    "tile edges": [size + step for size in (4, 32, 128, 256, 1024, 2048) for step in (0, -1, 1, 0)],
    "mostly empty": [0] * 700 + [5] + [0] * 300 + [300, 0, 0],
    "hubs": [3, 20_000, 9000, 0, 1, 40_000],
}


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("width", [1, 3, 4, 20, 64, 131, 260])
def test_a_reduction_merges_every_row_once_and_in_order(probe, sizes, width, device):
    sizes = SIZES[sizes]
    index = torch.arange(len(sizes) + 1).repeat_interleave(torch.tensor([*sizes, sum(sizes) // 9]))
    index = index[torch.randperm(len(index))]
    values = torch.randint(2**31, [len(index), width], dtype=torch.int32)
    result = probe.hash_groups(values.to(device), index.to(device), len(sizes))
    assert np.array_equal(result.cpu().numpy(), hashes(values.numpy(), index.numpy(), len(sizes)))


@pytest.mark.parametrize("count", [0, 1, 1025, 2**31 - 2**24 - 1, 2**31 - 2**24])
@pytest.mark.parametrize("parts", [1, 16, 40, 108, 108 * 32, 132 * 32])
def test_shares_cover_every_item_once_on_any_chip(probe, count, parts):
    shares = [probe.share_of(count, parts, part, 32) for part in range(parts)]
    assert [begin for begin, _ in shares] + [count] == [0] + [end for _, end in shares]
    assert all(0 <= end - begin < count / parts + 32 for begin, end in shares)
