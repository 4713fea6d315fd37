"""Runs every kernel path of a package once, forward and backward, for a sanitizer to watch.

    python kernel_paths.py PACKAGE [PART/PARTS] [--device cpu|cuda] [--coverage]

Sizes are the smallest that reach each path, and are not whole tiles. Inputs are made on the CPU, so that few of torch's
own kernels run. Every result is copied back, which is how initcheck sees an element that was never written.
"""

import argparse
import contextlib
import importlib
import itertools
import re
import subprocess
import sys
from functools import cache, partial

import torch
from torch import nn

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
WIDTHS = (8, 5)  # rows that allow 16-byte accesses, and rows that do not


class Run:
    """Makes inputs on one device, and takes results."""

    def __init__(self, device):
        self.device = torch.device(device)

    def put(self, tensor):
        return tensor.to(self.device)

    def floats(self, dtype, *shape):
        return self.put(torch.randn(shape).to(dtype)).requires_grad_()

    def integers(self, low, high, *shape, dtype=torch.int64):
        return self.put(torch.randint(low, high, shape, dtype=dtype))

    def take(self, *results):
        for result in results:
            result.detach().cpu()

    def both_ways(self, result, *inputs):
        self.take(result, *torch.autograd.grad(result, inputs, self.put(torch.ones(result.shape, dtype=result.dtype))))


@contextlib.contextmanager
def setting(get, set, value):
    before = get()
    set(value)
    try:
        yield
    finally:
        set(before)


def tf32(allowed):
    precision = "high" if allowed else "highest"
    return setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, precision)


def deterministic():
    # This is the flag alone. The public setter also imports the compiler, which takes minutes under a sanitizer.
    return setting(torch.are_deterministic_algorithms_enabled, torch._C._set_deterministic_algorithms, True)


