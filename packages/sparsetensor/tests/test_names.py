"""Import paths, and the names that are left out."""

import importlib
import pickle

import pytest
import torch
from torch import nn

import geomops.sparsetensor as ME

REPEATED = {
    "MinkowskiOps": ["cat", "MinkowskiLinear", "to_sparse", "SparseTensor"],
    "MinkowskiPooling": [
        name for name in ME.__all__ if "Pooling" in name and name not in ("MinkowskiPooling", "PoolingMode")
    ],
}


@pytest.mark.parametrize("path", ["utils", "modules", "modules.resnet_block", "MinkowskiFunctional", *REPEATED])
def test_submodules_are_attributes_too(path):
    module = importlib.import_module(f"geomops.sparsetensor.{path}")
    parent, _, name = f"geomops.sparsetensor.{path}".rpartition(".")
    assert getattr(importlib.import_module(parent), name) is module
    assert all(hasattr(module, each) for each in module.__all__)
    assert all(getattr(module, each) is getattr(ME, each) for each in REPEATED.get(path, []))


def test_pickles_name_no_private_module():
    classes = [getattr(ME, name) for name in ME.__all__ if isinstance(getattr(ME, name), type)]
    assert ME.MinkowskiConvolution in classes
    for each in classes:
        assert b"sparsetensor._" not in pickle.dumps(each)
        assert pickle.loads(pickle.dumps(each)) is each


def test_small_names():
    assert ME.is_cuda_available() == torch.cuda.is_available()
    assert ME.MinkowskiNetwork(3).D == 3
    assert isinstance(ME.MinkowskiModuleBase(), nn.Module)


@pytest.mark.parametrize(
    ("path", "name", "instead"),
    [
        ("", "MinkowskiConvolutionFunction", "MinkowskiConvolution"),
        ("", "CoordsManager", "CoordinateManager"),
        ("", "convert_to_int_list", "lists of ints"),
        (".utils", "gradcheck", "torch.autograd.gradcheck"),
        (".modules", "senet_block", "MinkowskiGlobalPooling"),
    ],
)
def test_a_name_that_is_left_out_says_what_to_use(path, name, instead):
    module, message = importlib.import_module(f"geomops.sparsetensor{path}"), f"{name} is left out.*{instead}"
    with pytest.raises(AttributeError, match=message):
        getattr(module, name)
    with pytest.raises(ImportError, match=name):
        exec(f"from {module.__name__} import {name}")


def test_other_missing_names(on_line):
    with pytest.raises(AttributeError, match="has no attribute 'misspelt'"):
        ME.misspelt  # noqa: B018
    with pytest.raises(AttributeError, match="use coordinate_map_key"):
        on_line().coords_key  # noqa: B018
