"""Makes the files that `test_stored_files.py` opens: ``python write.py FOLDER``, under the release to be recorded.

A folder is written once and never again. Each file holds what a user would store, and what that gave when it was
stored. `USES` says how each is used, then and now.
"""

import importlib
import inspect
import itertools
import pickle
import sys
from pathlib import Path

import torch
from torch import nn

from geomops import correlation, graphconv, scatter, spc
from geomops import sparsetensor as ME
from geomops.sparsetensor.modules.resnet_block import BasicBlock, Bottleneck

PACKAGES = ["scatter", "graphconv", "correlation", "sparsetensor", "spc"]
BOUNDS = [-1, -1, -1, 1, 1, 1]
NEIGHBOURS = torch.tensor([[-1, 0, 1, 4], [0, 1, 2, 3], [1, 2, -1, -1]])
EDGES = torch.tensor([[0, 1], [1, 2], [4, 1], [3, 0]])


def wave(*shape):
    return torch.arange(torch.Size(shape).numel()).square().remainder(17).sub(8).div(8).view(shape)


def cells():
    return (wave(2, 5, 5) > -0.5).nonzero().int()


def tensor():
    return ME.SparseTensor(wave(len(cells()), 4), cells())


def octree():
    return spc.unbatched_pointcloud_to_spc(wave(9, 3), 2, wave(9, 2))


def whole_model():
    """Every kind of sparse layer that has state of its own, and functions kept as attributes."""
    cross = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=2)
    model = nn.Sequential(
        ME.MinkowskiConvolution(4, 4, kernel_generator=cross, bias=True),
        ME.MinkowskiSyncBatchNorm(4),
        ME.MinkowskiReLU(),
        BasicBlock(4, 4, dimension=2),
        ME.MinkowskiConvolution(4, 4, 2, 2, dimension=2),
        Bottleneck(4, 1, dimension=2),
        ME.MinkowskiChannelwiseConvolution(4, 3, dimension=2),
        ME.MinkowskiMaxPooling(3, dimension=2),
        ME.MinkowskiConvolutionTranspose(4, 4, 2, 2, dimension=2),
        ME.MinkowskiInstanceNorm(4),
        ME.MinkowskiAvgPooling(2, 2, dimension=2),
        ME.MinkowskiPoolingTranspose(2, 2, dimension=2),
        ME.MinkowskiGenerativeConvolutionTranspose(4, 4, 2, dimension=2),
        ME.MinkowskiStackSum(ME.MinkowskiLinear(4, 2), ME.MinkowskiSinusoidal(4, 2)),
        ME.MinkowskiConvolution(2, 2, 1, dimension=2),
        ME.MinkowskiGlobalMaxPooling(),
    )
    model.join, model.activation = ME.cat, ME.MinkowskiFunctional.tanh
    return model.eval()


def use_model(model):
    out = model(tensor())
    return model.activation(model.join(out, out)).F


def use_manager(manager):
    fine, coarse = ME.CoordinateMapKey([1, 1]), ME.CoordinateMapKey([2, 2])
    return manager.get_coordinates(coarse), manager.stride_map(fine, coarse), manager.origin_map(coarse)


def pooled():
    return ME.MinkowskiSumPooling(2, 2, dimension=2)(tensor())


def convolve_octree(layer):
    tree = octree()
    return layer(**tree.to_dict(), level=1, input=wave(int(tree.num_points(1)), 2))[0]


def vectors():
    return torch.tensor(list(itertools.product((0, 1), repeat=3)), dtype=torch.int16)


def table_of(package):
    return (
        lambda: package.NeighbourTable(NEIGHBOURS, 5),
        lambda table: package.convolve(wave(5, 2), wave(3, 2, 2), table),
    )


