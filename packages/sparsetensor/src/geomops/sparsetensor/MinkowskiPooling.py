"""The pooling layers, which MinkowskiEngine projects import from this path. All of them are at the top level too."""

from .minkowski.global_pooling import (
    MinkowskiGlobalAvgPooling,
    MinkowskiGlobalMaxPooling,
    MinkowskiGlobalPooling,
    MinkowskiGlobalSumPooling,
)
from .minkowski.pooling import MinkowskiAvgPooling, MinkowskiMaxPooling, MinkowskiPoolingTranspose, MinkowskiSumPooling

__all__ = [
    "MinkowskiAvgPooling",
    "MinkowskiGlobalAvgPooling",
    "MinkowskiGlobalMaxPooling",
    "MinkowskiGlobalPooling",
    "MinkowskiGlobalSumPooling",
    "MinkowskiMaxPooling",
    "MinkowskiPoolingTranspose",
    "MinkowskiSumPooling",
]
