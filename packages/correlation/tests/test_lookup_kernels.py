"""The look-up's values and gradients, against recorded vectors and the reference in float64."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

from geomops import correlation
from geomops.correlation import CorrBlock, CorrBlock1D, correlation_lookup, reference

VECTORS = Path(__file__).with_name("lookup.npz")
with np.load(VECTORS) as file:
    CASES = sorted({key.split("/")[0] for key in file.files})
TOLERANCES = {torch.float16: 3e-3, torch.bfloat16: 2e-2, torch.float32: 1e-5, torch.float64: 1e-12}


@pytest.mark.parametrize("case", CASES)
def test_recorded_vectors(case, device, strategy, load_vectors, assert_matches):
    args, recorded = load_vectors(VECTORS, case, device)
    rng, dtype = np.random.RandomState(args["seed"]), getattr(torch, args["dtype"])
    fmap1, fmap2, grad = (torch.tensor(rng.randint(-32, 33, each) / 16).to(device, dtype) for each in args["shapes"])
    leaves = {"grad_fmap1": fmap1, "grad_fmap2": fmap2, "grad_coords": recorded["coords"]}
    leaves = {name: each.requires_grad_() for name, each in leaves.items() if name in recorded}
    if args["op"] == "correlation_lookup":
        levels = reference.pooled_levels(fmap2, args["num_levels"])
        results = [correlation_lookup(fmap1, levels, at, args["radius"], args["scale"]) for at in recorded["coords"]]
    else:
        block = getattr(correlation, args["op"])(fmap1, fmap2, args["num_levels"], args["radius"])
        results = [block(at) for at in recorded["coords"]]
    output = torch.stack(results)
    found = dict(zip(leaves, torch.autograd.grad(output, list(leaves.values()), grad), strict=True), output=output)
    for name, value in found.items():
        assert_matches(value.flatten()[:: args["steps"][name]], recorded[name], TOLERANCES[dtype])


def positions(motion, calls, batch, size, size2):
    """``[calls, batch, 2, H, W]``, in float32."""
    rest = torch.stack(torch.meshgrid(torch.arange(size[1]), torch.arange(size[0]), indexing="xy")).float()
    shape, extent = (calls, batch, 2, *size), torch.tensor(size2[::-1]).view(2, 1, 1)
    shift = torch.randn(calls, batch, 2, 1, 1)
    if motion == "smooth":
        return rest + 2 * shift + 0.3 * torch.randn(shape)
    if motion == "edges":
        return rest + shift * extent / 3 * (torch.rand(shape[1:])[:, :1] < 0.3)
    if motion == "whole":
        return rest + (2 * torch.randn(shape)).round()
    if motion == "one place":
        return (extent / 2 + shift).expand(shape)
    return (torch.rand(shape) * 1.4 - 0.2) * extent


MOTIONS = ["smooth", "edges", "whole", "one place", "random"]


@pytest.fixture
def check(assert_matches):
    """Compares a block's results and its three gradients with the reference's."""

    def run(build, inputs, grad):
        fmap1, fmap2, coords = leaves = [each.detach().requires_grad_() for each in inputs]
        block = build(fmap1, fmap2)
        output = torch.stack([block(at) for at in coords])
        grad = torch.randn_like(output) if grad is None else grad
        return grad, [output, *torch.autograd.grad(output, leaves, grad)]

    def check(kind, fmap1, fmap2, coords, levels=4, radius=4):
        def plain(fmap1, fmap2):
            pyramid, axes = reference.pooled_levels(fmap2, levels, kind is CorrBlock1D), 1 if kind is CorrBlock1D else 2
            return lambda at: reference.correlation_lookup(fmap1, pyramid, at[:, :axes], radius)

        inputs = fmap1, fmap2, coords.to(fmap1.device)
        grad, actual = run(lambda *maps: kind(*maps, levels, radius), inputs, None)
        _, expected = run(plain, [each.double() for each in inputs], grad.double())
        is_tf32 = fmap1.dtype == torch.float32 and torch.get_float32_matmul_precision() == "high"
        names, likes = ("output", "grad_fmap1", "grad_fmap2", "grad_coords"), (fmap1, *inputs)
        for name, ours, theirs, like in zip(names, actual, expected, likes, strict=True):
            assert (ours.dtype, ours.device) == (like.dtype, like.device)
            try:
                assert_matches(ours, theirs, 3e-3 if is_tf32 else max(TOLERANCES[fmap1.dtype], TOLERANCES[like.dtype]))
            except AssertionError as error:
                sizes = [list(each.shape) for each in inputs]
                raise AssertionError(f"{name} for {sizes}, {levels} levels and radius {radius}: {error}") from None

    return check


@pytest.mark.parametrize("kind", [CorrBlock, CorrBlock1D])
def test_random_sizes_and_motions(device, dtype, strategy, check, kind):
    rng = random.Random(0)
    for trial in range(10 if device.type == "cpu" else 30):
        flat, levels, radius = kind is CorrBlock1D, rng.randint(1, 5), rng.choice([0, 1, 3, 4, 4, 4, 5, 9])
        batch, channels, least = rng.randint(1, 2), rng.choice([1, 5, 32, 40, 70, 290]), 2 ** (levels - 1)
        size = (rng.randint(1, 3), rng.randint(1, 140)) if flat else (rng.randint(1, 11), rng.randint(1, 19))
        size2 = (size[0], rng.randint(least, 300)) if flat else (rng.randint(least, 30), rng.randint(least, 45))
        maps = [torch.randn(batch, channels, *each).to(device, dtype) for each in (size, size2)]
        coords = positions(MOTIONS[trial % 5], rng.randint(1, 5 if radius < 5 else 2), batch, size, size2)
        check(kind, *maps, coords.double() if dtype == torch.float64 else coords, levels, radius)


@pytest.mark.parametrize("motion", MOTIONS)
def test_a_large_map_on_the_gpu(cuda, float_dtype, strategy, check, motion):
    maps = torch.randn(2, 1, 256, 45, 83).to(cuda, float_dtype)
    check(CorrBlock, *maps, positions(motion, 3, 1, (45, 83), (45, 83)))


@pytest.mark.parametrize("kind", [CorrBlock, CorrBlock1D])
def test_more_calls_than_one_backward_takes(device, strategy, check, kind):
    check(kind, *torch.randn(2, 1, 3, 4, 6, device=device), positions("smooth", 70, 1, (4, 6), (4, 6)), 2, 1)


@pytest.mark.parametrize("kind", [CorrBlock, CorrBlock1D])
def test_any_strides(device, dtype, strategy, check, kind):
    def drawn(*shape):
        return torch.randn(shape).to(device, dtype)

    coords = positions("smooth", 2, 2, (9, 20), (9, 20)).to(device).mT.contiguous().mT
    check(kind, drawn(2, 6, 9, 23)[..., 3:], drawn(2, 9, 20, 6).permute(0, 3, 1, 2), coords, 3)
    check(kind, drawn(1, 1, 9, 20).expand(2, 6, 9, 20), drawn(2, 12, 18, 41)[:, ::2, ::2, 1::2], coords, 3)


@pytest.mark.parametrize("axes", [1, 2])
def test_the_function_takes_unrelated_levels(device, float_dtype, assert_matches, axes):
    sizes = [(5, 7), (5, 9), (5, 30), (5, 1)] if axes == 1 else [(5, 7), (6, 9), (11, 3), (1, 1)]
    inputs = [torch.randn(2, 9, *size).to(device, float_dtype) for size in sizes]
    inputs.append((torch.randint(64, (2, axes, 5, 7)) / 8).to(device, float_dtype))
    grad, found = torch.randn(2, 3 * 5**axes, 5, 7).to(device, float_dtype), []
    for function, dtype in ((correlation_lookup, float_dtype), (reference.correlation_lookup, torch.float64)):
        fmap1, *levels, coords = leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        output = function(fmap1, levels, coords, 2, -0.7)
        found.append([output, *torch.autograd.grad(output, leaves, grad.to(dtype))])
    for ours, theirs in zip(*found, strict=True):
        assert_matches(ours, theirs, TOLERANCES[float_dtype])


@pytest.mark.parametrize("kind", [CorrBlock, CorrBlock1D])
@pytest.mark.parametrize("coords_dtype", [torch.float32, torch.float64])
def test_wild_positions(device, dtype, strategy, kind, coords_dtype):
    """They touch no other pixel's result, and no gradient of the maps."""
    maps = [torch.randn(1, 8, 8, 12).to(device, dtype).requires_grad_() for _ in range(2)]
    largest = torch.finfo(coords_dtype).max
    values = [torch.nan, torch.inf, -torch.inf, largest, -largest, 2.0**31, -(2.0**31), 2.0**32 + 2, 2.0**29, -1e9]
    tame = positions("smooth", 1, 1, (8, 12), (8, 12))[0].to(device, coords_dtype)
    wild, axes = tame.clone(), 1 if kind is CorrBlock1D else 2
    for axis in range(axes):
        wild[0, axis, axis, :10], tame[0, axis, axis, :10] = torch.tensor(values, dtype=coords_dtype), -500
    block = kind(*maps)
    actual, expected = block(wild), block(tame)
    gradients = [torch.autograd.grad(each, maps, torch.ones_like(each)) for each in (actual, expected)]
    torch.testing.assert_close(*gradients)
    assert not expected[0, :, :axes, :10].any()
    expected = expected.detach()
    expected[0, :, :axes, :3] = torch.nan
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_positions_keep_their_precision(device, strategy):
    ramp = (torch.arange(4200) - 4096.0).view(1, 1, 1, -1).to(device)
    ones = torch.ones(1, 1, 1, 1, device=device)
    assert CorrBlock1D(ones.half(), ramp.half(), 1, 0)(ones * 4097.25).item() == 1.25
    assert CorrBlock1D(ones, ramp, 1, 0)(ones.double() * (4096 + 2**-20)).item() == 2**-20


