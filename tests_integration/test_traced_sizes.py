"""A trace follows the sizes and values of its inputs, or refuses while it is made. It never freezes them silently."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from geomops import correlation, graphconv, scatter, spc
from geomops import sparsetensor as ME

pytestmark = pytest.mark.filterwarnings("ignore")


def rows(count, width=2):
    return torch.randn(count, width)


def index(count, below, *shape):
    return torch.randint(below, (count, *shape))


def chain(count):
    return torch.stack([torch.arange(count) - 1, torch.arange(count)])


# A function, and inputs for it of a given size.
CASES = {
    "dim_size": (
        lambda s, i, x: scatter.scatter_sum(s, i, 0, dim_size=x.size(0)),
        lambda n: (rows(2 * n), index(2 * n, n), rows(n)),
    ),
    "no dim_size": (lambda s, i: scatter.scatter_mean(s, i, 0), lambda n: (rows(n), torch.arange(n) // 2 * 3)),
    "winners": (lambda s, i: scatter.scatter_max(s, i, 1)[1], lambda n: (rows(n - 1, 7), index(n - 1, n, 7))),
    "softmax": (lambda s, i: scatter.scatter_softmax(s, i, 1), lambda n: (torch.randn(n - 1, n, 2), index(n, n))),
    "out": (lambda s, i, out: scatter.scatter_mul(s, i, 0, out + 1), lambda n: (rows(9), index(9, n), rows(n))),
    "segments": (scatter.segment_csr, lambda n: (rows(n - 1, 9), index(n - 1, 9, n).sort().values)),
    "Groups": (
        lambda s, i, x: (groups := scatter.Groups(i, x.size(0))).gather(groups.reduce(s)) + groups.counts.sum(),
        lambda n: (rows(2 * n), index(2 * n, n), rows(n)),
    ),
    "voxels": (
        lambda s, c: scatter.dynamic_scatter(s, c, "sum", True)[::2],
        lambda n: (rows(4 * n), index(4 * n, n, 2)),
    ),
    "max_voxels": (
        lambda p, x: scatter.voxelization(p, [0.1] * 3, [-3] * 3 + [3] * 3, 2, x.size(0))[1],
        lambda n: (rows(20, 3), rows(n)),
    ),
    "edges": (graphconv.gather_scatter, lambda n: (rows(n), index(3 * n, n, 2))),
    "Adjacency": (
        lambda x, e: graphconv.gather_scatter(x, graphconv.Adjacency(e, x.size(0))),
        lambda n: (rows(n), index(n**4, n, 2)),
    ),
    "patch": (
        lambda a, b: correlation.spatial_correlation_sample(a, b, patch_size=(1, a.size(3))),
        lambda n: torch.randn(2, 1, 2, 3, n).unbind(),
    ),
    "NeighbourTable": (
        lambda x, w, t: ME.convolve(x, w, ME.NeighbourTable(t, x.size(0))),
        lambda n: (rows(n), torch.randn(2, 2, 3), chain(n)),
    ),
    "spmm": (
        lambda r, c, v, m: ME.spmm(r, c, v, (m.size(0), m.size(0)), m),
        lambda n: (index(2 * n, n), index(2 * n, n), torch.randn(2 * n), rows(n)),
    ),
    "packs": (
        lambda f, i: spc.sum_reduce(f, spc.mark_pack_boundaries(i)),
        lambda n: (rows(2 * n), torch.arange(2 * n) // 2),
    ),
    "quantize": (lambda p: ME.utils.sparse_quantize(p, quantization_size=0.5), lambda n: (rows(3 * n),)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_saved_trace_serves_other_sizes(case, device):
    function, inputs = CASES[case]
    small, large = ([each.to(device) for each in inputs(size)] for size in (2, 5))
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(lambda *tensors: function(*tensors), tuple(small)), file)
    file.seek(0)
    torch.testing.assert_close(torch.jit.load(file)(*large), function(*large))


def test_a_traced_table_is_still_checked():
    function, inputs = CASES["NeighbourTable"]
    traced, (x, weight, table) = torch.jit.trace(function, inputs(3)), inputs(3)
    with pytest.raises(RuntimeError, match="neighbours has the value"):
        traced(x, weight, table + 2**20)


def line(*positions):
    return torch.tensor([[0, each] for each in positions], dtype=torch.int32)


@pytest.fixture
def ones():
    layer = ME.MinkowskiConvolution(1, 1, 3, dimension=1).requires_grad_(False)
    torch.nn.init.ones_(layer.kernel)
    return layer


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


TRACERS = {
    "jit": lambda function, *inputs: torch.jit.trace(function, inputs),
    "make_fx": lambda function, *inputs: make_fx(function)(*inputs),
    "export": lambda function, *inputs: torch.export.export(Wrapped(function), inputs, strict=False).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_coordinates_from_the_inputs_are_refused(ones, tracer):
    with pytest.raises(RuntimeError, match="values of coordinates are needed now, so tracing"):
        TRACERS[tracer](lambda f, c: ones(ME.SparseTensor(f, c + 0)).F, torch.ones(3, 1), line(0, 1, 2))


@pytest.mark.parametrize("tracer", TRACERS)
def test_fixed_coordinates_are_traced_and_leave_their_manager_sound(ones, tracer):
    x = ME.SparseTensor(torch.tensor([[1.0], [2], [4]]), line(0, 4, 5))

    def function(features):
        return ones(ME.SparseTensor(features, None, 1, x.coordinate_map_key, x.coordinate_manager)).F

    assert TRACERS[tracer](function, torch.ones(3, 1))(x.F).flatten().tolist() == [1, 6, 6]
    assert ones(x).F.flatten().tolist() == [1, 6, 6]


def test_a_pyramid_from_the_inputs_is_refused():
    tree = spc.unbatched_pointcloud_to_spc(rows(5, 3), 2)
    with pytest.raises(RuntimeError, match="values of pyramids are needed now"):
        torch.jit.trace(spc.generate_points, (tree.octrees, tree.pyramids, tree.exsum))


def test_a_jacobian():
    jacobian = torch.func.jacrev(lambda s: scatter.scatter_sum(s, torch.tensor([0, 0, 1])))(torch.tensor([1.0, 3, 5]))
    assert jacobian.tolist() == [[1, 1, 0], [0, 0, 1]]


def test_operations_are_counted(device):
    x = ME.SparseTensor(rows(3, 4), line(0, 1, 2), requires_grad=True, device=device)
    images = torch.randn(2, 1, 5, 4, 6, device=device, requires_grad=True)
    for call, forward in (
        (lambda: ME.MinkowskiConvolution(4, 8, 3, dimension=1).to(device)(x).F, 2 * 3 * 3 * 4 * 8),
        (lambda: correlation.Correlation(max_displacement=1)(*images), 2 * 9 * 5 * 4 * 6),
    ):
        with FlopCounterMode(display=False) as counter:
            out = call()
            assert counter.get_total_flops() == forward
            out.sum().backward()
        assert counter.get_total_flops() == 3 * forward


@pytest.mark.parametrize("training", [True, False])
def test_a_profile_names_the_ops_of_a_fused_block(device, training):
    block = ME.modules.resnet_block.BasicBlock(4, 4, dimension=1).to(device).train(training)
    with torch.autograd.profiler.profile() as profile, torch.set_grad_enabled(training):
        out = block(ME.SparseTensor(rows(3, 4), line(0, 1, 2), device=device, requires_grad=True)).F
        if training:
            out.sum().backward()
    names = {event.name.removeprefix("geomops_sparsetensor::") for event in profile.function_events}
    fused = {"convolve", "batch_norm", "batch_norm_gradients", "both_gradients"} if training else {"convolve_normalize"}
    assert names >= {"insert_coordinates", "find_neighbours", *fused}
    assert "aten::batch_norm" not in names


@pytest.mark.skipif(torch.__version__ < "2.11", reason="an older torch cannot safely say whether it is compiling")
def test_compiling_once_leaves_later_calls_alone(ones, monkeypatch):
    x = ME.SparseTensor(torch.ones(3, 1), line(0, 1, 2))
    torch.compile(ones, backend="eager")(x)
    monkeypatch.setattr("torch._dynamo.eval_frame.skip_code", lambda _: pytest.fail("took the compiler's way"))
    assert ones(x).F.flatten().tolist() == [2, 3, 2]
