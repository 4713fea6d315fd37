"""The look-up as its users meet it: known results, errors, autograd, compilers and a real model."""

import io
import re
import weakref
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from geomops.correlation import AlternateCorrBlock, CorrBlock, CorrBlock1D, correlation_lookup, reference


def at_rest(height, width, device, batch=1):
    grid = torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")
    return torch.stack(grid).float().repeat(batch, 1, 1, 1).to(device)


def plain_block(fmap1, fmap2, num_levels=4, radius=4):
    levels = reference.pooled_levels(fmap2, num_levels)
    return lambda coords: reference.correlation_lookup(fmap1, levels, coords, radius)


def drawn(device, shape=(2, 5, 6, 9), dtype=torch.float32):
    """Both maps and the positions, as leaves."""
    coords = at_rest(*shape[2:], device, shape[0]) + torch.randn(shape[0], 2, *shape[2:], device=device)
    return [each.requires_grad_() for each in (*(torch.randn(shape).to(device, dtype) for _ in range(2)), coords)]


def test_x_is_the_slower_index(device, strategy):
    fmap2 = torch.arange(9.0, device=device).view(1, 1, 3, 3)
    block = AlternateCorrBlock(torch.ones_like(fmap2), fmap2, num_levels=1, radius=1)
    result = block(at_rest(3, 3, device))
    assert result[0, :, 1, 1].tolist() == [0, 3, 6, 1, 4, 7, 2, 5, 8]
    assert (result.is_contiguous(), block.num_levels, block.radius) == (True, 1, 1)


def test_a_level_of_one_pixel(device, strategy):
    ones = torch.ones(1, 4, 8, 8, device=device)
    last = CorrBlock(ones, ones)(at_rest(8, 8, device))[0, 243:, 0, 0]
    assert last.tolist() == [2 * (channel == 283) for channel in range(243, 324)]


@pytest.mark.parametrize("kind", [CorrBlock, CorrBlock1D])
def test_float16_is_scaled_before_it_is_rounded(device, strategy, kind):
    maps = torch.full((1, 256, 8, 8), 20, dtype=torch.float16, device=device)
    assert kind(maps, maps)(at_rest(8, 8, device)).unique()[-1].item() == 6400


def test_pooling_is_undone_before_a_gradient_is_rounded(device, strategy):
    """The coarse level's own gradient is past the range of float16."""
    fmap1 = torch.ones(1, 1, 8, 8, dtype=torch.float16, device=device)
    fmap2 = fmap1.clone().requires_grad_()
    output = CorrBlock(fmap1, fmap2, 4, 0)(torch.zeros(1, 2, 8, 8, device=device))
    (2048 * output[:, 3].float()).sum().backward()
    assert fmap2.grad.unique().tolist() == [2048]


def test_a_large_frame_takes_linear_work(device):
    """The volume would take 320 GiB."""
    fmap = torch.ones(1, 1, 512, 512, device=device, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        output = CorrBlock(fmap, fmap, 2, 0)(at_rest(512, 512, device))
    assert counter.get_total_flops() == 2 * 512 * 512 * 2 * 4
    output[:, 0].sum().backward()
    assert output[:, 0].unique().tolist() == [1]
    assert fmap.grad.unique().tolist() == [2]


@pytest.mark.parametrize(("size", "mebibytes"), [((135, 240), 250), ((270, 480), 1000)], ids=["1080p", "4k"])
def test_memory_of_large_frames(cuda, size, mebibytes):
    fmap1, fmap2, coords = drawn(cuda, (1, 256, *size))

    def peak(run):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / 2**20

    def forward():
        block = CorrBlock(fmap1, fmap2)
        return block(coords.detach()), block(coords.detach())

    assert peak(torch.no_grad()(forward)) < mebibytes
    assert peak(lambda: sum(each.sum() for each in forward()).backward()) < 2 * mebibytes


def test_a_full_size_stereo_pair(cuda, assert_matches):
    fmap1, fmap2, coords = (each.detach() for each in drawn(cuda, (1, 256, 496, 720), torch.float16))
    last = [each[:, :, -2:].double() for each in (fmap1, fmap2, coords[:, :1])]
    expected = reference.correlation_lookup(last[0], reference.pooled_levels(last[1], 4, True), last[2])
    assert_matches(CorrBlock1D(fmap1, fmap2)(coords)[:, :, -2:], expected)


@pytest.mark.parametrize("kind", [CorrBlock, CorrBlock1D])
@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (2, 0, 8, 8), (2, 3, 8, 0)], ids=["images", "channels", "pixels"])
def test_empty_inputs(device, strategy, kind, shape):
    fmap1, _, coords = drawn(device, shape)
    fmap2 = torch.ones(*shape[:2], 8, 8, device=device, requires_grad=True)
    output = kind(fmap1, fmap2)(coords)
    assert output.shape == (shape[0], 324 if kind is CorrBlock else 36, *shape[2:])
    assert not any(each.any() for each in (output, *torch.autograd.grad(output.sum(), (fmap1, fmap2, coords))))


