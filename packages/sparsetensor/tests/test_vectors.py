"""The cases that were recorded from MinkowskiEngine: results, their coordinates, and gradients."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import geomops.sparsetensor as ME
from geomops.sparsetensor import reference
from geomops.sparsetensor.modules.resnet_block import BasicBlock, Bottleneck

VECTORS = Path(__file__).with_name("sparsetensor.npz")
with np.load(VECTORS) as file:
    OPS = {key.removesuffix("/args"): json.loads(str(file[key]))["op"] for key in file.files if key.endswith("/args")}

UNTESTED = set(OPS)


def cases(*ops):
    """Parametrises a test by the cases whose op has one of these in its name."""
    chosen = [name for name, op in OPS.items() if any(each in op for each in ops)]
    UNTESTED.difference_update(chosen)
    return pytest.mark.parametrize("case", chosen, indirect=True)


class Case:
    def __init__(self, args, tensors, assert_matches):
        self.args, self.tensors, self.kwargs = args, tensors, dict(args.get("kwargs", {}))
        self.assert_matches = assert_matches
        self.tolerance = 2e-4 if args["op"] in ("UNet", "Neck") else 2e-5
        self.leaves = {
            f"grad_{name}": tensors[name].requires_grad_() for name in ("feats", "feats2") if name in tensors
        }

    def __getitem__(self, name):
        return self.tensors[name]

    def input(self, number="", **options):
        stride = self.args.get("tensor_stride", 1)
        return ME.SparseTensor(self[f"feats{number}"], self[f"coords{number}"], stride, **options)

    def mode(self):
        return ME.SparseTensorQuantizationMode[self.args["quantization_mode"]]

    def loaded(self, module):
        state = {name.removeprefix("state."): self[name] for name in self.tensors if name.startswith("state.")}
        module.to(self["feats"].device).load_state_dict(state)
        self.leaves |= {f"grad.{name}": parameter for name, parameter in module.named_parameters()}
        return module

    def layer(self):
        if "mode" in self.kwargs:
            self.kwargs["mode"] = ME.PoolingMode[self.kwargs["mode"]]
        if "region_type" in self.args:
            settings = {name: self.kwargs[name] for name in ("kernel_size", "stride", "dilation", "dimension")}
            region = ME.RegionType[self.args["region_type"]]
            self.kwargs["kernel_generator"] = ME.KernelGenerator(region_type=region, **settings)
        return self.loaded(getattr(ME, self.args["op"])(**self.kwargs))

    def match(self, actual, name):
        self.assert_matches(actual, self[name], self.tolerance)

    def check(self, result, name="out_feats"):
        """Compares a tensor, field or matrix with the recorded one, and then every recorded gradient."""
        features = result if isinstance(result, torch.Tensor) else result.F
        if "out_stride" in self.args:
            assert result.tensor_stride == self.args["out_stride"]
        if self.args.get("ordered") is False:
            rows = reference.find(result.C, self["out_coords"])
            assert sorted(rows.tolist()) == list(range(len(result)))
            features = features[rows]
        elif "out_coords" in self.tensors:
            self.match(result.C, "out_coords")
        self.match(features, name)
        recorded = [name for name in self.tensors if name.startswith("grad") and name != "grad_out"]
        if recorded:
            gradients = torch.autograd.grad(
                features, [self.leaves[name] for name in recorded], self["grad_out"], materialize_grads=True
            )
            for gradient, name in zip(gradients, recorded, strict=True):
                self.match(gradient, name)


@pytest.fixture
def case(request, device, load_vectors, assert_matches):
    return Case(*load_vectors(VECTORS, request.param, device), assert_matches)


@cases("Convolution", "Pooling", "InstanceNorm")
def test_layers(case):
    x, target = case.input(), None
    if "target" in case.args:
        coordinates = case["target_coords"]
        target = ME.SparseTensor(
            coordinates.float(), coordinates, case.args["out_stride"], coordinate_manager=x.coordinate_manager
        )
    case.check(case.layer()(x, target) if case.args.get("target") == "argument" else case.layer()(x))


@cases("Broadcast")
def test_broadcasts(case):
    x = case.input()
    key = ME.MinkowskiGlobalSumPooling()(x).coordinate_map_key
    pooled = ME.SparseTensor(case["feats2"], coordinate_map_key=key, coordinate_manager=x.coordinate_manager)
    case.check(case.layer()(x, pooled))


@cases("Pruning", "Interpolation")
def test_layers_with_a_second_argument(case):
    case.check(case.layer()(case.input(), case["mask" if "mask" in case.tensors else "query"]))


@cases("__", "Union")
def test_unions(case):
    a = case.input()
    b = case.input("2", coordinate_manager=a.coordinate_manager)
    case.check(case.layer()(a, b) if "Union" in case.args["op"] else getattr(a, case.args["op"])(b))


@cases("SparseTensor")
def test_merging(case):
    x = case.input(quantization_mode=case.mode())
    case.check(x)
    case.match(x.unique_index, "unique_index")
    case.match(x.inverse_mapping, "inverse_mapping")


@cases("sparse_quantize")
def test_quantization(case, device):
    arrays = [case[name].detach().cpu().numpy() for name in ("points", "feats", "labels") if name in case.tensors]
    results = ME.utils.sparse_quantize(*arrays, **case.kwargs, device=device)
    names = "out_coords", "out_feats", "out_labels", "unique_index", "inverse_mapping"
    for result, name in zip(results, [name for name in names if name in case.tensors], strict=True):
        case.match(torch.as_tensor(result), name)


@cases("collate")
def test_collation(case):
    samples = [
        [each.detach().cpu().numpy() for each in case[name].split(case.args["sizes"])]
        for name in ("points", "feats", "labels")
    ]
    for result, name in zip(ME.utils.sparse_collate(*samples), ("out_coords", "out_feats", "out_labels"), strict=True):
        case.match(result, name)


@cases("decompose")
def test_decomposition(case):
    coordinates, features = case.input().decomposed_coordinates_and_features
    assert [len(each) for each in features] == case.args["sizes"]
    rows = reference.find(ME.utils.batched_coordinates(coordinates), case["out_coords"].cpu())
    assert sorted(rows.tolist()) == list(range(len(rows)))
    case.match(torch.cat(features)[rows], "out_feats")


@cases("features_at_coordinates")
def test_features_at_coordinates(case):
    case.check(case.input().features_at_coordinates(case["query"]))


@cases("dense")
def test_dense(case):
    if "min_coordinate" in case.kwargs:
        case.kwargs["min_coordinate"] = torch.IntTensor(case.kwargs["min_coordinate"])
    array, least, stride = case.input().dense(**case.kwargs)
    case.check(array)
    case.match(least, "out_min")
    assert stride.tolist() == case.args["tensor_stride"]


@cases("to_sparse")
def test_to_sparse(case):
    case.check(ME.to_sparse(case["feats"]))


@cases("TensorField.sparse", "splat")
def test_from_a_field(case):
    field = ME.TensorField(case["feats"], case["coords"])
    case.check(
        field.splat() if case.args["op"] == "splat" else field.sparse(**case.kwargs, quantization_mode=case.mode())
    )


@cases("slice", "interpolate")
def test_back_to_a_field(case):
    field = ME.TensorField(case["feats"], case["coords"])
    x, pool = field.sparse(case.args["stride"]), case.args["pool"]
    x = ME.MinkowskiSumPooling(pool, pool, dimension=field.D)(x) if pool > 1 else x
    case.check(getattr(x, case.args["op"])(field))


def unit(kind, in_channels, out_channels, size, stride):
    convolution = kind(in_channels, out_channels, size, stride, dimension=3)
    return nn.Sequential(convolution, ME.MinkowskiBatchNorm(out_channels), ME.MinkowskiReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = unit(ME.MinkowskiConvolution, 3, 8, 5, 1)
        self.down1 = unit(ME.MinkowskiConvolution, 8, 8, 2, 2)
        self.block1 = BasicBlock(8, 8, dimension=3)
        self.block2 = BasicBlock(
            8, 12, stride=2, downsample=unit(ME.MinkowskiConvolution, 8, 12, 1, 2)[:2], dimension=3
        )
        self.up2 = unit(ME.MinkowskiConvolutionTranspose, 12, 8, 3, 2)
        self.block3 = Bottleneck(16, 4, dilation=2, dimension=3)
        self.up1 = unit(ME.MinkowskiConvolutionTranspose, 16, 8, 2, 2)
        self.head = ME.MinkowskiConvolution(16, 4, 1, bias=True, dimension=3)

    def forward(self, x):
        fine = self.stem(x)
        middle = self.block1(self.down1(fine))
        middle = self.block3(ME.cat(self.up2(self.block2(middle)), middle))
        return self.head(ME.cat(self.up1(middle), fine))


@cases("UNet")
def test_unet(case):
    model = case.loaded(UNet())
    case.match(model.eval()(case.input()).F, "out_feats")
    case.check(model.train()(case.input()), "out_feats_train")


class Neck(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = ME.MinkowskiConvolution(3, 4, 3, 2, dimension=3)
        self.up = ME.MinkowskiGenerativeConvolutionTranspose(4, 3, 2, 2, dimension=3)
        self.head = ME.MinkowskiConvolution(3, 2, 3, dimension=3)

    def forward(self, x):
        coarse = self.down(x)
        y = x + self.up(coarse)
        return self.head(ME.MinkowskiPruning()(y, coarse.features_at_coordinates(y.C.float())[:, 0] > 0))


@cases("Neck")
def test_neck(case):
    case.check(case.loaded(Neck())(case.input()))


def test_every_case_has_a_test():
    assert OPS
    assert not UNTESTED
