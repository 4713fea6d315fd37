"""A grouping that is made once and used several times."""

import copy
import io
import pickle
from math import inf, nan

import pytest
import torch

from geomops.scatter import Groups, reference

every_reduction = pytest.mark.parametrize("how", ["sum", "mean", "max", "min"])


@pytest.fixture(params=["coordinates", "index"])
def keys(request, device):
    """300 rows. Some of the coordinates are dropped, and some groups of the index are empty."""
    if request.param == "coordinates":
        return torch.randint(-1, 4, [300, 3], dtype=torch.int32, device=device)
    return torch.randint(-20, 20, [300], device=device).clamp(min=0) * 2


def inverse_of(keys):
    if keys.dim() == 1:
        return keys.long()
    return reference.dynamic_scatter(keys.double(), keys, return_map=True)[2].long()


def reduction(keys, how, dim_size=None):
    def call(ops, feats):
        if ops is not reference:
            return Groups(keys, dim_size).reduce(feats, how)
        inverse = inverse_of(keys)
        return ops.scatter(feats[inverse >= 0], inverse[inverse >= 0], 0, dim_size=dim_size, reduce=how)

    return call


def gathering(keys, dim_size=None):
    def call(ops, pooled):
        if ops is not reference:
            return Groups(keys, dim_size).gather(pooled)
        return torch.cat([pooled, torch.zeros_like(pooled[:1])])[inverse_of(keys)]

    return call


def assert_same_groups(actual, expected):
    assert len(actual) == len(expected)
    for name in ("keys", "counts", "inverse"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name), check_device=False)
    feats = torch.randint(9, [len(expected.inverse), 3]).float()
    assert torch.equal(actual.reduce(feats.to(actual.device)).cpu(), expected.reduce(feats.to(expected.device)).cpu())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_from_coordinates(dtype, device):
    coors = torch.tensor([[1, 0], [0, 7], [3, -1], [1, 0]], dtype=dtype, device=device)
    groups = Groups(coors)
    assert (len(groups), groups.device) == (2, coors.device)
    assert (groups.keys.tolist(), groups.keys.dtype) == ([[0, 7], [1, 0]], dtype)
    assert (groups.counts.tolist(), groups.counts.dtype) == ([1, 2], torch.int32)
    assert (groups.inverse.tolist(), groups.inverse.dtype) == ([1, 0, -1, 1], torch.int32)
    feats = torch.tensor([1.0, 2, 4, 8], device=device)
    assert groups.reduce(feats, how="sum").tolist() == [2, 9]
    assert groups.gather(feats[:2]).tolist() == [2, 1, 0, 2]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("dim_size", "counts"), [(None, [1, 0, 0, 2]), (5, [1, 0, 0, 2, 0])])
def test_from_an_index(dtype, dim_size, counts, device):
    groups = Groups(keys=torch.tensor([3, 0, 3], dtype=dtype, device=device), dim_size=dim_size)
    assert len(groups) == len(counts)
    assert groups.keys.tolist() == list(range(len(counts)))
    assert (groups.counts.tolist(), groups.counts.dtype) == (counts, torch.int32)
    assert (groups.inverse.tolist(), groups.inverse.dtype) == ([3, 0, 3], torch.int32)


@every_reduction
def test_reduce(how, keys, float_dtype, values, agree):
    agree(reduction(keys, how), values(300, 12, how=how, dtype=float_dtype))


def test_gather(keys, float_dtype, width, values, agree):
    agree(gathering(keys), values(len(Groups(keys)), width, dtype=float_dtype))


@pytest.mark.parametrize("trailing", [[], [2, 3], [0]], ids=str)
def test_any_trailing_shape(trailing, keys, values, agree):
    for how in ("mean", "min"):
        agree(reduction(keys, how), values(300, *trailing))
    agree(gathering(keys), values(len(Groups(keys)), *trailing))


def test_strides(keys, layout, values, agree):
    keys = layout(keys.abs())
    for how in ("mean", "min"):
        agree(reduction(keys, how), layout(values(300, 8)), grad_layout=layout)
    agree(gathering(keys), layout(values(len(Groups(keys)), 8)), grad_layout=layout)


