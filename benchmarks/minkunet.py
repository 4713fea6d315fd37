"""MinkUNet34C, as a user of MinkowskiEngine writes it: only the import differs."""

from __future__ import annotations

from torch import nn

import geomops.sparsetensor as ME
from geomops.sparsetensor.modules.resnet_block import BasicBlock

STEM = 32
ENCODER = ((32, 2), (64, 3), (128, 4), (256, 6))  # channels and blocks
DECODER = ((256, 2), (128, 2), (96, 2), (96, 2))


def unit(convolution: nn.Module, channels: int) -> nn.Sequential:
    return nn.Sequential(convolution, ME.MinkowskiBatchNorm(channels), ME.MinkowskiReLU(inplace=True))


def stage(inputs: int, channels: int, blocks: int) -> nn.Sequential:
    shortcut = None
    if inputs != channels:
        shortcut = nn.Sequential(
            ME.MinkowskiConvolution(inputs, channels, kernel_size=1, dimension=3), ME.MinkowskiBatchNorm(channels)
        )
    first = BasicBlock(inputs, channels, downsample=shortcut, dimension=3)
    return nn.Sequential(first, *(BasicBlock(channels, channels, dimension=3) for _ in range(blocks - 1)))


class MinkUNet34C(nn.Module):
    """With 3 inputs and 20 classes it has 37,856,052 parameters."""

    def __init__(self, inputs: int = 3, classes: int = 20) -> None:
        super().__init__()
        self.stem = unit(ME.MinkowskiConvolution(inputs, STEM, kernel_size=5, dimension=3), STEM)
        self.downs, self.encoders = nn.ModuleList(), nn.ModuleList()
        self.ups, self.decoders = nn.ModuleList(), nn.ModuleList()
        width, skips = STEM, []
        for channels, blocks in ENCODER:
            skips.append(width)
            self.downs.append(unit(ME.MinkowskiConvolution(width, width, kernel_size=2, stride=2, dimension=3), width))
            self.encoders.append(stage(width, channels, blocks))
            width = channels
        for channels, blocks in DECODER:
            up = ME.MinkowskiConvolutionTranspose(width, channels, kernel_size=2, stride=2, dimension=3)
            self.ups.append(unit(up, channels))
            self.decoders.append(stage(channels + skips.pop(), channels, blocks))
            width = channels
        self.head = ME.MinkowskiConvolution(width, classes, kernel_size=1, bias=True, dimension=3)

    def forward(self, x: ME.SparseTensor) -> ME.SparseTensor:
        out, skips = self.stem(x), []
        for down, encoder in zip(self.downs, self.encoders, strict=True):
            skips.append(out)
            out = encoder(down(out))
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            out = decoder(ME.cat(up(out), skips.pop()))
        return self.head(out)
