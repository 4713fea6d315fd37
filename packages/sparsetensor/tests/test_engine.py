"""The convolution engine by itself: every kernel, at sizes around its tiles' edges, against float64."""

import copy
import pickle
import random

import pytest
import torch

from geomops.sparsetensor import NeighbourTable, convolve
from geomops.sparsetensor.engine import ops as engine
from geomops.sparsetensor.engine import table_ops
from geomops.sparsetensor.engine.table import table_of

TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-5, torch.float64: 1e-12}
# (dtype, TF32, newest architecture allowed)
ARITHMETICS = {
    "float16": (torch.float16, False, 90),
    "bfloat16": (torch.bfloat16, False, 90),
    "float32": (torch.float32, False, 90),
    "float64": (torch.float64, False, 90),
    "tf32": (torch.float32, True, 90),
    "float32-sm80": (torch.float32, False, 80),
    "float32-sm89": (torch.float32, False, 89),
    "tf32-sm80": (torch.float32, True, 80),
    "float16-sm80": (torch.float16, False, 80),
    "float16-sm89": (torch.float16, False, 89),
    "bfloat16-sm80": (torch.bfloat16, False, 80),
}


@pytest.fixture(params=ARITHMETICS)
def dtype(request, device, monkeypatch):
    """Each arithmetic that has kernels of its own."""
    dtype, tf32, architecture = ARITHMETICS[request.param]
    if device.type != "cuda" and (tf32 or architecture < 90):
        pytest.skip("needs a GPU")
    monkeypatch.setattr(table_ops, "architecture", architecture)
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    yield dtype
    torch.set_float32_matmul_precision("highest")


def random_neighbours(taps, rows, inputs, device):
    """Taps range from empty to full, so that bands differ in the taps they skip."""
    entries = torch.rand(taps, max(rows, inputs), device=device).argsort(1)[:, :rows]
    density = torch.rand(taps, 1, device=device) * 1.3 - 0.15 if taps > 2 else 0.7
    present = (entries < inputs) & (torch.rand(taps, rows, device=device) < density)
    return entries.where(present, -1).int()


def formula(features, weight, neighbours, bias=None):
    padded = torch.cat([features, features.new_zeros(neighbours.shape[1], features.shape[1])])
    out = features.new_zeros(neighbours.shape[1], weight.shape[2]) + 0 * (weight.sum() + features.sum())
    for entries, matrix in zip(neighbours.long(), weight, strict=True):
        spare = len(features) + torch.arange(len(entries), device=entries.device)
        out = out + padded.index_select(0, entries.where(entries >= 0, spare)) @ matrix
    return out if bias is None else out + bias


@pytest.fixture
def check(device, dtype):
    def run(table, inputs, outputs, layout=lambda tensor: tensor):
        neighbours = table.neighbours
        shapes = (table.num_inputs, inputs), (table.num_taps, inputs, outputs), (outputs,)
        leaves = [layout(torch.randn(shape, device=device).to(dtype)).requires_grad_() for shape in shapes]
        exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
        out, expected = convolve(*leaves[:2], table, leaves[2]), formula(*exact[:2], neighbours, exact[2])
        grad = layout(torch.randn(out.shape, device=device).to(dtype))
        tolerance = 2e-3 if torch.get_float32_matmul_precision() == "high" else TOLERANCES[dtype]
        results = out, *torch.autograd.grad(out, leaves, grad)
        for result, wanted in zip(
            results, (expected, *torch.autograd.grad(expected, exact, grad.double())), strict=True
        ):
            assert (result.dtype, result.shape) == (dtype, wanted.shape)
            if result.numel():
                assert (result - wanted).abs().max() <= tolerance * wanted.abs().max()

    return run


def table_for(taps, rows, inputs, device):
    return NeighbourTable(random_neighbours(taps, rows, inputs, device), inputs)


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [(1, 1), (3, 32), (16, 20), (24, 64), (32, 32), (32, 96), (40, 33), (64, 64), (96, 96), (131, 67), (384, 256)],
)
def test_widths(check, device, inputs, outputs):
    check(table_for(8, 300, 277, device), inputs, outputs)


