"""`geomops.correlation`'s sampler, under the name that existing projects import."""

from .spatial_correlation_sampler import SpatialCorrelationSampler, spatial_correlation_sample

__all__ = ["SpatialCorrelationSampler", "spatial_correlation_sample"]