@pytest.mark.parametrize("motion", ["smooth", "random", "one place"])
@pytest.mark.parametrize("size", [1e-3, 1.0])
def test_deterministic_mode_repeats_every_bit(device, dtype, strategy, deterministic, check, motion, size):
    maps = [(size * torch.randn(1, 40, 17, 25)).to(device, dtype).requires_grad_() for _ in range(2)]
    coords = positions(motion, 2, 1, (17, 25), (17, 25)).to(device)

    def run():
        block = CorrBlock(*maps, 3, 2)
        output = torch.stack([block(at) for at in coords])
        return output, *torch.autograd.grad(output, maps, output.detach().cos())

    assert all(map(torch.equal, run(), run()))
    check(CorrBlock, *maps, coords, 3, 2)


def test_only_the_gradient_of_fmap2_may_vary(device, dtype, strategy):
    fmap1, fmap2 = torch.randn(2, 2, 64, 24, 40).to(device, dtype)
    coords = positions("edges", 1, 2, (24, 40), (24, 40))[0].to(device)

    def run():
        output = CorrBlock(fmap1.requires_grad_(), fmap2, 2)(coords.requires_grad_())
        return output, *torch.autograd.grad(output, (fmap1, coords), output.detach().cos())

    assert all(map(torch.equal, run(), run()))


@pytest.mark.parametrize("repeats", [False, True])
def test_an_overflow_shows_in_the_gradients(device, dtype, request, repeats):
    """Loss scaling relies on it."""
    if repeats:
        request.getfixturevalue("deterministic")
    maps = [torch.randn(2, 4, 8, 8).to(device, dtype).requires_grad_() for _ in range(2)]
    output = CorrBlock(*maps, 2, 1)(torch.full((2, 2, 8, 8), 3.5, device=device))
    grad = torch.ones_like(output)
    grad[1, 4, 2, 2] = torch.inf
    for gradient in torch.autograd.grad(output, maps, grad):
        assert gradient[0].isfinite().all()
        assert not gradient[1].isfinite().all()
