"""Sums, products and integration along packs."""

from functools import partial
from itertools import product

import pytest
import torch

from geomops import spc
from geomops.spc import reference

FLAGS = (False, True)
CALLS = [("diff", {}), ("sum_reduce", {}), ("prod_reduce", {})]
CALLS += [(name, {"exclusive": e, "reverse": r}) for name, e, r in product(("cumsum", "cumprod"), FLAGS, FLAGS)]
CALLS += [("exponential_integration", {"exclusive": exclusive}) for exclusive in FLAGS]
# Around every size at which a pack gains a tier of blocks.
SIZES = [1, 3, 15, 16, 17, 1, 1, 31, 32, 33, 255, 256, 257, 2, 4095, 4096, 4097, 700, 16]


def integrated(module, feats, boundaries, exclusive):
    """Takes tau from the first column, and gives one tensor for each of the two results."""
    return module.exponential_integration(feats[:, 1:], (feats[:, :1] - 1).abs(), boundaries, exclusive)


def bind(module, name, options):
    if name == "exponential_integration":
        return partial(integrated, module, **options)
    return lambda feats, boundaries: (getattr(module, name)(feats, boundaries, **options),)


@pytest.fixture(params=CALLS, ids=lambda call: "-".join([call[0], *(key for key, on in call[1].items() if on)]))
def calls(request):
    """Ours and the reference's, as functions from (feats, boundaries) to a tuple."""
    return bind(spc, *request.param), bind(reference, *request.param)


@pytest.fixture
def call(calls):
    return calls[0]


def boundaries_of(sizes, device):
    sizes = torch.as_tensor(sizes)
    return torch.zeros(int(sizes.sum()), dtype=torch.bool).index_fill_(0, sizes.cumsum(0) - sizes, True).to(device)


def near_one(rows, channels, device, dtype=torch.float32):
    """Values whose long products stay in range."""
    return (torch.randn(rows, channels, dtype=torch.float64) / 64).exp().to(device, dtype)


def results_and_gradient(call, feats, boundaries):
    feats = feats.detach().requires_grad_()
    results = call(feats, boundaries)
    weights = [(torch.arange(each.numel()) % 7 - 2).div(4).view(each.shape).to(each) for each in results]
    return *results, *torch.autograd.grad(results, feats, weights)


def test_matches_the_reference(calls, device, float_dtype, assert_matches):
    boundaries = boundaries_of(SIZES, device)
    feats = near_one(len(boundaries), 3, device, float_dtype)
    expected = results_and_gradient(calls[1], feats.cpu().double(), boundaries.cpu())
    for ours, theirs in zip(results_and_gradient(calls[0], feats, boundaries), expected, strict=True):
        assert (ours.dtype, ours.device) == (float_dtype, feats.device)
        assert_matches(ours, theirs)


@pytest.mark.parametrize("channels", [1, 2, 10, 300])
def test_any_width_and_strides(calls, device, channels, assert_matches):
    boundaries = boundaries_of([5, 40, 1, 300], device).repeat_interleave(2)[::2]
    feats = near_one(2 * channels, len(boundaries), device, torch.float64)[::2].T
    ours, expected = (results_and_gradient(each, feats, boundaries) for each in calls)
    for pair in zip(ours, expected, strict=True):
        assert_matches(*pair)


@pytest.mark.parametrize("channels", [3, 9])
def test_a_pack_has_the_same_bits_wherever_it_lies(call, device, channels):
    def run(feats, boundaries):
        feats = feats.detach().requires_grad_()
        results = call(feats, boundaries)
        return *results, *torch.autograd.grad(results, feats, [torch.ones_like(each) for each in results])

    for size in (7, 45, 5000):
        pack = near_one(size, channels, device)
        alone = run(pack, boundaries_of([size], device))
        for before in (1, 13, 4100):
            others = pack.new_full((before, channels), torch.nan), pack.new_full((77, channels), 1e30)
            among = run(torch.cat([others[0], pack, others[1]]), boundaries_of([before, size, 77], device))
            for lone, result in zip(alone, among, strict=True):
                assert torch.equal(lone, result[1:2] if len(result) == 3 else result[before : before + size])


