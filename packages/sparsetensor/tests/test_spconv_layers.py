"""Convolutions and pools, against dense float64 convolution and against their rules read literally."""

import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import geomops.sparsetensor.spconv as sp
from geomops.sparsetensor import _native

LIMIT = 2**31 - 1


def scene(device, shape=(6, 7, 8), rows=120, channels=3, batch=2, dtype=torch.float64, repeats=False, margin=0):
    columns = [torch.randint(-margin, size + margin, [rows]) for size in (batch, *shape)]
    indices = torch.stack(columns, 1).int()
    if not repeats:
        indices = indices.unique(dim=0)
        indices = indices[torch.randperm(len(indices))]
    features = torch.randn(len(indices), channels).to(device, dtype).requires_grad_()
    return sp.SparseConvTensor(features, indices.to(device), shape, batch)


def on_cells(device, cells, shape, values=None, batch=1):
    features = torch.randn(len(cells), 2) if values is None else torch.tensor(values)
    indices = torch.tensor(cells, dtype=torch.int32, device=device).view(-1, 1 + len(shape))
    return sp.SparseConvTensor(features.to(device, torch.float64).requires_grad_(), indices, shape, batch)


def layer_of(kind, x, *args, **options):
    return getattr(sp, f"{kind}{len(x.spatial_shape)}d")(*args, **options).to(x.features)


def random_settings(seed, most_axes):
    draw = random.Random(seed)
    axes = 1 + seed % most_axes
    ranges = {"kernel_size": (1, 4), "stride": (1, 3), "padding": (0, 2), "dilation": (1, 2)}
    settings = {name: [draw.randint(*bounds) for _ in range(axes)] for name, bounds in ranges.items()}
    settings["kernel_size"][draw.randrange(axes)] = draw.choice([2, 3])
    return [draw.randint(7, 9) for _ in range(axes)], settings


def scattered(features, x):
    dense = features.new_zeros(x.batch_size, *x.spatial_shape, features.shape[1])
    return dense.index_put(x.indices.long().unbind(1), features).movedim(-1, 1)


