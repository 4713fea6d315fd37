"""The tensor, its keys, the sharing of tables, and the containers."""

import copy
import doctest
import gc
import io
import weakref
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import geomops.sparsetensor.spconv as sp
from geomops.sparsetensor._core import map_ops, runs


@pytest.fixture
def make(device):
    def make(shape=(6, 7), rows=40, channels=3, batch=2, dtype=torch.float64):
        cells = torch.randperm(batch * int(np.prod(shape)))[:rows]
        indices = torch.tensor(np.stack(np.unravel_index(cells.numpy(), (batch, *shape)), 1), dtype=torch.int32)
        features = torch.randn(rows, channels).to(device, dtype).requires_grad_()
        return sp.SparseConvTensor(features, indices.to(device), shape, batch)

    return make


def afresh(x):
    return sp.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)


def run(x, *layers):
    return sp.SparseSequential(*layers).to(x.features)(x)


def record_calls(monkeypatch, module, names):
    calls = []
    for name in names:
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, f=function, name=name: (calls.append(name), f(*args))[1])
    return calls


@pytest.fixture
def built(monkeypatch):
    """The names of the ops that build maps and tables, as they are called."""
    names = "insert_coordinates", "find_neighbours", "slide_window", "search_neighbours"
    return record_calls(monkeypatch, map_ops, names)


@pytest.mark.parametrize(
    "shape",
    [(4, 5), np.array([4, 5]), torch.Size([4, 5]), list(torch.tensor([4, 5])), torch.tensor([4, 5]), [4.0, 5.0]],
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
        ("spatial_shape is 2.5", {"spatial_shape": [2.5]}),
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


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(value, sp.SparseConvTensor))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_tensors_and_layers_can_be_stored(duplicate, make):
    with torch.no_grad():
        x = run(make(), sp.SubMConv2d(3, 3, 3, indice_key="a"), sp.SparseConv2d(3, 3, 2, 2, indice_key="b"))
    rest = sp.SparseSequential(
        sp.SparseInverseConv2d(3, 3, 2, "b"),
        sp.SubMConv2d(3, 3, 3, indice_key="a"),
        sp.SparseMaxPool2d(2, record_voxel_count=True),
    ).to(x.features)
    assert torch.equal(duplicate(rest)(duplicate(x)).dense(), rest(x).dense())
    for value in (x, x.indice_dict["b"]):
        with pytest.raises(ValueError, match="format version 9"):
            object.__new__(type(value)).__setstate__(value.__getstate__() | {"version": 9})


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
    assert torch.equal(layer(outside).features, layer(afresh(outside)).features)


def backbone():
    def unit(layer):
        return [layer, nn.BatchNorm1d(8), nn.ReLU()]

    return sp.SparseSequential(
        *unit(sp.SubMConv2d(3, 8, 3, bias=False)),
        *unit(sp.SparseConv2d(8, 8, 3, 2, 1, indice_key="a", record_voxel_count=True)),
        sp.SubMConv2d(8, 8, 1),
        nn.BatchNorm1d(8),
        *unit(sp.SparseInverseConv2d(8, 8, 3, "a")),
        sp.SubMConv2d(8, 4, 3),
        nn.ReLU(),
    )


def one_by_one(model, x):
    for module in model:
        x = module(x) if isinstance(module, sp.SparseModule) else x.replace_feature(module(x.features))
    return x


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("case", ["plain", "repeats", "autocast"])
def test_fusion_does_not_show(case, training, grad, make, device, assert_matches, monkeypatch):
    x = make(dtype=torch.float32 if case == "autocast" else torch.float64)
    if case == "repeats":
        x.indices[:3] = x.indices[3:6]
    fused, results = record_calls(monkeypatch, runs, ["run_stages"]), []
    start = backbone().to(x.features).train(training)
    for model, call in ((copy.deepcopy(start), nn.Module.__call__), (start, one_by_one)):
        with torch.set_grad_enabled(grad), torch.autocast(device.type, torch.float16, case == "autocast"):
            y = call(model, x)
        loss = y.features.square().mean()
        gradients = torch.autograd.grad(loss, [x.features, *model.parameters()]) if grad else ()
        results.append([y.features, y.indices, *model.buffers(), *gradients])
    assert fused if case == "repeats" else len(fused) == (4 if grad else 5)
    for one, other in zip(*results, strict=True):
        assert one.dtype == other.dtype
        assert_matches(one, other, 2e-2 if case == "autocast" else 1e-10)