def test_rows_around_the_tile_edges(check, device):
    for rows in (1, 15, 17, 63, 64, 65, 128, 129, 255, 256, 257, 513, 1025):
        for width in (8, 72):
            check(table_for(3, rows, rows + 3, device), width, width)


@pytest.mark.parametrize("taps", [1, 2, 27, 32, 33, 125, 343])
def test_kernel_volumes(check, device, taps):
    table = table_for(taps, 150, 140, device)
    check(table, 3, 8)
    check(table, 40, 8)


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [
        (5_000, 131, 136),
        (20_000, 72, 128),
        (70_001, 64, 64),
        (140_001, 96, 96),
        (140_001, 120, 128),
        (70_001, 128, 192),
        (40_001, 256, 256),
        (300_001, 40, 32),
    ],
)
def test_the_tiles_of_large_layers(check, device, rows, inputs, outputs):
    if device.type != "cuda":
        pytest.skip("only a GPU's tiles depend on the size")
    check(table_for(5, rows, rows - 7, device), inputs, outputs)


@pytest.mark.parametrize(("taps", "inputs", "outputs"), [(27, 4, 16), (17, 24, 24), (16, 104, 96), (67, 20, 130)])
def test_the_two_groups_of_taps_of_a_large_table(check, device, dtype, taps, inputs, outputs):
    if device.type != "cuda" or dtype is torch.float64:
        pytest.skip("only a GPU's plans have groups")
    check(table_for(taps, 100_003, 100_100, device), inputs, outputs)


def test_random_settings(check, device):
    draw = random.Random(0).randint
    for _ in range(8):
        check(table_for(draw(1, 40), draw(1, 700), draw(1, 700), device), draw(1, 140), draw(1, 140))


@pytest.mark.parametrize("empty", range(5))
def test_empty_axes(check, device, empty):
    taps, rows, input_rows, inputs, outputs = (0 if axis == empty else 40 for axis in range(5))
    check(table_for(taps, rows, input_rows, device), inputs, outputs)


def test_a_table_with_no_entry(check, device):
    check(NeighbourTable(torch.full((3, 300), -1, device=device), 5), 64, 64)


@pytest.mark.parametrize(
    "layout",
    [
        lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
        lambda tensor: torch.cat([tensor[..., :1], tensor], -1)[..., 1:],
        lambda tensor: torch.cat([tensor, tensor * torch.nan], -1)[..., : tensor.shape[-1]],
        lambda tensor: tensor[:1].expand_as(tensor),
    ],
    ids=["transposed", "misaligned", "sliced", "expanded"],
)
def test_strides(check, device, layout):
    check(table_for(4, 100, 90, device), 40, 24, layout)


def test_orders_and_reversal(check, device):
    neighbours = random_neighbours(6, 400, 350, device)
    order, input_order = (torch.randperm(rows, device=device).int() for rows in (400, 350))
    table = table_of(neighbours[:, order].contiguous(), 350, order, input_order=input_order)
    assert torch.equal(table.neighbours, neighbours)
    taps, rows = (neighbours >= 0).nonzero().T
    expected = neighbours.new_full((6, 350), -1).index_put((taps, neighbours[taps, rows]), rows.int())
    assert torch.equal(table.reversed().neighbours, expected)
    for each in (table, table.reversed()):
        check(each, 16, 48)
        check(each, 32, 24)


def test_a_mirrored_table(check, device):
    half = table_for(3, 200, 200, device)
    neighbours = torch.cat([half.neighbours, half.reversed().neighbours.flip(0)])
    table = table_of(neighbours, 200, mirrored=True)
    assert torch.equal(table.reversed().neighbours, neighbours.flip(0))
    for each in (table, table.reversed()):
        check(each, 16, 48)
        check(each, 32, 24)