def test_a_long_pack_is_summed_accurately(device):
    feats, boundaries = torch.rand(1_100_000, 1, device=device), boundaries_of([3, 1_099_997], device)
    sums = spc.cumsum(feats, boundaries)
    torch.testing.assert_close(sums[3:].double(), feats[3:].double().cumsum(0), rtol=2e-6, atol=0)
    assert torch.equal(spc.sum_reduce(feats, boundaries), sums[[2, -1]])
    assert torch.equal(spc.cumsum(feats, boundaries, exclusive=True)[4:], sums[3:-1])


def test_many_short_packs(device, assert_matches):
    sizes = torch.randint(1, 20, (30_000,))
    feats = torch.randint(-9, 10, (int(sizes.sum()), 2))
    expected = torch.zeros(len(sizes), 2, dtype=torch.int64).index_add_(0, torch.repeat_interleave(sizes), feats)
    assert_matches(spc.sum_reduce(feats.to(device).float(), boundaries_of(sizes, device)), expected, 0)


def test_sixteen_bit_sums_run_in_float32(device):
    ones, boundaries = torch.ones(4096, 1, dtype=torch.bfloat16, device=device), boundaries_of([4096], device)
    assert spc.sum_reduce(ones, boundaries).item() == 4096
    assert torch.equal(spc.cumsum(ones, boundaries), ones.float().cumsum(0).bfloat16())


def test_first_and_second_derivatives(call, device):
    boundaries = boundaries_of([1, 3, 18], device)
    feats = 1.2 + torch.rand(22, 2, dtype=torch.float64, device=device) / 4
    feats[[2, 6, 21], 1] = 0
    args = feats.requires_grad_(), boundaries
    assert torch.autograd.gradcheck(call, args, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, args, fast_mode=True)


def test_products_have_gradients_at_zeros(device):
    feats = torch.tensor([[2.0], [0], [3], [0], [5], [0]], device=device, requires_grad=True)
    boundaries = boundaries_of([3, 3], device)
    assert torch.autograd.grad(spc.prod_reduce(feats, boundaries).sum(), feats)[0].T.tolist() == [[0, 6, 0, 0, 0, 0]]
    assert torch.autograd.grad(spc.cumprod(feats, boundaries).sum(), feats)[0].T.tolist() == [[1, 8, 0, 6, 0, 0]]


def test_a_row_that_takes_no_part_may_be_infinite(device):
    feats = torch.tensor([[2.0], [3], [torch.inf], [torch.inf]], device=device, requires_grad=True)
    boundaries = boundaries_of([3, 1], device)
    products = spc.cumprod(feats, boundaries, exclusive=True)
    assert torch.autograd.grad(products.sum(), feats)[0].T.tolist() == [[4, 2, 0, 0]]
    assert spc.diff(feats, boundaries).T.tolist() == [[1, torch.inf, 0, 0]]


def test_integration_of_opaque_and_thin_rows(device):
    tau = torch.tensor([[1e-12], [torch.inf], [1]], device=device, requires_grad=True)
    feats = torch.tensor([[1.0], [2], [3]], device=device)
    totals, weights = spc.exponential_integration(feats, tau, boundaries_of([3], device))
    assert weights[:, 0].tolist() == pytest.approx([1e-12, 1, 0], rel=1e-6, abs=0)
    assert torch.autograd.grad(totals.sum(), tau)[0].T.tolist() == [[-1, 0, 0]]


@pytest.mark.parametrize("result", [0, 1])
@pytest.mark.parametrize("create_graph", FLAGS)
def test_integration_with_a_loss_on_one_result(device, result, create_graph, assert_matches):
    boundaries = boundaries_of([4, 20], device)
    feats, tau = torch.randn(24, 3, device=device), torch.rand(24, 1, device=device, requires_grad=True)
    losses = (each.exponential_integration(feats, tau, boundaries)[result].sum() for each in (spc, reference))
    assert_matches(*(torch.autograd.grad(loss, tau, create_graph=create_graph)[0] for loss in losses))


def test_integration_promotes_as_its_formula_does(device, assert_matches):
    boundaries, feats, tau = boundaries_of([4, 5], device), torch.randn(9, 3).to(device), torch.rand(9, 1).to(device)
    for args in ((feats.half(), tau), (feats.double(), tau)):
        results = (each.exponential_integration(*args, boundaries) for each in (spc, reference))
        for ours, expected in zip(*results, strict=True):
            assert ours.dtype == expected.dtype
            assert_matches(ours, expected, 1e-5)


