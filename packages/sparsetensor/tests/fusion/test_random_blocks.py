"""Seeded random blocks give the same outputs, gradients and running statistics when they are fused."""

import copy
import random
from functools import partial

import pytest
import torch
from torch import nn

import geomops.sparsetensor as ME
from geomops.sparsetensor import explain_fusion, spconv


class RandomBlock(nn.Module):
    """Each step mostly takes the newest value, and sometimes an older one."""

    def __init__(self, draw, is_spconv):
        super().__init__()
        self.is_spconv, self.steps = is_spconv, []
        make = spconv.SubMConv2d if is_spconv else partial(ME.MinkowskiConvolution, dimension=2)
        self.convs = nn.ModuleList(make(8, 8, draw.choice((1, 3)), bias=draw.random() < 0.3) for _ in range(3))
        self.norms = nn.ModuleList((nn.BatchNorm1d if is_spconv else ME.MinkowskiBatchNorm)(8) for _ in range(3))
        relu = nn.ReLU if is_spconv else ME.MinkowskiReLU
        self.relus = nn.ModuleList([relu(), relu(), relu(inplace=True)])
        follows = {"conv": "norm", "norm": "add", "add": "relu", "relu": "conv", "iadd": "relu", "scale": "conv"}
        kind = "relu"
        for count in range(1, draw.randint(4, 14)):
            kind = follows[kind] if draw.random() < 0.6 else draw.choice(list(follows))
            source = count - 1 if draw.random() < 0.8 else draw.randrange(count)
            self.steps.append((kind, draw.randrange(3), source, draw.randrange(count), draw.random() < 0.5))

    def on_features(self, function, x):
        return x.replace_feature(function(x.features)) if self.is_spconv else function(x)

    def forward(self, x):
        values = [x]
        for kind, number, source, other, swapped in self.steps:
            y, z = values[source], values[other]
            if kind == "conv":
                y = self.convs[number](y)
            elif kind in ("norm", "relu"):
                y = self.on_features(getattr(self, kind + "s")[number], y)
            elif kind == "scale":
                y = self.on_features(lambda each: each * 0.5, y)
            elif kind == "iadd":
                y += z
            elif self.is_spconv and number:
                y = y.replace_feature(z.features + y.features if swapped else y.features + z.features)
            else:
                y = z + y if swapped else y + z
            values.append(y)
        return values[-1]


@pytest.mark.parametrize("is_spconv", [False, True])
def test_random_blocks(make_input, results, pair, assert_matches, assert_same, is_spconv):
    fused_blocks = 0
    for seed in range(60):
        fused, plain = pair(RandomBlock(random.Random(seed), is_spconv))
        fused_blocks += "fused" in explain_fusion(fused)
        make, features = make_input(plain, rows=30)
        try:
            results(copy.deepcopy(plain), make, features)
        except RuntimeError:  # it writes to a value that its own backward needs
            with torch.no_grad():
                for actual, expected in zip(*(results(each, make, features) for each in (fused, plain)), strict=True):
                    assert_matches(actual, expected, 1e-9)
        else:
            assert_same(fused, plain, rows=30)
    assert fused_blocks > 40