@pytest.mark.parametrize("width", [16, 72])
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_a_bad_row_reaches_only_its_neighbours(device, dtype, width, bad):
    for rows in (300, 40_000) if device.type == "cuda" else (300,):
        table = table_for(9, rows, rows, device)
        features = torch.randn(rows, width, device=device).to(dtype)
        features[0] = bad
        weight = torch.randn(9, width, width, device=device).to(dtype).requires_grad_()
        out, uses = convolve(features, weight, table), table.neighbours == 0
        assert torch.equal(~out.isfinite().all(1), uses.any(0))
        assert torch.equal(~torch.autograd.grad(out.sum(), weight)[0].isfinite().flatten(1).all(1), uses.any(1))


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("data", ["random", "positive", "scaled"])
@pytest.mark.parametrize(
    ("taps", "rows", "inputs", "outputs"),
    [(27, 900, 256, 256), (27, 40_000, 128, 128), (3, 30_000, 24, 24), (1, 30_000, 32, 128), (27, 110_000, 64, 64)],
)
def test_split_products_are_as_exact_as_float32(cuda, monkeypatch, architecture, data, taps, rows, inputs, outputs):
    """The yardstick is the kernel of consumer chips, which multiplies and adds in float32."""
    draw = torch.rand if data == "positive" else torch.randn
    shapes = (rows, inputs), (taps, inputs, outputs), (rows, outputs)
    features, weight, grad = (draw(shape, device=cuda) for shape in shapes)
    if data == "scaled":
        features, grad = (each * 2.0 ** torch.randint(-20, 21, (rows, 1), device=cuda) for each in (features, grad))
    table = table_for(taps, rows, rows, cuda)

    def results(call, dtype):
        leaves = [each.to(dtype).detach().requires_grad_() for each in (features, weight)]
        out = call(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, grad.to(dtype))

    exact = results(lambda *leaves: formula(*leaves, table.neighbours), torch.float64)

    def errors(architecture):
        """The typical and the worst error of each result, where every row counts alike whatever its scale."""
        monkeypatch.setattr(table_ops, "architecture", architecture)
        for result, wanted in zip(results(lambda *leaves: convolve(*leaves, table), torch.float32), exact, strict=True):
            relative = (result - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-300)
            yield from (relative.mean().item(), relative.max().item())

    for error, yardstick in zip(list(errors(architecture)), list(errors(89)), strict=True):
        assert error <= 2 * yardstick


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(300, 16, 20), (300, 72, 131), (40_000, 64, 96)])
def test_weights_with_their_outputs_first(device, dtype, assert_matches, rows, inputs, outputs):
    if rows > 300 and device.type != "cuda":
        pytest.skip("only a GPU's tiles depend on the size")
    table = table_for(6, rows, rows - 9, device)
    shapes = (rows - 9, inputs), (outputs, 2, 3, inputs)
    features, weight = (torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes)
    out = engine.convolve(features, weight, None, table, True, False)
    expected = convolve(features, weight.flatten(1, 2).permute(1, 2, 0).contiguous(), table)
    assert torch.equal(out, expected)
    grad = torch.randn_like(out)
    for pair in zip(*(torch.autograd.grad(each, (features, weight), grad) for each in (out, expected)), strict=True):
        assert_matches(*pair)


@pytest.mark.parametrize(
    ("taps", "rows", "inputs", "outputs"),
    [(8, 300, 16, 20), (27, 300, 72, 131), (16, 100_003, 40, 96), (3, 70_001, 48, 250), (3, 70_001, 112, 120)],
)
def test_the_epilogue(device, dtype, assert_matches, taps, rows, inputs, outputs):
    if rows > 300 and device.type != "cuda":
        pytest.skip("only a GPU's tiles depend on the size")
    table = table_for(taps, rows, rows, device)
    shapes = (rows, inputs), (taps, inputs, outputs), (outputs,), (rows, outputs)
    features, weight, bias, residual = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    mean, variance, scale, shift = torch.rand(4, outputs, device=device) + 0.5
    convolved = formula(features.double(), weight.double(), table.neighbours, bias.double())
    normalized = (convolved - mean) / (variance.double() + 0.25).sqrt() * scale + shift
    rest = table, False, False
    tolerance = 2e-3 if torch.get_float32_matmul_precision() == "high" else TOLERANCES[dtype]
    for norm, added, relu, expected in [
        ((mean, variance, scale, shift), residual, True, (normalized + residual).relu()),
        ((mean, variance, scale, shift), None, False, normalized),
        ((None,) * 4, residual, False, convolved + residual),
    ]:
        out = engine.convolve_normalize(features, weight, bias, *norm, 0.25, added, relu, *rest)
        assert_matches(out, expected, tolerance)


