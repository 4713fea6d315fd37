"""A layer's parameters, types and modes, the faults that users of spconv have met, and bad input."""

import copy

import pytest
import torch
from torch import nn

import geomops.sparsetensor.spconv as sp
from geomops.sparsetensor import _native


def scene(device, shape=(6, 7, 8), rows=120, channels=3, dtype=torch.float64, repeats=False):
    cells = torch.ones(2, *shape).nonzero().int()
    picked = torch.randint(len(cells), [rows]) if repeats else torch.randperm(len(cells))[:rows]
    features = torch.randn(rows, channels).to(device, dtype).requires_grad_()
    return sp.SparseConvTensor(features, cells[picked].to(device), shape, 2)


def layer_of(kind, x, *args, **options):
    return getattr(sp, f"{kind}{len(x.spatial_shape)}d")(*args, **options).to(x.features)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sp.SubMConv1d(2, 2, 1, stride=2, padding=1, bias=False, indice_key="a"),
        lambda: sp.SparseConv1d(2, 2, 1, bias=False, indice_key="a"),
        lambda: sp.SparseConvTranspose1d(2, 2, 1, bias=False, indice_key="a"),
        lambda: sp.SparseInverseConv1d(2, 2, 1, "a", bias=False),
    ],
)
def test_a_kernel_of_one_tap_rereads_its_weight(make, on_cells):
    x = on_cells([[0, 3], [0, 1]], [5], [[1.0, 0], [0, 1]])
    layer = make().to(x.features)
    layer.load_state_dict({"weight": torch.tensor([1.0, 2, 3, 4]).view(2, 1, 2)})
    y = layer(x)
    assert layer.conv1x1
    assert (y.features.tolist(), y.spatial_shape, y.indice_dict) == ([[1, 2], [3, 4]], [5], {})
    assert y.indices is x.indices


def test_parameters_are_drawn_in_order():
    torch.manual_seed(3)
    state = sp.SparseConv2d(4, 5, (2, 3)).state_dict()
    torch.manual_seed(3)
    assert list(state) == ["weight", "bias"]
    for value, shape in zip(state.values(), [(5, 2, 3, 4), (5,)], strict=True):
        assert torch.equal(value, torch.empty(shape).uniform_(-(24**-0.5), 24**-0.5))


def test_weights_of_any_strides(device):
    x = scene(device)
    model = sp.SparseSequential(sp.SubMConv3d(3, 4, 3), sp.SubMConv3d(4, 2, 1)).to(x.features)
    assert torch.equal(copy.deepcopy(model).to(memory_format=torch.channels_last_3d)(x).features, model(x).features)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("size", "repeats"), [(1, False), (3, False), (3, True)])
def test_autocast_follows_linear(dtype, size, repeats, device, assert_matches):
    x = scene(device, dtype=torch.float32, repeats=repeats)
    layer = layer_of("SubMConv", x, 3, 8, size).eval()
    with torch.autocast(device.type, dtype):
        y, from_narrow = layer(x).features, layer(x.replace_feature(x.features.to(dtype))).features
    assert y.dtype == from_narrow.dtype == dtype
    assert_matches(y, layer(x).features)
    assert [each.dtype for each in torch.autograd.grad(y.sum(), [x.features, *layer.parameters()])] == [
        torch.float32
    ] * 3


def test_the_tf32_setting_is_read_at_each_call(cuda, monkeypatch):
    x = scene(cuda, channels=64, rows=600, dtype=torch.float32)
    layer = layer_of("SubMConv", x, 64, 64, 3)
    exact = copy.deepcopy(layer).double()(x.replace_feature(x.features.double())).features
    errors = []
    for allowed in (False, True, False):
        monkeypatch.setattr(sp.constants, "SPCONV_ALLOW_TF32", allowed)
        errors.append((layer(x).features - exact).abs().max().item())
    assert errors[0] == errors[2] < 1e-5
    only_for_turing = all(name.endswith("_75") for name in _native.cuda_architectures.split())
    assert 1e-5 < errors[1] < 1e-2 or only_for_turing or torch.cuda.get_device_capability() < (8, 0)


@pytest.mark.parametrize("kind", [sp.SparseMaxPool1d, lambda size, **more: sp.SparseConv1d(2, 2, size, size, **more)])
@pytest.mark.parametrize("inference", [False, True])
def test_recording_the_most_rows(kind, inference, device, on_cells):
    with torch.inference_mode(inference):
        layer = kind(2, record_voxel_count=True).to(device, torch.float64)
        for cells in ([[0, 0], [0, 2], [0, 3], [0, 6]], [[0, 0]]):
            layer(on_cells(cells, [8]))
    state = layer.state_dict()
    most = state.pop("max_num_voxels_during_training")
    assert (most.dtype, most.tolist()) == (torch.int32, [3])
    copy.deepcopy(layer).load_state_dict(state)
    assert list(state) == list(kind(2).state_dict())


