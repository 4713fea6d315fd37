"""An input past a limit, or a result too big for memory, is refused, and the process works on.

Large inputs are broadcast views, so a call that copied or read one before refusing it would exhaust the memory.
"""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from geomops import correlation, graphconv, scatter, spc
from geomops import sparsetensor as ME

MOST = 2**31 - 2**24
MANY = 2**40


def ones(*shape):
    return torch.ones(()).expand(shape)


def zeros(*shape, dtype=torch.int64):
    return torch.zeros((), dtype=dtype).expand(shape)


def lone_voxel(axes=3, at=0):
    return ME.SparseTensor(ones(1, 1), torch.tensor([[0, *[at] * axes]], dtype=torch.int32))


def deepest():
    tree = spc.unbatched_pointcloud_to_spc(ones(1, 3), 15)
    return tree.point_hierarchies, tree.pyramids[0]


def trace(rays):
    tree = spc.unbatched_pointcloud_to_spc(ones(1, 3), 2)
    return spc.unbatched_raytrace(tree.octrees, tree.point_hierarchies, tree.pyramids[0], tree.exsum, rays, rays, 2)


def table():
    return ME.NeighbourTable(zeros(1, 1), 1)


def wide_table():
    return ME.NeighbourTable(torch.arange(2**16)[None], 2**16)