def test_group_sizes(group_sizes, shuffled_index, values, agree):
    assert torch.equal(Groups(shuffled_index, len(group_sizes)).counts, group_sizes.int())
    assert torch.equal(Groups(shuffled_index[:, None]).counts, group_sizes[group_sizes > 0].int())
    for how in ("mean", "min"):
        agree(reduction(shuffled_index, how, len(group_sizes)), values(len(shuffled_index), 4, how=how))
    agree(gathering(shuffled_index, len(group_sizes)), values(len(group_sizes), 4))


@every_reduction
@pytest.mark.parametrize(("shape", "dim_size"), [([0], None), ([0], 3), ([0, 3], None), ([5, 3], None)], ids=str)
def test_no_rows_kept(how, shape, dim_size, device):
    groups = Groups(torch.full(shape, -1, device=device), dim_size)
    feats = torch.ones(shape[0], 2, device=device, requires_grad=True)
    pooled = groups.reduce(feats, how)
    assert pooled.tolist() == [[0, 0]] * (dim_size or 0)
    spread = groups.gather(pooled)
    spread.sum().backward()
    assert spread.tolist() == feats.grad.tolist() == [[0, 0]] * shape[0]


@pytest.mark.parametrize(("how", "sign"), [("max", 1), ("min", -1)])
def test_nan_is_skipped(how, sign, device):
    feats = torch.tensor([nan, nan, nan, -2.0 * sign], device=device, requires_grad=True)
    pooled = Groups(torch.tensor([0, 0, 2, 2], device=device)).reduce(feats, how)
    assert (pooled * sign).tolist() == [-inf, 0, -2]
    pooled.backward(torch.ones_like(pooled))
    assert feats.grad.tolist() == [0, 0, 0, 1]


@every_reduction
def test_first_and_second_derivatives(how, keys):
    groups = Groups(keys[:12])
    feats = torch.randn(12, 2, dtype=torch.float64, device=keys.device, requires_grad=True)

    def encode(feats):
        return feats * groups.gather(groups.reduce(feats, how))

    assert torch.autograd.gradcheck(encode, feats, fast_mode=True)
    assert torch.autograd.gradgradcheck(encode, feats, fast_mode=True)


def test_later_edits_of_the_keys_change_nothing(keys):
    expected, groups = Groups(keys.clone()), Groups(keys)
    keys.zero_()
    assert_same_groups(groups, expected)
    assert_same_groups(pickle.loads(pickle.dumps(groups)), expected)


def test_copies(keys):
    groups = Groups(keys, 50 if keys.dim() == 1 else None)
    file = io.BytesIO()
    torch.save(groups, file)
    file.seek(0)
    for twin in (pickle.loads(pickle.dumps(groups)), copy.deepcopy(groups), torch.load(file, weights_only=False)):
        assert twin.device == keys.device
        assert_same_groups(twin, groups)


def test_an_unknown_pickle_version_is_refused(keys):
    state = Groups(keys).__getstate__()
    assert state["version"] == 1
    with pytest.raises(ValueError, match="version"):
        Groups.__new__(Groups).__setstate__(state | {"version": 2})


def test_to(keys):
    groups = Groups(keys, 50 if keys.dim() == 1 else None)
    on_cpu = groups.to("cpu")
    back = on_cpu.to(keys.device)
    assert (on_cpu.device, back.device) == (torch.device("cpu"), keys.device)
    assert_same_groups(on_cpu, groups)
    assert_same_groups(back, groups)


def test_compiles_whole(keys, with_gradient, assert_matches):
    groups = Groups(keys)

    def encode(feats):
        return groups.reduce(feats - groups.gather(groups.reduce(feats, "mean")), "max")

    feats = torch.randn(300, 4, device=keys.device)
    compiled = torch.compile(encode, fullgraph=True, backend="aot_eager")
    for actual, expected in zip(with_gradient(compiled, feats), with_gradient(encode, feats), strict=True):
        assert_matches(actual, expected)


def test_inference_mode(keys):
    feats = torch.randn(300, 4, device=keys.device)
    with torch.inference_mode():
        groups = Groups(keys.clone())
        result = groups.gather(groups.reduce(feats, "max"))
    assert torch.equal(result, Groups(keys).gather(Groups(keys).reduce(feats, "max")))