MAP, COORDS = torch.ones(2, 3, 8, 12), torch.ones(2, 2, 8, 12)
ERRORS = [
    (lambda: CorrBlock(MAP[0], MAP), ValueError, "fmap1 has shape .* 4 axes"),
    (lambda: CorrBlock(MAP, MAP[:1]), ValueError, "fmap2 has shape .* batch size"),
    (lambda: CorrBlock(MAP, MAP[:, :2]), ValueError, "fmap2 has shape .* channels"),
    (lambda: CorrBlock1D(MAP, MAP[:, :, :7]), ValueError, "fmap2 has shape .* height"),
    (lambda: CorrBlock(MAP, MAP[:, :, :7]), ValueError, "the last level has no pixels"),
    (lambda: CorrBlock1D(MAP, MAP, 5), ValueError, "the last level has no pixels"),
    (lambda: CorrBlock(MAP, MAP, 0), ValueError, "num_levels is 0"),
    (lambda: CorrBlock(MAP, MAP, radius=-1), ValueError, "radius is -1"),
    (lambda: CorrBlock(MAP, MAP, radius=2**20), ValueError, "this radius"),
    (lambda: CorrBlock(MAP, MAP, radius=1.5), TypeError, "radius is a float"),
    (lambda: CorrBlock(MAP.int(), MAP.int()), ValueError, "fmap1 is torch.int32"),
    (lambda: CorrBlock(MAP, MAP.double()), RuntimeError, "fmap2 is torch.float64"),
    (lambda: CorrBlock(MAP, MAP.to("meta")), RuntimeError, "fmap2 is on meta"),
    (lambda: CorrBlock(MAP, None), TypeError, "fmap2 is a NoneType"),
    (lambda: CorrBlock(MAP, MAP[..., :1].expand(2, 3, 8, 2**28 + 1)), ValueError, "the longer side of fmap2"),
    (lambda: CorrBlock(MAP, MAP)(COORDS.mT), ValueError, r"coords has shape .* expected \[2, 2, 8, 12\]"),
    (lambda: CorrBlock(MAP, MAP)(COORDS[:, :1]), ValueError, "coords has shape"),
    (lambda: CorrBlock(MAP, MAP)(COORDS[:1]), ValueError, "coords has shape"),
    (lambda: CorrBlock1D(MAP, MAP)(MAP), ValueError, "coords has shape .* 1 or 2"),
    (lambda: CorrBlock(MAP, MAP)(COORDS.long()), ValueError, "coords is torch.int64"),
    (lambda: CorrBlock(MAP, MAP)(COORDS.to("meta")), RuntimeError, "coords is on meta"),
    (lambda: CorrBlock(MAP, MAP)([1]), TypeError, "coords is a list"),
    (lambda: correlation_lookup(MAP, [], COORDS), ValueError, "number of levels is 0"),
    (lambda: correlation_lookup(MAP, MAP, COORDS), TypeError, "levels is a Tensor"),
    (lambda: correlation_lookup(MAP, [MAP, MAP[..., :0]], COORDS), ValueError, r"levels\[1\] .* one pixel"),
    (lambda: correlation_lookup(MAP, [MAP[:, :, :4]], COORDS[:, :1]), ValueError, r"levels\[0\] .* height"),
    (lambda: correlation_lookup(MAP, [MAP], COORDS, scale="1"), TypeError, "scale is a str"),
]


