"""Every kernel path against the reference."""

import random
from itertools import product

import pytest
import torch

from geomops.correlation import _native, spatial_correlation_sample

# One for each family of tiles, then those that are split into grids, summed over windows or left to the plain kernel.
PATHS = {
    "square": {"patch_size": 9},
    "dilated": {"patch_size": (8, 23), "dilation_patch": 2},
    "large dilated": {"patch_size": (23, 14), "dilation_patch": (1, 2)},
    "flat": {"patch_size": (1, 47)},
    "chunks": {"patch_size": (10, 12)},
    "grids": {"patch_size": (3, 6), "dilation_patch": (4, 3)},
    "dilated grids": {"patch_size": 3, "dilation_patch": (1, 4)},
    "windows": {"patch_size": (3, 11), "kernel_size": 3, "padding": 1},
    "gaps": {"patch_size": 3, "kernel_size": 2, "stride": 3, "dilation_patch": 2},
    "plain": {"patch_size": 3, "stride": 7, "padding": 1},
}

every_path = pytest.mark.parametrize("settings", PATHS.values(), ids=PATHS)


def _within_nan(x, pad):
    """The same values as a view into a larger tensor, where a stray read finds NaN."""
    around = torch.nn.functional.pad(x, (pad, pad, 1, 1, 1, 1), value=float("nan"))
    return around[..., 1:-1, 1:-1, pad:-pad]


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "transposed": lambda x: x.mT.contiguous().mT,
    "every other column": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[..., :1].expand_as(x),
    **{f"offset {pad}": lambda x, pad=pad: _within_nan(x, pad) for pad in (1, 2, 4, 8)},
}


def _inputs(shape, device, dtype):
    return [torch.randn(shape).to(device, dtype) for _ in range(2)]


@every_path
@pytest.mark.parametrize("shape", [(2, 3, 11, 72), (1, 70, 5, 13), (1, 36, 19, 38)], ids=str)
def test_paths(device, dtype, check, settings, shape):
    check(*_inputs(shape, device, dtype), **settings)


@pytest.mark.parametrize("path", ["square", "dilated", "large dilated", "flat", "windows"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 38, 6, 40), (1, 22, 5, 16)], ids=str)
def test_layout_does_not_change_a_bit(device, dtype, path, layout, shape):
    def run(input1, input2, grad):
        leaves = [input1.detach().requires_grad_(), input2.detach().requires_grad_()]
        output = spatial_correlation_sample(*leaves, **PATHS[path])
        return [output, *torch.autograd.grad(output, leaves, grad)]

    inputs = _inputs(shape, device, dtype)
    tensors = [layout(each) for each in (*inputs, torch.randn_like(spatial_correlation_sample(*inputs, **PATHS[path])))]
    for strided, contiguous in zip(run(*tensors), run(*[each.contiguous() for each in tensors]), strict=True):
        assert torch.equal(strided, contiguous)


@pytest.mark.parametrize("seed", range(8))
def test_random_settings(device, dtype, check, seed):
    rng = random.Random(seed)

    def pair(*choices):
        return rng.choice(choices), rng.choice(choices)

    for _ in range(6):
        shape = [rng.randint(1, 2), rng.choice([1, 2, 7, 16, 34]), rng.randint(1, 14), rng.choice([1, 5, 24, 34, 67])]
        settings = {"patch_size": pair(1, 2, 3, 4, 7, 10), "dilation_patch": pair(1, 1, 2, 2, 3, 6, 40)}
        if rng.random() < 0.5:
            settings |= {"kernel_size": pair(1, 2, 3), "stride": pair(1, 2, 5), "padding": pair(0, 1, 3)}
            settings["dilation"] = pair(1, 2)
            shape[2:] = [max(size, 5) for size in shape[2:]]
        input1, input2 = (rng.choice(list(LAYOUTS.values()))(each) for each in _inputs(shape, device, dtype))
        check(input1, input2, lambda output: rng.choice(list(LAYOUTS.values()))(torch.randn_like(output)), **settings)


@pytest.mark.parametrize("patch_size", [(1, 301), (41, 1), (25, 25)], ids=str)
def test_patch_larger_than_the_image(device, dtype, check, patch_size):
    check(*_inputs((1, 2, 6, 72), device, dtype), patch_size=patch_size)


