"""The cases of kernel_paths.py for the kernels that only spconv's API reaches. Each takes a `Run`."""

from functools import partial

import torch

import geomops.sparsetensor.spconv as sp

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def tensor(run, shape, width, dtype=torch.float32, margin=0):
    """Some of its rows repeat and, with a margin, some lie outside the grid."""
    indices = torch.stack([torch.randint(-margin, size + margin, [300]) for size in (2, *shape)], 1)
    return sp.SparseConvTensor(run.floats(dtype, 300, width), run.put(indices.int()), shape, 2)


def grids(run, shape):
    x, suffix = tensor(run, shape, 4, margin=1), f"{len(shape)}d"
    x.spatial_shape = [size * 2**20 if len(shape) == 2 else size for size in shape]  # keys of two words
    model = sp.SparseSequential(
        getattr(sp, f"SubMConv{suffix}")(4, 4, 3),
        getattr(sp, f"SparseConv{suffix}")(4, 4, 3, 2, 1, indice_key="down"),
        getattr(sp, f"SubMConv{suffix}")(4, 4, 3, dilation=2),
        getattr(sp, f"SparseInverseConv{suffix}")(4, 4, 3, "down"),
        getattr(sp, f"SparseConvTranspose{suffix}")(4, 4, 2, 2),
    )
    y = model.to(run.device)(x)
    run.take(y.indices, y.indice_dict["down"].out_indices)
    run.both_ways(y.features, x.features, *model.parameters())


def pools_and_planes(run, dtype):
    for width, shape in ((8, (10, 12)), (5, (9, 11))):  # with and without 16-byte accesses
        x = tensor(run, shape, width, dtype)
        for layer in (sp.SparseMaxPool2d(3, 2, 1), sp.SparseAvgPool2d(2)):
            run.both_ways(layer(x).features, x.features)
        for result in (x.dense(), x.dense(False), sp.SparseGlobalMaxPool()(x)):
            run.both_ways(result, x.features)


def voxels(run):
    for axes, width in ((2, 4), (3, 5)):
        voxelizer = sp.utils.PointToVoxel([0.5] * axes, [-2] * axes + [2] * axes, width, 50, 3, run.device)
        run.take(*voxelizer.generate_voxel_with_id(run.floats(torch.float32, 700, width), empty_mean=True))


def spconv_cases():
    for shape in ((400,), (21, 23), (7, 8, 9), (4, 5, 4, 5)):
        yield partial(grids, shape=shape)
    for dtype in DTYPES:
        yield partial(pools_and_planes, dtype=dtype)
    yield voxels
