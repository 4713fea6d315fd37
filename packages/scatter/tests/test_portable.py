"""Calls that our kernels cannot serve go to torch's own ops: complex values, forward mode and ONNX."""

import math

import pytest
import torch
from torch.autograd import forward_ad, gradcheck

import geomops.scatter
from geomops.scatter import reference, scatter, scatter_max, scatter_min, scatter_std, segment_coo, segment_csr

arithmetic = pytest.mark.parametrize("how", ["sum", "mean", "mul"])


@arithmetic
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_values(how, dtype, random_problem, device):
    for seed in range(20):
        shape, dim, index = random_problem(seed)
        src = torch.randn(shape, dtype=dtype, device=device).conj()
        shape[dim] = 5
        out = torch.randn(shape, dtype=dtype, device=device) if seed % 2 else None
        expected = reference.scatter(src.cpu(), index.cpu(), dim, out if out is None else out.cpu().clone(), None, how)
        torch.testing.assert_close(scatter(src, index, dim, out, None, how).cpu(), expected)


@arithmetic
def test_derivatives_of_complex_values(how, device):
    src = torch.tensor([1 + 1j, 0, 3j, 2, -1j, 0.5], dtype=torch.complex128, device=device, requires_grad=True)
    index = torch.tensor([0, 0, 2, 0, 2, 2], device=device)
    assert gradcheck(lambda src: scatter(src, index, reduce=how), src, check_forward_ad=True, nondet_tol=1e-12)


def test_complex_segments(device):
    src = torch.tensor([1 + 1j, 2, 3j], device=device).conj()
    assert segment_csr(src, torch.tensor([0, 2, 2, 3], device=device), reduce="mean").tolist() == [1.5 - 0.5j, 0, -3j]
    assert segment_coo(src, torch.tensor([0, 0, 1], device=device)).tolist() == [3 - 1j, -3j]


def reduction(how, index, dim):
    def call(src, old=None):
        arguments = src, index, dim, None if old is None else old.clone(), 5
        return getattr(geomops.scatter, f"scatter_{how}")(*arguments)

    return call


@pytest.mark.parametrize("how", ["sum", "mean", "mul", "min", "max", "std"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int8], ids=str)
def test_forward_mode_changes_no_result(how, dtype, random_problem, values):
    for seed in range(20):
        shape, dim, index = random_problem(seed)
        inputs = [values(*shape, dtype=dtype) // 4]  # with ties
        if how in ("min", "max") and dtype.is_floating_point:
            inputs[0].view(-1)[::3], inputs[0].view(-1)[1::4] = math.nan, -math.inf
        shape[dim] = 5
        if seed % 2 and how != "std":
            inputs.append(values(*shape, dtype=dtype))
        with forward_ad.dual_level():
            portable = reduction(how, index, dim)(*inputs)
        torch.testing.assert_close(portable, reduction(how, index, dim)(*inputs))


@pytest.mark.parametrize("how", ["sum", "mean", "mul", "min", "max", "std"])
def test_forward_derivatives_and_hessians(how, device):
    src, old = torch.rand(2, 5, 2, dtype=torch.float64, device=device) + 0.5
    src[0, 0] = 0
    call = reduction(how, torch.tensor([3, 0, 3, 3, 1], device=device), 0)

    def loss(src):
        return (call(src)[0] if how in ("min", "max") else call(src)).sin().sum()

    inputs = src.clone().requires_grad_(), old.clone().requires_grad_()
    assert gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True, nondet_tol=1e-12)
    torch.testing.assert_close(torch.func.hessian(loss)(src), torch.autograd.functional.hessian(loss, src))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.complex64], ids=str)
def test_vmap_over_the_index_alone(dtype, device):
    src, indices = (
        torch.tensor([[1, 2, 4]], device=device).to(dtype),
        torch.tensor([[0, 0, 1], [1, 0, 1]], device=device),
    )
    assert torch.func.vmap(lambda index: scatter(src, index, dim_size=2))(indices).tolist() == [[[3, 4]], [[2, 5]]]


class Reductions(torch.nn.Module):
    def forward(self, src, index):
        return (
            *(scatter(src, index, 0, dim_size=4, reduce=how) for how in ("sum", "mean", "mul", "min")),
            *scatter_max(src, index, 0, dim_size=4),
            *scatter_min(src.t(), index.int(), dim_size=4),
            scatter_std(src, index, 0, dim_size=4),
            scatter(src, index, 0, out=src.new_ones(4, 2), reduce="mean"),
            scatter(src, index, 0, dim_size=src.shape[0]),
            segment_coo(index - 3, index, dim_size=4, reduce="mean"),
            scatter(src, index, 0),
        )


@pytest.fixture(params=["jit", "dynamo"])
def export_to_onnx(request, tmp_path):
    """Exports a model of ``(src, index)`` for any number of rows, and returns a function that runs the file."""
    runtime, dynamo = pytest.importorskip("onnxruntime"), request.param == "dynamo"
    pytest.importorskip("onnxscript")
    if dynamo and torch.__version__ < (2, 9):
        pytest.skip("this exporter was not yet torch's default")

    def export(model, *inputs):
        names, file = ["src", "index"], tmp_path / "model.onnx"
        rows = {name: {0: torch.export.Dim.DYNAMIC if dynamo else "rows"} for name in names}
        options = {"dynamic_shapes" if dynamo else "dynamic_axes": rows}
        torch.onnx.export(model.eval(), inputs, file, input_names=names, opset_version=18, dynamo=dynamo, **options)
        session = runtime.InferenceSession(file, providers=["CPUExecutionProvider"])
        return lambda src, index: map(torch.from_numpy, session.run(None, {"src": src.numpy(), "index": index.numpy()}))

    return export


@pytest.mark.filterwarnings("ignore")
def test_onnx_serves_other_values_and_sizes(export_to_onnx, device):
    run = export_to_onnx(Reductions(), torch.randn(3, 2, device=device), torch.tensor([0, 0, 1], device=device))
    for index in (torch.tensor([1, 1, 0]), torch.tensor([3, 0, 3, 1, 0, 3, 3])):
        src = torch.randn(len(index), 2)
        torch.testing.assert_close(tuple(run(src, index)), Reductions()(src, index))


@pytest.mark.filterwarnings("ignore")
def test_onnx_refuses_the_rest_by_name(export_to_onnx):
    class Softmax(torch.nn.Module):
        def forward(self, src, index):
            return geomops.scatter.scatter_softmax(src, index, 0, 2)

    # The newer exporter passes over our error to try another way, and then names the op itself.
    with pytest.raises(RuntimeError, match=r"scatter_softmax cannot be exported to ONNX|geomops_scatter\.\w+"):
        export_to_onnx(Softmax(), torch.ones(3), torch.tensor([0, 0, 1]))