@pytest.mark.parametrize(("call", "error", "message"), ERRORS)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_changed_setting_is_not_ignored():
    block = CorrBlock(MAP, MAP)
    block.radius = 3
    with pytest.raises(ValueError, match="has changed"):
        block(COORDS)


def test_autocast(device, strategy):
    fmap1, fmap2, coords = drawn(device)
    expected = CorrBlock(fmap1, fmap2.bfloat16().float(), 2)(coords)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(CorrBlock(fmap1, fmap2.bfloat16(), 2)(coords), expected)
        assert CorrBlock(fmap1.half(), fmap2.half(), 2)(coords).dtype == torch.float16


def some_results_unused(block, coords, leaves):
    results = [block(coords + step) for step in range(4)]
    return torch.autograd.grad(results[0].sin().sum() + results[2].sum(), leaves)


def twice_and_then_another_call(block, coords, leaves):
    loss = block(coords).sin().sum()
    gradients = [torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2)]
    return *gradients, torch.autograd.grad(loss + block(coords + 1).sin().sum(), leaves)


def one_leaf_at_a_time(block, coords, leaves):
    loss = block(coords).sin().sum() + block(coords + 1).sum()
    return [torch.autograd.grad(loss, leaf, retain_graph=True) for leaf in leaves[::-1]]


def after_a_failed_pass(block, coords, leaves):
    first, second = block(coords), block(coords + 1)
    hook = first.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        torch.autograd.grad(first.sum() + second.sum(), leaves, retain_graph=True)
    hook.remove()
    return torch.autograd.grad(first.sum() + second.sum(), leaves)


def results_move_the_positions(block, coords, leaves):
    for _ in range(3):
        coords = coords + 0.1 * block(coords)[:, 3:5]
    return torch.autograd.grad(coords.square().sum(), leaves)


def edits_in_place(block, coords, leaves):
    coords, loss = coords.clone(), 0
    for _ in range(3):
        loss = loss + block(coords).relu_().sum()
        coords += 0.7
    return torch.autograd.grad(loss, leaves)


def checkpoints(block, coords, leaves):
    def step(at):
        return block(at).sin()

    return torch.autograd.grad(
        sum(checkpoint(step, coords + i / 9, use_reentrant=False) for i in range(20)).sum(), leaves
    )


def a_call_without_gradients_between(block, coords, leaves):
    with torch.no_grad():
        weights = block(coords + 1)
    return torch.autograd.grad((block(coords) * weights).sum(), leaves)


def a_batch_of_gradients(block, coords, leaves):
    output = block(coords)
    grads = torch.stack([output.detach().sin(), output.detach().cos()])
    return torch.func.vmap(lambda grad: torch.autograd.grad(output, leaves, grad, retain_graph=True))(grads)


@pytest.mark.parametrize(
    "use",
    [
        some_results_unused,
        twice_and_then_another_call,
        one_leaf_at_a_time,
        after_a_failed_pass,
        results_move_the_positions,
        edits_in_place,
        checkpoints,
        a_call_without_gradients_between,
        a_batch_of_gradients,
    ],
)
def test_ways_to_run_backward(device, strategy, use):
    leaves = [each.detach().double().requires_grad_() for each in drawn(device)]
    torch.testing.assert_close(*[use(kind(*leaves[:2], 2, 1), leaves[2], leaves) for kind in (CorrBlock, plain_block)])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", ["the block", "its calls"])
