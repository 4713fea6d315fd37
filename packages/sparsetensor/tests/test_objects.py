"""Tensors and fields among the tools that people train with."""

import copy
import dataclasses
import gc
import io
import pickle

import pytest
import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import geomops.sparsetensor as ME


@pytest.fixture
def x(scattered):
    return scattered(60, dtype=torch.float32)


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True, **options)


def assert_twins(a, b):
    assert (type(a), a.coordinate_key, a.quantization_mode) == (type(b), b.coordinate_key, b.quantization_mode)
    assert torch.equal(a.F.cpu(), b.F.cpu())
    assert torch.equal(a.C.cpu(), b.C.cpu())


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)), saved_and_loaded],
    ids=["copy", "pickle", "save"],
)
def test_copies_are_independent_and_keep_a_shared_manager(duplicate, x):
    x.name, pool = "room", ME.MinkowskiGlobalAvgPooling()
    originals = [x, x * 2, pool(x)]
    twins = duplicate(originals)
    for pair in zip(twins, originals, strict=True):
        assert_twins(*pair)
    twin, doubled, pooled = twins
    assert twin.coordinate_manager is doubled.coordinate_manager is not x.coordinate_manager
    assert twin.F.data_ptr() != x.F.data_ptr()
    assert (twin.name, doubled.requires_grad) == ("room", True)
    assert_twins(pool(twin + doubled) - pooled, pool(x * 3) - pool(x))


def test_a_copy_keeps_what_its_rows_were_merged_from(on_line):
    assert saved_and_loaded(on_line([3, 1, 3], [0, 0, 0])).inverse_mapping.tolist() == [0, 1, 0]


def test_an_unknown_format_is_refused(x):
    with pytest.raises(ValueError, match="format version 2"):
        copy.copy(x).__setstate__({**x.__getstate__(), "format": 2})


def test_to_another_type_is_a_new_object_on_the_same_map(x):
    wide = x.to(torch.float64)
    assert (x.dtype, wide.dtype, wide.coordinate_manager) == (torch.float32, torch.float64, x.coordinate_manager)
    assert_twins(x.to(x.device), x)
    assert torch.autograd.grad((wide + x).F.sum(), x.F)[0].eq(2).all()


def test_to_another_device_takes_the_coordinates_along(x, cuda, assert_matches):
    other = cuda if x.device.type == "cpu" else torch.device("cpu")
    model = Network()
    expected = model.to(x.device)(x)
    for moved in (x.to(other), x.cuda() if other == cuda else x.cpu(), saved_and_loaded(x, map_location=other)):
        assert moved.device.type == moved.C.device.type == other.type
        assert_twins(moved, x)
        assert_matches(model.to(other)(moved).F, expected.F)


def collate(samples):
    coordinates, features = ME.utils.batch_sparse_collate([ME.utils.sparse_quantize(each, each) for each in samples])
    return ME.SparseTensor(features, coordinates), ME.TensorField(features, coordinates)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loaders_workers_can_build_them():
    samples, pinning = list(torch.randn(2, 50, 3)), torch.cuda.is_available()
    expected = collate(samples)
    (batch,) = DataLoader(samples, batch_size=2, num_workers=1, collate_fn=collate, pin_memory=pinning, timeout=60)
    for loaded, each in zip(batch, expected, strict=True):
        assert_twins(loaded, each)
        assert loaded.F.is_pinned() == pinning