# For each object: how to make it, and how to use it.
USES = {
    "whole model": (whole_model, use_model),
    "SparseTensor": (
        lambda: ME.SparseTensor(wave(len(cells()), 2), cells() // 2),
        lambda x: (x.F, x.C, x.inverse_mapping, x.slice(x).F),
    ),
    "TensorField": (lambda: ME.TensorField(wave(len(cells()), 2), cells() * 0.75), lambda x: (x.C, x.sparse().F)),
    "CoordinateManager": (lambda: pooled().coordinate_manager, use_manager),
    "CoordinateMapKey": (lambda: ME.CoordinateMapKey([2, 4], "a"), lambda key: key.get_tensor_stride()),
    "KernelGenerator": (
        lambda: ME.KernelGenerator(region_type=2, region_offsets=torch.tensor([[0, 1], [2, 0]]), dimension=2),
        lambda generator: ME.MinkowskiSumPooling(kernel_generator=generator)(tensor()).F,
    ),
    "SparseCollation": (lambda: ME.utils.SparseCollation(5), lambda collate: collate([(cells()[:3], wave(3, 1))] * 2)),
    "sparsetensor.NeighbourTable": table_of(ME),
    "spc.NeighbourTable": table_of(spc),
    "Groups of an index": (lambda: scatter.Groups(EDGES[:, 1], 4), lambda groups: groups.reduce(wave(4, 2))),
    "Groups of rows": (lambda: scatter.Groups(EDGES // 2), lambda groups: (groups.keys, groups.reduce(wave(4, 2)))),
    "DynamicScatter": (
        lambda: scatter.DynamicScatter([1] * 3, BOUNDS, True),
        lambda pool: pool(wave(4, 2), EDGES // 2),
    ),
    "Voxelization": (lambda: scatter.Voxelization([1] * 3, BOUNDS, 2), lambda layer: layer(wave(9, 3))),
    "VoxelizationByGridShape": (
        lambda: scatter.VoxelizationByGridShape(BOUNDS, 2, grid_shape=[3, 3, 3]),
        lambda layer: layer(wave(9, 3)),
    ),
    "Adjacency": (
        lambda: graphconv.Adjacency(EDGES, 5, True),
        lambda graph: graphconv.gather_scatter(wave(5, 2), graph),
    ),
    "GraphConv": (lambda: graphconv.GraphConv(2, 3), lambda layer: layer(wave(5, 2), EDGES)),
    "Correlation": (lambda: correlation.Correlation(max_displacement=1), lambda layer: layer(*wave(2, 1, 2, 3, 3))),
    "SpatialCorrelationSampler": (
        lambda: correlation.SpatialCorrelationSampler(patch_size=2),
        lambda layer: layer(*wave(2, 1, 2, 3, 3)),
    ),
    "Spc": (octree, lambda tree: (tree.octrees, tree.point_hierarchies, tree.features)),
    "Conv3d": (lambda: spc.Conv3d(2, 2, vectors(), 1), convolve_octree),
    "ConvTranspose3d": (lambda: spc.ConvTranspose3d(2, 2, vectors(), 1), convolve_octree),
}
# These hold only tensors and plain values, so they load with weights_only=True once their class is allowed.
PLAIN = [
    *("SparseTensor", "TensorField", "CoordinateManager", "CoordinateMapKey", "Spc"),
    *("Groups of an index", "Groups of rows", "Adjacency", "sparsetensor.NeighbourTable", "spc.NeighbourTable"),
]


class Program(nn.Module):
    """An op of each package, for `torch.export`."""

    def __init__(self):
        super().__init__()
        self.layer, self.weight = graphconv.GraphConv(4, 4), nn.Parameter(wave(3, 4, 4))
        self.tables = ME.NeighbourTable(NEIGHBOURS, 5), spc.NeighbourTable(NEIGHBOURS, 5)

    def forward(self, x, edges):
        x = self.layer(x, edges)
        rows = ME.convolve(x, self.weight, self.tables[0]) + spc.convolve(x, self.weight, self.tables[1], x[0])
        rows = scatter.scatter_softmax(rows, edges[:, 1], 0, 3) + spc.cumsum(rows, edges[:, 0] != 1)
        image = scatter.scatter_max(rows, edges[:, 1], 0, dim_size=3)[0].view(1, 1, 3, 4)
        return correlation.spatial_correlation_sample(image, image, patch_size=3)


def use_program(program):
    x = wave(5, 4).requires_grad_()
    out = program(x, EDGES)
    return out.detach(), torch.autograd.grad(out.square().sum(), x)[0]


def public_names(module, prefix):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_names(value, f"{prefix}.{name}")
        elif callable(value):
            yield f"{prefix}.{name}", value


def main(folder):
    torch.manual_seed(0)
    folder.mkdir()
    stored = {name: make() for name, (make, _) in USES.items()}
    with torch.no_grad():
        results = {name: USES[name][1](value) for name, value in stored.items()}
    torch.save({name: stored.pop(name) for name in PLAIN}, folder / "plain.pt")
    torch.save(stored.pop("whole model"), folder / "model.pt")
    torch.save(stored, folder / "objects.pt")

    program = Program()
    results["program"] = use_program(program)
    exported = torch.export.export(program, (wave(5, 4), EDGES))
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the folders of whoever runs this
    torch.export.save(exported, folder / "program.pt2")
    torch.save(results, folder / "results.pt")

    modules = {name: importlib.import_module(f"geomops.{name}") for name in PACKAGES}
    names = {name: value for package, module in modules.items() for name, value in public_names(module, package)}
    (folder / "names.pickle").write_bytes(pickle.dumps(names, protocol=2))
    schemas = [str(each) for each in torch._C._jit_get_all_schemas() if each.name.startswith("geomops_")]
    (folder / "schemas.txt").write_text("".join(f"{each}\n" for each in sorted(schemas)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