def test_checkpointing(device, strategy, reentrant, inside):
    leaves = fmap1, fmap2, coords = drawn(device)

    def whole(kind, fmap1, fmap2, coords):
        block = kind(fmap1, fmap2, 2, 1)
        return block(coords).sin() + block(coords + 1).sin()

    if inside == "the block":
        checkpoint(whole, CorrBlock, *leaves, use_reentrant=reentrant).sum().backward()
    else:
        block = CorrBlock(fmap1, fmap2, 2, 1)
        sum(checkpoint(block, coords + step, use_reentrant=reentrant).sin() for step in (0, 1)).sum().backward()
    expected = torch.autograd.grad(whole(plain_block, *leaves).sum(), leaves)
    torch.testing.assert_close([each.grad for each in leaves], list(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", [CorrBlock, CorrBlock1D])
@pytest.mark.parametrize("which", range(3))
def test_one_gradient_alone_is_the_same(device, strategy, kind, which):
    leaves = drawn(device)
    inputs = [each if place == which else each.detach() for place, each in enumerate(leaves)]
    gradients = [torch.autograd.grad(kind(a, b, 2)(at).sin().sum(), leaves[which]) for a, b, at in (leaves, inputs)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_block_from_inference_mode_gives_the_positions_a_gradient(device, strategy):
    fmap1, fmap2, coords = drawn(device)
    with torch.inference_mode():
        block = CorrBlock(fmap1, fmap2, 2, 1)
    block(coords).sin().sum().backward()
    (expected,) = torch.autograd.grad(plain_block(fmap1, fmap2, 2, 1)(coords).sin().sum(), coords)
    torch.testing.assert_close(coords.grad, expected, rtol=1e-4, atol=1e-4)
    assert (fmap1.grad, fmap2.grad) == (None, None)


@pytest.mark.parametrize("positions_train", [False, True])
def test_a_loss_that_is_kept_after_backward_does_not_keep_the_volume(device, positions_train):
    fmap1, fmap2, coords = drawn(device)
    block = CorrBlock(fmap1, fmap2, 2, 1)
    volume, loss = weakref.ref(block._operands.volume), block(coords.requires_grad_(positions_train)).sum()
    del block
    loss.backward()
    assert volume() is None


@pytest.mark.parametrize("which", range(3))
def test_other_derivatives_are_refused(device, which):
    leaves = drawn(device)
    (gradient,) = torch.autograd.grad(CorrBlock(*leaves[:2], 2)(leaves[2]).sum(), leaves[which], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.square().sum().backward()
    with forward_ad.dual_level():
        leaves[which] = forward_ad.make_dual(leaves[which].detach(), leaves[which].detach())
        with pytest.raises(RuntimeError, match="forward-mode"):
            CorrBlock(*leaves[:2], 2)(leaves[2])


class Refiner(torch.nn.Module):
    def __init__(self, between=lambda: None):
        super().__init__()
        self.between = between

    def forward(self, fmap1, fmap2, coords):
        block, rows = CorrBlock(fmap1, fmap2, 2, 1), CorrBlock1D(fmap1, fmap2, 2, 4)
        self.between()
        coords = coords + 0.1 * block(coords)[:, :2]
        return block(coords) + rows(coords) + correlation_lookup(fmap1, [fmap2, fmap1], coords, 1, 0.5)


def with_gradients(function, leaves):
    output = function(*leaves)
    return output, *torch.autograd.grad(output.square().sum(), leaves)


def assert_like_eager(function, leaves):
    torch.testing.assert_close(
        with_gradients(function, leaves), with_gradients(Refiner(), leaves), rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_compile(device, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(Refiner(), fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for shape in [(2, 5, 6, 9), (3, 4, 9, 8)][: 1 + dynamic]:
        assert_like_eager(compiled, drawn(device, shape))


def test_a_block_crosses_a_graph_break(device):
    torch.compiler.reset()
    assert_like_eager(torch.compile(Refiner(torch.compiler.disable(lambda: None)), backend="aot_eager"), drawn(device))


def test_inductor(cuda, strategy):
    torch.compiler.reset()
    assert_like_eager(torch.compile(Refiner(), fullgraph=True), drawn(cuda))


def test_export_save_and_load(device):
    sizes, file = dict.fromkeys((2, 3), torch.export.Dim.AUTO), io.BytesIO()
    torch.export.save(torch.export.export(Refiner(), tuple(drawn(device)), dynamic_shapes=[sizes] * 3), file)
    file.seek(0)
    assert_like_eager(torch.export.load(file).module(), drawn(device, (2, 5, 9, 12)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning")
def test_trace_serves_other_sizes(device):
    assert_like_eager(torch.jit.trace(Refiner(), tuple(drawn(device))), drawn(device, (1, 40, 9, 12)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning")
def test_a_trace_refuses_shapes_that_do_not_fit():
    traced = torch.jit.trace(lambda fmap1, fmap2, coords: CorrBlock(fmap1, fmap2)(coords), (MAP, MAP, COORDS))
    for inputs in ((MAP, MAP[:, :2], COORDS), (MAP, MAP, COORDS.mT)):
        with pytest.raises(RuntimeError, match="must match"):
            traced(*inputs)
    in_1d = torch.jit.trace(lambda fmap, coords: correlation_lookup(fmap, [fmap], coords), (MAP, COORDS[:, :1]))
    with pytest.raises(RuntimeError, match="must match"):
        in_1d(MAP, COORDS)


def test_gradients_for_each_sample(device, strategy):
    leaves = drawn(device)
    gradient = torch.func.grad(lambda *inputs: Refiner()(*(each[None] for each in inputs)).square().sum(), (0, 1, 2))
    expected = with_gradients(Refiner(), leaves)[1:]
    torch.testing.assert_close(torch.func.vmap(gradient)(*leaves), expected, rtol=1e-4, atol=1e-3)


def test_cuda_graph(cuda, float_dtype, strategy, deterministic):
    """A capture fails if anything waits for the device or leaves the current stream."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        leaves = drawn(cuda, dtype=float_dtype)
        with_gradients(Refiner(), leaves)
        with torch.cuda.graph(graph, stream=stream):
            captured = with_gradients(Refiner(), leaves)
        leaves[0].detach().normal_()
        leaves[2].detach().add_(1.5)
        graph.replay()
        assert all(map(torch.equal, captured, with_gradients(Refiner(), leaves)))


def test_in_torchvisions_raft_through_the_readmes_adapter(device, strategy, assert_matches):
    models = pytest.importorskip("torchvision.models.optical_flow")
    readme, names = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8"), {}
    (sample,) = [each for each in re.findall(r"```python\n(.*?)```", readme, re.DOTALL) if "build_pyramid" in each]
    exec(sample, names)
    theirs = models.raft_small().to(device, torch.float64)
    ours = models.raft_small(corr_block=names["Lookup"](radius=3)).to(device, torch.float64)
    ours.load_state_dict(theirs.state_dict())
    frames, found = torch.rand(2, 1, 3, 128, 136, device=device, dtype=torch.float64), []
    for model in (ours, theirs):
        # Its own positions are float32, which its own block cannot mix with float64 maps.
        index = model.corr_block.index_pyramid
        model.corr_block.index_pyramid = lambda centroids_coords, index=index: index(centroids_coords.double())
        model.update_block.register_forward_pre_hook(lambda _, inputs: tuple(each.double() for each in inputs))
        flows = torch.stack(model(*frames, num_flow_updates=3))
        found.append([flows, *torch.autograd.grad(flows.square().mean(), list(model.parameters()))])
    assert found[0][1].abs().max() > 1e-3  # the feature encoder's
    for actual, expected in zip(*found, strict=True):
        assert_matches(actual, expected, 1e-5)
