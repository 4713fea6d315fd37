"""One valid call of every public function and layer, for tests to repeat or to spoil. `conftest.py` hands them out.

Floats are multiples of 1/8, which every floating type holds exactly.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch

from geomops import correlation, graphconv, scatter, spc
from geomops import sparsetensor as ME
from geomops.correlation import reference as correlation_reference
from geomops.graphconv import reference as graphconv_reference
from geomops.scatter import reference as scatter_reference
from geomops.sparsetensor import reference as sparse_reference
from geomops.sparsetensor._runtime.watchers import outside_tools
from geomops.spc import reference as spc_reference

GENERATOR = torch.Generator().manual_seed(0)
ON_THE_HOST = {"lengths", "pyramid", "pyramids", "pyramid_dual"}
CALLS = {}


@dataclasses.dataclass
class Call:
    name: str
    function: Callable
    arguments: dict
    reference: Callable | None
    is_torchs: bool  # whether torch does the arithmetic, and so words the errors

    @property
    def takes_tensors(self):
        return any(map(torch.is_tensor, self.arguments.values()))

    @property
    def updates_buffers(self):
        return self.name.endswith("BatchNorm")

    def on(self, device, arguments=None):
        """The arguments, copied to where the function wants them."""
        return {
            name: value.to("cpu" if name in ON_THE_HOST else device, copy=True) if torch.is_tensor(value) else value
            for name, value in (arguments or self.arguments).items()
        }


def add(name, function=None, reference=None, is_torchs=False, /, **arguments):
    package, *path = name.split(".")
    if function is None:
        function = globals()["ME" if package == "sparsetensor" else package]
        for part in path:
            function = getattr(function, part)
    CALLS[name] = Call(name, function, arguments, reference, is_torchs)


def integers(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, dtype=dtype, generator=GENERATOR)


def floats(*shape):
    return integers(-7, 8, *shape) / 8


def settled(make, like):
    """A layer with the same parameters in every call and every thread, where `like` is. As in a real program, none of
    torch's tools sees it being made. A traced function can hold only parameters that need no gradient."""
    return outside_tools(_settle)(make, like, not torch.jit.is_tracing())


def _settle(make, like, trains):
    layer = make().requires_grad_(trains)
    with torch.no_grad():
        for each in layer.parameters():
            each.copy_((torch.arange(each.numel()) * 5 % 7 - 2).view_as(each) / 8)
    device = getattr(like, "device", None)
    return layer.to(device) if isinstance(device, torch.device) and device.type != "cpu" else layer


def layer_call(kind, *inputs):
    """A function whose arguments named `inputs` go to the layer's forward, and whose others go to its constructor."""

    def call(**arguments):
        given = [arguments.pop(name) for name in inputs]
        return settled(partial(kind, **arguments), given[0])(*given)

    return call


def along_the_index(function, src, index, dim_size):
    return function(src, index, index.dim() - 1, dim_size=dim_size)


