"""Strided and generated maps ascend by batch index, whatever the input's order. Models slice them by sample."""

import pytest
import torch

import geomops.sparsetensor as ME

SAMPLES = {"few": [3, 0, 1], "many": range(300), "far apart": [2**31 - 1, 0, 2**16, 5]}
# A map is sorted by a key of batch and position bits, 32 at a time. These put the batch's in each word, and across two.
SPACES = {"line": (1, 50), "cube": (3, 12), "wide cube": (3, 2**11), "huge plane": (2, 2**29), "five axes": (5, 200)}


def layers(dimension):
    def window(kind, *arguments, **options):
        return kind(*arguments, dimension=dimension, **options)

    return {
        "strided convolution": window(ME.MinkowskiConvolution, 1, 1, 2, 2),
        "stride 3": window(ME.MinkowskiMaxPooling, 3, 3),
        "strided along one axis": window(ME.MinkowskiChannelwiseConvolution, 1, 1, [4] + [1] * (dimension - 1)),
        "expanding": window(ME.MinkowskiConvolution, 1, 1, 2, expand_coordinates=True),
        "expanding and strided": window(ME.MinkowskiConvolution, 1, 1, 2, 2, expand_coordinates=True),
        "transposed onto a new map": window(ME.MinkowskiConvolutionTranspose, 1, 1, 2, 2),
        "generative": window(ME.MinkowskiGenerativeConvolutionTranspose, 1, 1, 2, 2),
        "unpooling": window(ME.MinkowskiPoolingTranspose, 2, 2, expand_coordinates=True),
    }


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("samples", SAMPLES)
def test_new_maps_ascend_by_batch_index(samples, space, device):
    (dimension, extent), indices = SPACES[space], torch.tensor(SAMPLES[samples])
    batch = indices[torch.randint(len(indices), [600, 1])]
    coordinates = torch.cat([batch, 2 * torch.randint(-extent, extent, [600, dimension])], 1).int()
    for name, layer in layers(dimension).items():
        x = ME.SparseTensor(torch.ones(600, 1), coordinates, tensor_stride=2, device=device)
        out = layer.to(device)(x)
        for each in (out, ME.MinkowskiPruning()(out, torch.arange(len(out), device=device) % 3 > 0)):
            assert (each.C[:, 0].diff() >= 0).all(), name
        assert torch.equal(out.C[:, 0].unique().cpu(), batch.int().unique()), name


def test_slices_of_a_large_map_are_its_samples(scattered_tensor):
    x = scattered_tensor(60_000, 1, dtype=torch.float32, extent=40, samples=(2, 0, 5, 1))
    coarse = ME.MinkowskiSumPooling(2, 2, dimension=3)(x)
    for out in (coarse, ME.MinkowskiPoolingTranspose(2, 2, expand_coordinates=True, dimension=3)(coarse)):
        assert torch.equal(torch.cat(out.decomposition_permutations), torch.arange(len(out), device=out.device))
