"""The ways in which well-known projects use spconv, against dense float64 convolution."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import spconv.pytorch as spconv
from cumm import tensorview
from spconv.utils import Point2VoxelCPU3d


@pytest.fixture
def x(device):
    cells = (torch.rand(2, 8, 9, 10) < 0.2).nonzero().int()
    cells = cells[torch.randperm(len(cells))].to(device)
    return spconv.SparseConvTensor(torch.randn(len(cells), 3).to(device, torch.float64), cells, [8, 9, 10], 2)


def as_grid(features, indices, shape):
    grid = features.new_zeros(2, *shape, features.shape[1])
    return grid.index_put(indices.long().unbind(1), features, accumulate=True).movedim(-1, 1)


def as_rows(grid, indices):
    return grid.movedim(1, -1)[indices.long().unbind(1)]


def densely(layer, grid):
    steps = (1, [size // 2 for size in layer.kernel_size]) if layer.subm else (layer.stride, layer.padding)
    return getattr(F, f"conv{layer.ndim}d")(grid, layer.weight.movedim(-1, 1), layer.bias, *steps)


def centred(layer, features, x):
    return as_rows(densely(layer, as_grid(features, x.indices, x.spatial_shape)), x.indices)


def test_openpcdet_voxelizes_in_its_loader_and_flattens_the_height(device, assert_matches):
    bounds, size = np.float32([0, -2, -1, 4, 2, 1]), [0.5, 0.5, 0.25]
    cells_xyz = np.round((bounds[3:] - bounds[:3]) / size).astype(np.int64)
    voxelizer, batch = pickle.loads(pickle.dumps(Point2VoxelCPU3d(size, bounds, 3, 100, 5))), []
    for sample in range(2):
        made = voxelizer.point_to_voxel(tensorview.from_numpy(torch.randn(150, 3).numpy()))
        voxels, cells, counts = (each.numpy() for each in made)
        batch.append(np.c_[np.full(len(cells), sample), cells, voxels.sum(1) / counts[:, None]])
    indices, features = torch.from_numpy(np.concatenate(batch)).to(device).split(4, 1)
    shape = cells_xyz[::-1] + np.array([1, 0, 0])
    down = spconv.SparseConv3d(3, 4, (3, 1, 1), (2, 1, 1), bias=False, indice_key="down").to(features)
    out = spconv.SparseSequential(down, nn.ReLU())(spconv.SparseConvTensor(features, indices.int(), shape, 2))
    expected = densely(down, as_grid(features, indices, shape)).relu()
    assert_matches(out.dense().view(2, 4 * 4, 8, 8), expected.flatten(1, 2))


def test_voxelnext_scales_a_results_indices_and_joins_the_levels(x, assert_matches):
    down, head = spconv.SparseConv3d(3, 3, 3, 2, 1, bias=False).to(x.features), spconv.SubMConv2d(3, 2, 3)
    coarse = down(x)
    coarse.indices[:, 1:] *= 2
    joined = x.replace_feature(torch.cat([x.features, coarse.features]))
    joined.indices = torch.cat([x.indices, coarse.indices])
    columns, inverse = joined.indices[:, [0, 2, 3]].unique(dim=0, return_inverse=True)
    summed = x.features.new_zeros(len(columns), 3).index_add(0, inverse, joined.features)
    out = head.to(summed)(spconv.SparseConvTensor(summed, columns, joined.spatial_shape[1:], joined.batch_size))

    grid = as_grid(x.features, x.indices, x.spatial_shape)
    plane = grid.sum(2)
    plane[..., ::2, ::2] += densely(down, grid).sum(2)
    assert_matches(out.features, as_rows(densely(head, plane), columns))


def test_mmdetection3d_mixes_its_blocks_with_sparse_module(x, assert_matches):
    class DenseBlock(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.conv = layer(3, 3, 3, stride=1, padding=1, dilation=1, bias=False, indice_key=None)

    class SparseBlock(DenseBlock, spconv.SparseModule):
        def __init__(self):
            spconv.SparseModule.__init__(self)
            DenseBlock.__init__(self, spconv.SubMConv3d)

        def forward(self, x):
            assert "replace_feature" in x.__dir__()
            return x.replace_feature(self.conv(x).features + x.features)

    model = spconv.SparseSequential()
    model.add_module("layer1", spconv.SparseSequential(SparseBlock().to(x.features)))
    assert_matches(model(x).features, centred(model.layer1[0].conv, x.features, x) + x.features)


def test_softgroup_rewraps_features_between_a_layer_and_its_inverse(x, assert_matches):
    class Pointwise(spconv.SparseConv3d):
        def forward(self, input):
            features = input.features @ self.weight.view(self.out_channels, self.in_channels).T
            output = spconv.SparseConvTensor(features, input.indices, input.spatial_shape, input.batch_size)
            output.indice_dict, output.grid = input.indice_dict, input.grid
            return output

    down, mix = spconv.SparseConv3d(3, 4, 2, 2, bias=False, indice_key=1), Pointwise(4, 5, 1, bias=False)
    up = spconv.SparseInverseConv3d(5, 3, kernel_size=2, bias=False, indice_key=1)
    out = spconv.SparseSequential(down, mix, nn.ReLU(), up).to(x.features)(x)
    grid = densely(mix, densely(down, as_grid(x.features, x.indices, x.spatial_shape))).relu()
    grid = F.pad(F.conv_transpose3d(grid, up.weight.movedim(-1, 0), stride=2), (0, 0, 0, 1))  # 9 is odd
    assert_matches(out.features, as_rows(grid, x.indices))


def test_trellis_rebuilds_the_tensor_around_features_of_any_rank(x, assert_matches):
    def holding(old, features):
        arguments = old.indices, old.spatial_shape, old.batch_size, old.grid, old.voxel_num, old.indice_dict
        new = spconv.SparseConvTensor(old.features.flatten(1), *arguments)
        new._features, new._timer, new.int8_scale = features, old._timer, old.int8_scale
        return new

    one, two = (spconv.SubMConv3d(*widths, 3, indice_key="res").to(x.features) for widths in ((3, 6), (2, 2)))
    out = one(spconv.SparseConvTensor(x.features, x.indices, list(x.indices.amax(0) + 1)[1:], 2))
    heads = holding(out, out.features.view(-1, 3, 2))
    out = two(holding(heads, heads.features.sum(1)))
    assert_matches(out.features, centred(two, centred(one, x.features, x).view(-1, 3, 2).sum(1), x))
