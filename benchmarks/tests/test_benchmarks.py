"""The baselines compute what our ops do, and the generated inputs resemble the real ones. No time is asserted."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module


@pytest.fixture
def scatter(load):
    pytest.importorskip("geomops.scatter")
    return load("bench_scatter")


def test_generated_inputs_have_about_the_real_sizes(load):
    workloads = load("workloads")
    for size, real in [(workloads.PILLAR, 18_932), (workloads.VOXEL, 114_973)]:
        coors = workloads.lidar_point_coors(None, 1, size)
        assert len(coors) == 198_130
        assert len(np.unique(coors[coors.min(1) >= 0] @ [0, 2**32, 2**16, 1])) == pytest.approx(real, rel=0.15)
    num_verts, edges = workloads.mesh_graph(None, 2)
    assert (num_verts, len(edges), edges.max()) == (2 * 2930, 2 * 8784, num_verts - 1)


@pytest.mark.parametrize(("name", "real"), [("room", 32_493), ("lidar", 504_192), ("surface", 613_164)])
def test_generated_scenes_have_about_the_real_sizes(load, name, real):
    voxels = load("workloads").voxel_scene(None, name)
    assert voxels.dtype == np.int32
    assert voxels.min() == 0
    assert len(np.unique(voxels @ [2**48, 2**32, 2**16, 1])) == len(voxels) == pytest.approx(real, rel=0.2)


def test_generated_positions_lie_in_the_surfaces_voxels(load):
    workloads = load("workloads")
    cells = np.floor((workloads.surface_positions(None, 5, 1000) + 1) * 16).astype(int)
    assert set(map(tuple, cells)) <= set(map(tuple, workloads.surface_voxels(None, 5)))
    assert np.abs(workloads.cow_triangles(None)).max() == 1


@pytest.mark.parametrize("how", ["mean", "max"])
def test_pooling_baseline(scatter, device, assert_matches, how):
    feats, coors = torch.randn(500, 5, device=device), torch.randint(-1, 4, (500, 4), device=device)
    for plain, ours in zip(
        scatter.plain_pool(feats, coors, how), scatter.dynamic_scatter(feats, coors, how), strict=True
    ):
        assert_matches(plain, ours)


def test_hard_voxelization_baseline(scatter, device, assert_matches):
    points, size = torch.randn(3000, 3, device=device) * 2, scatter.PILLAR
    ours = scatter.voxelization(points, size, scatter.LIDAR_RANGE, 3, 400)
    for plain, expected in zip(scatter.plain_hard(points, size, 3, 400), ours, strict=True):
        assert_matches(plain, expected)


def test_neighbour_sum_baselines(load, device, assert_matches):
    pytest.importorskip("geomops.graphconv")
    bench = load("bench_graphconv")
    feats, edges = torch.randn(50, 3, device=device, requires_grad=True), torch.randint(50, (200, 2), device=device)
    ours, upstream = bench.gather_scatter(feats, edges), torch.randn_like(feats)
    (gradient,) = torch.autograd.grad(ours, feats, upstream)
    for plain in (bench.plain_sum(feats, edges), bench.sparse_product(edges, 50)(feats)):
        assert_matches(plain, ours)
        assert_matches(torch.autograd.grad(plain, feats, upstream)[0], gradient)


@pytest.fixture
def sparse(load):
    pytest.importorskip("geomops.sparsetensor")
    return load("bench_sparsetensor")


def test_convolution_baselines(sparse, device, assert_matches, with_gradient):
    ME, coordinates = sparse.ME, torch.randint(6, (300, 4), dtype=torch.int32)
    fine = ME.SparseTensor(torch.randn(300, 4), coordinates, device=device)
    coarse = ME.MinkowskiSumPooling(2, 2, dimension=3)(fine)
    for layer, x in [
        (ME.MinkowskiConvolution(4, 5, 3, dimension=3), fine),
        (ME.MinkowskiConvolution(4, 5, 2, 2, dimension=3), fine),
        (ME.MinkowskiConvolutionTranspose(4, 5, 2, 2, dimension=3), coarse),
        (ME.MinkowskiChannelwiseConvolution(4, 3, dimension=3), fine),
    ]:
        both = [with_gradient(kind(layer.to(device), x), x.F) for kind in (sparse.PlainConvolution, sparse.OnMap)]
        for plain, ours in zip(*both, strict=True):
            assert_matches(plain, ours)
    block = sparse.PlainBlock(4, 4, dimension=3).to(device)
    assert_matches(block(fine).F, sparse.BasicBlock.forward(block, fine).F)


def test_the_network_is_minkunet34c(sparse, device):
    model = sparse.MinkUNet34C().to(device)
    assert sum(each.numel() for each in model.parameters()) == 37_856_052
    coordinates = (torch.rand(200, 4) * torch.tensor([2, 40, 40, 2])).int().unique(dim=0).to(device)
    infer, train = sparse.network_calls(model, coordinates, torch.float32)
    assert infer().shape == (len(coordinates), 20)
    assert all(each.isfinite().all() and each.any() for each in train())


def test_command_line_selects_rows_and_writes_json(load, scatter, device, monkeypatch, tmp_path, capsys):
    options = ["--device", str(device), "--cases", "float32 small .*x3$", "--json", str(tmp_path / "out.json")]
    monkeypatch.setattr(sys, "argv", ["bench", *options, "--threads", str(torch.get_num_threads())])
    load("timer").main("", [scatter.widths])
    report = json.loads((tmp_path / "out.json").read_text())
    (row,) = report["sections"]["widths"]
    assert len(row["ours"]) == len(row["PyTorch"]) == 2
    assert (row["peak MB"] is None) == (device.type == "cpu")
    printed = capsys.readouterr().out
    assert report["device"] in printed
    assert f"| {row['case']} |" in printed
