"""`SparseSequential` as a container, the tables, and sums by coordinate."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

import geomops.sparsetensor.spconv as sp


def run(x, *layers):
    return sp.SparseSequential(*layers).to(x.features)(x)


def test_sequential_as_a_container():
    one, two, three = nn.ReLU(), nn.Tanh(), nn.Sigmoid()
    model = sp.SparseSequential(one, last=two)
    model.add(three)
    assert [name for name, _ in model.named_children()] == ["0", "last", "2"]
    assert (len(model), list(model), model[-1], list(model[1:])) == (3, [one, two, three], three, [two, three])
    assert sp.SparseSequential(OrderedDict(first=one))[0] is one
    with pytest.raises(IndexError, match="3 modules"):
        model[3]
    assert torch.equal(model(torch.ones(2)), torch.ones(2).tanh().sigmoid())


def test_what_each_child_is_given(make):
    x = make()
    y = run(x, sp.SparseBatchNorm(3), sp.SparseReLU(), sp.SparseIdentity(), sp.Identity(), nn.Linear(3, 5))
    assert y.indices is x.indices
    assert y.features.shape == (40, 5)
    assert torch.equal(sp.SparseReLU()(x.features), sp.SparseReLU()(x).features)
    assert [sp.modules.is_spconv_module(each) for each in (sp.SparseReLU(), sp.Identity())] == [True, False]
    assert run(x.select_by_index(slice(0)), nn.Linear(3, 5)).features.shape == (0, 5)
    assert run(x, sp.ToDense(), nn.Flatten()).shape == (2, 3 * 42)


def test_convolutions_inherit_a_loader_that_is_set_on_sparse_module(monkeypatch):
    seen = []
    monkeypatch.setattr(sp.SparseModule, "_version", 2, raising=False)
    monkeypatch.setattr(sp.SparseModule, "_load_from_state_dict", lambda self, *_: seen.append(self), raising=False)
    layer = sp.SparseConv3d(2, 2, 3, record_voxel_count=True)
    layer.load_state_dict(layer.state_dict())
    assert (seen, layer.state_dict()._metadata[""]["version"]) == ([layer], 2)


def test_tables(make):
    x, wider = make(), make(channels=5)
    joined = sp.JoinTable()([x, wider])
    assert torch.equal(joined.features, torch.cat([x.features, wider.features], 1))
    assert joined.indice_dict is x.indice_dict
    assert torch.equal(sp.AddTable()([x, x, x.minus()]).features, x.features)
    others = {"spatial_shape": make((7, 6)), "batch_size": make(batch=3), "rows": make(rows=9)}
    for table in (sp.AddTable(), sp.JoinTable()):
        for message, other in others.items():
            with pytest.raises(ValueError, match=message):
                table([x, other])
    with pytest.raises(ValueError, match="channels"):
        sp.AddTable()([x, wider])


def test_sums_by_coordinate(make, assert_same_function):
    x, y = make(), make(rows=25)
    total = sp.tables.AddTableMisaligned()([x, y, x])
    assert total.indices.tolist() == sorted(map(list, {*map(tuple, x.indices.tolist() + y.indices.tolist())}))
    assert total.indice_dict == {}

    def formula(one, other):
        return 2 * x.replace_feature(one).dense() + y.replace_feature(other).dense()

    assert_same_function(total.dense(), formula, x.features, y.features)
    keyed = run(total, sp.SubMConv2d(3, 3, 3, indice_key="a"))
    assert sp.functional.sparse_add_hash_based(x, keyed).indice_dict is keyed.indice_dict
    x.indices -= 2
    outside, layer = sp.functional.sparse_add(x, x), sp.SubMConv2d(3, 3, 3).to(x.features)
    assert outside.indices.tolist() == sorted(x.indices.tolist())
    afresh = sp.SparseConvTensor(outside.features, outside.indices.clone(), [6, 7], 2)
    assert torch.equal(layer(outside).features, layer(afresh).features)