@pytest.mark.parametrize("width", [32, 128])
def test_the_same_bits_on_every_run(device, dtype, width):
    rows = 50_000 if device.type == "cuda" else 500
    neighbours = random_neighbours(9, rows, rows, device)
    leaves = [
        torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in ((rows, width), (9, width, width))
    ]

    def run():
        out = convolve(*leaves, NeighbourTable(neighbours, rows))
        return out, *torch.autograd.grad(out, leaves, out.detach().sin())

    assert all(map(torch.equal, run(), run()))


@pytest.mark.parametrize("width", [8, 32])
def test_a_plan_made_on_reuse_changes_no_bit(cuda, width):
    rows = 120_001
    table = table_of(random_neighbours(27, rows, rows, cuda).contiguous(), rows)
    features, weight = (torch.randn(shape, device=cuda).half() for shape in ((rows, width), (27, width, 40)))
    first = convolve(features, weight, table)
    assert not table._ahead.plans
    for _ in range(4):
        assert torch.equal(convolve(features, weight, table), first)
    assert bool(table._ahead.plans) == (width == 32)


def test_the_plan_of_a_stem_is_kept_only_on_reuse(cuda):
    table = table_of(random_neighbours(125, 900, 900, cuda).contiguous(), 900)
    features, weight = torch.randn(900, 3, device=cuda), torch.randn(125, 3, 32, device=cuda)
    first = convolve(features, weight, table)
    assert not table._ahead.plans
    assert torch.equal(convolve(features, weight, table), first)
    assert table._ahead.plans


def test_derivatives_of_the_first_and_second_order(device):
    table = table_for(3, 6, 5, device)
    leaves = [torch.randn(shape, device=device).double().requires_grad_() for shape in ((5, 2), (3, 2, 3), (1, 3))]

    def call(features, weight, bias):
        return convolve(features, weight, table, bias)

    assert torch.autograd.gradcheck(call, leaves)
    assert torch.autograd.gradgradcheck(call, leaves)


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_autocast(device, narrow, assert_matches):
    table = table_for(4, 90, 80, device)
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((80, 40), (4, 40, 24), (24,))]
    with torch.autocast(device.type, narrow):
        out = convolve(*leaves[:2], table, leaves[2])
        assert convolve(leaves[0].double(), leaves[1].double(), table).dtype == torch.float64
    rounded = [leaf.detach().to(narrow).requires_grad_() for leaf in leaves]
    expected = convolve(*rounded[:2], table, rounded[2])
    assert torch.equal(out, expected)
    grad = torch.randn_like(out)
    for mixed, plain in zip(
        torch.autograd.grad(out, leaves, grad), torch.autograd.grad(expected, rounded, grad), strict=True
    ):
        assert mixed.dtype == torch.float32
        assert_matches(plain, mixed)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiles_as_one_graph(device, with_gradient, assert_matches, backend):
    weight = torch.randn(4, 8, 8, device=device, requires_grad=True)

    def twice(features, table):
        return convolve(convolve(features, weight, table).relu(), weight, table, weight[0, 0])

    torch.compiler.reset()
    compiled = torch.compile(twice, fullgraph=True, backend=backend)
    for rows in (50, 70, 300) if backend == "aot_eager" else (50,):
        features, table = torch.randn(rows, 8, device=device), table_for(4, rows, rows, device)
        for pair in zip(with_gradient(compiled, features, table), with_gradient(twice, features, table), strict=True):
            assert_matches(*pair)


