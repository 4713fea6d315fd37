"""Names that MinkowskiEngine projects import from this path. All of them are at the top level too."""

from ._combining import MinkowskiStackCat, MinkowskiStackMean, MinkowskiStackSum, MinkowskiStackVar, cat, mean, sum, var
from ._conversions import (
    MinkowskiToDenseTensor,
    MinkowskiToFeature,
    MinkowskiToSparseTensor,
    dense_coordinates,
    to_sparse,
    to_sparse_all,
)
from ._nonlinearities import MinkowskiLinear
from ._sparse_tensor import SparseTensor
from ._tensor_field import TensorField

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
