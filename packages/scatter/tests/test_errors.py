"""Bad input is refused with a message that names the cause."""

from math import inf, nan

import pytest
import torch

from geomops.scatter import (
    Groups,
    broadcast,
    dynamic_scatter,
    gather_coo,
    gather_csr,
    scatter,
    scatter_log_softmax,
    scatter_logsumexp,
    scatter_softmax,
    scatter_std,
    scatter_sum,
    segment_coo,
    segment_csr,
    voxelization,
)

UNIT = [1, 1, 1], [0, 0, 0, 4, 4, 4]

every_reduction = pytest.mark.parametrize("how", ["sum", "mean", "mul", "min", "max"])


def floats(*shape):
    return torch.ones(shape)


def longs(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def pool(keys, feats, how="sum"):
    return Groups(keys).reduce(feats, how)


def unpool(keys, voxel_feats):
    return Groups(keys).gather(voxel_feats)


REFUSALS = {
    "unknown_pooling": (
        RuntimeError,
        "do not support reduce type min",
        dynamic_scatter,
        floats(2, 1),
        longs(2, 3),
        "min",
    ),
    "unequal_lengths": (ValueError, r"(?=.*coors)(?=.*5)(?=.*7)", dynamic_scatter, floats(5, 1), longs(7, 3)),
    "feats_1d": (ValueError, "feats", dynamic_scatter, floats(2), longs(2, 3)),
    "feats_3d": (ValueError, "feats", dynamic_scatter, floats(2, 1, 1), longs(2, 3)),
    "feats_integer": (ValueError, "feats.*int64.*float32", dynamic_scatter, longs(2, 1), longs(2, 3)),
    "feats_array": (TypeError, "feats.*ndarray", dynamic_scatter, floats(2, 1).numpy(), longs(2, 3)),
    "coors_1d": (ValueError, "coors", dynamic_scatter, floats(2, 1), longs(2)),
    "coors_no_columns": (ValueError, "coors", dynamic_scatter, floats(2, 1), longs(2, 0)),
    "coors_float": (ValueError, "coors.*float32.*int32", dynamic_scatter, floats(2, 1), floats(2, 3)),
    "coors_list": (TypeError, "coors.*list", dynamic_scatter, floats(1, 1), [[0]]),
    "points_2_columns": (ValueError, "points", voxelization, floats(5, 2), *UNIT),
    "points_2_columns_dynamic": (ValueError, "points", voxelization, floats(5, 2), *UNIT, -1),
    "points_batched": (ValueError, "points", voxelization, floats(3, 5, 4), *UNIT),
    "points_integer": (ValueError, "points.*int64", voxelization, longs(5, 4), *UNIT),
    "points_list": (TypeError, "points", voxelization, [[0.0, 0, 0]], *UNIT),
    "voxel_size_short": (ValueError, "voxel_size", voxelization, floats(5, 4), [1, 1], UNIT[1]),
    "voxel_size_zero": (ValueError, "voxel_size", voxelization, floats(5, 4), [1, 0, 1], UNIT[1]),
    "voxel_size_negative": (ValueError, "voxel_size", voxelization, floats(5, 4), [1, -1, 1], UNIT[1]),
    "voxel_size_nan": (ValueError, "voxel_size", voxelization, floats(5, 4), [1, nan, 1], UNIT[1]),
    "grid_past_int32": (ValueError, "voxel_size|grid", voxelization, floats(5, 4), [1e-12, 1, 1], UNIT[1]),
    "range_short": (ValueError, "range", voxelization, floats(5, 4), UNIT[0], [0, 0, 4, 4]),
    "range_infinite": (ValueError, "range|grid", voxelization, floats(5, 4), UNIT[0], [0, 0, 0, inf, 4, 4]),
    "max_points_negative": (ValueError, "max_points", voxelization, floats(5, 4), *UNIT, -2),
    "max_voxels_negative": (ValueError, "max_voxels", voxelization, floats(5, 4), *UNIT, 5, -2),
    "unknown_reduction": (ValueError, "median", scatter, floats(2), longs(2), 0, None, None, "median"),
    "src_list": (TypeError, "src", scatter, [1.0], longs(1)),
    "max_of_complex": (ValueError, "src.*complex", scatter, floats(2).cfloat(), longs(2), 0, None, None, "max"),
    "index_list": (TypeError, "index", scatter, floats(1), [0]),
    "index_float": (ValueError, "index.*float32.*int64", scatter, floats(2), floats(2)),
    "index_too_long": (ValueError, "index", scatter, floats(2, 4), longs(3), 0),
    "index_too_short": (ValueError, "index", scatter, floats(3, 4), longs(2), 0),
    "index_empty": (ValueError, "index", scatter, floats(3, 4), longs(0), 0),
    "index_too_wide": (ValueError, "index", scatter, floats(2, 4), longs(2, 5), 0),
    "index_extra_axis": (ValueError, "index", scatter, floats(2), longs(2, 1), 0),
    "dim_too_large": ((IndexError, ValueError), "dim", scatter, floats(2, 2), longs(2), 2),
    "dim_too_small": ((IndexError, ValueError), "dim", scatter, floats(2, 2), longs(2), -3),
    "dim_size_negative": (ValueError, "dim_size|groups", scatter, floats(2), longs(2), 0, None, -1),
    "dim_size_negative_tensor": (ValueError, "dim_size is -1", scatter, longs(2), longs(2), 0, None, torch.tensor(-1)),
    "dim_size_float_tensor": (TypeError, "dim_size is a float", scatter, floats(2), longs(2), 0, None, floats(1)),
    "dim_forgotten": (ValueError, "along axis 1", scatter, floats(3, 2), longs(3)),
    "dim_size_past_limit": (ValueError, str(2**40), scatter, floats(2), longs(2), 0, None, 2**40),
    "index_past_limit": (ValueError, "dim_size|groups|index", scatter, floats(2), longs(2) + 2**40),
    "out_shape": (ValueError, "out", scatter, floats(2, 4), longs(2), 0, floats(3, 5)),
    "out_axes": (ValueError, "out", scatter, floats(2, 4), longs(2), 0, floats(3)),
    "out_dtype": (ValueError, "out.*float64", scatter, floats(2), longs(2), 0, floats(3).double()),
    "out_list": (TypeError, "out", scatter, floats(2), longs(2), 0, [0.0]),
    "softmax_integer": (ValueError, "src.*int64", scatter_softmax, longs(2), longs(2)),
    "segment_product": (ValueError, "mul", segment_csr, floats(2), longs(2), None, "mul"),
    "indptr_float": (ValueError, "indptr.*int64", segment_csr, floats(2), floats(2)),
    "indptr_list": (TypeError, "indptr", segment_csr, floats(2), [0, 2]),
    "indptr_scalar": (ValueError, "indptr", segment_csr, floats(2), longs()),
    "indptr_extra_axis": (ValueError, "indptr", segment_csr, floats(2), longs(1, 2)),
    "indptr_leading_axis": (ValueError, "indptr", segment_csr, floats(2, 5), longs(3, 2)),
    "segment_out_shape": (ValueError, "out", segment_csr, floats(4), longs(2), floats(3)),
    "segment_out_dtype": (ValueError, "out", segment_csr, floats(4), longs(2), longs(1)),
    "coo_product": (ValueError, "mul", segment_coo, floats(2), longs(2), None, None, "mul"),
    "coo_scalar_index": (ValueError, "index", segment_coo, floats(2), longs()),
    "coo_extra_axis": (ValueError, "index", segment_coo, floats(2), longs(1, 2)),
    "gather_coo_leading_axis": (ValueError, "index", gather_coo, floats(2, 5), longs(3, 2)),
    "gather_coo_out_shape": (ValueError, "out", gather_coo, floats(2), longs(3), floats(4)),
    "gather_csr_offsets": (ValueError, "indptr.*3 offsets", gather_csr, floats(2), longs(2)),
    "gather_csr_no_offsets": (ValueError, "indptr", gather_csr, floats(2), longs(0)),
    "gather_csr_out_dtype": (ValueError, "out", gather_csr, floats(2), longs(3), longs(4)),
    "logsumexp_integer": (ValueError, "src.*int64", scatter_logsumexp, longs(2), longs(2)),
    "log_softmax_integer": (ValueError, "src.*int64", scatter_log_softmax, longs(2), longs(2)),
    "eps_negative": (ValueError, "eps", scatter_log_softmax, floats(2), longs(2), 0, -1.0),
    "eps_none": (TypeError, "eps", scatter_log_softmax, floats(2), longs(2), 0, None),
    "std_integer_out": (ValueError, "out.*float32", scatter_std, longs(2), longs(2), 0, longs(1)),
    "broadcast_shape": (ValueError, "src.*other", broadcast, longs(3), floats(2, 4), 0),
    "keys_float": (ValueError, "keys.*float32", Groups, floats(2, 3)),
    "keys_3d": (ValueError, "keys", Groups, longs(2, 3, 1)),
    "keys_list": (TypeError, "keys", Groups, [0, 1]),
    "dim_size_with_coordinates": (ValueError, "dim_size", Groups, longs(2, 3), 4),
    "groups_unknown_reduction": (ValueError, "median", pool, longs(2), floats(2, 1), "median"),
    "groups_row_count": (ValueError, r"(?=.*feats)(?=.*5)(?=.*7)", pool, longs(5), floats(7, 1)),
    "groups_integer_feats": (ValueError, "feats.*int64", pool, longs(2), longs(2, 1)),
    "groups_scalar_feats": (ValueError, "feats", pool, longs(1), floats()),
    "gather_row_count": (ValueError, "voxel_feats", unpool, longs(5), floats(5, 1)),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals(case, device):
    error, message, function, *args = REFUSALS[case]
    with pytest.raises(error, match=message):
        function(*[each.to(device) if torch.is_tensor(each) else each for each in args])


MIXED_DEVICES = {
    "dynamic_scatter": (dynamic_scatter, floats(2, 1), longs(2, 3)),
    "scatter": (lambda src, index: scatter(src, index, dim_size=3), floats(2), longs(2)),
    "out": (lambda src, out: scatter(src, longs(2).to(src.device), out=out), floats(2), floats(3)),
    "softmax": (lambda src, index: scatter_softmax(src, index, dim_size=3), floats(2), longs(2)),
    "segment_csr": (segment_csr, floats(2), longs(2)),
    "segment_out": (lambda src, out: segment_csr(src, longs(2).to(src.device), out), floats(2), floats(1)),
    "reduce": (pool, longs(2), floats(2, 1)),
    "gather": (unpool, longs(2), floats(1, 1)),
}


@pytest.mark.parametrize("case", MIXED_DEVICES)
def test_a_meta_tensor_among_real_ones(case):
    function, first, second = MIXED_DEVICES[case]
    with pytest.raises(RuntimeError, match="same device"):
        function(first, second.to("meta"))


@pytest.mark.parametrize("case", MIXED_DEVICES)
def test_a_cpu_tensor_among_cuda_ones(case, cuda):
    function, first, second = MIXED_DEVICES[case]
    with pytest.raises(RuntimeError, match="same device"):
        function(first.to(cuda), second)
    with pytest.raises(RuntimeError, match="same device"):
        function(first, second.to(cuda))


def test_a_tensor_without_storage(device):
    src = torch.ones(4, 2, device=device)
    src.untyped_storage().resize_(0)
    with pytest.raises((RuntimeError, ValueError), match=r"storage|memory|data"):
        scatter(src, longs(4).to(device), 0)


def test_more_rows_than_the_limit(device):
    feats, coors = floats(1, 1).to(device).expand(2**31, 1), longs(1, 1).to(device).expand(2**31, 1)
    with pytest.raises(ValueError, match=str(2**31)):
        dynamic_scatter(feats, coors)


@every_reduction
@pytest.mark.parametrize("bad", [-1, 3, 2**32, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("shape", [[5, 1], [20_000, 64]], ids=["small", "large"])
def test_a_bad_index_leaves_out_untouched(how, bad, shape):
    index = longs(shape[0])
    index[-2] = bad
    out = torch.full([3, shape[1]], 0.5)
    with pytest.raises(IndexError, match=rf"index\[{shape[0] - 2}\].* {bad}\b"):
        scatter(floats(*shape), index, 0, out, reduce=how)
    assert out.eq(0.5).all()


@every_reduction
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("bad", [-1, 2])
def test_a_bad_entry_of_a_full_index_does_not_reach_a_neighbour(how, dim, bad):
    index = longs(3, 3)
    index[1, 1] = bad
    with pytest.raises(IndexError, match="index"):
        scatter(floats(3, 3), index, dim, dim_size=2, reduce=how)


@pytest.mark.parametrize(("index", "dim_size"), [([0, -1], None), ([-3, -3], None), ([0, 2], 2), ([0, 0], 0)], ids=str)
def test_bad_indices_elsewhere(index, dim_size):
    index = torch.tensor(index)
    with pytest.raises(IndexError, match="index"):
        scatter(floats(2), index, dim_size=dim_size)
    for function in (scatter_softmax, scatter_log_softmax, scatter_logsumexp, scatter_std, segment_coo):
        with pytest.raises(IndexError, match="index"):
            function(floats(2), index, dim_size=dim_size)
    for how in ("sum", "mean", "mul"):
        with pytest.raises(IndexError, match="index"):
            scatter(floats(2).cfloat(), index, dim_size=dim_size, reduce=how)
    with pytest.raises(IndexError, match=r"keys|index"):
        Groups(index, dim_size)


@pytest.mark.parametrize("how", ["sum", "mean", "max"])
@pytest.mark.parametrize("indptr", [[-1, 2, 4], [0, 2, 5], [0, 2, 2**32 + 3], [0, 3, 2], [3, 1, 4]], ids=str)
def test_a_bad_indptr_leaves_out_untouched(how, indptr):
    out = torch.full([2], 0.5)
    with pytest.raises((IndexError, ValueError), match="indptr"):
        segment_csr(floats(4), torch.tensor(indptr), out, how)
    assert out.eq(0.5).all()
    with pytest.raises((IndexError, ValueError), match="indptr"):
        segment_csr(floats(3, 4), torch.tensor([[0, 1, 2], indptr, [2, 3, 4]]), reduce=how)


@pytest.mark.parametrize("bad", [-1, 2, 2**32])
def test_a_gather_outside_its_source_leaves_out_untouched(bad):
    out = torch.full([2, 2], 0.5)
    with pytest.raises(IndexError, match="index"):
        gather_coo(floats(2, 2), torch.tensor([0, bad]), out)
    with pytest.raises(IndexError, match="index"):
        gather_coo(floats(2, 2), torch.tensor([[0, bad], [0, 1]]), out)
    with pytest.raises((IndexError, ValueError), match="indptr"):
        gather_csr(floats(2, 2), torch.tensor([0, bad, 1]), out)
    assert out.eq(0.5).all()


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(
    "statement",
    ["scatter_sum(src, index, 0, dim_size=4)", "scatter_max(src, -index, 0, dim_size=9)", "segment_csr(src, index)"],
)
def test_a_bad_index_on_cuda_is_a_device_assertion(statement, run_python):
    result = run_python(f"""
        import torch
        from geomops.scatter import scatter_max, scatter_sum, segment_csr
        src, index = torch.ones(3, 8, device="cuda"), torch.tensor([0, 1, 4], device="cuda")
        {statement}
        torch.cuda.synchronize()
    """)
    assert result.returncode != 0
    assert "device-side assert" in result.stderr


def test_a_count_that_is_not_an_integer_is_named():
    points, index = torch.zeros(2, 3), torch.tensor([0, 1])
    with pytest.raises(TypeError, match="dim_size is a float"):
        scatter_sum(points, index, 0, dim_size=2.0)
    with pytest.raises(TypeError, match="max_points is a float"):
        voxelization(points, [1, 1, 1], [0, 0, 0, 4, 4, 4], 3.0)


def test_groups_move_only_to_a_device():
    with pytest.raises(TypeError, match="expected a device"):
        Groups(torch.tensor([0, 1])).to(torch.float32)
