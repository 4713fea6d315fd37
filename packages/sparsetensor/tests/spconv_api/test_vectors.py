"""Results that were recorded from spconv 2.3.8 on the CPU."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import geomops.sparsetensor.spconv as sp

PATH = Path(__file__).with_name("spconv.npz")
with np.load(PATH) as file:
    CASES = sorted({key.split("/")[0] for key in file.files})


def build(name, settings):
    if name == "SparseSequential":
        return sp.SparseSequential(*(build(*child) for child in settings))
    if name == "ConcatTable":
        table = sp.ConcatTable()
        for child in settings:
            table = table.add(build(*child))
        return table
    return getattr(nn, name[3:])(**settings) if name.startswith("nn.") else getattr(sp, name)(**settings)


def run_layers(args, given):
    model = build("SparseSequential", args["layers"]).to(given["features"]).train(args["training"])
    model.load_state_dict({name[6:]: value for name, value in given.items() if name.startswith("state.")})
    input = sp.SparseConvTensor(given["features"], given["indices"], args["spatial_shape"], args["batch_size"])
    return model(input), dict(model.named_parameters())


def run_sparse_add(args, given):
    grid = args["spatial_shape"], args["batch_size"]
    tensors = [sp.SparseConvTensor(given[f"features{i}"], given[f"indices{i}"], *grid) for i in range(args["count"])]
    return sp.functional.sparse_add(*tensors), {}


def run_from_dense(args, given):
    return sp.SparseConvTensor.from_dense(given["dense"]), {}


def tensor_results(args, given):
    leaves = {name: value.requires_grad_() for name, value in given.items() if name.startswith(("features", "dense"))}
    run = {"layers": run_layers, "sparse_add": run_sparse_add, "from_dense": run_from_dense}[args["op"]]
    out, parameters = run(args, given)
    if isinstance(out, torch.Tensor):
        value, results = out, {"dense": out}
    else:
        rows = out.indices.tolist()
        order = list(range(len(rows))) if args["ordered"] else sorted(range(len(rows)), key=rows.__getitem__)
        value, size = out.features[order], torch.tensor([out.batch_size, *out.spatial_shape])
        results = {"features": value, "indices": out.indices[order], "size": size, "dense": out.dense(False)}
    leaves |= parameters
    if "grad" in given:
        gradients = torch.autograd.grad(value, list(leaves.values()), given["grad"], materialize_grads=True)
        results |= {f"grad.{name}": each for name, each in zip(leaves, gradients, strict=True)}
    return results


def voxel_results(args, given):
    points = given["points"]
    if args["op"] == "PointToVoxel":
        made = sp.utils.PointToVoxel(**args["settings"], device=points.device).generate_voxel_with_id(points)
        made += (sp.utils.gather_features_by_pc_voxel_id(made[0][:, 0], made[3], args["invalid_value"]),)
    else:
        voxelizer = sp.utils.Point2VoxelCPU3d(**args["settings"])
        made = voxelizer.point_to_voxel(sp.tensorview.from_numpy(points.cpu().numpy()))
        made = [torch.from_numpy(each.numpy()) for each in made]
    return dict(zip(("voxels", "indices", "counts", "ids", "gathered"), made, strict=False))


@pytest.mark.parametrize("case", CASES)
def test_recorded_results(case, device, load_vectors, assert_matches):
    args, tensors = load_vectors(PATH, case, device)
    given = {name[3:]: value for name, value in tensors.items() if name.startswith("in/")}
    expected = {name[4:]: value for name, value in tensors.items() if name.startswith("out/")}
    results = (voxel_results if "points" in given else tensor_results)(args, given)
    assert expected
    for name, value in expected.items():
        assert name == "size" or results[name].dtype == value.dtype, name
        assert_matches(results[name], value, args["tolerance"])
