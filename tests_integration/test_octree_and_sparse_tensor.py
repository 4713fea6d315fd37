"""One set of voxels gives the same numbers as an octree and as a sparse tensor."""

import itertools

import pytest
import torch

from geomops import sparsetensor, spc

LEVEL = 4


def kernel_vectors(steps):
    """In a sparse tensor's order of taps, whose first axis varies fastest."""
    return torch.tensor(list(itertools.product(steps, repeat=3)), dtype=torch.int16).flip(1)


def coordinates(tree, level):
    """Rows of (sample, x, y, z) for the nodes of a level, in units of the last level's cells."""
    hierarchies = tree.point_hierarchies.split(tree.pyramids[:, 1, -1].tolist())
    levels = [spc.unbatched_get_level_points(*item, level) for item in zip(hierarchies, tree.pyramids, strict=True)]
    rows = [torch.nn.functional.pad(cells << LEVEL - level, (1, 0), value=i) for i, cells in enumerate(levels)]
    return torch.cat(rows).int()


def in_order_of(wanted, tensor):
    row_of = {tuple(row): i for i, row in enumerate(tensor.C.tolist())}
    assert len(row_of) == len(wanted)
    return tensor.F[[row_of[tuple(row)] for row in wanted.tolist()]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_down_and_up_again(device, dtype, assert_matches):
    occupied = torch.rand(2, 1, 16, 13, 9, device=device) < 0.15
    tree = spc.Spc.from_features(torch.randn(2, 4, 16, 13, 9, device=device, dtype=dtype) * occupied)
    features = tree.features.requires_grad_()
    layers = [
        (spc.Conv3d(4, 16, kernel_vectors((-1, 0, 1))), sparsetensor.MinkowskiConvolution, 3),
        (spc.Conv3d(16, 32, kernel_vectors((0, 1)), jump=1), sparsetensor.MinkowskiConvolution, 2),
        (spc.Conv3d(32, 8, kernel_vectors((-1, 0, 1))), sparsetensor.MinkowskiConvolution, 3),
        (spc.ConvTranspose3d(8, 5, kernel_vectors((0, 1)), jump=1), sparsetensor.MinkowskiConvolutionTranspose, 2),
    ]

    rows, level, tensor = features, LEVEL, sparsetensor.SparseTensor(features, coordinates(tree, LEVEL))
    octree_leaves, tensor_leaves = [features], [features]
    for layer, twin_type, size in layers:
        twin = twin_type(layer.in_channels, layer.out_channels, size, stride=2**layer.jump, bias=True, dimension=3)
        twin.load_state_dict({"kernel": layer.weight, "bias": layer.bias[None]})
        rows, level = layer.to(device, dtype)(**tree.to_dict(), level=level, input=rows)
        tensor = twin.to(device, dtype)(tensor)
        ordered = in_order_of(coordinates(tree, level), tensor)
        assert_matches(rows, ordered)
        octree_leaves += [layer.weight, layer.bias]
        tensor_leaves += [twin.kernel, twin.bias]

    grad = torch.randn_like(rows)
    gradients = torch.autograd.grad(rows, octree_leaves, grad), torch.autograd.grad(ordered, tensor_leaves, grad)
    for one, other in zip(*gradients, strict=True):
        assert_matches(one, other.view_as(one))
