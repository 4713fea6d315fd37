"""Op registration, on an op whose kernel torch cannot see into."""

import importlib
import sys
import types
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

FOLDER = Path(__file__).parents[1] / "runtime"


@pytest.fixture(scope="module")
def ops(load_module):
    sys.modules["geomops_test"] = types.ModuleType("geomops_test")
    load_module("geomops_test.runtime", FOLDER / "__init__.py")
    return importlib.import_module("geomops_test.runtime.ops")


def define_product(ops, name):
    def kernel(a, b):
        return torch.from_numpy(a.detach().numpy() * b.detach().numpy())

    @ops.op(f"{name}(Tensor a, Tensor b) -> Tensor", kernel)
    def op(a, b):
        return torch.empty_like(a)

    @op.differentiate_with
    class Multiply:
        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return op(grad, b), op(grad, a)

    return op


@pytest.fixture(scope="module")
def multiply(ops):
    return define_product(ops, "multiply")


def test_both_paths_have_two_derivatives(multiply):
    inputs = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    for call in (multiply, multiply.registered):
        assert torch.autograd.gradcheck(call, inputs)
        assert torch.autograd.gradgradcheck(call, inputs)


def test_one_tensor_twice_gets_its_whole_gradient_when_compiled(multiply):
    x = torch.tensor([3.0], requires_grad=True)
    torch.compile(lambda x: multiply(x, x), fullgraph=True, backend="aot_eager")(x).backward()
    assert x.grad.tolist() == [6.0]


def test_a_dispatch_mode_sees_the_op(multiply):
    seen, x = [], torch.ones(2)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    with Watch():
        multiply(x, x)
    assert seen == [multiply.registered]


def test_the_profiler_sees_the_op(multiply):
    with torch.autograd.profiler.profile() as profile:
        multiply(torch.ones(2), torch.ones(2))
    assert "geomops_test::multiply" in {event.name for event in profile.function_events}


def test_a_lazily_negated_view_is_resolved(multiply):
    negated = torch.tensor([2j]).conj().imag
    assert negated.is_neg()
    assert multiply(negated, torch.tensor([3.0])).tolist() == [-6.0]


def test_forward_mode_raises_instead_of_giving_zeros(multiply):
    x = torch.ones(2)
    with forward_ad.dual_level():
        assert multiply(x, x).tolist() == [1, 1]
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            multiply(forward_ad.make_dual(x, x), x)


def test_meta_tensors_get_shapes_and_a_device_check(multiply):
    meta = torch.ones(2, device="meta")
    assert multiply(meta, meta).is_meta
    with pytest.raises(RuntimeError, match="b is on cpu, expected the same device as a, meta"):
        multiply(meta, torch.ones(2))


@pytest.mark.parametrize("size", [0, 1, 3])
def test_vmap_loops_over_a_batch_of_any_size(multiply, size):
    a, b = torch.randn(4, size), torch.randn(4)
    torch.testing.assert_close(torch.func.vmap(multiply, (1, None))(a, b), a.T * b)


def test_vmap_makes_one_call_where_the_op_says_how(ops):
    multiply = define_product(ops, "multiply_rows")
    multiply.batch_along(0, "a", "b")
    a, b = torch.randn(5, 4, 2), torch.randn(4, 2)
    with torch.autograd.profiler.profile() as profile:
        result = torch.func.vmap(multiply, (0, None))(a, b)
    torch.testing.assert_close(result, a * b)
    assert sum("multiply_rows" in event.name for event in profile.function_events) <= 3  # one for each level


def test_a_torch_without_the_private_names_gives_the_same_results(run_python):
    source = (FOLDER / "watchers.py").read_text().replace("    module, _, attributes =", "    return fallback\n    _ =")
    result = run_python(f"""
        import sys, types, torch
        sys.modules["geomops_bare"] = types.ModuleType("geomops_bare")
        package = sys.modules["geomops_bare.runtime"] = types.ModuleType("geomops_bare.runtime")
        package.__path__, package.PACKAGE = [{str(FOLDER)!r}], "geomops_bare"
        watchers = package.watchers = sys.modules["geomops_bare.runtime.watchers"] = types.ModuleType("watchers")
        exec({source!r}, vars(watchers))
        assert watchers.is_profiling()
        import importlib, runpy
        ops = importlib.import_module("geomops_bare.runtime.ops")
        multiply = runpy.run_path({__file__!r})["define_product"](ops, "multiply")
        inputs = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
        assert torch.autograd.gradgradcheck(multiply, inputs)
    """)
    assert result.returncode == 0, result.stderr


def test_an_eager_function_loses_no_reference(ops):
    call = ops.watchers.eager(lambda: 0)
    call()
    before = sys.getrefcount(None)
    for _ in range(1000):
        call()
    assert sys.getrefcount(None) > before - 500


def test_an_object_stands_for_its_parts(ops):
    def kernel(x, line):
        return torch.from_numpy(x.detach().numpy() * line.slope + line.offset)

    def gather(x, slope, offset):
        return x, types.SimpleNamespace(slope=slope, offset=offset)

    bundle = ops.Bundle(lambda x, line: (x, line.slope, line.offset), gather)
    affine = ops.op("affine(Tensor x, float slope, float offset) -> Tensor", kernel, bundle)(lambda x, *_: x.clone())

    @affine.differentiate_with
    class Affine:
        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.slope = inputs[1].slope

        @staticmethod
        def backward(ctx, grad):
            return affine(*gather(grad, ctx.slope, 0.0)), None

    x, line = gather(torch.tensor([1.0, 2.0], requires_grad=True), 3.0, 4.0)
    traced = make_fx(lambda x: affine(x, line))(x)
    assert "affine.default(x_1, 3.0, 4.0)" in traced.code
    for out in (affine(x, line), affine.registered(x, 3.0, 4.0), traced(x)):
        assert out.tolist() == [7, 10]
        assert torch.autograd.grad(out.sum(), x)[0].tolist() == [3, 3]