# A call, and the limit that its error must state.
PAST_A_LIMIT = {
    "dimensions": (lambda: ME.KernelGenerator(1, dimension=2**40), 2**16),
    "scatter rows": (lambda: scatter.scatter_sum(ones(MOST + 1), zeros(MOST + 1), dim_size=1), MOST),
    "scatter groups": (lambda: scatter.scatter_max(ones(1), zeros(1), dim_size=MOST + 1), MOST),
    "scatter channels": (lambda: scatter.scatter_sum(ones(1, MOST + 1), zeros(1), 0), MOST),
    "segment rows": (lambda: scatter.segment_csr(ones(MANY), zeros(2)), MOST),
    "grouped rows": (lambda: scatter.Groups(zeros(MANY, 3)), MOST),
    "voxelized points": (lambda: scatter.voxelization(ones(MANY, 3), [1] * 3, [0, 0, 0, 2, 2, 2]), MOST),
    "vertices": (lambda: graphconv.gather_scatter(ones(MOST + 1, 1), zeros(1, 2)), MOST),
    "edges": (lambda: graphconv.gather_scatter(ones(1, 1), zeros(MOST // 2 + 1, 2)), MOST),
    "vertices of an adjacency": (lambda: graphconv.Adjacency(zeros(1, 2), MANY), MOST),
    "edges of an adjacency": (lambda: graphconv.Adjacency(zeros(2**30, 2), 1), MOST),
    "faces of an adjacency": (lambda: graphconv.Adjacency.from_faces(zeros(2**30, 3), 1), MOST),
    "rows of a table": (lambda: ME.NeighbourTable(zeros(1, MANY), 1), MOST),
    "image width": (lambda: correlation.Correlation()(*ones(2, 1, 1, 1, 2**28 + 1)), 2**28),
    "patch": (lambda: correlation.Correlation(max_displacement=2**27 + 1)(*ones(2, 1, 1, 1, 1)), 2**28),
    "voxels": (lambda: ME.SparseTensor(ones(MOST + 1, 1), zeros(MOST + 1, 4, dtype=torch.int32)), MOST),
    "kernel volume": (lambda: ME.MinkowskiSumPooling(103, dimension=3)(lone_voxel()), 2**20),
    "tensor stride": (
        lambda: torch.nn.Sequential(*[ME.MinkowskiSumPooling(1, 2**16, dimension=3)] * 2)(lone_voxel()),
        2**31 - 1,
    ),
    "interpolated axes": (lambda: lone_voxel(17).features_at_coordinates(ones(1, 18)), 16),
    "convolved channels": (lambda: ME.convolve(ones(1, 1), ones(1, 1, MOST + 1), table()), MOST),
    "rows of a product": (lambda: ME.spmm(zeros(1), zeros(1), ones(1), (MOST + 1, 1), ones(1, 1)), MOST),
    "depth": (lambda: spc.unbatched_points_to_octree(zeros(1, 3), 16), 15),
    "depth of a mesh": (lambda: spc.unbatched_mesh_to_spc(ones(1, 3, 3), 16), 15),
    "depth of a dual": (lambda: spc.unbatched_make_dual(*deepest()), 14),
    "depth of a full octree": (lambda: spc.create_dense_spc(11, "cpu"), 10),
    "cells": (lambda: spc.unbatched_points_to_octree(zeros(MOST + 1, 3), 3), MOST),
    "faces": (lambda: spc.unbatched_mesh_to_spc(ones(MANY, 3, 3), 3), 2**29 - 1),
    "rays": (lambda: trace(ones(MOST + 1, 3)), MOST),
    "rows of packs": (lambda: spc.cumsum(ones(MOST + 1, 1), zeros(MOST + 1, dtype=torch.bool)), MOST),
}

# Each result would take more than 2^47 bytes, which no address space holds.
TOO_BIG = {
    "scatter": lambda: scatter.scatter_sum(ones(1, 2**30), zeros(1), 0, dim_size=2**20),
    "graphconv": lambda: graphconv.gather_scatter(ones(2**20, 2**30), zeros(1, 2)),
    "correlation": lambda: correlation.Correlation(max_displacement=2**20)(*ones(2, 1, 1, 32, 32)),
    "convolution": lambda: ME.convolve(ones(2**16, 1), ones(1, 1, MOST), wide_table()),
    "dense tensor": lambda: lone_voxel(at=2**16).dense(),
    "dense octree": lambda: spc.to_dense(deepest()[0], deepest()[1][None], ones(1, 8)),
    "packs": lambda: spc.cumsum(ones(2**20, 2**30), ~zeros(2**20, dtype=torch.bool)),
}


@pytest.fixture
def working_on(device, public_calls, tensors_in):
    """Makes `device` the default for the test, and afterwards calls each package."""
    with device:
        yield
    for name in ("correlation.Correlation", "graphconv.GraphConv", "scatter.Groups", "sparsetensor.spmm", "spc.cumsum"):
        call = public_calls[name]
        results = [tensors_in(call.function(**call.on(each))) for each in (device, "cpu")]
        torch.testing.assert_close(*results, check_device=False)


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_past_a_limit(case, device, working_on, bounded_memory):
    call, limit = PAST_A_LIMIT[case]
    with (
        bounded_memory() if device.type == "cpu" else contextlib.nullcontext(),
        pytest.raises(ValueError, match=rf"expected .*\b{limit}\b"),
    ):
        call()


# These work element by element, take whole arrays, or only keep their arguments.
UNLIMITED = (
    *("spc.quantize_points", "spc.points_to_corners", "spc.uint8", "spc.bits", "spc.coords_to", "spc.mark"),
    *("spc.points_to_morton", "spc.morton_to_points", "spc.unbatched_query", "spc.Spc", "spc.feature_grids"),
    *("scatter.Voxelization", "sparsetensor.to_sparse"),
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("other_types", [False, True], ids=["given", "converted"])
def test_too_many_rows_are_refused_before_any_copy(public_call, other_types, bounded_memory):
    arguments = public_call.on("cpu")
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    if not tensors or public_call.name.startswith(UNLIMITED):
        pytest.skip("has no limit on rows")
    others = {torch.float32: torch.float16, torch.int32: torch.int64, torch.int16: torch.int8, torch.bool: torch.int8}
    for rows in {len(value) for value in tensors.values()}:
        # All the arguments that have one number of rows grow together.
        grown = {
            name: value[:1].to(others.get(value.dtype) if other_types else None).expand(MANY, *value.shape[1:])
            for name, value in tensors.items()
            if len(value) == rows
        }
        with bounded_memory(), pytest.raises(ValueError, match=r"expected|counts"):
            public_call.function(**arguments | grown)


@pytest.mark.parametrize("case", TOO_BIG)
def test_too_big_for_memory(case, device, working_on, bounded_memory):
    bound = bounded_memory() if device.type == "cpu" else contextlib.nullcontext()
    with bound, pytest.raises(RuntimeError, match=r"out of memory|can't allocate memory"):
        TOO_BIG[case]()


def test_the_largest_kernel_and_depth_work(device):
    with device:
        x = ME.SparseTensor(ones(2, 1), torch.tensor([[0, 0], [0, 2**20 - 1]], dtype=torch.int32))
        assert ME.MinkowskiSumPooling(2**20, dimension=1)(x).F.tolist() == [[2], [1]]
        assert deepest()[0][-1].tolist() == [2**15 - 1] * 3


# A call from public_calls.py, and the argument whose last entry is made far too large.
BAD_INDICES = [
    ("scatter.scatter_sum", "index"),
    ("graphconv.gather_scatter", "edges"),
    ("sparsetensor.spmm", "rows"),
    ("spc.unbatched_interpolate_trilinear", "pidx"),
]
SPOIL = """\
import runpy, sys, torch
call = runpy.run_path(sys.argv[1])["CALLS"][sys.argv[2]]
arguments = call.on("cuda")
arguments[sys.argv[3]].view(-1)[-1] = 2**30
call.function(**arguments)
torch.cuda.synchronize()
"""


def test_what_only_a_kernel_can_see_is_a_device_assertion(cuda):
    def errors(case):
        command = [sys.executable, "-c", SPOIL, Path(__file__).with_name("public_calls.py"), *case]
        return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False).stderr

    with ThreadPoolExecutor(4) as pool:
        for case, text in zip(BAD_INDICES, pool.map(errors, BAD_INDICES), strict=True):
            assert "device-side assert" in text, (case, text)
