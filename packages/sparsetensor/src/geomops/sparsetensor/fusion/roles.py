"""The layers and functions of torch and of both APIs that fusion knows."""

from __future__ import annotations

import operator
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import MinkowskiFunctional
from .._core.norm import BATCH_NORMS
from .._core.runs import Api
from ..minkowski import stages as minkowski
from ..minkowski.pointwise import MinkowskiReLU
from ..minkowski.tensor import SparseTensor
from ..spconv import modules
from ..spconv import stages as spconv
from ..spconv.tensor import SparseConvTensor


class Role(Enum):
    CONVOLUTION = auto()
    NORM = auto()
    RELU = auto()
    ADD = auto()
    ADD_IN_PLACE = auto()
    FEATURES = auto()  # x.features
    REPLACE = auto()  # x.replace_feature(features)
    OTHER = auto()  # which may do anything


class Known(NamedTuple):
    """What a layer or function does, and to which class of tensor. `inner` names the torch module that does it."""

    role: Role
    kind: type = Tensor
    inner: str | None = None


APIS: dict[type, Api] = {SparseTensor: minkowski.API, SparseConvTensor: spconv.API}

LAYERS: dict[type, Known] = {
    **dict.fromkeys(minkowski.CONVOLUTIONS, Known(Role.CONVOLUTION, SparseTensor)),
    **dict.fromkeys(spconv.CONVOLUTIONS, Known(Role.CONVOLUTION, SparseConvTensor)),
    **dict.fromkeys(minkowski.NORMS, Known(Role.NORM, SparseTensor, "bn")),
    **dict.fromkeys(BATCH_NORMS, Known(Role.NORM)),
    modules.SparseBatchNorm: Known(Role.NORM, SparseConvTensor),
    MinkowskiReLU: Known(Role.RELU, SparseTensor, "module"),
    modules.SparseReLU: Known(Role.RELU, SparseConvTensor),
    nn.ReLU: Known(Role.RELU),
}
IDENTITIES = nn.Identity, modules.Identity

# By identity, since not every callable can be hashed.
FUNCTIONS: dict[int, Known] = {
    **{id(each): Known(Role.RELU) for each in (torch.relu, torch.relu_, nn.functional.relu)},
    id(MinkowskiFunctional.relu): Known(Role.RELU, SparseTensor),
    id(torch.add): Known(Role.ADD),
    id(operator.add): Known(Role.ADD, object),
    id(operator.iadd): Known(Role.ADD_IN_PLACE, object),
}
METHODS = {
    "relu": Known(Role.RELU),
    "relu_": Known(Role.RELU),
    "add": Known(Role.ADD),
    "add_": Known(Role.ADD_IN_PLACE),
    "replace_feature": Known(Role.REPLACE, SparseConvTensor),
}
FEATURES = {"features": tuple(APIS), "F": (SparseTensor,)}  # the attribute, and the classes that have it
UNKNOWN = Known(Role.OTHER, object)


def convolutions_in(module: nn.Module) -> list[Any]:
    return [each for each in module.modules() if LAYERS.get(type(each), UNKNOWN).role is Role.CONVOLUTION]


def depends_on_other_maps(layer: Any) -> bool:
    """Whether a layer's output goes to a map that its manager's earlier layers chose, or chooses one for later ones."""
    return type(layer) in minkowski.CONVOLUTIONS and (layer.is_transpose or layer.expand_coordinates)
