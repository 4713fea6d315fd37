"""What an `indice_key` stands for, and when layers share a table."""

import gc
import weakref

import pytest
import torch
from torch import nn

import geomops.sparsetensor.spconv as sp
from geomops.sparsetensor._core import map_ops


def afresh(x):
    return sp.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)


def run(x, *layers):
    return sp.SparseSequential(*layers).to(x.features)(x)


@pytest.fixture
def built(monkeypatch):
    """The names of the ops that build maps and tables, as they are called."""
    calls = []
    for name in ("insert_coordinates", "find_neighbours", "slide_window", "search_neighbours"):
        op = getattr(map_ops, name)
        monkeypatch.setattr(map_ops, name, lambda *args, op=op, name=name: (calls.append(name), op(*args))[1])
    return calls


def test_entries_and_copies_of_the_dict(make):
    x = make()
    y = run(x, sp.SubMConv2d(3, 3, 3, indice_key="a"))
    z = run(y, sp.SparseConv2d(3, 3, (3, 2), 2, (1, 0), indice_key="b"))
    assert [list(each.indice_dict) for each in (x, y, z)] == [[], ["a"], ["a", "b"]]
    centred, strided = z.indice_dict.values()
    assert centred.is_subm
    assert centred.indices is centred.out_indices is strided.indices is x.indices
    assert strided.out_indices is z.indices
    names = "is_subm", "spatial_shape", "out_spatial_shape", "ksize", "stride", "padding", "dilation"
    assert [getattr(strided, name) for name in names] == [False, [6, 7], [3, 3], [3, 2], [2, 2], [1, 0], [1, 1]]
    with pytest.raises(AttributeError, match=r"no 'pair_fwd'.*no pairs"):
        _ = strided.pair_fwd


@pytest.mark.parametrize(
    ("message", "layer", "is_strided"),
    [
        ("kernel_size is", sp.SubMConv2d(3, 3, 5, indice_key="subm"), False),
        ("dilation is", sp.SubMConv2d(3, 3, 3, dilation=2, indice_key="subm"), False),
        ("spatial_shape is", sp.SubMConv2d(3, 3, 3, indice_key="subm"), True),
        ("not a submanifold", sp.SubMConv2d(3, 3, 3, indice_key="down"), True),
        ("already in", sp.SparseConv2d(3, 3, 3, indice_key="subm"), False),
        ("already in", sp.SparseConvTranspose2d(3, 3, 3, indice_key="down"), True),
        ("already in", sp.SparseAvgPool2d(2, indice_key="down"), True),
        ("not in the input's", sp.SparseInverseConv2d(3, 3, 3, "down"), False),
        ("is a submanifold", sp.SparseInverseConv2d(3, 3, 3, "subm"), False),
        ("kernel_size is", sp.SparseInverseConv2d(3, 3, 2, "down"), True),
    ],
)
def test_misused_keys(message, layer, is_strided, make):
    x = run(make(), sp.SubMConv2d(3, 3, 3, indice_key="subm"))
    x = run(x, sp.SparseConv2d(3, 3, 3, 2, indice_key="down")) if is_strided else x
    with pytest.raises(ValueError, match=message):
        run(x, layer)


def test_a_key_needs_its_number_of_rows(make):
    x = run(make(), sp.SparseConv2d(3, 3, 3, indice_key="down"), sp.SubMConv2d(3, 3, 3, indice_key="subm"))
    x.features, x.indices = x.features[1:], x.indices[1:]
    for layer in (sp.SubMConv2d(3, 3, 3, indice_key="subm"), sp.SparseInverseConv2d(3, 3, 3, "down")):
        with pytest.raises(ValueError, match="number of rows"):
            run(x, layer)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_tables_are_shared_without_keys(momentum, make, built):
    def centred():
        return [sp.SubMConv2d(3, 3, 3), nn.BatchNorm1d(3, momentum=momentum), sp.SubMConv2d(3, 3, 3)]

    branches = sp.ConcatTable().add(sp.SparseConv2d(3, 3, 2, 2, indice_key="a")).add(sp.SparseMaxPool2d(2))
    run(make(), *centred(), branches, sp.AddTable(), *centred(), sp.SparseInverseConv2d(3, 3, 2, "a"), *centred())
    assert built == ["insert_coordinates", "find_neighbours", "slide_window", "search_neighbours"]


def test_looking_at_indices_rebuilds_nothing(make, built):
    y = run(make(), sp.SparseConv2d(3, 3, 2), sp.SubMConv2d(3, 3, 3))
    y.indices.sum()
    run(y, sp.SubMConv2d(3, 3, 3))
    assert built == ["insert_coordinates", "slide_window", "search_neighbours"]


@pytest.mark.parametrize("is_derived", [False, True])
@pytest.mark.parametrize("edit", ["in place", "data", "entry", "assigned", "more rows"])
def test_edited_indices_are_read_again(edit, is_derived, make):
    first = sp.SparseConv2d(3, 3, 2, indice_key="a") if is_derived else sp.SubMConv2d(3, 3, 3, indice_key="a")
    x = run(make(), first)
    layers = [each.to(x.features) for each in (sp.SubMConv2d(3, 3, 3), sp.SparseConv2d(3, 3, 3, 2, 1))]
    kept = [layer(x) for layer in layers]
    if edit == "assigned":
        x.indices = x.indices.flip(0)
    elif edit == "more rows":
        x = x.replace_feature(torch.cat([x.features, x.features]))
        x.indices = torch.cat([x.indices, x.indices + torch.IntTensor([0, 1, 0]).to(x.indices)])
    else:
        indices = x.indice_dict["a"].out_indices if edit == "entry" else x.indices
        (indices.data if edit == "data" else indices)[:, 1:] *= 2
    for layer, before in zip(layers, kept, strict=True):
        y, expected = layer(x), layer(afresh(x))
        assert torch.equal(y.indices, expected.indices)
        assert torch.equal(y.features, expected.features)
        assert not torch.equal(y.features, before.features)


def test_an_edit_reaches_neither_another_branch_nor_a_keyed_table(make):
    x = make()
    pool, centred = sp.SparseMaxPool2d(2), sp.SubMConv2d(3, 3, 3, indice_key="a").to(x.features)
    one, other = centred(pool(x)), pool(x)
    before, expected = other.indices.clone(), centred(one).features
    one.indices.zero_()
    assert torch.equal(other.indices, before)
    assert torch.equal(pool(x).indices, before)
    assert torch.equal(centred(one).features, expected)


def test_tables_go_with_the_results(make):
    x = make()
    gc.disable()
    try:
        y = run(x, sp.SubMConv2d(3, 3, 3, indice_key="a"), sp.SparseConv2d(3, 3, 2, indice_key="b"))
        tables = [weakref.ref(entry._table) for entry in y.indice_dict.values()]
        del y
        assert [each() for each in tables] == [None, None]
    finally:
        gc.enable()
