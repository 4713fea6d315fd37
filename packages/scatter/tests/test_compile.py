"""Compiling, exporting and tracing."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import geomops.scatter
from geomops.scatter import DynamicScatter, Voxelization, reference, scatter_min, scatter_softmax, scatter_sum

UNIT = [1, 1, 1], [0, 0, 0, 4, 4, 4]


class Calling(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, src, index):
        return self.call(src, index)


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.voxelize, self.pool = Voxelization(*UNIT, -1), DynamicScatter(*UNIT, False)

    def forward(self, points):
        return self.pool(points.sin(), self.voxelize(points))[0]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_compiles_whole(sized_call, device, example, with_gradient):
    compiled = torch.compile(sized_call, fullgraph=True, backend="aot_eager")
    args = example(device)
    torch.testing.assert_close(with_gradient(compiled, *args), with_gradient(sized_call, *args))


def test_compiles_with_inductor(device, example, with_gradient):
    def call(src, index):
        return scatter_min(scatter_softmax(src.t(), index, 0, 16), index, 0, dim_size=16)[0]

    # Inductor checks each result's strides against the op's fake. With no kernel of its own to build, that is quick.
    src, index = example(device)
    args = src.t().contiguous(), index
    # Its cache on disk is not keyed by the fakes, and would outlive a change to one.
    options = {"compile_threads": 1, "cpp.vec_isa_ok": False, "fx_graph_cache": False}
    compiled = torch.compile(call, fullgraph=True, options=options)
    torch.testing.assert_close(with_gradient(compiled, *args), with_gradient(call, *args))


def test_one_compilation_serves_every_size(device, example, with_gradient):
    def call(src, index):
        rows = src.shape[0]
        return scatter_min(scatter_softmax(src, index, 0, rows), index, 0, dim_size=rows)[0]

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    with_gradient(compiled, *example(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        args = example(device, 77, 5)
        torch.testing.assert_close(with_gradient(compiled, *args), with_gradient(call, *args))


def test_one_tensor_as_both_source_and_old_values(device, example, with_gradient):
    def call(src, index):
        doubled = src * 2
        return scatter_sum(doubled, index, 0, doubled)

    args = example(device)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradient(compiled, *args), with_gradient(call, *args))


@pytest.mark.parametrize("whole", [False, True])
def test_sizes_that_depend_on_the_data(whole, device, with_gradient):
    encoder, hard = Encoder(), Voxelization(*UNIT, 3)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=whole):
        compiled = [torch.compile(each, fullgraph=whole, backend="aot_eager") for each in (encoder, hard)]
        for spread in (2, 5):
            points = torch.rand(100, 4, device=device) * spread
            torch.testing.assert_close(with_gradient(compiled[0], points), with_gradient(encoder, points))
            torch.testing.assert_close(compiled[1](points), hard(points))


def test_a_compiled_call_follows_the_largest_index(device):
    compiled = torch.compile(lambda src, index: scatter_sum(src, index), backend="aot_eager")
    src = torch.ones(2, device=device)
    assert compiled(src, torch.tensor([0, 1], device=device)).tolist() == [1, 1]
    assert compiled(src, torch.tensor([2, 2], device=device)).tolist() == [0, 0, 2]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_exported_program_has_gradients(call, requires_grad, device, example, with_gradient, request):
    if "gather_csr" in request.node.name and torch.__version__ < "2.11":
        pytest.skip("an older torch cannot export a length that comes from the data")
    src, index = example(device)
    exported = torch.export.export(Calling(call), (src.requires_grad_(requires_grad), index)).module()
    args = example(device)
    torch.testing.assert_close(with_gradient(exported, *args), with_gradient(call, *args))


def test_an_exported_encoder_survives_saving(device, with_gradient):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Encoder(), (torch.rand(100, 4, device=device),)), file)
    file.seek(0)
    points = torch.rand(100, 4, device=device) * 5
    loaded = torch.export.load(file).module()
    torch.testing.assert_close(with_gradient(loaded, points), with_gradient(Encoder(), points))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
def test_a_trace_survives_saving(call, device, example, with_gradient):
    src, index = example(device)
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(Calling(call), (src, index // 4)), file)
    file.seek(0)
    args = example(device)
    torch.testing.assert_close(with_gradient(torch.jit.load(file), *args), with_gradient(call, *args))


TRACERS = {
    "jit": lambda module, inputs: torch.jit.trace(module, inputs),
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
    "export": lambda module, inputs: torch.export.export(module, inputs, strict=False).module(),
    "strict export": lambda module, inputs: torch.export.export(module, inputs, strict=True).module(),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_program_made_with_an_expanded_index_serves_any(tracer, device):
    def call(ops, src, index):
        by_index = [ops.scatter(src, index, 1, dim_size=4, reduce=how) for how in ("sum", "max")]
        return *by_index, ops.gather_coo(src, index), ops.segment_csr(src, index)

    src, index = torch.randn(2, 3, 2, device=device), torch.tensor([[0, 1, 1], [0, 2, 2]], device=device)
    program = TRACERS[tracer](Calling(lambda *args: call(geomops.scatter, *args)), (src, index[0].expand(2, 3)))
    torch.testing.assert_close(program(src, index), call(reference, src, index))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("traced_length", [0, 3])
def test_a_trace_finds_the_winners_of_empty_and_full_sources(traced_length, device):
    src, index = torch.tensor([[2.0, 1], [3, 4]], device=device), torch.tensor([[0, 0], [1, 0]], device=device)
    given = src.new_ones(2, traced_length), index.new_zeros(2, traced_length)
    traced = torch.jit.trace(lambda src, index: scatter_min(src, index, 1, dim_size=2)[1], given)
    assert traced(src, index).tolist() == [[1, 2], [1, 0]]
    assert traced(src[:, :0], index[:, :0]).tolist() == [[0, 0], [0, 0]]


@pytest.mark.skipif(torch.__version__ < "2.11", reason="an older torch cannot export sizes that come from the data")
def test_exporting_an_encoder_that_drops_points(device):
    def encode(ops, points, cells):
        kept = cells >= 0
        points, voxels = points[kept], cells[kept].unique(return_inverse=True)[1]
        offsets = points - ops.scatter(points, voxels, 0, reduce="mean")[voxels]
        by_head = ops.scatter_max(offsets.unflatten(1, (2, 2)), voxels, 0)
        return *by_head, ops.scatter(points.t(), voxels), ops.scatter(voxels, voxels)

    points, cells = torch.randn(6, 4, device=device), torch.tensor([9, -1, 2, 9, 2, 9], device=device)
    program = torch.export.export(Calling(lambda *args: encode(geomops.scatter, *args)), (points, cells)).module()
    for others in (cells.roll(1) - 3, -cells.abs()):
        torch.testing.assert_close(program(points, others), encode(reference, points, others))


@pytest.mark.skipif(torch.__version__ < "2.11", reason="an older torch breaks its graph at item()")
def test_compiling_a_dim_size_that_comes_from_the_data(device):
    def call(src, index):
        return scatter_sum(src, index, dim_size=index.max().item() + 2)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert compiled(torch.ones(3, device=device), torch.tensor([1, 0, 1], device=device)).tolist() == [1, 2, 0]


def test_meta_tensors(sized_call, example, with_gradient):
    for actual, expected in zip(*[with_gradient(sized_call, *example(on)) for on in ("meta", "cpu")], strict=True):
        assert (actual.device.type, actual.shape, actual.dtype) == ("meta", expected.shape, expected.dtype)
