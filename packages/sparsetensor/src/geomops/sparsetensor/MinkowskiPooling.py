"""The pooling layers, which MinkowskiEngine projects import from this path."""

from typing import TYPE_CHECKING

from .minkowski.functions import MinkowskiDirectMaxPoolingFunction
from .minkowski.global_pooling import (
    MinkowskiGlobalAvgPooling,
    MinkowskiGlobalMaxPooling,
    MinkowskiGlobalPooling,
    MinkowskiGlobalSumPooling,
)
from .minkowski.left_out import explain_missing
from .minkowski.pooling import (
    MinkowskiAvgPooling,
    MinkowskiMaxPooling,
    MinkowskiPoolingBase,
    MinkowskiPoolingTranspose,
    MinkowskiSumPooling,
)

__all__ = [
    "MinkowskiAvgPooling",
    "MinkowskiDirectMaxPoolingFunction",
    "MinkowskiGlobalAvgPooling",
    "MinkowskiGlobalMaxPooling",
    "MinkowskiGlobalPooling",
    "MinkowskiGlobalSumPooling",
    "MinkowskiMaxPooling",
    "MinkowskiPoolingBase",
    "MinkowskiPoolingTranspose",
    "MinkowskiSumPooling",
]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__, __package__)
