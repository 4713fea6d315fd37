"""Right values and gradients on tensors of more than 2^31 elements.

The input is one small sample many times over, each copy with a factor of its own. Every call here commutes with such a
factor, so each copy of the result must be that multiple of what the CPU makes of the one sample in float64.
"""

import pytest
import torch

from geomops import correlation, graphconv, scatter, spc
from geomops import sparsetensor as ME

ELEMENTS = 2**31 + 2**27
ROWS = 1009


def drawn(low, high, *shape):
    """The same small integers in every call. Their sums are exact in any dtype."""
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(1))


def shifted(indices, input):
    """Indices into one sample's rows, for every copy."""
    starts = torch.arange(0, len(input), ROWS, device=input.device)
    return (indices.to(input.device) + starts.view(-1, *[1] * indices.dim())).flatten(0, 1)


def sparse(input):
    rows = torch.arange(len(input), dtype=torch.int32, device=input.device)
    cells = rows % ROWS * 2
    return ME.SparseTensor(input, torch.stack([rows // ROWS, cells // 169, cells // 13 % 13, cells % 13], 1))


def boundaries(input):
    return torch.arange(len(input), device=input.device) % ROWS % 50 == 0


def scatter_sum(input):
    return scatter.scatter_sum(input, shifted(drawn(0, ROWS, ROWS), input), 0, dim_size=len(input))


def scatter_max(input):
    return scatter.Groups(shifted(drawn(0, ROWS, ROWS), input), len(input)).reduce(input, "max")


def gather_scatter(input):
    return graphconv.gather_scatter(input, shifted(drawn(0, ROWS, 2 * ROWS, 2), input))


def gather_scatter_over_an_adjacency(input):
    return graphconv.gather_scatter(input, graphconv.Adjacency(shifted(drawn(0, ROWS, ROWS, 2), input), len(input)))


def correlate(input):
    first = input.view(-1, 64, 8, ROWS)
    return correlation.Correlation(max_displacement=4)(first, drawn(-1, 2, 64, 8, ROWS).to(input).expand_as(first))


def sparse_convolution(input, kernel):
    layer = ME.MinkowskiConvolution(*kernel.shape[1:], kernel_size=3, dimension=3)
    return torch.func.functional_call(layer, {"kernel": kernel}, sparse(input)).F


def sparse_pooling(input):
    return ME.MinkowskiMaxPooling(3, dimension=3)(sparse(input)).F


def octree(device):
    return spc.unbatched_points_to_octree(spc.morton_to_points(torch.arange(ROWS) * 3), 4).to(device)


def octree_convolution(input, kernel):
    one, copies = octree(input.device), len(input) // ROWS
    tree = spc.Spc(one.repeat(copies), torch.full([copies], len(one), dtype=torch.int32))
    vectors = torch.cartesian_prod(*[torch.tensor([-1, 0, 1], dtype=torch.int16)] * 3).to(input.device)
    return spc.conv3d(**tree.to_dict(), level=4, input=input, weight=kernel, kernel_vectors=vectors)[0]


def interpolation(input):
    """Each sample is at the centre of the root, whose eight corners are rows of `input`."""
    trinkets, pidx = shifted(drawn(0, ROWS, ROWS, 8), input), torch.arange(len(input), device=input.device)
    zeros = torch.zeros(len(input), 1, 3, device=input.device)
    return spc.unbatched_interpolate_trilinear(zeros, pidx, zeros[:, 0].short(), trinkets, input, 0)


def running_sum(input):
    return spc.cumsum(input, boundaries(input))


def integration(input):
    return spc.exponential_integration(input, torch.full_like(input[:, :1], 0.25), boundaries(input))[0]


@pytest.fixture
def roomy_gpu(cuda):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 56 * 2**30:
        pytest.skip("needs 56 GiB of free GPU memory")
    yield cuda
    torch.cuda.empty_cache()


def copied(sample, factors):
    return (sample.to(factors).flatten() * factors).view(-1, *sample.shape[1:])


def worst_error(actual, sample, factors):
    """Relative to the largest value of the sample."""
    expected = sample.to(actual.device, torch.float32).flatten()
    parts = zip(actual.view(len(factors), -1).chunk(16), factors.chunk(16), strict=True)
    return torch.stack([(part / factor - expected).abs().max() for part, factor in parts]).max() / expected.abs().max()


@pytest.mark.parametrize(
    ("call", "channels", "dtype"),
    [
        (scatter_sum, 512, torch.float16),
        (scatter_max, 512, torch.float16),
        (gather_scatter, 512, torch.float16),
        (gather_scatter_over_an_adjacency, 131, torch.float16),
        (correlate, 512, torch.float16),
        (correlate, 512, torch.float32),
        (sparse_convolution, 24, torch.float16),  # its table has more than 2^31 entries too
        (sparse_convolution, 128, torch.float16),
        (sparse_convolution, 128, torch.float32),
        (sparse_pooling, 128, torch.float16),
        (octree_convolution, 256, torch.float16),
        (interpolation, 512, torch.float16),
        (running_sum, 512, torch.float16),
        (integration, 512, torch.float16),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_values_and_gradients(call, channels, dtype, roomy_gpu):
    sample = drawn(-2, 3, ROWS, channels).double().requires_grad_()
    kernels = [drawn(-1, 2, 27, channels, channels).double().requires_grad_()] if "convolution" in call.__name__ else []
    expected = call(sample, *kernels)
    upstream = drawn(-1, 2, *expected.shape).double()
    expected_gradient, *kernel_gradients = torch.autograd.grad(expected, [sample, *kernels], upstream)

    factors = (2.0 ** drawn(-1, 2, ELEMENTS // sample.numel() + 1, 1)).to(roomy_gpu, dtype)
    input = copied(sample.detach(), factors).requires_grad_()
    kernels = [kernel.detach().to(roomy_gpu, torch.float32).requires_grad_() for kernel in kernels]
    with torch.autocast(roomy_gpu.type, torch.float16, enabled=bool(kernels) and dtype == torch.float16):
        result = call(input, *kernels)
    assert worst_error(result.detach(), expected.detach(), factors) < 2e-3
    gradient, *others = torch.autograd.grad(result, [input, *kernels], copied(upstream, factors))
    assert worst_error(gradient, expected_gradient, factors) < 2e-3
    for actual, one in zip(others, kernel_gradients, strict=True):
        assert worst_error(actual, one, factors.float().square().sum().view(1, 1)) < 2e-3


def test_batch_norm(roomy_gpu):
    """Copies of a sample have its statistics."""
    sample = (drawn(-2, 3, ROWS, 512) + torch.arange(ROWS)[:, None] % 3).double().requires_grad_()
    expected = torch.nn.BatchNorm1d(512).double()(sample)
    upstream = drawn(-1, 2, *sample.shape).double()
    (expected_gradient,) = torch.autograd.grad(expected, sample, upstream)

    ones = torch.ones(ELEMENTS // sample.numel() + 1, 1, dtype=torch.float16, device=roomy_gpu)
    input = copied(sample.detach(), ones).requires_grad_()
    result = ME.MinkowskiBatchNorm(512).to(roomy_gpu)(sparse(input)).F
    assert worst_error(result.detach(), expected.detach(), ones) < 2e-3
    assert worst_error(torch.autograd.grad(result, input, copied(upstream, ones))[0], expected_gradient, ones) < 2e-3