def add_scatter():
    by_index = {"src": floats(12, 4), "index": integers(0, 5, 12), "dim": 0, "dim_size": 6}
    by_range = {"src": floats(12, 4), "indptr": torch.tensor([1, 4, 4, 11])}
    for how in ("sum", "add", "mean", "mul"):
        add(f"scatter.scatter_{how}", None, partial(scatter_reference.scatter, reduce=how), **by_index)
    for how in ("sum", "add", "mean"):
        add(f"scatter.segment_{how}_csr", None, partial(scatter_reference.segment_csr, reduce=how), **by_range)
    for name in ("scatter_min", "scatter_max", "scatter_softmax", "segment_min_csr", "segment_max_csr"):
        add(f"scatter.{name}", None, getattr(scatter_reference, name), **(by_range if "csr" in name else by_index))
    by_row = {"src": floats(12, 4), "index": integers(0, 5, 12).sort().values, "dim_size": 6}
    for how in ("sum", "add", "mean"):
        add(f"scatter.segment_{how}_coo", None, partial(scatter_reference.segment_coo, reduce=how), **by_row)
    for how in ("min", "max"):
        extreme = getattr(scatter_reference, f"scatter_{how}")
        add(f"scatter.segment_{how}_coo", None, partial(along_the_index, extreme), **by_row)
    add("scatter.segment_coo", None, scatter_reference.segment_coo, **by_row, reduce="max")
    for name in ("scatter_std", "scatter_logsumexp", "scatter_log_softmax"):
        add(f"scatter.{name}", None, getattr(scatter_reference, name), **by_index)
    add("scatter.gather_coo", None, scatter_reference.gather_coo, src=floats(5, 4), index=by_row["index"])
    spread = {"src": floats(3, 4), "indptr": by_range["indptr"], "out": floats(12, 4)}
    add("scatter.gather_csr", None, scatter_reference.gather_csr, **spread)
    add("scatter.broadcast", src=floats(12), other=integers(0, 5, 12, 4), dim=0)
    into = {"src": floats(3, 9), "index": integers(0, 5, 3, 9), "out": floats(3, 5), "reduce": "mean"}
    add("scatter.scatter", None, scatter_reference.scatter, **into)
    add("scatter.segment_csr", None, scatter_reference.segment_csr, **by_range, out=floats(3, 4), reduce="max")

    feats, coors, grid = floats(12, 4), integers(-1, 3, 12, 3), {"voxel_size": [0.5] * 3}
    bounds = [-1, -1, -1, 1, 1, 1]
    for name, how in (("dynamic_scatter", "max"), ("dynamic_scatter_3d", "mean")):
        add(f"scatter.{name}", None, scatter_reference.dynamic_scatter, feats=feats, coors=coors, reduce_type=how)
    for name in ("DynamicScatter", "DynamicScatter3D"):
        call = layer_call(partial(getattr(scatter, name), [1] * 3, bounds, True), "points", "coors")
        add(f"scatter.{name}", call, points=feats, coors=integers(0, 2, 12, 4))
    limits = {"max_points": 2, "max_voxels": 9}
    add(
        "scatter.voxelization", None, scatter_reference.voxelization, points=feats, **grid, coors_range=bounds, **limits
    )
    for name, most in (("Voxelization", -1), ("VoxelizationByGridShape", 3)):
        call = layer_call(getattr(scatter, name), "input")
        add(f"scatter.{name}", call, input=feats, **grid, point_cloud_range=bounds, max_num_points=most)

    def pool(keys, feats, how):
        groups = scatter.Groups(keys)
        return groups.gather(groups.reduce(feats, how)), groups.keys, groups.counts, groups.inverse

    add("scatter.Groups", pool, keys=coors, feats=feats, how="min")


def add_graphconv():
    graph = {"input": floats(7, 4), "edges": integers(0, 7, 11, 2)}
    plain = graphconv_reference.gather_scatter
    add("graphconv.gather_scatter", None, plain, **graph, directed=True, reduce="mean", weights=floats(11))
    add("graphconv.gather_scatter_python", None, plain, True, **graph, directed=False)
    add("graphconv._C.gather_scatter", **graph, directed=True, backward=True)
    add(
        "graphconv.GraphConv",
        layer_call(graphconv.GraphConv, "input", "edges"),
        None,
        True,
        **graph,
        input_dim=4,
        output_dim=3,
    )

    def over_faces(input, faces, num_verts):
        return graphconv.gather_scatter(input, graphconv.Adjacency.from_faces(faces, num_verts))

    add("graphconv.Adjacency", over_faces, input=floats(7, 4), faces=integers(0, 7, 5, 3), num_verts=7)


