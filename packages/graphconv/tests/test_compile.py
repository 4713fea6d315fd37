"""Compiling, exporting and tracing."""

import io

import pytest
import torch

from geomops.graphconv import Adjacency, GraphConv, gather_scatter, gather_scatter_python


class OnFixedGraph(torch.nn.Module):
    def __init__(self, call, adjacency):
        super().__init__()
        self.call, self.adjacency = call, adjacency

    def forward(self, input):
        return self.call(input, self.adjacency)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_compiles_whole(call, graph, device, example, with_gradient):
    compiled = torch.compile(call.to(device), fullgraph=True, backend="aot_eager")
    for _ in range(2):
        input, edges = example(device)
        args = input, graph(edges, 20, call.directed)
        torch.testing.assert_close(with_gradient(compiled, *args), with_gradient(call, *args))


def test_compiles_with_inductor(device, example, with_gradient):
    def call(input, edges):
        return gather_scatter(gather_scatter(input.t(), edges), edges, True)

    # Inductor checks each result's strides against the op's fake. With no kernel of its own to build, that is quick.
    input, edges = example(device)
    args = input.t().contiguous(), edges.t().contiguous().t()
    # Its cache on disk is not keyed by the fakes, and would outlive a change to one.
    options = {"compile_threads": 1, "cpp.vec_isa_ok": False, "fx_graph_cache": False}
    compiled = torch.compile(call, fullgraph=True, options=options)
    torch.testing.assert_close(with_gradient(compiled, *args), with_gradient(call, *args))


def test_one_compilation_serves_every_size(call, device, example, with_gradient):
    compiled = torch.compile(call.to(device), fullgraph=True, dynamic=True, backend="aot_eager")
    with_gradient(compiled, *example(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        args = example(device, 33, 77)
        torch.testing.assert_close(with_gradient(compiled, *args), with_gradient(call, *args))


def test_one_tensor_as_both_terms_of_the_layer(device, example, with_gradient):
    layer = GraphConv(4, 4)
    layer.w0 = layer.w1 = torch.nn.Identity()
    args = example(device)
    expected = with_gradient(lambda input, edges: input + gather_scatter(input, edges), *args)
    torch.testing.assert_close(with_gradient(layer, *args), expected)
    torch.testing.assert_close(
        with_gradient(torch.compile(layer, fullgraph=True, backend="aot_eager"), *args), expected
    )


@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_exported_program_has_gradients(call, requires_grad, device, example, with_gradient):
    input, edges = example(device)
    call.to(device).requires_grad_(requires_grad)
    sizes = {0: torch.export.Dim.DYNAMIC}, {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(call, (input.requires_grad_(requires_grad), edges), dynamic_shapes=sizes)
    args = example(device, 33, 77)
    torch.testing.assert_close(with_gradient(program.module(), *args), with_gradient(call, *args))


def test_an_exported_adjacency_survives_saving(call, device, example, with_gradient):
    input, edges = example(device)
    model, file = OnFixedGraph(call.to(device), Adjacency(edges, 20, call.directed)), io.BytesIO()
    torch.export.save(torch.export.export(model, (torch.zeros_like(input),)), file)
    file.seek(0)
    torch.testing.assert_close(with_gradient(torch.export.load(file).module(), input), with_gradient(model, input))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
def test_a_trace_survives_saving_and_serves_other_sizes(call, device, example, with_gradient):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(call.to(device), example(device)), file)
    file.seek(0)
    args = example(device, 33, 77)
    torch.testing.assert_close(with_gradient(torch.jit.load(file), *args), with_gradient(call, *args))


def test_meta_tensors(call, example, with_gradient):
    for each in with_gradient(call.to("meta"), *example("meta")):
        assert (each.device.type, each.shape, each.dtype) == ("meta", (20, 4), torch.float64)


def test_the_plain_pytorch_version_runs_on_any_device(example):
    assert gather_scatter_python(*example("meta")).shape == (20, 4)
