"""Names that MinkowskiEngine projects import from this path. All of them are at the top level too."""

from typing import TYPE_CHECKING

from .minkowski.conversions import (
    MinkowskiToDenseTensor,
    MinkowskiToFeature,
    MinkowskiToSparseTensor,
    dense_coordinates,
    to_sparse,
    to_sparse_all,
)
from .minkowski.field import TensorField
from .minkowski.left_out import explain_missing
from .minkowski.ops import (
    MinkowskiStackCat,
    MinkowskiStackMean,
    MinkowskiStackSum,
    MinkowskiStackVar,
    cat,
    mean,
    sum,
    var,
)
from .minkowski.pointwise import MinkowskiLinear
from .minkowski.tensor import SparseTensor

__all__ = [
    "MinkowskiLinear",
    "MinkowskiStackCat",
    "MinkowskiStackMean",
    "MinkowskiStackSum",
    "MinkowskiStackVar",
    "MinkowskiToDenseTensor",
    "MinkowskiToFeature",
    "MinkowskiToSparseTensor",
    "SparseTensor",
    "TensorField",
    "cat",
    "dense_coordinates",
    "mean",
    "sum",
    "to_sparse",
    "to_sparse_all",
    "var",
]

_sum = sum  # its name in MinkowskiEngine's file

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__, __package__)