def add_correlation():
    pair = {"input1": floats(2, 3, 5, 8), "input2": floats(2, 3, 5, 8)}
    window = {"kernel_size": 2, "patch_size": 3, "stride": 2, "padding": 1, "dilation": 1, "dilation_patch": 2}
    plain = correlation_reference.spatial_correlation_sample
    add("correlation.spatial_correlation_sample", None, plain, **pair, **window)
    sampler = layer_call(correlation.SpatialCorrelationSampler, *pair)
    add("correlation.SpatialCorrelationSampler", sampler, plain, **pair, patch_size=4)
    add("correlation.Correlation", layer_call(correlation.Correlation, *pair), **pair, max_displacement=2)

    def block_call(kind):
        return lambda fmap1, fmap2, coords, num_levels, radius: kind(fmap1, fmap2, num_levels, radius)(coords)

    def one_level(function):
        return lambda fmap1, level, coords, radius, scale: function(fmap1, [level], coords, radius, scale)

    fmap1, fmap2, coords = *pair.values(), floats(*pair["input1"][:, :2].shape) + 1
    for name in ("CorrBlock", "CorrBlock1D"):
        call = block_call(getattr(correlation, name))
        add(f"correlation.{name}", call, fmap1=fmap1, fmap2=fmap2, coords=coords, num_levels=2, radius=1)
    both = map(one_level, (correlation.correlation_lookup, correlation_reference.correlation_lookup))
    add("correlation.correlation_lookup", *both, fmap1=fmap1, level=fmap2, coords=coords, radius=1, scale=0.5)


def add_engine(package, module):
    neighbours = torch.tensor([[-1, 0, 1, 4], [0, 1, 2, 3], [1, 2, -1, -1]])

    def product(features, weight, neighbours, bias):
        return module.convolve(features, weight, module.NeighbourTable(neighbours, 5), bias)

    def both_ways(neighbours, num_inputs):
        table = module.NeighbourTable(neighbours, num_inputs)
        return table.neighbours, table.reversed().neighbours

    tensors = {"features": floats(5, 4), "weight": floats(3, 4, 2), "neighbours": neighbours, "bias": floats(2)}
    add(f"{package}.convolve", product, **tensors)
    add(f"{package}.NeighbourTable", both_ways, neighbours=neighbours, num_inputs=5)


