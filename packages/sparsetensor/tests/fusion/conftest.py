"""Runs a fused model beside its plain self. Every block here takes eight channels in 2-D."""

import copy

import pytest
import torch
from torch import nn

import geomops.sparsetensor as ME
from geomops.sparsetensor import spconv


@pytest.fixture
def make_input(device):
    """Gives a function from features to the model's kind of tensor, and features for it."""

    def make(model, rows=90, dtype=torch.float64, repeats=False):
        cells = torch.randint(200, [rows]) if repeats else torch.randperm(200)[:rows]
        indices = torch.stack([cells % 2, cells // 2 % 10, cells // 20], 1).int().to(device)
        features = torch.randn(rows, 8, dtype=dtype, device=device)
        if any(isinstance(each, spconv.SparseModule) for each in model.modules()):
            return lambda features: spconv.SparseConvTensor(features, indices, [10, 10], 2), features
        return lambda features: ME.SparseTensor(features, indices), features

    return make


@pytest.fixture
def pair(device):
    """Gives a fused copy of a model, and the model, whose norms no longer have their neutral first values."""

    def make(model, dtype=torch.float64):
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d | nn.SyncBatchNorm):
                for value in (module.weight, module.bias, module.running_mean, module.running_var):
                    value.data.uniform_(0.5, 1.5)
        return ME.fuse(copy.deepcopy(model.to(device, dtype))), model

    return make


@pytest.fixture
def results():
    """Gives a model's output, its input afterwards, all gradients, and the running statistics."""

    def run(model, make, features):
        model.zero_grad()
        leaf = features.clone().requires_grad_()
        x = make(leaf * 1)
        out = model(x).features
        if out.requires_grad:
            out.backward(out.detach().cos())
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in (leaf, *model.parameters())]
        return [out, x.features, *gradients, *model.buffers()]

    return run


@pytest.fixture
def assert_same(make_input, results, assert_matches):
    """Compares two models in each mode, with and without gradients."""

    def check(fused, plain, modes=(True, False), with_gradients=(True, False), **options):
        arguments = make_input(plain, **options)
        for training in modes:
            for gradients in with_gradients:
                fused.train(training), plain.train(training)
                with torch.set_grad_enabled(gradients):
                    pairs = zip(results(fused, *arguments), results(plain, *arguments), strict=True)
                for actual, expected in pairs:
                    assert actual.dtype == expected.dtype
                    assert_matches(actual, expected, 1e-9)

    return check