def test_the_registered_ops(device):
    ops, neighbours = torch.ops.geomops_sparsetensor, random_neighbours(3, 20, 15, device)
    features, weight, grad = (
        torch.randn(shape, device=device, requires_grad=True) for shape in ((15, 4), (3, 4, 5), (20, 5))
    )
    tables = neighbours, None, None, False, None, None, None, False
    torch.library.opcheck(ops.reverse_table, (neighbours, None, 15, None))
    torch.library.opcheck(ops.plan_table, (neighbours, None))
    torch.library.opcheck(ops.check_table, (neighbours, 15))
    both_ways = *tables[:4], ops.reverse_table(neighbours, None, 15, None), *tables[5:]
    torch.library.opcheck(ops.both_gradients, (features, weight, grad, *both_ways))
    added = torch.randn_like(features, requires_grad=True)
    torch.library.opcheck(
        ops.both_gradients,
        (features, weight.permute(2, 0, 1), grad, *both_ways, True, False, added),
    )
    torch.library.opcheck(ops.convolve, (features, weight, None, *tables))
    torch.library.opcheck(ops.weight_gradient, (features, grad, False, *tables))


@pytest.mark.parametrize("width", [32, 96])
def test_runs_in_a_cuda_graph(cuda, width):
    table = table_for(9, 3000, 3000, cuda)
    leaves = [torch.randn(shape, device=cuda).half() for shape in ((3000, width), (9, width, width))]

    def step():
        fresh = [leaf.detach().requires_grad_() for leaf in leaves]
        out = convolve(*fresh, table)
        return out.detach(), *torch.autograd.grad(out, fresh, out.detach())

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(2):
        leaves[0].normal_()
        graph.replay()
        assert all(map(torch.equal, captured, step()))


def test_a_table_from_inference_mode_serves_training(device):
    with torch.inference_mode():
        table = table_for(3, 20, 20, device)
    features = torch.ones(20, 1, device=device, requires_grad=True)
    convolve(features, torch.ones(3, 1, 1, device=device), table).sum().backward()
    assert features.grad.sum() == (table.neighbours >= 0).sum()


def test_copies_of_a_table(device):
    table = table_for(3, 20, 17, device)
    assert table.to(device) is table
    for other in (copy.deepcopy(table), pickle.loads(pickle.dumps(table)), table.to("cpu").to(device)):
        assert (other.num_taps, other.num_outputs, other.num_inputs) == (3, 20, 17)
        assert torch.equal(other.neighbours, table.neighbours)
    with pytest.raises(ValueError, match="format version 2"):
        table.__setstate__({"version": 2})


@pytest.mark.parametrize(
    ("entries", "inputs", "error", "message"),
    [
        ([[0, 3]], 3, IndexError, "value 3"),
        ([[0, -2]], 3, IndexError, "value -2"),
        ([[0, 1], [2, 2]], 3, ValueError, "twice under tap 1"),
        ([0, 1], 3, ValueError, "shape"),
        ([[0.0]], 3, ValueError, "float32"),
        ([[-1]], -1, ValueError, "num_inputs"),
        ([[0]], 1.0, TypeError, "num_inputs"),
        ([[0]], 2**31, ValueError, "number of input rows"),
    ],
)
def test_bad_tables(device, entries, inputs, error, message):
    with pytest.raises(error, match=message):
        NeighbourTable(torch.tensor(entries, device=device), inputs)


def test_bad_arguments(device):
    table = table_for(3, 6, 5, device)
    features, weight = torch.ones(5, 2, device=device), torch.ones(3, 2, 4, device=device)
    for arguments, error, message in [
        ((features[:4], weight, table), ValueError, r"features has shape \[4, 2\]"),
        ((features, weight[:2], table), ValueError, r"weight has shape \[2, 2, 4\]"),
        ((features, weight.double(), table), ValueError, "weight is torch.float64"),
        ((features.long(), weight.long(), table), ValueError, "features is .*int64"),
        ((features, weight, table, features[0]), ValueError, "bias has shape"),
        ((features, weight, table.neighbours), TypeError, "expected a NeighbourTable"),
        ((features, None, table), TypeError, "weight"),
        ((features, weight.to("meta"), table), RuntimeError, "same device"),
    ]:
        with pytest.raises(error, match=message):
            convolve(*arguments)
