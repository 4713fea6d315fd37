"""The tensor: making, copying and storing it, its arithmetic, and its dense form."""

import copy
import doctest
import io

import numpy as np
import pytest
import torch

import geomops.sparsetensor.spconv as sp


def run(x, *layers):
    return sp.SparseSequential(*layers).to(x.features)(x)


@pytest.mark.parametrize(
    "shape",
    [
        (4, 5),
        np.array([4, 5]),
        torch.Size([4, 5]),
        list(torch.tensor([4, 5])),
        torch.tensor([4, 5]),
        np.array([4.000000001, 5.9]),
    ],
)
def test_construction(shape):
    features, indices, given = torch.ones(1, 2), torch.IntTensor([[0, 1, 2]]), {}
    x = sp.SparseConvTensor(features, indices, shape, torch.tensor(3), indice_dict=given)
    assert x.features is x._features is features
    assert x.indices is indices
    assert x.indice_dict is given
    assert [(type(each), each) for each in (*x.spatial_shape, x.batch_size)] == [(int, 4), (int, 5), (int, 3)]
    assert (x.spatial_size, x.find_indice_pair("a")) == (20, None)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("features has shape", {"features": torch.ones(1)}),
        ("indices is torch.int64", {"indices": torch.tensor([[0, 1]])}),
        ("indices has shape", {"indices": torch.IntTensor([0, 1])}),
        ("indices has shape", {"spatial_shape": [4, 4]}),
        ("spatial_shape is -1", {"spatial_shape": [-1]}),
        ("spatial_shape is nan", {"spatial_shape": [torch.nan]}),
        ("spatial_shape is inf", {"spatial_shape": [torch.inf]}),
        (r"spatial_shape has shape \[2\]", {"spatial_shape": np.ones((1, 2))}),
        (r"batch_size has shape \[2\]", {"batch_size": torch.ones(2)}),
        ("batch_size is 0", {"batch_size": 0}),
    ],
)
def test_bad_construction(message, change):
    good = {"features": torch.ones(1, 2), "indices": torch.IntTensor([[0, 1]]), "spatial_shape": [4], "batch_size": 1}
    with pytest.raises(ValueError, match=message):
        sp.SparseConvTensor(**good | change)


def test_copies_share_everything_else(make):
    x = make()
    names = (
        "grid",
        "voxel_num",
        "benchmark",
        "benchmark_record",
        "thrust_allocator",
        "_timer",
        "force_algo",
        "int8_scale",
    )
    for name in names:
        getattr(x, name)
        setattr(x, name, object())
    other = x.replace_feature(torch.ones(2, 3, 4))
    for each in (other, x.shadow_copy(), copy.copy(x)):
        assert all(getattr(each, name) is getattr(x, name) for name in (*names, "indices", "indice_dict"))
    other.indices, other.features = x.indices[:2], torch.ones(2, 3)
    assert len(x.indices) == len(x.features) == 40
    assert run(x, sp.SparseConv2d(3, 3, 2)).benchmark_record is x.benchmark_record
    assert sp.RemoveGrid()(x) is x
    assert x.grid is None


@pytest.mark.parametrize(
    "derive",
    [
        lambda x: x.shadow_copy(),
        lambda x: x + x,
        lambda x: x.select_by_index(slice(5)),
        lambda x: sp.functional.sparse_add(x, x),
        lambda x: run(x, sp.SubMConv2d(3, 3, 1)),
        lambda x: run(x, sp.SubMConv2d(3, 3, 3, indice_key="a"), torch.nn.BatchNorm1d(3)),
        lambda x: run(x, sp.SparseConv2d(3, 3, 2, 2)),
    ],
)
def test_a_result_has_its_own_shape_and_none_of_a_programs_attributes(derive, make):
    x = make()
    x.occupied = x.dense().ne(0).any(1)  # programs cache such things on a tensor, behind hasattr
    y = derive(x)
    assert vars(y).keys() == vars(make()).keys()
    y.spatial_shape[0] *= 2
    assert x.spatial_shape == [6, 7]
    assert [entry.out_spatial_shape for entry in y.indice_dict.values()] in ([], [[6, 7]])
    assert copy.copy(x).occupied is x.occupied