@every_path
@pytest.mark.parametrize("where", ["input1", "input2", "grad"])
def test_non_finite_values_reach_only_their_own_terms(device, dtype, check, settings, where):
    def spoil(x, name):
        x = x.abs() + 0.5  # of one sign, so that whether a sum is infinite or NaN does not depend on its order
        if name == where:
            x[..., 0, 0], x[..., -1, -1], x[:, 0, ..., x.shape[-2] // 2, -2] = torch.inf, torch.nan, torch.inf
        return x

    input1, input2 = _inputs((1, 3, 13, 40), device, dtype)
    check(spoil(input1, "input1"), spoil(input2, "input2"), lambda x: spoil(torch.randn_like(x), "grad"), **settings)


@every_path
def test_repeats_bit_for_bit(device, dtype, settings):
    leaves = [each.requires_grad_() for each in _inputs((2, 40, 20, 70), device, dtype)]
    first, second = (spatial_correlation_sample(*leaves, **settings) for _ in range(2))
    assert torch.equal(first, second)
    grad = torch.randn_like(first)
    assert all(map(torch.equal, torch.autograd.grad(first, leaves, grad), torch.autograd.grad(second, leaves, grad)))


def test_small_whole_numbers_are_exact(device, dtype):
    input1 = torch.tensor([[[[1, 2, 3], [0, 5, 2], [3, 1, 1]]]], device=device, dtype=dtype, requires_grad=True)
    input2 = torch.tensor([[[[1, 2, 3], [3, 1, 2], [8, 5, 2]]]], device=device, dtype=dtype, requires_grad=True)
    output = spatial_correlation_sample(input1, input2)
    assert output.tolist() == [[[[[1, 4, 9], [0, 5, 4], [24, 5, 2]]]]]
    output.sum().backward()
    assert torch.equal(input1.grad, input2)
    assert torch.equal(input2.grad, input1)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kernel_size", [1, 3])
def test_16_bit_sums_are_rounded_once(device, half, kernel_size):
    """Whole numbers keep float32 sums exact, and these are large enough to show any earlier rounding."""

    def run(dtype):
        leaves = [each.to(device, dtype).requires_grad_() for each in (input1, input2)]
        output = spatial_correlation_sample(*leaves, kernel_size, 3, padding=kernel_size // 2)
        return [output, *torch.autograd.grad(output, leaves, grad.to(device, dtype))]

    input1, input2 = torch.randint(-15, 16, (2, 1, 200, 6, 9))
    grad = torch.randint(-100, 101, (1, 3, 3, 6, 9)) * 8 + 1
    grad = grad.to(half).double()
    for ours, exact in zip(run(half), run(torch.float64), strict=True):
        assert torch.equal(ours, exact.to(half))


def test_window_sums_of_a_gradient_may_pass_float16s_range(device, check):
    input1, input2 = (each / 1000 for each in _inputs((1, 2, 5, 8), device, torch.float16))
    check(input1, input2, lambda output: torch.full_like(output, 30000), kernel_size=3, patch_size=3)


def test_tf32_is_used_only_when_allowed(cuda, run_python):
    only_for_turing = all(name.endswith("_75") for name in _native.cuda_architectures.split())
    if only_for_turing or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs TF32")
    done = run_python("""
        import torch
        from geomops.correlation import spatial_correlation_sample

        def is_rounded():
            x = torch.full((1, 1, 1, 1), 1 + 2**-16, device="cuda")
            return spatial_correlation_sample(x, torch.ones_like(x)).item() == 1

        assert not is_rounded()
        torch.backends.cuda.matmul.allow_tf32 = True
        assert is_rounded()
        if hasattr(torch.backends, "fp32_precision"):
            torch.backends.cuda.matmul.fp32_precision = "ieee"
            assert not is_rounded()
    """)
    assert done.returncode == 0, done.stderr


def test_offsets_past_32_bits(cuda):
    if torch.cuda.mem_get_info()[0] < 16e9:
        pytest.skip("needs 16 GB of GPU memory")
    input1, input2 = torch.randint(-3, 4, (2, 1, 2, 5600, 5600), device=cuda, dtype=torch.float16)
    output = spatial_correlation_sample(input1.requires_grad_(), input2.requires_grad_(), patch_size=9)
    assert output.numel() > 2**31
    grads = torch.autograd.grad(output, (input1, input2), output.detach())
    corners = [each.detach()[..., -32:, -32:].requires_grad_() for each in (input1, input2)]
    small = spatial_correlation_sample(*corners, patch_size=9)
    small_grads = torch.autograd.grad(small, corners, small.detach())
    for whole, corner in zip((output, *grads), (small, *small_grads), strict=True):
        assert torch.equal(whole[..., -16:, -16:], corner[..., -16:, -16:])


def test_result_does_not_depend_on_threads():
    leaves = [each.requires_grad_() for each in _inputs((1, 24, 45, 50), "cpu", torch.float32)]
    before, results = torch.get_num_threads(), {}
    try:
        for threads, spacing in product((1, 3), (1, 2)):
            torch.set_num_threads(threads)
            output = spatial_correlation_sample(*leaves, patch_size=9, dilation_patch=spacing)
            results[threads, spacing] = [output, *torch.autograd.grad(output, leaves, output.detach())]
    finally:
        torch.set_num_threads(before)
    for spacing in (1, 2):
        assert all(map(torch.equal, results[1, spacing], results[3, spacing]))
