"""Point clouds to octrees."""

import pytest
import torch

from geomops import spc
from geomops.spc import reference

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16]


def means(cloud, level, features):
    codes, leaf_of = reference.points_to_morton(spc.quantize_points(cloud, level)).unique(return_inverse=True)
    members = (leaf_of == torch.arange(len(codes), device=cloud.device)[:, None]).double()
    return members @ features.double() / members.sum(1, keepdim=True)


@pytest.mark.parametrize("level", [0, 1, 3, 12])
def test_means(device, float_dtype, strided, assert_matches, with_gradient, level):
    cloud = torch.randn(700, 3, device=device) / 2
    features = strided(torch.randn(700, 5, device=device).to(float_dtype))
    tree = spc.unbatched_pointcloud_to_spc(cloud, level)
    assert tree.features is None
    assert torch.equal(tree.octrees, spc.unbatched_points_to_octree(spc.quantize_points(cloud, level), level))
    actual = with_gradient(lambda rows: spc.unbatched_pointcloud_to_spc(cloud, level, rows).features, features)
    expected = with_gradient(lambda rows: means(cloud, level, rows), features.double())
    assert actual[0].dtype == float_dtype
    for pair in zip(actual, expected, strict=True):
        assert_matches(*pair)


def test_sums_run_in_float64(device):
    features = torch.tensor([[2.0**30], [3], [-(2.0**30)]], device=device)
    assert spc.unbatched_pointcloud_to_spc(torch.zeros(3, 3, device=device), 4, features).features.item() == 1


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_round_half_to_even(device, dtype):
    low = -3 if dtype.is_signed else 1
    features = torch.tensor([[0, 1, 126, low], [1, 2, 127, low - 1]], device=device).to(dtype)
    result = spc.unbatched_pointcloud_to_spc(torch.zeros(2, 3, device=device), 2, features).features
    assert result.dtype == dtype
    assert result.tolist() == [[0, 2, 126, -4 if dtype.is_signed else 0]]


def test_no_points(device):
    features = torch.zeros(0, 2, device=device, requires_grad=True)
    tree = spc.unbatched_pointcloud_to_spc(torch.zeros(0, 3, device=device), 4, features)
    assert (tree.octrees.tolist(), tree.features.shape) == ([0], (0, 2))
    assert torch.autograd.grad(tree.features.sum(), features)[0].shape == (0, 2)


def test_second_derivatives(device):
    cloud = torch.randn(12, 3, device=device)
    features = torch.randn(12, 2, device=device, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda rows: spc.unbatched_pointcloud_to_spc(cloud, 1, rows).features, features)