def test_arithmetic_and_selection(make):
    x, y = make(), make()
    for result in (x + y, x + y.features, y.features + x):
        assert torch.equal(result.features, x.features + y.features)
        assert result.indices is x.indices
    total = alias = x.minus()
    total += y
    assert torch.equal(alias.features, y.features - x.features)
    keyed = run(x, sp.SparseMaxPool2d(1, indice_key="a"))
    for rows in (torch.tensor([3, 1]), keyed.features[:, 0] > 0, slice(5)):
        picked = keyed.select_by_index(rows)
        assert torch.equal(picked.features, keyed.features[rows])
        assert torch.equal(picked.indices, keyed.indices[rows])
        assert picked.indice_dict == {}


@pytest.mark.parametrize("channels_first", [True, False])
@pytest.mark.parametrize(("shape", "channels"), [((13,), 3), ((8, 24), 16), ((2, 3, 2, 3, 2), 5)])
def test_dense(shape, channels, channels_first, float_dtype, make, assert_same_function):
    x = make(shape, 20, channels, dtype=float_dtype)
    first = x.indices.long().unbind(1)
    x.indices = torch.cat([x.indices, x.indices[:4]])
    x.features = torch.cat([x.features, x.features[:4] + 1]).detach().requires_grad_()

    def formula(features):
        dense = features.new_zeros(2, *shape, channels).index_put(first, features[:20])
        return dense.movedim(-1, 1) if channels_first else dense

    assert x.dense(channels_first).is_contiguous()
    assert_same_function(x.dense(channels_first), formula, x.features, tolerance=0)
    grad = torch.randn_like(x.dense(channels_first))
    (by_features,) = torch.autograd.grad(x.dense(channels_first), x.features, grad)
    assert torch.equal(by_features[:20], (grad.movedim(1, -1) if channels_first else grad)[first])
    whole = x.replace_feature(x.features.mul(9).long())
    assert torch.equal(whole.dense(channels_first), formula(whole.features))


def test_from_dense_sorts_and_comes_back(make):
    x = make()
    y = sp.SparseConvTensor.from_dense(x.dense(False))
    assert y.indices.tolist() == sorted(x.indices.tolist())
    assert torch.equal(y.dense(), x.dense())
    assert torch.equal(torch.autograd.grad(y.features.square().sum(), x.features)[0], 2 * x.features)


@pytest.mark.parametrize("cell", [[2, 0, 0], [-1, 0, 0], [0, 4, 0], [0, 0, 5], [0, 1, -1]])
def test_dense_refuses_a_cell_outside_the_grid(cell):
    with pytest.raises(IndexError, match=r"indices\[1\] has the value"):
        sp.SparseConvTensor(torch.ones(2, 1), torch.IntTensor([[0, 0, 0], cell]), [4, 5], 2).dense()


def test_dense_asserts_on_the_device(cuda, run_python):
    result = run_python("""
        import torch, geomops.sparsetensor.spconv as sp
        sp.SparseConvTensor(torch.ones(1, 1).cuda(), torch.IntTensor([[0, -1]]).cuda(), [4], 1).dense().cpu()
    """)
    assert "index out of range" in result.stderr


def test_dense_refuses_a_grid_past_its_limit():
    with pytest.raises(ValueError, match="cells in a dense sample"):
        sp.SparseConvTensor(torch.ones(0, 1), torch.zeros(0, 4).int(), [2**20] * 3, 1).dense()


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(value, sp.SparseConvTensor) and not options)


def in_the_older_format(value):
    return saved_and_loaded(value, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, in_the_older_format])
def test_tensors_and_layers_can_be_stored(duplicate, make):
    with torch.no_grad():
        x = run(make(), sp.SubMConv2d(3, 3, 3, indice_key="a"), sp.SparseConv2d(3, 3, 2, 2, indice_key="b"))
    rest = sp.SparseSequential(
        sp.SparseInverseConv2d(3, 3, 2, "b"),
        sp.SubMConv2d(3, 3, 3, indice_key="a"),
        sp.SparseMaxPool2d(2, record_voxel_count=True),
    ).to(x.features)
    assert torch.equal(duplicate(rest)(duplicate(duplicate(x))).dense(), rest(x).dense())
    for value in (x, x.indice_dict["b"]):
        with pytest.raises(ValueError, match="format version 9"):
            object.__new__(type(value)).__setstate__(value.__getstate__() | {"version": 9})


@pytest.mark.parametrize("module", [sp.tensor, sp.conv, sp.modules, sp.utils], ids=lambda each: each.__name__)
def test_the_docstrings_examples(module):
    failed, attempted = doctest.testmod(module, globs={"__name__": module.__name__})
    assert attempted > failed == 0