def add_spc():
    positions, level = floats(14, 3), 3
    cells, tree = spc.quantize_points(positions, level), spc.unbatched_pointcloud_to_spc(positions, level)
    octree, hierarchy, pyramid, exsum = tree.octrees, tree.point_hierarchies, tree.pyramids[0], tree.exsum
    one = {"point_hierarchy": hierarchy, "pyramid": pyramid}
    batch = {"octrees": octree, "point_hierarchies": hierarchy, "pyramids": tree.pyramids, "exsum": exsum}
    add("spc.quantize_points", x=positions, level=level)
    add("spc.points_to_morton", points=cells)
    add("spc.points_to_corners", points=cells)
    add("spc.morton_to_points", morton=integers(0, 100, 9))
    add("spc.uint8_to_bits", uint8_t=octree)
    add("spc.uint8_bits_sum", uint8_t=octree)
    add("spc.bits_to_uint8", bool_t=floats(4, 8) > 0)
    add("spc.create_dense_spc", partial(spc.create_dense_spc, device="cpu"), level=2)
    add(
        "spc.random_spc_octrees",
        lambda max_level: spc.scan_octrees(*spc.random_spc_octrees(2, max_level))[0],
        max_level=2,
    )
    add("spc.unbatched_points_to_octree", points=cells, level=level)
    add("spc.unbatched_pointcloud_to_spc", pointcloud=positions, level=level, features=floats(14, 2))
    add("spc.unbatched_mesh_to_spc", face_vertices=floats(3, 3, 3), level=level)
    add("spc.scan_octrees", octrees=octree, lengths=tree.lengths)
    add("spc.Spc", **batch, lengths=tree.lengths)
    add("spc.generate_points", octrees=octree, pyramids=tree.pyramids, exsum=exsum)
    add("spc.unbatched_get_level_points", **one, level=2)
    add("spc.unbatched_query", octree=octree, exsum=exsum, query_coords=positions, level=level, with_parents=True)
    add("spc.feature_grids_to_spc", feature_grids=floats(2, 2, 3, 4, 3), masks=floats(2, 3, 4, 3) > 0)
    rays = {"origin": -2 * positions, "direction": positions}
    add("spc.unbatched_raytrace", octree=octree, **one, exsum=exsum, **rays, level=level, with_exit=True)

    dual, dual_pyramid = spc.unbatched_make_dual(**one)
    duals = {"point_hierarchy_dual": dual, "pyramid_dual": dual_pyramid}
    add("spc.unbatched_make_dual", **one)
    add("spc.unbatched_make_trinkets", **one, **duals)
    for name in ("coords_to_trilinear", "coords_to_trilinear_coeffs"):
        add(f"spc.{name}", coords=positions, points=cells, level=level)
    samples = {"coords": positions[:, None], "pidx": spc.unbatched_query(octree, exsum, cells, level)}
    corners = {"trinkets": spc.unbatched_make_trinkets(**one, **duals)[0], "feats": floats(dual_pyramid[0, level], 4)}
    plain = spc_reference.interpolate_trilinear
    add(
        "spc.unbatched_interpolate_trilinear", None, plain, **samples, point_hierarchy=hierarchy, **corners, level=level
    )

    input, vectors = floats(pyramid[0, 2], 4), integers(-1, 2, 5, 3, dtype=torch.int16)
    kernel = {"level": 2, "kernel_vectors": vectors, "jump": 1}
    add("spc.to_dense", point_hierarchies=hierarchy, pyramids=tree.pyramids, input=input, level=2)
    add("spc.neighbour_table", lambda **arguments: spc.neighbour_table(**arguments).neighbours, **batch, **kernel)
    for name in ("conv3d", "conv_transpose3d"):
        add(f"spc.{name}", **batch, **kernel, input=input, weight=floats(5, 4, 2), bias=floats(2))
    for name in ("Conv3d", "ConvTranspose3d"):
        call = layer_call(getattr(spc, name), "octrees", "point_hierarchies", "level", "pyramids", "exsum", "input")
        add(f"spc.{name}", call, **batch, **kernel, input=input, in_channels=4, out_channels=2)

    ids = integers(0, 4, 20).sort().values
    packs = {"feats": floats(20, 3), "boundaries": spc.mark_pack_boundaries(ids)}
    add("spc.mark_pack_boundaries", pack_ids=ids)
    add("spc.mark_first_hit", ridx=ids)
    for name in ("diff", "sum_reduce", "prod_reduce", "cumsum", "cumprod"):
        add(f"spc.{name}", None, getattr(spc_reference, name), **packs)
    add("spc.exponential_integration", None, spc_reference.exponential_integration, **packs, tau=floats(20, 1).abs())


