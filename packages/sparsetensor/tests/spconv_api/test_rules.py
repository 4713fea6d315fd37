"""Convolutions and pools, against dense float64 convolution and against their rules read literally."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import geomops.sparsetensor.spconv as sp

LIMIT = 2**31 - 1


def scene(device, shape=(6, 7, 8), rows=120, channels=3, batch=2, dtype=torch.float64, repeats=False, margin=0):
    columns = [torch.randint(-margin, size + margin, [rows]) for size in (batch, *shape)]
    indices = torch.stack(columns, 1).int()
    if not repeats:
        indices = indices.unique(dim=0)
        indices = indices[torch.randperm(len(indices))]
    features = torch.randn(len(indices), channels).to(device, dtype).requires_grad_()
    return sp.SparseConvTensor(features, indices.to(device), shape, batch)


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


def test_grids_as_large_as_int32(assert_sums, on_cells):
    corners = [[batch, *cell] for batch in (0, 2**30) for cell in itertools.product((0, LIMIT - 1, LIMIT), repeat=3)]
    x = on_cells([*corners, [0, -LIMIT - 1, 0, 0]], [2**31] * 3, batch=2**30 + 1)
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


def test_a_maximum_passes_nan_on_and_may_be_changed_in_place(on_cells):
    x = on_cells([[0, 0], [0, 1], [0, 2]], [4], [[1.0], [torch.nan], [5.0]])
    y = sp.SparseMaxPool1d(2)(x).features.mul_(2)
    assert y.isnan().flatten().tolist() == [True, False]
    assert torch.autograd.grad(y.sum(), x.features)[0].flatten().tolist() == [0, 2, 2]


def test_global_pools(on_cells):
    cells = [[2, 0], [0, 1], [2, 2], [3, 0], [-1, 0], [2, 1]]
    x = on_cells(cells, [4], [[-1.0, 2], [-5, 6], [-1, 4], [9, 9], [9, 9], [-4, 3]], batch=3)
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


def test_the_global_mean_keeps_every_channel(on_cells):
    assert sp.SparseGlobalAvgPool()(on_cells([[0, 0], [0, 1]], [2], [[1.0, 2], [3, 6]])).tolist() == [[2, 4]]


def test_a_maximum_does_not_start_at_zero(on_cells):
    assert sp.SparseMaxPool1d(2)(on_cells([[0, 0], [0, 1]], [2], [[-3.0], [-1.0]])).features.tolist() == [[-1]]