@pytest.mark.parametrize("shape", [(0, 3), (5, 1)])
def test_empty_inputs(calls, device, shape):
    feats, boundaries = torch.ones(shape, device=device), torch.ones(shape[0], dtype=torch.bool, device=device)
    ours, expected = (results_and_gradient(each, feats, boundaries) for each in calls)
    torch.testing.assert_close(ours, expected)


def test_no_channels(device):
    feats, boundaries = torch.ones(40, 0, device=device), boundaries_of([37, 3], device)
    assert spc.sum_reduce(feats, boundaries).shape == (2, 0)
    assert spc.cumprod(feats, boundaries).shape == spc.diff(feats, boundaries).shape == (40, 0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_integer_boundaries(device, dtype):
    boundaries = torch.tensor([1, 0, 2 if dtype == torch.uint8 else -256, 0, 0], device=device).to(dtype)
    assert spc.sum_reduce(torch.ones(5, 1, device=device), boundaries).tolist() == [[2], [3]]


def test_marking_boundaries(device):
    ids = torch.tensor([7, 7, 2, 2, 2, 7, 2**40 + 7], device=device)
    assert spc.mark_pack_boundaries(ids).tolist() == [True, False, True, False, False, True, True]
    assert spc.mark_pack_boundaries(ids[::2].short()).tolist() == [True, True, False, True]
    assert spc.mark_pack_boundaries(ids[:0]).shape == (0,)
    with pytest.warns(DeprecationWarning, match="mark_pack_boundaries"):
        assert torch.equal(spc.mark_first_hit(ids), spc.mark_pack_boundaries(ids))


def test_bad_arguments():
    feats, boundaries = torch.ones(4, 2), torch.tensor([True, False, True, False])
    for error, message, call, *args in [
        (ValueError, "feats has shape", spc.cumsum, feats[:, 0], boundaries),
        (ValueError, "feats is torch.int32", spc.diff, feats.int(), boundaries),
        (ValueError, r"boundaries has shape \[3\]", spc.sum_reduce, feats, boundaries[:3]),
        (ValueError, "boundaries is torch.float32", spc.cumprod, feats, boundaries.float()),
        (TypeError, "boundaries is a list", spc.prod_reduce, feats, [1, 0, 1, 0]),
        (ValueError, "tau has shape", spc.exponential_integration, feats, feats, boundaries),
        (ValueError, "pack_ids has shape", spc.mark_pack_boundaries, feats.int()),
        (ValueError, "pack_ids is torch.float32", spc.mark_pack_boundaries, feats[0]),
        (RuntimeError, "same device", spc.cumsum, feats, boundaries.to("meta")),
        (ValueError, "more packs", torch.ops.geomops_spc.pack_spread, feats[:1], boundaries),
    ]:
        with pytest.raises(error, match=message):
            call(*args)


def test_row_0_must_open_a_pack(call):
    with pytest.raises(ValueError, match=r"boundaries\[0\] is 0"):
        call(torch.ones(3, 2), torch.tensor([0, 1, 0]))


def test_row_0_must_open_a_pack_in_a_subprocess(cuda, run_python):
    result = run_python("""
        import torch
        from geomops import spc
        print(spc.cumsum(torch.ones(3, 2).cuda(), torch.tensor([0, 1, 0]).cuda()).cpu())
    """)
    assert result.returncode != 0
    assert "boundaries[0] is 0" in result.stdout + result.stderr


def test_scans_can_be_captured_in_a_graph(cuda):
    feats, boundaries = near_one(600, 2, cuda), boundaries_of([600], cuda)
    spc.cumprod(feats, boundaries)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = spc.cumprod(feats, boundaries)
    boundaries[300] = True
    graph.replay()
    assert torch.equal(replayed, spc.cumprod(feats, boundaries))


def test_compiles_whole(device, with_gradient):
    def render(feats, ids):
        boundaries = spc.mark_pack_boundaries(ids)
        feats = spc.diff(spc.cumprod(feats, boundaries), boundaries) + spc.cumsum(feats, boundaries, reverse=True)
        totals, weights = spc.exponential_integration(feats, feats[:, :1].abs(), boundaries)
        return totals.sum() + spc.prod_reduce(weights, boundaries).sum() + spc.sum_reduce(feats, boundaries).sum()

    args = near_one(9, 2, device), torch.tensor([0, 0, 0, 2, 2, 5, 5, 5, 5], device=device)
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = with_gradient(torch.compile(render, fullgraph=True, backend="aot_eager"), *args)
    torch.testing.assert_close(compiled, with_gradient(render, *args))
