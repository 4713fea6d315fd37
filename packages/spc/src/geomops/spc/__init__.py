"""Structured point clouds for PyTorch, on CPU and CUDA: octrees, with queries, convolutions and ray tracing."""

from ._clouds import unbatched_pointcloud_to_spc
from ._convolution import conv3d, conv_transpose3d, neighbour_table
from ._corners import unbatched_make_dual, unbatched_make_trinkets
from ._grids import feature_grids_to_spc, to_dense
from ._interpolation import coords_to_trilinear, coords_to_trilinear_coeffs, unbatched_interpolate_trilinear
from ._mesh import unbatched_mesh_to_spc
from ._octrees import create_dense_spc, generate_points, random_spc_octrees, scan_octrees, unbatched_points_to_octree
from ._packs import (
    cumprod,
    cumsum,
    diff,
    exponential_integration,
    mark_first_hit,
    mark_pack_boundaries,
    prod_reduce,
    sum_reduce,
)
from ._points import (
    bits_to_uint8,
    morton_to_points,
    points_to_corners,
    points_to_morton,
    quantize_points,
    uint8_bits_sum,
    uint8_to_bits,
    unbatched_get_level_points,
)
from ._query import unbatched_query
from ._rays import unbatched_raytrace
from ._runtime.storage import keep_stored_names as _keep_stored_names
from .batch import Spc
from .engine.convolution import convolve
from .engine.table import NeighbourTable
from .layers import Conv3d, ConvTranspose3d

__version__ = "0.2.0"

__all__ = [
    "Conv3d",
    "ConvTranspose3d",
    "NeighbourTable",
    "Spc",
    "bits_to_uint8",
    "conv3d",
    "conv_transpose3d",
    "convolve",
    "coords_to_trilinear",
    "coords_to_trilinear_coeffs",
    "create_dense_spc",
    "cumprod",
    "cumsum",
    "diff",
    "exponential_integration",
    "feature_grids_to_spc",
    "generate_points",
    "mark_first_hit",
    "mark_pack_boundaries",
    "morton_to_points",
    "neighbour_table",
    "points_to_corners",
    "points_to_morton",
    "prod_reduce",
    "quantize_points",
    "random_spc_octrees",
    "scan_octrees",
    "sum_reduce",
    "to_dense",
    "uint8_bits_sum",
    "uint8_to_bits",
    "unbatched_get_level_points",
    "unbatched_interpolate_trilinear",
    "unbatched_make_dual",
    "unbatched_make_trinkets",
    "unbatched_mesh_to_spc",
    "unbatched_pointcloud_to_spc",
    "unbatched_points_to_octree",
    "unbatched_query",
    "unbatched_raytrace",
]

_keep_stored_names(globals(), plain=[NeighbourTable, Spc], moved={"_engine": "engine.convolution"})
