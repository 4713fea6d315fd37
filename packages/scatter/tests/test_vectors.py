"""Results recorded from mmcv and torch_scatter, corrected where those are wrong. The reference must match too."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import geomops.scatter
from geomops.scatter import reference

VECTORS = Path(__file__).with_name("scatter.npz")

with np.load(VECTORS) as file:
    OPS = {key.removesuffix("/args"): json.loads(str(file[key]))["op"] for key in file.files if key.endswith("/args")}

POOLING = [case for case, op in OPS.items() if op in ("dynamic_scatter", "DynamicScatter")]
VOXELIZATION = [case for case, op in OPS.items() if op == "Voxelization"]
REDUCTIONS = [case for case in OPS if case not in POOLING + VOXELIZATION]

pytestmark = pytest.mark.parametrize("ops", [geomops.scatter, reference], ids=["package", "reference"])


@pytest.fixture
def assert_recorded(assert_matches):
    def check(results, recorded, names, tolerance=None):
        results = results if isinstance(results, tuple) else (results,)
        for result, name in zip(results, [name for name in names if name in recorded], strict=True):
            assert (result.dtype, result.device) == (recorded[name].dtype, recorded[name].device), name
            assert_matches(result, recorded[name], tolerance)

    return check


@pytest.mark.parametrize("case", POOLING)
def test_pooling(ops, case, device, load_vectors, assert_recorded):
    args, recorded = load_vectors(VECTORS, case, device)
    feats, coors = recorded["feats"].requires_grad_(), recorded["coors"]
    if args.pop("op") == "dynamic_scatter":
        results = ops.dynamic_scatter(feats, coors, **args)
    elif ops is reference:
        results = ops.dynamic_scatter(feats, coors, "mean" if args["average_points"] else "max")
    else:
        results = ops.DynamicScatter(**args)(feats, coors)
    assert_recorded(results, recorded, ["voxel_feats", "voxel_coors"])
    results[0].backward(recorded["grad_output"])
    assert_recorded(feats.grad, recorded, ["grad_feats"])


@pytest.mark.parametrize("case", VOXELIZATION)
def test_voxelization(ops, case, device, load_vectors, assert_recorded):
    args, recorded = load_vectors(VECTORS, case, device)
    del args["op"]
    training = args.pop("training")
    if ops is reference:
        max_voxels = int(np.broadcast_to(args.get("max_voxels", 20000), 2)[0 if training else 1])
        grid = args["voxel_size"], args["point_cloud_range"]
        results = ops.voxelization(recorded["points"], *grid, args["max_num_points"], max_voxels)
    else:
        results = ops.Voxelization(**args).train(training)(recorded["points"])
    assert_recorded(results, recorded, ["voxels", "coors", "num_points"], tolerance=0)


@pytest.mark.usefixtures("either_mode")
@pytest.mark.parametrize("case", REDUCTIONS)
def test_reduction(ops, case, device, load_vectors, assert_recorded):
    args, recorded = load_vectors(VECTORS, case, device)
    op = args.pop("op")
    if ops is reference:
        torch.use_deterministic_algorithms(False)  # torch has no such product on CUDA; the fixture restores the mode
    if ops is reference and op not in reference.__all__:
        family, args["reduce"], *suffix = op.split("_")
        op = "_".join([family, *suffix])
    if "out_before" in recorded:
        args["out"] = recorded["out_before"].clone()
    src = recorded["src"].requires_grad_(recorded["src"].is_floating_point())
    results = getattr(ops, op)(src, recorded["index" if "index" in recorded else "indptr"], **args)
    assert_recorded(results, recorded, ["output", "arg"])
    output = results[0] if isinstance(results, tuple) else results
    assert output is args.get("out", output)
    if src.requires_grad:
        output.backward(recorded["grad_output"])
        assert_recorded(src.grad, recorded, ["grad_src"])
