"""Compiling, exporting and tracing."""

import io

import pytest
import torch

from geomops.scatter import DynamicScatter, Voxelization, scatter_min, scatter_softmax, scatter_sum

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


def test_meta_tensors(sized_call, example, with_gradient):
    for actual, expected in zip(*[with_gradient(sized_call, *example(on)) for on in ("meta", "cpu")], strict=True):
        assert (actual.device.type, actual.shape, actual.dtype) == ("meta", expected.shape, expected.dtype)
