"""Dense grids to octrees and back."""

import pytest
import torch

from geomops import spc


def padded(grids, size):
    return torch.nn.functional.pad(grids, [side for length in grids.shape[:1:-1] for side in (0, size - length)])


@pytest.mark.parametrize(("sides", "level"), [((1, 1, 1), 1), ((2, 1, 2), 1), ((5, 3, 8), 3), ((2, 9, 4), 4)])
@pytest.mark.parametrize("densities", [(1,), (0.2, 0, 1, 0.05, 0)], ids=["full", "mixed"])
def test_round_trip(device, strided, sides, level, densities):
    kept = torch.stack([torch.rand(1, *sides) < density for density in densities]).to(device)
    grids = strided(torch.randn(len(densities), 3, *sides, device=device) * kept).requires_grad_()
    tree = spc.Spc.from_features(grids)
    assert tree.max_level == level
    assert tree.num_points(level).tolist() == kept.sum((1, 2, 3, 4)).tolist()
    dense = spc.to_dense(**tree.to_dict(), input=tree.features)
    assert dense.is_contiguous()
    assert torch.equal(dense, padded(grids, 2**level))
    grad = torch.randn_like(dense)
    assert torch.equal(padded(torch.autograd.grad(dense, grids, grad)[0], 2**level), grad * padded(kept, 2**level))


@pytest.mark.parametrize("shape", [(2, 3, 5, 4, 7), (2, 3, 0, 4, 7), (2, 0, 5, 4, 7), (0, 3, 5, 4, 7)])
def test_grids_of_zeros(device, shape):
    octrees, lengths, features = spc.feature_grids_to_spc(torch.zeros(shape, device=device))
    assert (octrees.tolist(), lengths.tolist(), features.shape) == ([0] * shape[0], [1] * shape[0], (0, shape[1]))
    dense = spc.to_dense(**spc.Spc(octrees, lengths).to_dict(), input=features)
    assert dense.shape[:2] == shape[:2]
    assert not dense.any()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.complex64], ids=str)
def test_any_dtype(device, dtype):
    grids = torch.randint(2, (2, 2, 4, 4, 4), device=device).to(dtype)
    tree = spc.Spc.from_features(grids)
    dense = spc.to_dense(tree.point_hierarchies, tree.pyramids, tree.features)
    assert dense.dtype == dtype
    assert torch.equal(dense, grids)


def test_masks_decide(device):
    grids = torch.randint(2, (2, 1, 4, 4, 4), device=device).float()
    masks = torch.rand(2, 4, 4, 4, device=device) < 0.5
    tree = spc.Spc.from_features(grids, masks)
    assert len(tree.features) == masks.sum()
    assert torch.equal(spc.to_dense(**tree.to_dict(), input=tree.features + 1), (grids + 1) * masks[:, None])


@pytest.mark.parametrize(("level", "size"), [(0, 1), (2, 4), (-2, 4), (-4, 1)])
def test_coarser_levels(device, level, size):
    kept = (torch.rand(2, 1, 8, 8, 8, device=device) < 0.03).float()
    tree = spc.Spc.from_features(kept)
    ones = torch.ones(tree.num_points(level % 4).sum(), 1, device=device)
    expected = torch.nn.functional.max_pool3d(kept, 8 // size)
    assert torch.equal(spc.to_dense(tree.point_hierarchies, tree.pyramids, ones, level), expected)
