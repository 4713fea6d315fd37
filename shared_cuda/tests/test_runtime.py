"""Op registration, on an op whose kernel torch cannot see into."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.fixture(scope="module")
def multiply(runtime):
    library = runtime.Library("geomops_test")

    def kernel(a, b):
        return torch.from_numpy(a.detach().numpy() * b.detach().numpy())

    @library.op("multiply(Tensor a, Tensor b) -> Tensor", kernel)
    def op(a, b):
        return torch.empty_like(a)

    @op.differentiate_with
    class Multiply(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return op(a, b)

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return op(grad, b), op(grad, a)

    yield op
    del library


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
