import pytest
import torch

from geomops.correlation import blocks, reference, spatial_correlation_sample


@pytest.fixture(params=["float16", "bfloat16", "float32", "tf32", "float64"])
def dtype(request, device):
    """Each arithmetic that has kernels of its own."""
    if request.param != "tf32":
        yield getattr(torch, request.param)
        return
    if device.type != "cuda":
        pytest.skip("TF32 needs a GPU")
    torch.set_float32_matmul_precision("high")
    yield torch.float32
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def check(assert_matches):
    """Compares the result and both gradients with the reference's, in float64 on the CPU."""

    def run(function, input1, input2, make_grad, settings):
        leaves = [input1.detach().requires_grad_(), input2.detach().requires_grad_()]
        output = function(*leaves, **settings)
        grad = make_grad(output)
        return grad, [output, *torch.autograd.grad(output, leaves, grad)]

    def check(input1, input2, make_grad=torch.randn_like, tolerance=None, **settings):
        grad, actual = run(spatial_correlation_sample, input1, input2, make_grad, settings)
        wide1, wide2, wide_grad = (each.cpu().double() for each in (input1, input2, grad))
        _, expected = run(reference.spatial_correlation_sample, wide1, wide2, lambda _: wide_grad, settings)
        if tolerance is None and input1.dtype == torch.float32 and torch.get_float32_matmul_precision() == "high":
            tolerance = 2e-3
        for name, ours, theirs in zip(("output", "grad1", "grad2"), actual, expected, strict=True):
            assert (ours.dtype, ours.device, ours.is_contiguous()) == (input1.dtype, input1.device, True)
            try:
                assert_matches(ours, theirs, tolerance)
            except AssertionError as error:
                raise AssertionError(f"{name} for {list(input1.shape)} and {settings}: {error}") from None

    return check


@pytest.fixture(params=["stored", "on demand"])
def strategy(request, monkeypatch):
    """Blocks of the sizes that tests can afford store their volume, unless the budget is taken away."""
    if request.param == "on demand":
        monkeypatch.setattr(blocks, "_MAX_VOLUME_BYTES", -1)
    return request.param
