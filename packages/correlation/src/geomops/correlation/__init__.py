"""Cost volumes for optical flow and stereo in PyTorch, on CPU and CUDA."""

from ._correlation import Correlation, SpatialCorrelationSampler, spatial_correlation_sample

__version__ = "0.1.0"

__all__ = ["Correlation", "SpatialCorrelationSampler", "spatial_correlation_sample"]

# Pickles name a class by its module, and only this one is public.
for _class in (Correlation, SpatialCorrelationSampler):
    _class.__module__ = __name__