@pytest.mark.parametrize("position", range(3))
def test_hooks_are_called(position, make):
    x, seen = make(), []
    model = backbone().to(x.features)
    model[position].register_forward_hook(lambda module, *_: seen.append(module))
    model(x)
    assert seen == [model[position]]


@pytest.mark.parametrize("tool", ["compile", "checkpoint", "func", "after inference", "profiler"])
def test_under_torchs_tools(tool, make, assert_matches):
    x = make()
    model = backbone().to(x.features).eval()

    def loss(features):
        return model(x.replace_feature(features)).dense().square().sum()

    (expected,) = torch.autograd.grad(loss(x.features), x.features)
    if tool == "func":
        return assert_matches(torch.func.grad(loss)(x.features), expected)
    if tool == "compile":
        result = torch.compile(loss, backend="aot_eager")(x.features)
    elif tool == "checkpoint":
        result = checkpoint(loss, x.features, use_reentrant=False)
    elif tool == "profiler":
        with torch.autograd.profiler.profile():
            result = loss(x.features)
    else:
        with torch.inference_mode():
            kept = model(x)
        result = loss(x.features)
        del kept
    return assert_matches(torch.autograd.grad(result, x.features)[0], expected)


def test_a_compiled_model_follows_its_inputs(make, device, assert_matches):
    centred, strided = (
        each.to(device, torch.float64) for each in (sp.SubMConv2d(3, 3, 3), sp.SparseConv2d(3, 3, 2, 2))
    )

    def model(features, indices, shape, batch):
        x = sp.SparseConvTensor(features, indices, shape, batch)
        y = centred(x)
        y = strided(y.replace_feature(y.features.relu()) + x)
        y.indices[:, 1:] *= 2
        y.spatial_shape = shape
        return centred(y).dense()

    compiled = torch.compile(model, backend="aot_eager")
    for x in (make(), make((9, 8), 30, batch=3), make((5, 11), 50, batch=1)):
        arguments = x.features, x.indices, x.spatial_shape, x.batch_size
        assert_matches(compiled(*arguments), model(*arguments))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_holds_constant_indices_and_refuses_others(make, assert_matches):
    x = make()
    model = backbone().to(x.features).eval().requires_grad_(False)

    def call(features, indices=x.indices):
        return model(sp.SparseConvTensor(features, indices, [6, 7], 2)).dense()

    other = torch.randn_like(x.features)
    assert_matches(torch.jit.trace(call, x.features.detach())(other), call(other))
    with pytest.raises(RuntimeError, match="values of indices are needed"):
        torch.jit.trace(call, (other, x.indices))


def test_dense_can_be_exported_and_mapped(make, assert_matches):
    class Densify(nn.Module):
        def forward(self, features, indices):
            return sp.SparseConvTensor(features, indices, [6, 7], 2).dense()

    x, y = make(), make()
    program = torch.export.export(Densify(), (x.features, x.indices), strict=False)
    assert_matches(program.module()(y.features, y.indices), y.dense())
    both = torch.vmap(Densify())(torch.stack([x.features, y.features]), torch.stack([x.indices, y.indices]))
    assert_matches(both, torch.stack([x.dense(), y.dense()]))


@pytest.mark.parametrize("module", [sp.tensor, sp.conv, sp.modules, sp.utils], ids=lambda each: each.__name__)
def test_the_docstrings_examples(module):
    failed, attempted = doctest.testmod(module, globs={"__name__": module.__name__})
    assert attempted > failed == 0