class Network(nn.Module):
    """Takes a tensor or a field, and gives the same kind."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Sequential(ME.MinkowskiLinear(3, 4), ME.MinkowskiDropout(dropout), ME.MinkowskiTanh())
        self.down = ME.MinkowskiConvolution(4, 4, 3, 2, dimension=3)
        self.up = ME.MinkowskiGenerativeConvolutionTranspose(4, 4, 2, 2, dimension=3)
        self.norm, self.pool = ME.MinkowskiInstanceNorm(4), ME.MinkowskiGlobalMaxPooling()
        self.scale = ME.MinkowskiBroadcastMultiplication()

    def forward(self, input):
        hidden = self.embed(input)
        x = hidden.sparse() if isinstance(hidden, ME.TensorField) else hidden
        x = self.norm(x + self.up(self.down(x)))
        x += self.scale(x * 1, self.pool(x))
        near = type(input)(
            x.features_at_coordinates(input.C + 0.25), None, 1, input.coordinate_key, x.coordinate_manager
        )
        return ME.cat(near, hidden)


def outcome(call, model, x):
    torch.manual_seed(1)
    model.zero_grad()
    result = call(x)
    assert (type(result), result.coordinate_key) == (type(x), x.coordinate_key)
    result.F.square().sum().backward()
    return [result.F, *(each.grad.clone() for each in model.parameters() if each.grad is not None)]


def test_activation_checkpointing(x):
    model = Network(dropout=0.5).to(x.device)
    checkpointed = outcome(lambda x: checkpoint(model, x, use_reentrant=False), model, x)
    for pair in zip(checkpointed, outcome(model, model, x), strict=True):
        assert torch.equal(*pair)


@pytest.mark.parametrize("voxelize", [ME.TensorField.sparse, ME.TensorField.splat])
def test_a_checkpointed_unet_may_start_from_a_field(voxelize, scattered_field, assert_same_function):
    field, down, up = (
        scattered_field(),
        ME.MinkowskiAvgPooling(2, 2, dimension=3),
        ME.MinkowskiPoolingTranspose(2, 2, dimension=3),
    )

    def unet(field):
        skip = voxelize(field)
        return ME.cat(up(down(skip)), skip).slice(field).F.sin()

    result = checkpoint(unet, field, use_reentrant=False)
    assert_same_function(result, lambda wide: unet(ME.TensorField(wide, field.C)), field.F)


@pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize("option", ["gradient_as_bucket_view", "find_unused_parameters", "static_graph"])
def test_distributed_data_parallel_finds_the_outputs(option, x, tmp_path, monkeypatch, assert_matches):
    model = Network().to(x.device)
    if option != "gradient_as_bucket_view":
        model.unused = nn.Linear(1, 1).to(x.device)
    expected = outcome(model, model, x)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        device_ids = [x.device] if x.F.is_cuda else None
        parallel = nn.parallel.DistributedDataParallel(model, device_ids, **{option: True})
        for _ in range(3):
            for pair in zip(outcome(parallel, model, x), expected, strict=True):
                assert_matches(*pair)
    finally:
        # If the model is the last to hold the group, torch can deadlock as it frees the two.
        parallel = None
        gc.collect()
        distributed.destroy_process_group()


def test_replacing_the_features_of_a_dataclass(x):
    assert_twins(dataclasses.replace(x, features=x.F * 2), x * 2)


def test_a_replaced_field_merges_as_it_did(device):
    features, points = torch.tensor([[1.0], [5]]), torch.tensor([[0, 0.1], [0, 0.2]])
    field = ME.TensorField(features, points, quantization_mode=ME.SparseTensorQuantizationMode.MAX_POOL, device=device)
    assert dataclasses.replace(field, features=field.F * 2).sparse().F.item() == 10


def test_a_dataclass_can_be_rebuilt_by_assigning_to_a_copy(x):
    """As Lightning casts a module's arguments and results."""
    y, fields = x * 3, [each.name for each in dataclasses.fields(x)]
    rebuilt = copy.deepcopy(y, {id(getattr(y, name)): getattr(y, name) for name in fields})
    assert rebuilt.F is y.F
    for name in fields:
        setattr(rebuilt, name, y.F.double() if name == "features" else getattr(y, name))
    assert (rebuilt.dtype, y.dtype) == (torch.float64, torch.float32)
    assert torch.equal(torch.autograd.grad(ME.cat(rebuilt, x).F.sum(), x.F)[0], torch.full_like(x.F, 4))


def test_compiling_with_graph_breaks(x, assert_matches):
    model = Network().to(x.device)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager")
    for each in (x, type(x)(x.F[:40].detach(), x.C[:40])):
        for pair in zip(outcome(compiled, model, each), outcome(model, model, each), strict=True):
            assert_matches(*pair)


def test_layers_on_the_features_compile_whole(x, assert_matches):
    model = nn.Sequential(ME.MinkowskiLinear(3, 3), ME.MinkowskiGELU()).to(x.device)

    def call(x):
        return ME.cat(model(x) * 2 + x, x)

    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    for pair in zip(outcome(compiled, model, x), outcome(call, model, x), strict=True):
        assert_matches(*pair)