def add_sparsetensor():
    coordinates = torch.cat([integers(0, 2, 20, 1), integers(0, 5, 20, 2)], 1).unique(dim=0).flip(0).int()
    tensor = {"features": floats(len(coordinates), 4), "coordinates": coordinates}
    repeated = {"features": floats(20, 4), "coordinates": integers(0, 3, 20, 3, dtype=torch.int32)}
    points = torch.cat([integers(0, 2, 20, 1), 2 * floats(20, 2) + 2], 1)

    def on_a_tensor(name, use, reference=None, is_torchs=False, /, **others):
        def call(features, coordinates, **arguments):
            return use(ME.SparseTensor(features, coordinates), **arguments)

        add(f"sparsetensor.{name}", call, reference, is_torchs, **tensor, **others)

    def layer(name, inputs=lambda x: [x], is_torchs=False, /, **settings):
        def use(x, **arguments):
            return settled(partial(getattr(ME, f"Minkowski{name}"), **arguments), x)(*inputs(x))

        on_a_tensor(f"Minkowski{name}", use, None, is_torchs, **settings)

    def merged(features, coordinates, tensor_stride):
        mode = ME.SparseTensorQuantizationMode.UNWEIGHTED_AVERAGE
        x = ME.SparseTensor(features, coordinates, tensor_stride, quantization_mode=mode)
        return x, x.slice(x), x + ME.MinkowskiSumPooling(2, 2, dimension=x.D)(x)

    def field(features, coordinates, tensor_stride):
        points = ME.TensorField(features, coordinates)
        return points.sparse(tensor_stride).cat_slice(points), points.splat().interpolate(points)

    def maps(coordinates, stride, kernel_size):
        manager = ME.CoordinateManager(2)
        key, rows = manager.insert_and_map(coordinates)
        coarse = manager.stride(key, stride)
        return (
            rows,
            manager.stride_map(key, coarse),
            list(manager.kernel_map(key, coarse, stride, kernel_size).values()),
        )

    add("sparsetensor.SparseTensor", merged, **repeated, tensor_stride=1)
    add("sparsetensor.TensorField", field, features=floats(20, 4), coordinates=points, tensor_stride=2)
    add("sparsetensor.CoordinateManager", maps, coordinates=repeated["coordinates"], stride=2, kernel_size=3)

    window, channels = {"kernel_size": 3, "stride": 2, "dilation": 1, "dimension": 2}, {"in_channels": 4}
    layer("Convolution", **channels, out_channels=3, **window, bias=True)
    layer("ChannelwiseConvolution", **channels, **window)
    layer("DepthwiseConvolution", **channels, **window)
    on_a_tensor("MinkowskiPooling.MinkowskiPoolingBase", pooled_by_the_base, **window)
    layer("PoolingTranspose", coarser, **window)
    for name in ("ConvolutionTranspose", "GenerativeConvolutionTranspose"):
        layer(name, coarser, **channels, out_channels=3, **window)
    for how, name in (("sum", "Sum"), ("mean", "Avg"), ("max", "Max")):
        layer(f"{name}Pooling", **window)
        pool = getattr(ME, f"MinkowskiGlobal{name}Pooling")()
        plain = partial(global_pool, how=how)
        on_a_tensor(f"MinkowskiGlobal{name}Pooling", lambda x, pool=pool: pool(x).F, plain)
    for name in ("", "Addition", "Multiplication", "Concatenation"):
        layer(f"Broadcast{name}", lambda x: [x, ME.MinkowskiGlobalMaxPooling()(x)])
    for name in ("GlobalPooling", "ToFeature", "ToDenseTensor"):
        layer(name)
    layer("Union", lambda x: [x, *coarser(x)])
    layer("InstanceNorm", num_features=4)
    layer("BatchNorm", lambda x: [x], True, num_features=4)
    layer("SyncBatchNorm", lambda x: [x], True, num_features=4)
    layer("Linear", lambda x: [x], True, in_features=4, out_features=3)
    layer("Sinusoidal", lambda x: [x], True, in_channel=4, out_channel=3)
    for name in ("cat", "sum", "mean", "var"):
        stack = getattr(ME, f"MinkowskiStack{name.title()}")(torch.nn.Identity(), torch.nn.Identity())
        on_a_tensor(f"MinkowskiStack{name.title()}", stack)
        on_a_tensor(name, partial(beside, getattr(ME, name)), other=floats(len(coordinates), 4))
    on_a_tensor("MinkowskiPruning", ME.MinkowskiPruning(), mask=floats(len(coordinates)) > 0)
    on_a_tensor("MinkowskiInterpolation", ME.MinkowskiInterpolation(True, True), tfield=points)
    on_a_tensor("MinkowskiInterpolationFunction", interpolated, tfield=points)
    for name, planes in (("BasicBlock", 4), ("Bottleneck", 1)):
        block = partial(getattr(ME.modules.resnet_block, name), 4, planes, dimension=2)
        on_a_tensor(f"modules.resnet_block.{name}", lambda x, block=block: settled(block, x).eval()(x), None, True)

    def folded(x):
        def make():
            return torch.nn.Sequential(ME.MinkowskiConvolution(4, 3, 3, dimension=2), ME.MinkowskiBatchNorm(3)).eval()

        return outside_tools(ME.fold_batch_norm)(settled(make, x))(x)

    def generated(x, **settings):
        return ME.MinkowskiSumPooling(kernel_generator=ME.KernelGenerator(**settings))(x)

    on_a_tensor("fold_batch_norm", folded)
    custom = {"region_type": ME.RegionType.CUSTOM, "region_offsets": integers(-2, 3, 4, 2)}
    on_a_tensor("KernelGenerator", generated, **custom, dimension=2)

    dense, sites = floats(2, 2, 3, 3), ME.dense_coordinates([2, 2, 3, 3])
    add("sparsetensor.dense_coordinates", shape=[2, 2, 3, 3])
    add("sparsetensor.to_sparse", x=dense, format="BXXC")
    add("sparsetensor.to_sparse_all", dense_tensor=dense, coordinates=sites)
    add("sparsetensor.MinkowskiToSparseTensor", ME.MinkowskiToSparseTensor(), input=dense)
    entries = {"rows": integers(0, 5, 12), "cols": integers(0, 6, 12), "vals": floats(12)}
    add("sparsetensor.spmm", **entries, size=[5, 6], mat=floats(6, 4))
    pairs, mat = {"rows": entries["rows"], "cols": entries["cols"]}, tensor["features"][:6]
    add("sparsetensor.MinkowskiSPMMFunction", ME.MinkowskiSPMMFunction.apply, **entries, size=[5, 6], mat=mat)
    add(
        "sparsetensor.MinkowskiSPMMAverageFunction",
        ME.MinkowskiSPMMAverageFunction.apply,
        **pairs,
        size=[5, 6],
        mat=mat,
    )
    pool, listed = ME.MinkowskiDirectMaxPoolingFunction.apply, {"in_map": pairs["cols"], "out_map": pairs["rows"]}
    add("sparsetensor.MinkowskiDirectMaxPoolingFunction", pool, **listed, in_feat=mat, out_nrows=5)

    sample = {"coords": points, "feats": floats(20, 2), "labels": integers(0, 3, 20)}
    cloud = dict(zip(("coordinates", "features", "labels"), sample.values(), strict=True))
    add("sparsetensor.utils.sparse_quantize", **cloud, quantization_size=2, return_index=True, return_inverse=True)
    add("sparsetensor.utils.unique_coordinate_map", coordinates=repeated["coordinates"])
    add(
        "sparsetensor.utils.batched_coordinates",
        lambda coords: ME.utils.batched_coordinates([coords] * 2),
        coords=points,
    )
    add(
        "sparsetensor.utils.sparse_collate",
        lambda **each: ME.utils.sparse_collate(*([one] for one in each.values())),
        **sample,
    )
    for name, collate in (
        ("batch_sparse_collate", ME.utils.batch_sparse_collate),
        ("SparseCollation", ME.utils.SparseCollation(30)),
    ):
        add(f"sparsetensor.utils.{name}", lambda collate=collate, **each: collate([tuple(each.values())] * 2), **sample)
    for name in ("fnv_hash_vec", "ravel_hash_vec"):
        add(f"sparsetensor.utils.{name}", arr=coordinates.numpy())


def coarser(x):
    return [ME.MinkowskiSumPooling(2, 2, dimension=x.D)(x)]


def pooled_by_the_base(x, **settings):
    return ME.MinkowskiPooling.MinkowskiPoolingBase(**settings)(x)


def interpolated(x, tfield):
    return ME.MinkowskiInterpolationFunction.apply(x.F, tfield, x.coordinate_map_key, x.coordinate_manager)


def global_pool(features, coordinates, how):
    return sparse_reference.global_pool(*sparse_reference.quantize(coordinates.int(), features.double(), "first"), how)


def beside(join, x, other):
    return join(
        x, ME.SparseTensor(other, coordinate_map_key=x.coordinate_map_key, coordinate_manager=x.coordinate_manager)
    )


add_scatter()
add_graphconv()
add_correlation()
add_engine("sparsetensor", ME)
add_engine("spc", spc)
add_spc()
add_sparsetensor()
