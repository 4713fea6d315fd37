"""Cost volumes for optical flow and stereo in PyTorch, on CPU and CUDA."""

from ._correlation import spatial_correlation_sample
from ._lookup import correlation_lookup
from ._runtime.storage import keep_stored_names as _keep_stored_names
from .blocks import AlternateCorrBlock, CorrBlock, CorrBlock1D
from .layers import Correlation, SpatialCorrelationSampler

__version__ = "0.2.0"

__all__ = [
    "AlternateCorrBlock",
    "CorrBlock",
    "CorrBlock1D",
    "Correlation",
    "SpatialCorrelationSampler",
    "correlation_lookup",
    "spatial_correlation_sample",
]

_keep_stored_names(globals())