def at_rows(dense, indices):
    return dense.movedim(1, -1)[indices.long().unbind(1)]


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.parametrize("kind", ["SubMConv", "SparseConv", "SparseConvTranspose"])
def test_against_dense_convolution(kind, seed, device, assert_same_function):
    torch.manual_seed(seed)
    shape, settings = random_settings(seed, 3)
    if kind == "SubMConv":
        settings["kernel_size"] = [size | 1 for size in settings["kernel_size"]]
    x = scene(device, shape, rows=5 ** len(shape))
    layer = layer_of(kind, x, 3, 4, **settings)
    y, (size, stride, padding, dilation) = layer(x), settings.values()

    def dense(features, weight, bias=None):
        if kind == "SparseConvTranspose":
            transpose = getattr(F, f"conv_transpose{len(shape)}d")
            out = transpose(scattered(features, x), weight.movedim(-1, 0), bias, stride, padding, 0, 1, dilation)
            sizes = [(n - 1) * s - 2 * p + k for n, s, p, k in zip(shape, stride, padding, size, strict=True)]
            return out[(..., *map(slice, sizes))]
        centred = 1, [k // 2 * d for k, d in zip(size, dilation, strict=True)]
        steps = centred if kind == "SubMConv" else (stride, padding)
        return getattr(F, f"conv{len(shape)}d")(scattered(features, x), weight.movedim(-1, 1), bias, *steps, dilation)

    reached = dense(torch.ones_like(x.features), torch.ones_like(layer.weight))[:, 0] > 0.5
    assert [y.batch_size, *y.spatial_shape] == list(reached.shape)
    assert torch.equal(y.indices, x.indices if kind == "SubMConv" else reached.nonzero().int())
    assert_same_function(
        y.features, lambda *leaves: at_rows(dense(*leaves), y.indices), x.features, *layer.parameters()
    )


def first_rows(x):
    return {cell: row for row, cell in reversed(list(enumerate(map(tuple, x.indices.tolist()))))}


def taps_of(layer):
    return list(itertools.product(*map(range, layer.kernel_size)))


def reached_by(cell, tap, layer, x, out_shape):
    """The output that has this input under this tap, or None."""
    out = [cell[0]]
    for i, t, s, p, d, n in zip(cell[1:], tap, layer.stride, layer.padding, layer.dilation, out_shape, strict=True):
        o, rest = (i * s - p + t * d, 0) if getattr(layer, "transposed", False) else divmod(i + p - t * d, s)
        if rest or not 0 <= o < n:
            return None
        out.append(o)
    return tuple(out) if 0 <= cell[0] < x.batch_size else None


def sliding_terms(layer, x, y, every_row=False):
    """(output, tap, input) by the rule, after checking the output's rows."""
    rows = [(tuple(cell), row) for row, cell in enumerate(x.indices.tolist())] if every_row else first_rows(x).items()
    terms = [
        (out, number, row)
        for cell, row in rows
        for number, tap in enumerate(taps_of(layer))
        if (out := reached_by(cell, tap, layer, x, y.spatial_shape))
    ]
    assert list(map(tuple, y.indices.tolist())) == sorted({out for out, _, _ in terms})
    outputs = first_rows(y)
    return [(outputs[out], tap, row) for out, tap, row in terms]


def submanifold_terms(layer, x):
    firsts, terms = first_rows(x), []
    for (row, (batch, *cell)), (number, tap) in itertools.product(
        enumerate(x.indices.tolist()), enumerate(taps_of(layer))
    ):
        other = [i + (t - k // 2) * d for i, t, k, d in zip(cell, tap, layer.kernel_size, layer.dilation, strict=True)]
        if (batch, *other) in firsts:
            terms.append((row, number, row if other == cell else firsts[(batch, *other)]))
    return terms


@pytest.fixture
def assert_sums(assert_same_function):
    def check(layer, x, y, terms, tolerance=None):
        out, tap, row = torch.tensor(terms, dtype=torch.int64, device=x.features.device).view(-1, 3).unbind(1)

        def formula(features, weight, bias):
            products = torch.einsum("oti,ti->to", weight.flatten(1, -2)[:, tap], features[row])
            return bias.expand(len(y.indices), -1).index_add(0, out, products)

        assert y.features.dtype == x.features.dtype
        assert_same_function(y.features, formula, x.features, layer.weight, layer.bias, tolerance=tolerance)

    return check


def restarted(x):
    return x.replace_feature(x.features.detach().requires_grad_())


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("kind", ["SparseConv", "SparseConvTranspose"])
def test_repeated_and_out_of_range_rows_follow_the_rules(kind, seed, device, assert_sums):
    torch.manual_seed(seed)
    shape, settings = random_settings(seed, 4)
    x = scene(device, shape, rows=40, margin=1, repeats=True)
    if seed % 3:
        x = sp.SparseConvTensor(
            torch.cat([x.features, -x.features[:9]]), torch.cat([x.indices, x.indices[:9]]), shape, 2
        )
    x = restarted(x)
    odd = [3 if axis < 2 else 1 for axis in range(len(shape))][:: (-1) ** (seed // 4)]
    centred = layer_of("SubMConv", x, 3, 3, odd, dilation=settings["dilation"])
    assert_sums(centred, x, centred(x), submanifold_terms(centred, x))

    layer = layer_of(kind, x, 3, 3, **settings, indice_key="a")
    y = layer(x)
    assert_sums(layer, x, y, sliding_terms(layer, x, y))
    y = restarted(y)
    inverse = layer_of("SparseInverseConv", x, 3, 2, settings["kernel_size"], "a")
    z = inverse(y)
    assert z.indices is x.indices
    assert z.spatial_shape == shape
    assert_sums(inverse, y, z, [term[::-1] for term in sliding_terms(layer, x, y, every_row=True)])
    assert_sums(centred, y, centred(y), submanifold_terms(centred, y))


@pytest.mark.parametrize("size", [3, 5, (5, 1, 3), (1, 3, 7)])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_submanifold_kernels_on_given_and_on_derived_rows(size, is_sorted, device, assert_sums):
    x = scene(device, rows=100)
    x = restarted(sp.SparseMaxPool3d(1)(x)) if is_sorted else x
    layer = layer_of("SubMConv", x, 3, 2, size)
    assert_sums(layer, x, layer(x), submanifold_terms(layer, x))


@pytest.mark.parametrize("repeats", [False, True])
def test_every_float_type(float_dtype, repeats, device, assert_sums):
    x = scene(device, channels=16, rows=200, dtype=float_dtype, repeats=repeats)
    tolerance = {torch.float16: 4e-3, torch.bfloat16: 3e-2}.get(float_dtype)
    centred, strided = layer_of("SubMConv", x, 16, 24, 3), layer_of("SparseConv", x, 16, 5, 3, 2, 1)
    assert_sums(centred, x, centred(x), submanifold_terms(centred, x), tolerance)
    y = strided(x)
    assert_sums(strided, x, y, sliding_terms(strided, x, y), tolerance)


def test_grids_as_large_as_int32(device, assert_sums):
    corners = [[batch, *cell] for batch in (0, 2**30) for cell in itertools.product((0, LIMIT - 1, LIMIT), repeat=3)]
    x = on_cells(device, [*corners, [0, -LIMIT - 1, 0, 0]], [2**31] * 3, batch=2**30 + 1)
    for layer in (layer_of("SparseConv", x, 2, 2, 3, 2, 1), layer_of("SparseConv", x, 2, 2, 3, 1, 1)):
        y = layer(x)
        assert_sums(layer, x, y, sliding_terms(layer, x, y))
    for rows, dilation in itertools.product((x, restarted(y)), (1, LIMIT)):
        centred = layer_of("SubMConv", x, 2, 2, 3, dilation=dilation)
        assert_sums(centred, rows, centred(rows), submanifold_terms(centred, rows))
    with pytest.raises(ValueError, match=r"size of \d+, expected 1 to 2\^31"):
        layer_of("SparseConvTranspose", x, 2, 2, 2, 2)(x)


def test_a_large_scene_is_sorted_and_complete(device, assert_matches):
    x = scene(device, (20, 90, 90), rows=40_000, channels=1, dtype=torch.float32)
    down, centred = layer_of("SparseConv", x, 1, 1, 3, 2, 1, bias=False), layer_of("SubMConv", x, 1, 1, 3, bias=False)
    y = down(x)
    assert torch.equal(y.indices, F.max_pool3d(x.dense().ne(0).float(), 3, 2, 1)[:, 0].nonzero().int())
    expected = F.conv3d(x.dense().double(), down.weight.double().movedim(-1, 1), None, 2, 1)
    expected = F.conv3d(expected, centred.weight.double().movedim(-1, 1), None, 1, 1)
    assert_matches(centred(y).features, at_rows(expected, y.indices))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", ["SparseMaxPool", "SparseAvgPool"])
def test_pools(kind, seed, device, float_dtype, assert_matches):
    torch.manual_seed(seed)
    shape, settings = random_settings(seed, 4 if kind == "SparseMaxPool" else 3)
    x = scene(device, shape, rows=40, channels=8 + seed % 2, dtype=float_dtype, repeats=True, margin=1)
    x = restarted(x.replace_feature(x.features.mul(2).round() - 3))  # negative, with ties
    layer = layer_of(kind, x, **settings)
    y = layer(x)
    out, _, row = torch.tensor(sliding_terms(layer, x, y), dtype=torch.int64, device=device).view(-1, 3).unbind(1)
    terms, grad = x.features.detach().double()[row], torch.randn_like(y.features)
    how = "amax" if kind == "SparseMaxPool" else "mean"
    expected = terms.new_zeros(y.features.shape).scatter_reduce(
        0, out[:, None].expand_as(terms), terms, how, include_self=False
    )
    shares = terms == expected[out] if how == "amax" else 1 / out.bincount().double()[out, None]
    assert_matches(y.features, expected)
    by_features = terms.new_zeros(x.features.shape).index_add(0, row, grad.double()[out] * shares)
    assert_matches(torch.autograd.grad(y.features, x.features, grad)[0], by_features)


def test_a_maximum_passes_nan_on_and_may_be_changed_in_place(device):
    x = on_cells(device, [[0, 0], [0, 1], [0, 2]], [4], [[1.0], [torch.nan], [5.0]])
    y = sp.SparseMaxPool1d(2)(x).features.mul_(2)
    assert y.isnan().flatten().tolist() == [True, False]
    assert torch.autograd.grad(y.sum(), x.features)[0].flatten().tolist() == [0, 2, 2]


def test_global_pools(device):
    cells = [[2, 0], [0, 1], [2, 2], [3, 0], [-1, 0], [2, 1]]
    x = on_cells(device, cells, [4], [[-1.0, 2], [-5, 6], [-1, 4], [9, 9], [9, 9], [-4, 3]], batch=3)
    assert sp.SparseGlobalAvgPool()(x).tolist() == [[-5, 6], [0, 0], [-2, 3]]
    maxima = sp.SparseGlobalMaxPool()(x)
    assert maxima.tolist() == [[-5, 6], [0, 0], [-1, 4]]
    assert torch.autograd.grad(maxima.sum(), x.features)[0].tolist() == [[1, 0], [1, 1], [1, 1], [0, 0], [0, 0], [0, 0]]


@pytest.mark.parametrize("repeats", [False, True])
def test_second_derivatives(repeats, device):
    x = scene(device, (4, 5), rows=14, channels=2, batch=1, repeats=repeats)
    model = sp.SparseSequential(
        sp.SubMConv2d(2, 2, 3),
        sp.SparseMaxPool2d(2, indice_key="a"),
        sp.SparseInverseConv2d(2, 2, 2, "a"),
        sp.SparseAvgPool2d(2, 1),
        sp.ToDense(),
    ).to(x.features)
    assert torch.autograd.gradgradcheck(
        lambda rows: model(x.replace_feature(rows)).square(), x.features, fast_mode=True
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: sp.SubMConv1d(2, 2, 1, stride=2, padding=1, bias=False, indice_key="a"),
        lambda: sp.SparseConv1d(2, 2, 1, bias=False, indice_key="a"),
        lambda: sp.SparseConvTranspose1d(2, 2, 1, bias=False, indice_key="a"),
        lambda: sp.SparseInverseConv1d(2, 2, 1, "a", bias=False),
    ],
)
def test_a_kernel_of_one_tap_rereads_its_weight(make, device):
    x = on_cells(device, [[0, 3], [0, 1]], [5], [[1.0, 0], [0, 1]])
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
def test_recording_the_most_rows(kind, device):
    layer = kind(2, record_voxel_count=True).to(device, torch.float64)
    for cells in ([[0, 0], [0, 2], [0, 3], [0, 6]], [[0, 0]]):
        layer(on_cells(device, cells, [8]))
    state = layer.state_dict()
    most = state.pop("max_num_voxels_during_training")
    assert (most.dtype, most.tolist()) == (torch.int32, [3])
    copy.deepcopy(layer).load_state_dict(state)
    assert list(state) == list(kind(2).state_dict())


# The faults that users of spconv have met.


def test_a_maximum_does_not_start_at_zero(device):
    assert sp.SparseMaxPool1d(2)(on_cells(device, [[0, 0], [0, 1]], [2], [[-3.0], [-1.0]])).features.tolist() == [[-1]]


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
def test_no_rows(cells, device):
    x = on_cells(device, cells, [5, 5, 5])
    model = sp.SparseSequential(
        sp.SubMConv3d(2, 3, 3),
        sp.SparseConv3d(3, 3, 2, 2, indice_key="a"),
        torch.nn.BatchNorm1d(3),
        torch.nn.ReLU(),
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
    torch.nn.init.constant_(layer.weight, 1 / 64)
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


def test_the_global_mean_keeps_every_channel(device):
    assert sp.SparseGlobalAvgPool()(on_cells(device, [[0, 0], [0, 1]], [2], [[1.0, 2], [3, 6]])).tolist() == [[2, 4]]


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
        (TypeError, "expected a SparseConvTensor", lambda x: sp.SubMConv3d(3, 3, 3)(x.features)),
    ],
)
def test_bad_input(error, message, call, device):
    with pytest.raises(error, match=message):
        call(scene(device, dtype=torch.float32))