def scatter_cases(ops):
    def reductions(run, dtype, width):
        src, index = run.floats(dtype, 700, width), run.integers(0, 40, 700)
        for reduce in ("sum", "mean", "mul", "max"):
            run.both_ways(ops.scatter(src, index, 0, dim_size=43, reduce=reduce), src)
        run.both_ways(ops.scatter_min(src, index, 0)[0], src)
        run.both_ways(ops.scatter_softmax(src, index, 0, dim_size=43), src)
        for statistic in (ops.scatter_std, ops.scatter_logsumexp, ops.scatter_log_softmax):
            run.both_ways(statistic(src, index.sort().values.int(), 0, dim_size=43), src)
        run.both_ways(ops.segment_mean_csr(src, run.put(torch.tensor([5, 5, 350, 691]))), src)
        run.both_ways(ops.dynamic_scatter(src, run.integers(-1, 4, 700, width // 2, dtype=torch.int32), "max")[0], src)
        for max_points in (-1, 5):
            made = ops.voxelization(src.detach(), [0.5] * 3, [-2, -2, -2, 2, 2, 2], max_points, 100)
            run.take(*([made] if max_points < 0 else made))

    def integers(run):
        src, index = run.integers(-2, 3, 700, 5), run.integers(0, 40, 700, 5)
        for reduce in ("sum", "mul", "max"):
            run.take(ops.scatter(src, index, 0, dim_size=43, reduce=reduce))
        run.take(ops.gather_coo(src, index[:, 0]), ops.gather_coo(src[:, :4].contiguous(), index[:, 0]))
        run.take(ops.segment_sum_csr(src, run.put(torch.tensor([5, 5, 350, 691]))))

    def many_rows(run, rows, width, groups, spread):
        """Hubs that span many tiles, sorts of several blocks and passes, and keys of several words."""
        src = run.floats(torch.float32, rows, width)
        keys = run.put(torch.randint(-1, 6, (rows, 3)) * spread)
        for each in (ops.Groups(run.integers(0, groups, rows), groups), ops.Groups(keys)):
            run.both_ways(each.gather(each.reduce(src, "mean")), src)
            run.take(each.keys, each.counts, each.inverse)

    yield from (partial(reductions, dtype=dtype, width=width) for dtype in DTYPES for width in WIDTHS)
    yield integers
    yield partial(many_rows, rows=20_000, width=64, groups=3, spread=1)
    yield partial(many_rows, rows=9000, width=131, groups=4000, spread=2**40)


def graphconv_cases(ops):
    def sums(run, dtype, width, verts=300, hub=100):
        edges = torch.randint(verts, (900, 2))
        with_hub = torch.cat([edges, torch.stack([torch.full([hub], 3), torch.arange(hub)], 1)])
        for each, sort in ((edges, False), (edges, True), (with_hub, True)):
            input, weights = run.floats(dtype, verts, width), run.floats(dtype, len(each))
            graph = ops.Adjacency(run.put(each), verts, directed=width == 5) if sort else run.put(each)
            run.both_ways(ops.gather_scatter(input, graph), input)
            run.both_ways(ops.gather_scatter(input, graph, weights=weights, reduce="mean"), input, weights)

    def sorted_on_the_fly(run):
        with deterministic():
            input = run.floats(torch.float32, 300, 8)
            run.both_ways(ops.GraphConv(8, 8).to(run.device)(input, run.integers(0, 300, 900, 2)), input)

    yield from (partial(sums, dtype=dtype, width=width) for dtype in DTYPES for width in WIDTHS)
    yield partial(sums, dtype=torch.float32, width=4, verts=100_001, hub=9000)  # clustered
    yield sorted_on_the_fly


def correlation_cases(ops):
    def volume(run, dtype, allow_tf32, shape, **settings):
        first, second = run.floats(dtype, *shape), run.floats(dtype, *shape)
        with tf32(allow_tf32):
            run.both_ways(ops.spatial_correlation_sample(first, second, **settings), first, second)

    def layouts(run, dtype):
        first = run.put(torch.randn(1, 6, 19, 24).to(dtype)).permute(0, 3, 1, 2).requires_grad_()
        second = torch.randn(1, 24, 6, 38).to(dtype)
        second[0, 0, 2, 4] = torch.inf
        second = run.put(second)[..., ::2].requires_grad_()
        run.both_ways(ops.Correlation(max_displacement=2)(first, second), first, second)

    families = [
        {"shape": (1, 20, 5, 40), "patch_size": 9},
        {"shape": (1, 36, 5, 35), "patch_size": 11},
        {"shape": (2, 20, 5, 16), "patch_size": 5},
        {"shape": (1, 20, 5, 72), "patch_size": (1, 23)},
        {"shape": (1, 20, 5, 40), "patch_size": 3, "dilation_patch": 2},
        {"shape": (1, 20, 5, 37), "patch_size": 11, "dilation_patch": 2},
        {"shape": (1, 5, 6, 21), "patch_size": 3, "kernel_size": 3, "stride": 2, "padding": 1},
        {"shape": (1, 5, 9, 21), "patch_size": 3, "stride": 9},
    ]
    for dtype, allow_tf32 in [(torch.float32, True), *((dtype, False) for dtype in DTYPES)]:
        yield from (partial(volume, dtype=dtype, allow_tf32=allow_tf32, **family) for family in families)
    yield from (partial(layouts, dtype=dtype) for dtype in DTYPES)
    yield from importlib.import_module("kernel_paths_lookup").lookup_cases(ops, tf32, deterministic)


def engine_cases(ops):
    """The convolution engine is one source, which sparsetensor and spc both compile. It is run with spc."""
    names = "ops", "table", "table_ops"
    engine, tables, table_ops = (importlib.import_module(f"{ops.__name__}.engine.{name}") for name in names)

    def product(run, dtype, inputs, outputs, rows=300, taps=5, architecture=90, allow_tf32=False, planned=False):
        """With `rows=None` there are enough rows for the tallest tile, and only the forward pass is run."""
        tall = rows is None
        if tall:
            chips = (
                torch.cuda.get_device_properties(run.device).multi_processor_count if run.device.type == "cuda" else 1
            )
            rows = 128 * (4 * chips // -(-outputs // 128)) + 5 if outputs > 256 else 128 * 2 * chips + 5
        entries = torch.stack([torch.randperm(rows + 3)[:rows] for _ in range(taps)])
        entries[torch.rand(taps, rows) < 0.4] = -1
        order = run.put(torch.randperm(rows).int()) if inputs % 2 else None
        table = tables.table_of(run.put(entries.int()), rows + 3, order)
        shapes = (rows + 3, inputs), (taps, inputs, outputs), (outputs,)
        features, weight, bias = [run.floats(dtype, *shape) for shape in shapes]
        chip = setting(lambda: table_ops.architecture, partial(setattr, table_ops, "architecture"), architecture)
        with chip, tf32(allow_tf32), torch.set_grad_enabled(not tall):
            # The bias's gradient is torch's sum, whose scratch space initcheck takes for unwritten.
            result = ops.convolve(features, weight, table._prepared() if planned else table, bias.detach())
            run.take(ops.convolve(features.detach(), weight.detach(), table))
            if tall or inputs % 2:
                norm = [bias.detach().abs()] * 4
                operands = features.detach(), weight.detach(), None
                run.take(engine.convolve_normalize(*operands, *norm, 1.0, result.detach(), True, table, False, False))
            run.take(result) if tall else run.both_ways(result, features, weight)

    for dtype in DTYPES[1:3]:
        half = partial(product, dtype=dtype)
        yield from (partial(half, inputs=i, outputs=o) for i, o in ((3, 20), (16, 40), (32, 32), (64, 56), (120, 128)))
        yield partial(half, inputs=104, outputs=168)
        yield partial(half, inputs=32, outputs=32, taps=27, planned=True)
        yield partial(half, inputs=72, outputs=250, taps=35, rows=70)
        yield from (partial(half, inputs=40, outputs=200, taps=2, rows=rows) for rows in (2500, 8500))
        yield from (partial(half, inputs=40, outputs=o, taps=2, rows=None) for o in (40, 512, 288, 640))
        yield from (partial(half, inputs=i, outputs=o, architecture=80) for i, o in ((41, 56), (120, 128)))
        yield from (partial(half, inputs=i, outputs=120, taps=2, rows=None, architecture=80) for i in (40, 64))
        yield partial(half, inputs=120, outputs=128, architecture=89)
    single = partial(product, dtype=torch.float32)
    for (inputs, outputs), (architecture, allow_tf32) in itertools.product(
        ((3, 20), (64, 56), (96, 96), (120, 128)), ((80, True), (80, False), (89, False))
    ):
        yield partial(
            single, inputs=inputs, outputs=outputs, rows=530, architecture=architecture, allow_tf32=allow_tf32
        )
    for (inputs, outputs), allow_tf32 in itertools.product(
        ((41, 56), (120, 190), (120, 120), (120, 250)), (False, True)
    ):
        yield partial(single, inputs=inputs, outputs=outputs, rows=530, taps=2, allow_tf32=allow_tf32)
    yield from (partial(single, inputs=20, outputs=o, taps=2, rows=None) for o in (20, 40, 96, 120))
    yield from (partial(single, inputs=20, outputs=o, taps=2, rows=None, allow_tf32=True) for o in (40, 512, 288, 640))
    yield from (partial(single, inputs=20, outputs=o, taps=2, rows=17_000, allow_tf32=True) for o in (40, 120))
    yield partial(single, inputs=4, outputs=8, taps=17, rows=None)  # a plan that is tightened
    yield partial(single, inputs=20, outputs=8, taps=16, rows=100_003)  # two groups of taps
    yield partial(product, dtype=torch.float64, inputs=3, outputs=5)
    yield from (partial(product, dtype=dtype, inputs=0, outputs=5) for dtype in DTYPES[:2])


def sparsetensor_cases(ops):
    @cache
    def sites(run, rows, axes, side):
        cells = torch.cat([torch.randint(2, (rows, 1)), torch.randint(-side, side, (rows, axes))], 1).unique(dim=0)
        cells = cells[torch.randperm(len(cells))].int()
        return ops.SparseTensor(run.put(torch.ones(len(cells), 1)), run.put(cells))

    def tensor(run, dtype, width, rows=400, axes=3, side=4):
        x = sites(run, rows, axes, side)
        place = {"coordinate_map_key": x.coordinate_map_key, "coordinate_manager": x.coordinate_manager}
        return ops.SparseTensor(run.floats(dtype, len(x), width), **place)

    def through(run, x, layer):
        layer.to(run.device, x.dtype)
        run.both_ways(layer(x).F, x.F, *layer.parameters())

    def layers(run, dtype, width):
        x = tensor(run, dtype, width)
        for kind, kernel in itertools.product((ops.MinkowskiAvgPooling, ops.MinkowskiMaxPooling), (3, 2)):
            through(run, x, kind(kernel, 2, dimension=3))
        through(run, x, ops.MinkowskiChannelwiseConvolution(width, 3, dimension=3))
        through(run, x, ops.MinkowskiGlobalMaxPooling())
        queries = torch.cat([torch.zeros(90, 1), torch.randn(90, 3) * 3], 1)
        run.both_ways(x.features_at_coordinates(run.put(queries.to(dtype))), x.F)
        rows, columns, values = run.integers(0, 30, 500), run.integers(0, len(x), 500), run.floats(dtype, 500)
        run.both_ways(ops.spmm(rows, columns, values, (33, len(x)), x.F), values, x.F)

    def queries(run):
        for dtype, kind in itertools.product((torch.float32, torch.float64), DTYPES):
            run.take(tensor(run, dtype, 1).features_at_coordinates(run.put(torch.rand(9, 4).to(kind))))

    def norms(run, dtype, width):
        for each in (tensor(run, dtype, width), tensor(run, dtype, width, rows=8300, side=99)):
            through(run, each, ops.MinkowskiBatchNorm(width))

    def fused(run, dtype, width):
        x, block = tensor(run, dtype, width), ops.modules.resnet_block.BasicBlock(width, width, dimension=3)
        through(run, x, block)
        with torch.no_grad():
            run.take(block.eval()(x).F)

    def maps(run, axes, rows=400, side=4):
        x = tensor(run, torch.float32, 4, rows, axes, side)
        for layer in (
            ops.MinkowskiConvolution(4, 4, 3, dilation=2, dimension=axes),
            ops.MinkowskiConvolution(4, 4, 2, 2, expand_coordinates=True, dimension=axes),
            nn.Sequential(*(ops.MinkowskiSumPooling(2, 2, dimension=axes) for _ in range(2))),
            nn.Sequential(
                ops.MinkowskiSumPooling(3, 3, dimension=axes),
                ops.MinkowskiGenerativeConvolutionTranspose(4, 4, 2, 3, dimension=axes),
            ),
        ):
            through(run, x, layer)
        pruned = ops.MinkowskiPruning()(x, run.put(torch.rand(len(x)) < 0.5))
        run.both_ways(ops.MinkowskiUnion()(pruned, x).F, x.F)
        field = ops.TensorField(x.F, run.put(x.C.cpu() / 2))
        run.both_ways(field.sparse().slice(field).F, x.F)
        run.take(*ops.utils.sparse_quantize(x.C, quantization_size=2, return_index=True, device=run.device.type))

    yield from (partial(case, dtype=d, width=w) for case in (layers, norms) for d in DTYPES for w in WIDTHS)
    yield from (partial(maps, axes=axes) for axes in (1, 3, 5))
    yield partial(maps, axes=3, rows=2000, side=2**29)
    yield from (partial(fused, dtype=dtype, width=width) for dtype, width in zip(DTYPES[:2], WIDTHS[::-1], strict=True))
    yield queries
    yield from importlib.import_module("kernel_paths_spconv").spconv_cases()


def spc_cases(ops):
    def cloud(run, level, points=300, dtype=torch.float32):
        positions = run.put(torch.rand(points, 3, dtype=dtype) * 2 - 1)
        return ops.unbatched_pointcloud_to_spc(positions, level, run.floats(dtype, points, 3)), positions

    def structure(run, level, points):
        tree, positions = cloud(run, level, points)
        cells = ops.quantize_points(positions, level)
        run.take(tree.octrees, tree.exsum, tree.point_hierarchies, tree.features)
        run.take(ops.morton_to_points(ops.points_to_morton(cells)))
        leaves = ops.unbatched_get_level_points(tree.point_hierarchies, tree.pyramids[0], level)
        run.take(ops.unbatched_points_to_octree(leaves, level, sorted=True))
        if level < 15:
            dual = ops.unbatched_make_dual(tree.point_hierarchies, tree.pyramids[0])
            run.take(*dual, *ops.unbatched_make_trinkets(tree.point_hierarchies, tree.pyramids[0], *dual))
        for queries in (cells, positions, run.put(positions.cpu().double())):
            many = run.put(queries.cpu().repeat(2**15 // points + 1, 1))
            for each, with_parents in ((queries, False), (queries, True), (many, False)):
                run.take(ops.unbatched_query(tree.octrees, tree.exsum, each, level, with_parents))

    def batches(run, items):
        tree = ops.Spc(*ops.random_spc_octrees(items, 3)).to(run.device)
        input = run.floats(torch.float32, int(tree.pyramids[:, 0, 2].sum()), 4)
        run.both_ways(ops.to_dense(tree.point_hierarchies, tree.pyramids, input, 2), input)
        box = torch.cartesian_prod(*[torch.tensor([-1, 0, 1], dtype=torch.int16)] * 3)
        for kind, vectors, jump in ((ops.Conv3d, box, 0), (ops.Conv3d, box * 3, 1), (ops.ConvTranspose3d, box, 1)):
            layer = kind(4, 4, vectors, jump).to(run.device)
            run.both_ways(layer(**tree.to_dict(), level=2, input=input)[0], input, *layer.parameters())

    @cache
    def samples(run, dtype):
        tree, positions = cloud(run, 3, dtype=dtype)
        cells, pyramid = tree.point_hierarchies, tree.pyramids[0]
        dual = ops.unbatched_make_dual(cells, pyramid)
        trinkets, _ = ops.unbatched_make_trinkets(cells, pyramid, *dual)
        pidx = ops.unbatched_query(tree.octrees, tree.exsum, positions.flip(1), 3)
        return positions[:, None].requires_grad_(), pidx, cells, trinkets, int(dual[1][0, 3])

    def interpolation(run, dtype, width):
        coords, *where, corners = samples(run, torch.float64 if width == 5 else torch.float32)
        feats = run.floats(dtype, corners, width)
        run.both_ways(ops.unbatched_interpolate_trilinear(coords, *where, feats, 3), coords, feats)

    def rays(run, dtype):
        faces = run.put(torch.rand(20, 3, 3, dtype=dtype) * 2.2 - 1.1)
        octree, *rest = ops.unbatched_mesh_to_spc(faces, 5)
        tree = ops.Spc.from_list([octree])
        origin = torch.randn(300, 3, dtype=dtype)
        parts = octree, tree.point_hierarchies, tree.pyramids[0], tree.exsum
        run.take(*rest, *ops.unbatched_raytrace(*parts, run.put(origin), run.put(-origin), 5, with_exit=True))

    def packs(run, dtype, width, rows=700):
        """The last pack takes half of the rows, and so has several tiers of blocks."""
        starts = torch.rand(rows) < 0.1
        starts[0], starts[rows // 2 :] = True, False
        boundaries, feats = run.put(starts), run.floats(dtype, rows, width)
        for call in (ops.diff, ops.sum_reduce, ops.prod_reduce, ops.cumsum, partial(ops.cumprod, reverse=True)):
            run.both_ways(call(feats, boundaries), feats)
        tau = run.put(torch.rand(rows, 1).to(dtype)).requires_grad_()
        run.both_ways(ops.exponential_integration(feats, tau, boundaries)[0], feats, tau)

    yield from (partial(structure, level=level, points=n) for level, n in ((2, 30), (7, 8000), (14, 300), (15, 300)))
    yield from (partial(batches, items=items) for items in (2, 70))
    yield from (partial(case, dtype=d, width=w) for case in (interpolation, packs) for d in DTYPES for w in WIDTHS)
    yield from (partial(rays, dtype=dtype) for dtype in (torch.float32, torch.float64))
    yield from (partial(packs, dtype=dtype, width=1, rows=263_000) for dtype in (torch.float32, torch.float64))
    yield from engine_cases(ops)


CASES = {
    "correlation": correlation_cases,
    "graphconv": graphconv_cases,
    "scatter": scatter_cases,
    "sparsetensor": sparsetensor_cases,
    "spc": spc_cases,
}


def run_cases(package, device, part=1, parts=1):
    cases, run = list(CASES[package](importlib.import_module(f"geomops.{package}"))), Run(device)
    for number in range(part - 1, len(cases), parts):
        case = cases[number]
        print(
            f"{package} {number + 1}/{len(cases)}:", getattr(case, "func", case).__name__, getattr(case, "keywords", "")
        )
        sys.stdout.flush()
        torch.manual_seed(number)
        case(run)


def kernels_never_run(package):
    """The kernels in the package's binary that its cases do not launch. This needs cuobjdump on the PATH."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run_cases(package, "cuda")
    binary = importlib.import_module(f"geomops.{package}._native").__file__
    listing = subprocess.run(["cuobjdump", "-res-usage", binary], capture_output=True, text=True, check=True).stdout
    built = {torch._C._demangle(name) for name in re.findall(r"Function (\w+):", listing)}
    built = {name for name in built if "architecture_probe" not in name}  # only its attributes are read
    built = {name for name in built if package == "spc" or "geomops::conv::" not in name}
    return sorted(built - {event.key for event in profile.key_averages()}), len(built)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("package", choices=CASES)
    parser.add_argument("share", nargs="?", default="1/1", metavar="PART/PARTS", help="2/3 runs the second third")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--coverage", action="store_true", help="run all parts, and list the kernels that were missed")
    arguments = parser.parse_args()
    if arguments.coverage:
        missed, total = kernels_never_run(arguments.package)
        print(*(f"missed {name}\n" for name in missed), f"ran {total - len(missed)} of {total} kernels", sep="")
        sys.exit(bool(missed))
    run_cases(arguments.package, arguments.device, *map(int, arguments.share.split("/")))
    print("finished")


if __name__ == "__main__":
    main()