def test_eval_mode_has_the_results_and_gradients_of_train_mode(float_dtype, device):
    x = scene(device, channels=4, dtype=float_dtype)
    layer, results = layer_of("SubMConv", x, 4, 8, 3), []
    for training in (True, False):
        y = layer.train(training)(x).features
        results.append([y, *torch.autograd.grad(y.square().sum(), [x.features, *layer.parameters()])])
    with torch.inference_mode():
        assert torch.equal(layer(x).features, y)
    assert y.dtype == float_dtype
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("cells", [[], [[0, 4, 4, 4]]], ids=["empty", "dropped"])
def test_no_rows(cells, on_cells):
    x = on_cells(cells, [5, 5, 5])
    model = sp.SparseSequential(
        sp.SubMConv3d(2, 3, 3),
        sp.SparseConv3d(3, 3, 2, 2, indice_key="a"),
        nn.BatchNorm1d(3),
        nn.ReLU(),
        sp.SubMConv3d(3, 3, 3),
        sp.SparseMaxPool3d(1),
        sp.SparseAvgPool3d(1),
        sp.SparseConvTranspose3d(3, 7, 1),
    ).to(x.features)
    y = model(x)
    assert (y.features.shape, y.indices.shape) == ((0, 7), (0, 4))
    assert y.dense().shape == (1, 7, 2, 2, 2)
    inverse = layer_of("SparseInverseConv", x, 7, 2, 2, "a")
    assert torch.equal(inverse(y).features, inverse.bias.expand(len(cells), 2))
    loss = y.dense().sum() + sp.SparseGlobalMaxPool()(y).sum() + inverse(y).features.sum()
    assert not any(each.any() for each in torch.autograd.grad(loss, [x.features, inverse.weight, *model.parameters()]))


def test_features_over_two_gibibytes(cuda):
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of free GPU memory")
    rows = torch.arange(7_342_720, device=cuda)
    indices = torch.stack([rows * 0, rows // 4096 * 2, rows // 64 % 64 * 2, rows % 64], 1).int()  # lines of 64
    features = torch.ones(len(rows), 192, dtype=torch.float16, device=cuda, requires_grad=True)
    layer = sp.SubMConv3d(192, 96, 3, bias=False).to(features)
    nn.init.constant_(layer.weight, 1 / 64)
    y = layer(sp.SparseConvTensor(features, indices, [4000, 128, 64], 1)).features
    neighbours = (3 - (rows % 64 == 0).half() - (rows % 64 == 63).half())[:, None]
    assert (y == 3 * neighbours).all()
    by_features, by_weight = torch.autograd.grad(y, [features, layer.weight], torch.full_like(y, 2**-10))
    assert (by_features == 1.5 / 1024 * neighbours).all()
    torch.testing.assert_close(by_weight[:, 1, 1, 1], by_weight.new_full([96, 192], len(rows) / 1024))


def test_two_calls_give_the_same_bits(device):
    x = scene(device, (20, 20, 20), rows=5000, channels=8, dtype=torch.float32, repeats=True)
    model = sp.SparseSequential(
        sp.SubMConv3d(8, 8, 3), sp.SparseConv3d(8, 8, 3, 2, indice_key="a"), sp.SparseInverseConv3d(8, 8, 3, "a")
    ).to(device)

    def results():
        y = model(sp.SparseConvTensor(x.features, x.indices, x.spatial_shape, 2))
        dense = y.dense()
        return (
            y.indice_dict["a"].out_indices,
            dense,
            *torch.autograd.grad(dense.square().sum(), [x.features, *model.parameters()]),
        )

    assert all(map(torch.equal, results(), results()))


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "groups is 2", lambda x: sp.SubMConv3d(4, 4, 3, groups=2)),
        (ValueError, "kernel_size is", lambda x: sp.SparseConv3d(3, 3, (3, 3))),
        (ValueError, "stride is 0", lambda x: sp.SparseConv3d(3, 3, 3, 0)),
        (ValueError, "padding is -1", lambda x: sp.SparseMaxPool3d(3, padding=-1)),
        (ValueError, "expected 0 for a kernel of size 1", lambda x: sp.SparseConv3d(3, 3, 1, padding=1)),
        (ValueError, "taps, expected at most", lambda x: sp.SparseMaxPool3d(2000, padding=1000)(x)),
        (ValueError, "expected odd sizes", lambda x: sp.SubMConv3d(3, 3, (3, 2, 3))(x)),
        (ValueError, "3 channels, expected in_channels, 4", lambda x: sp.SubMConv3d(4, 3, 3)(x)),
        (ValueError, "expected 2 axes", lambda x: sp.SubMConv2d(3, 3, 3)(x)),
        (ValueError, r"would be \[0, 1, 2\]", lambda x: sp.SparseConv3d(3, 3, 7)(x)),
        (
            ValueError,
            r"indices has shape .*expected \[2, 4\]",
            lambda x: sp.SubMConv3d(3, 3, 1)(x.replace_feature(x.features[:2])),
        ),
        (ValueError, "features has shape", lambda x: sp.SparseMaxPool3d(2)(x.replace_feature(x.features[None]))),
        (ValueError, "features is torch.int64", lambda x: sp.SparseMaxPool3d(2)(x.replace_feature(x.features.long()))),
        (RuntimeError, "expected the weight's dtype", lambda x: sp.SubMConv3d(3, 3, 3).half()(x)),
        (RuntimeError, "expected the weight's dtype", lambda x: sp.SubMConv3d(3, 3, 1).double()(x)),
        (TypeError, "only a SparseModule", lambda x: sp.SparseSequential(nn.Sequential(sp.SubMConv3d(3, 3, 3)))(x)),
        (TypeError, "features is a SparseConvTensor", lambda x: sp.SubMConv3d(3, 3, 3)(x.replace_feature(x))),
        (TypeError, "features is a NoneType", lambda x: x.replace_feature(None).dense()),
    ],
)
def test_bad_input(error, message, call, device):
    with pytest.raises(error, match=message):
        call(scene(device, dtype=torch.float32))


@pytest.mark.parametrize("layer", [sp.SubMConv3d(3, 3, 3), sp.SparseMaxPool3d(2), sp.SparseGlobalAvgPool()])
def test_assigned_indices_of_another_type(layer, device):
    x = scene(device, dtype=torch.float32)
    x.indices = x.indices.float()
    with pytest.raises(ValueError, match=r"indices is torch\.float32, expected torch\.int32"):
        layer.to(device)(x)
