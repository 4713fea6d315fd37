"""A backbone under `SparseSequential`'s fusion and under torch's tools, neither of which may show."""

import copy
import dataclasses
import functools
import gc
import sys
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import geomops.sparsetensor.spconv as sp
from geomops.sparsetensor import fuse
from geomops.sparsetensor._core import runs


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
    fused, results = mock.Mock(wraps=runs.run_stages), []
    monkeypatch.setattr(runs, "run_stages", fused)
    start = backbone().to(x.features).train(training)
    for model, call in ((copy.deepcopy(start), nn.Module.__call__), (start, one_by_one)):
        with torch.set_grad_enabled(grad), torch.autocast(device.type, torch.float16, case == "autocast"):
            y = call(model, x)
        loss = y.features.square().mean()
        gradients = torch.autograd.grad(loss, [x.features, *model.parameters()]) if grad else ()
        results.append([y.features, y.indices, *model.buffers(), *gradients])
    assert fused.called if case == "repeats" else fused.call_count == (4 if grad else 5)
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


@pytest.mark.parametrize("kind", [sp.SparseConvolution, sp.SubMConv2d, nn.BatchNorm1d, nn.ReLU])
def test_a_forward_that_is_replaced_on_the_class_is_called(kind, make, assert_matches):
    x, own = make(), kind.forward
    model = backbone().to(x.features)
    model(x)
    with mock.patch.object(kind, "forward", lambda module, input: own(module, input + input) + 1):
        assert_matches(model(x).features, one_by_one(model, x).features)


def test_fuse_calls_a_convolutions_replaced_forward(make, assert_matches):
    class Block(sp.SparseModule):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = sp.SubMConv2d(3, 3, 3), nn.BatchNorm1d(3)

        def forward(self, x):
            y = self.conv(x)
            return y.replace_feature(self.norm(y.features).relu())

    x = make()
    block = fuse(Block().to(x.features))
    block(x)
    with mock.patch.object(sp.SparseConvolution, "forward", lambda _, input: input):
        assert_matches(block(x).features, block.norm(x.features).relu())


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


def test_the_features_are_the_leaf_of_a_pytree(make, assert_matches):
    """That is how checkpointing finds the GPU whose random state it has to restore."""
    x, layer = make(), sp.SubMConv2d(3, 3, 3)
    layer.to(x.features)
    x.note = object()
    doubled = pytree.tree_map(lambda features: 2 * features, x)
    assert torch.equal(doubled.features, 2 * x.features)
    assert (doubled.indices is x.indices, doubled.note) == (True, x.note)
    assert pytree.tree_structure(x) == pytree.tree_structure(doubled) != pytree.tree_structure(make())
    (expected,) = torch.autograd.grad(layer(x).dense().square().sum(), x.features)
    assert_matches(torch.func.grad(lambda x: layer(x).dense().square().sum())(x).features, expected)


def test_checkpointing_repeats_a_dropout(make, assert_matches):
    x, gradients = make(), []
    model = sp.SparseSequential(sp.SubMConv2d(3, 8, 3), nn.Dropout(), sp.SparseConv2d(8, 3, 2)).to(x.features)
    for call in (nn.Module.__call__, functools.partial(checkpoint, use_reentrant=False)):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(call(model, x).features.square().sum(), list(model.parameters())))
    for pair in zip(*gradients, strict=True):
        assert_matches(*pair)


@pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_distributed_data_parallel_finds_the_result(option, make, tmp_path, monkeypatch, assert_matches):
    x = make()
    model = backbone().to(x.features)
    model.register_parameter("unused", nn.Parameter(x.features.new_ones(1)))
    (expected,) = torch.autograd.grad(model(x).features.square().sum(), model[0].weight)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model, **{option: True})
        for _ in range(3):
            model.zero_grad()
            parallel(x).features.square().sum().backward()
            assert_matches(model[0].weight.grad, expected)
    finally:
        # If the model is the last to hold the group, torch can deadlock as it frees the two.
        parallel = None
        gc.collect()
        distributed.destroy_process_group()


def test_a_tensor_can_be_rebuilt_from_its_fields(make):
    x = make()
    y = sp.SparseMaxPool2d(2, indice_key="a")(x)
    inverse = sp.SparseInverseConv2d(3, 3, 2, "a").to(x.features)
    assert torch.equal(inverse(dataclasses.replace(y, features=-y.features)).dense(), inverse(y.minus()).dense())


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
