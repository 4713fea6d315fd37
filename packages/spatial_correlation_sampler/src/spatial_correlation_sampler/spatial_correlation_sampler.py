"""The module that pickled models name."""

from geomops.correlation import SpatialCorrelationSampler, spatial_correlation_sample

__all__ = ["SpatialCorrelationSampler", "spatial_correlation_sample"]
