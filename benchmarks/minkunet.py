"""MinkUNet34C (3 channels in, 20 classes), with blocks of its own, as a project would write it for MinkowskiEngine.

``MinkUNet34C()(ME.SparseTensor(features, coordinates)).F`` holds one row of logits a voxel.
"""

from __future__ import annotations

from typing import Any

from torch import nn

import geomops.sparsetensor as ME

ENCODER = ((32, 2), (64, 3), (128, 4), (256, 6))  # width, blocks
DECODER = ((256, 128), (128, 64), (96, 32), (96, 32))  # width, the skip's width


def conv_bn(cin: int, cout: int, size: int, stride: int = 1, kind: Any = ME.MinkowskiConvolution) -> list[nn.Module]:
    return [kind(cin, cout, kernel_size=size, stride=stride, dimension=3), ME.MinkowskiBatchNorm(cout)]


def unit(*args: Any) -> nn.Sequential:
    return nn.Sequential(*conv_bn(*args), ME.MinkowskiReLU(inplace=True))


class Block(nn.Module):
    def __init__(self, cin: int, cout: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*unit(cin, cout, 3), *conv_bn(cout, cout, 3))
        self.shortcut = nn.Identity() if cin == cout else nn.Sequential(*conv_bn(cin, cout, 1))
        self.relu = ME.MinkowskiReLU(inplace=True)

    def forward(self, x: ME.SparseTensor) -> ME.SparseTensor:
        return self.relu(self.body(x) + self.shortcut(x))


def blocks(cin: int, cout: int, count: int) -> nn.Sequential:
    return nn.Sequential(*(Block(cout if i else cin, cout) for i in range(count)))


class MinkUNet34C(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, width = unit(3, 32, 5), 32
        self.encode, self.up, self.decode = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for out, count in ENCODER:
            self.encode.append(nn.Sequential(unit(width, width, 2, 2), blocks(width, out, count)))
            width = out
        for out, skip in DECODER:
            self.up.append(unit(width, out, 2, 2, ME.MinkowskiConvolutionTranspose))
            self.decode.append(blocks(out + skip, out, 2))
            width = out
        self.head = ME.MinkowskiConvolution(width, 20, kernel_size=1, bias=True, dimension=3)

    def forward(self, x: ME.SparseTensor) -> ME.SparseTensor:
        x, skips = self.stem(x), []
        for stage in self.encode:
            skips.append(x)
            x = stage(x)
        for up, stage in zip(self.up, self.decode, strict=True):
            x = stage(ME.cat(up(x), skips.pop()))
        return self.head(x)
