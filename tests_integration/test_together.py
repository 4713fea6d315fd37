"""The packages work with each other and without each other."""

import importlib
from pathlib import Path

import pytest
import torch
from torch import nn

from geomops.graphconv import Adjacency, GraphConv
from geomops.graphconv import reference as graphconv_reference
from geomops.scatter import Groups, voxelization
from geomops.scatter import reference as scatter_reference

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = sorted(file.parent.name for file in ROOT.glob("packages/*/csrc"))

# One call into each package's compiled code, forward and backward, with the total that it must give.
CALLS = {
    "correlation": ("Correlation(max_displacement=0)(ones.view(1, 1, 2, 3), ones.view(1, 1, 2, 3))", 6),
    "graphconv": ("gather_scatter(ones.view(3, 2), torch.tensor([[0, 1], [1, 2]], device=ones.device))", 8),
    "scatter": ("scatter_mean(ones, torch.tensor([0, 0, 0, 4, 4, 2], device=ones.device))", 3),
    "sparsetensor": (
        "MinkowskiSumPooling(3, dimension=1)(geomops.sparsetensor.to_sparse_all(ones.view(2, 1, 3))).F",
        14,
    ),
    "spc": ("sum_reduce(ones.view(6, 1), torch.arange(6, device=ones.device) % 4 == 0)", 6),
}

PRELUDE = """\
import sys, torch

def check(call, total):
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        ones = torch.ones(6, device=device, requires_grad=True)
        result = call(ones).sum()
        result.backward()
        assert result.item() == total and ones.grad.min() > 0, (result, ones.grad)
"""


def use(package):
    call, total = CALLS[package]
    return f"import geomops.{package}\ncheck(lambda ones: geomops.{package}.{call}, {total})\n"


def test_every_package_has_a_call_here():
    assert sorted(CALLS) == PACKAGES


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_works_with_the_others_absent(package, run_python):
    # None in sys.modules makes an import fail, as it would if the package were not installed.
    absent = "".join(f"sys.modules['geomops.{other}'] = None\n" for other in PACKAGES if other != package)
    result = run_python(PRELUDE + absent + use(package))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("order", [PACKAGES, PACKAGES[::-1]], ids="-".join)
def test_packages_load_in_either_order(order, run_python):
    # The second round shows that loading a package leaves those before it working.
    result = run_python(PRELUDE + "".join(use(package) for package in order * 2))
    assert result.returncode == 0, result.stderr


def test_geomops_is_a_namespace():
    assert importlib.import_module("geomops").__spec__.origin is None
    assert not list(ROOT.glob("packages/*/src/geomops/__init__.py"))


class VoxelGraphNet(nn.Module):
    """Labels points: pools them into voxels, convolves over the voxels' graph, and returns to the points."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(1, 16)
        self.convs = nn.ModuleList(GraphConv(16, 16) for _ in range(2))
        self.head = nn.Linear(16, 1)

    def forward(self, feats, groups, edges):
        hidden = groups.reduce(self.embed(feats), "max")
        for conv in self.convs:
            hidden = conv(hidden, edges).tanh()
        return self.head(groups.gather(hidden))[:, 0]

    def in_plain_pytorch(self, feats, cells, edges):
        hidden, _, voxel_of = scatter_reference.dynamic_scatter(self.embed(feats), cells, "max", return_map=True)
        for conv in self.convs:
            hidden = graphconv_reference.graph_conv(hidden, edges, dict(conv.named_parameters())).tanh()
        return self.head(hidden[voxel_of])[:, 0]


def scene(device):
    """Points in voxels that are lit or dark, and labels that say whether most of a voxel's neighbours are lit.

    A voxel's own points say nothing about its label, so only the convolution can find it.
    """
    points = torch.rand(3000, 3, device=device) * 8
    cells = voxelization(points, [1, 1, 1], [0, 0, 0, 8, 8, 8], -1)
    groups = Groups(cells)
    touching = (groups.keys[:, None] - groups.keys).abs().sum(2) == 1
    light = torch.randint(2, [len(groups)], device=device) * 2.0 - 1
    labels = ((touching * light).sum(1) > 0).float()
    return groups.gather(light)[:, None], cells, groups, touching.triu().nonzero(), groups.gather(labels)


@pytest.mark.parametrize("prebuilt", [False, True], ids=["edges", "adjacency"])
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_a_model_of_both_packages_trains(prebuilt, autocast, device):
    feats, _, groups, edges, labels = scene(device)
    graph = Adjacency(edges, len(groups)) if prebuilt else edges
    model = VoxelGraphNet().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(60):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            logits = model(feats, groups, graph)
        nn.functional.binary_cross_entropy_with_logits(logits.float(), labels).backward()
        optimizer.step()
    assert 0.25 < labels.mean() < 0.75
    assert ((logits > 0) == labels).float().mean() > 0.95


@pytest.mark.parametrize("compiled", [False, True])
def test_the_model_matches_plain_pytorch(compiled, device, assert_matches):
    feats, cells, groups, edges, _ = scene(device)
    feats = torch.randn_like(feats, dtype=torch.float64)
    model = VoxelGraphNet().to(device, torch.float64)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    forward = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    results = forward(feats, groups, Adjacency(edges, len(groups))), model.in_plain_pytorch(feats, cells, edges)
    assert_matches(*results)
    gradients = [torch.autograd.grad(each.square().sum(), list(model.parameters())) for each in results]
    for pair in zip(*gradients, strict=True):
        assert_matches(*pair)
