"""``python -m geomops.sparsetensor`` describes this build and checks it."""

import itertools
import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from . import MinkowskiConvolution, MinkowskiGlobalAvgPooling, SparseTensor, reference
from ._runtime.selfcheck import Case, main

OFFSETS = [each[::-1] for each in itertools.product((-1, 0, 1), repeat=3)]  # the first axis is the fastest


def _convolve(coordinates: Tensor, features: Tensor, kernel: Tensor) -> Tensor:
    layer = MinkowskiConvolution(kernel.shape[1], kernel.shape[2], kernel_size=3, dimension=3)
    return torch.func.functional_call(layer, {"kernel": kernel}, SparseTensor(features, coordinates)).F


def _plain_convolve(coordinates: Tensor, features: Tensor, kernel: Tensor) -> Tensor:
    return reference.convolve(features, kernel, reference.neighbours(coordinates, coordinates, OFFSETS))


def _pool(coordinates: Tensor, features: Tensor) -> Tensor:
    return MinkowskiGlobalAvgPooling()(SparseTensor(features, coordinates)).F


def _plain_pool(coordinates: Tensor, features: Tensor) -> Tensor:
    return reference.global_pool(*reference.quantize(coordinates, features, "first"), "mean")


def cases() -> Iterator[Case]:
    coordinates = (torch.rand(2, 7, 7, 7) < 0.3).nonzero().int()
    for width in (16, 64, 128):
        inputs = [coordinates, torch.randn(len(coordinates), width), torch.randn(len(OFFSETS), width, width)]
        yield Case(f"a convolution of {width} channels", _convolve, _plain_convolve, inputs)
    repeated = coordinates[torch.randint(len(coordinates), [300])]
    yield Case("quantization and global pooling", _pool, _plain_pool, [repeated, torch.randn(300, 16)])


if __name__ == "__main__":
    sys.exit(main("sparsetensor", cases))
