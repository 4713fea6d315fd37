"""Sparse tensors and convolutions for PyTorch, on CPU and CUDA: ``import geomops.sparsetensor as ME``."""

from typing import TYPE_CHECKING

import torch

from . import MinkowskiFunctional, MinkowskiOps, MinkowskiPooling, modules, utils
from ._runtime.storage import keep_stored_names as _keep_stored_names
from .engine.convolution import convolve
from .engine.table import NeighbourTable
from .fusion.folding import fold_batch_norm
from .fusion.fusing import explain_fusion, fuse
from .minkowski.channelwise import MinkowskiChannelwiseConvolution, MinkowskiDepthwiseConvolution
from .minkowski.conversions import (
    MinkowskiInterpolation,
    MinkowskiToDenseTensor,
    MinkowskiToFeature,
    MinkowskiToSparseTensor,
    dense_coordinates,
    to_sparse,
    to_sparse_all,
)
from .minkowski.convolution import (
    MinkowskiConvolution,
    MinkowskiConvolutionTranspose,
    MinkowskiGenerativeConvolutionTranspose,
)
from .minkowski.enums import (
    BroadcastMode,
    CoordinateMapType,
    GPUMemoryAllocatorType,
    MinkowskiAlgorithm,
    PoolingMode,
    RegionType,
    SparseTensorOperationMode,
    SparseTensorQuantizationMode,
)
from .minkowski.field import TensorField
from .minkowski.functions import (
    MinkowskiDirectMaxPoolingFunction,
    MinkowskiInterpolationFunction,
    MinkowskiSPMMAverageFunction,
    MinkowskiSPMMFunction,
)
from .minkowski.global_pooling import (
    MinkowskiBroadcast,
    MinkowskiBroadcastAddition,
    MinkowskiBroadcastConcatenation,
    MinkowskiBroadcastMultiplication,
    MinkowskiGlobalAvgPooling,
    MinkowskiGlobalMaxPooling,
    MinkowskiGlobalPooling,
    MinkowskiGlobalSumPooling,
)
from .minkowski.kernel import KernelGenerator
from .minkowski.keys import CoordinateMapKey
from .minkowski.left_out import explain_missing as _explain_missing
from .minkowski.manager import CoordinateManager
from .minkowski.network import MinkowskiModuleBase, MinkowskiNetwork
from .minkowski.normalization import MinkowskiBatchNorm, MinkowskiInstanceNorm, MinkowskiSyncBatchNorm
from .minkowski.ops import (
    MinkowskiPruning,
    MinkowskiStackCat,
    MinkowskiStackMean,
    MinkowskiStackSum,
    MinkowskiStackVar,
    MinkowskiUnion,
    cat,
    mean,
    sum,
    var,
)
from .minkowski.paths import add_modules as _add_modules
from .minkowski.pointwise import (
    MinkowskiAlphaDropout,
    MinkowskiCELU,
    MinkowskiDropout,
    MinkowskiELU,
    MinkowskiGELU,
    MinkowskiHardshrink,
    MinkowskiHardsigmoid,
    MinkowskiHardswish,
    MinkowskiHardtanh,
    MinkowskiLeakyReLU,
    MinkowskiLinear,
    MinkowskiLogSigmoid,
    MinkowskiLogSoftmax,
    MinkowskiPReLU,
    MinkowskiReLU,
    MinkowskiReLU6,
    MinkowskiRReLU,
    MinkowskiSELU,
    MinkowskiSigmoid,
    MinkowskiSiLU,
    MinkowskiSinusoidal,
    MinkowskiSoftmax,
    MinkowskiSoftmin,
    MinkowskiSoftplus,
    MinkowskiSoftshrink,
    MinkowskiSoftsign,
    MinkowskiTanh,
    MinkowskiTanhshrink,
    MinkowskiThreshold,
)
from .minkowski.pooling import MinkowskiAvgPooling, MinkowskiMaxPooling, MinkowskiPoolingTranspose, MinkowskiSumPooling
from .minkowski.settings import (
    clear_global_coordinate_manager,
    global_coordinate_manager,
    set_global_coordinate_manager,
    set_gpu_allocator,
    set_sparse_tensor_operation_mode,
    sparse_tensor_operation_mode,
)
from .minkowski.spmm import spmm
from .minkowski.tensor import SparseTensor

__version__ = "0.2.0"

__all__ = [
    "BroadcastMode",
    "CoordinateManager",
    "CoordinateMapKey",
    "CoordinateMapType",
    "GPUMemoryAllocatorType",
    "KernelGenerator",
    "MinkowskiAlgorithm",
    "MinkowskiAlphaDropout",
    "MinkowskiAvgPooling",
    "MinkowskiBatchNorm",
    "MinkowskiBroadcast",
    "MinkowskiBroadcastAddition",
    "MinkowskiBroadcastConcatenation",
    "MinkowskiBroadcastMultiplication",
    "MinkowskiCELU",
    "MinkowskiChannelwiseConvolution",
    "MinkowskiConvolution",
    "MinkowskiConvolutionTranspose",
    "MinkowskiDepthwiseConvolution",
    "MinkowskiDirectMaxPoolingFunction",
    "MinkowskiDropout",
    "MinkowskiELU",
    "MinkowskiFunctional",
    "MinkowskiGELU",
    "MinkowskiGenerativeConvolutionTranspose",
    "MinkowskiGlobalAvgPooling",
    "MinkowskiGlobalMaxPooling",
    "MinkowskiGlobalPooling",
    "MinkowskiGlobalSumPooling",
    "MinkowskiHardshrink",
    "MinkowskiHardsigmoid",
    "MinkowskiHardswish",
    "MinkowskiHardtanh",
    "MinkowskiInstanceNorm",
    "MinkowskiInterpolation",
    "MinkowskiInterpolationFunction",
    "MinkowskiLeakyReLU",
    "MinkowskiLinear",
    "MinkowskiLogSigmoid",
    "MinkowskiLogSoftmax",
    "MinkowskiMaxPooling",
    "MinkowskiModuleBase",
    "MinkowskiNetwork",
    "MinkowskiOps",
    "MinkowskiPReLU",
    "MinkowskiPooling",
    "MinkowskiPoolingTranspose",
    "MinkowskiPruning",
    "MinkowskiRReLU",
    "MinkowskiReLU",
    "MinkowskiReLU6",
    "MinkowskiSELU",
    "MinkowskiSPMMAverageFunction",
    "MinkowskiSPMMFunction",
    "MinkowskiSiLU",
    "MinkowskiSigmoid",
    "MinkowskiSinusoidal",
    "MinkowskiSoftmax",
    "MinkowskiSoftmin",
    "MinkowskiSoftplus",
    "MinkowskiSoftshrink",
    "MinkowskiSoftsign",
    "MinkowskiStackCat",
    "MinkowskiStackMean",
    "MinkowskiStackSum",
    "MinkowskiStackVar",
    "MinkowskiSumPooling",
    "MinkowskiSyncBatchNorm",
    "MinkowskiTanh",
    "MinkowskiTanhshrink",
    "MinkowskiThreshold",
    "MinkowskiToDenseTensor",
    "MinkowskiToFeature",
    "MinkowskiToSparseTensor",
    "MinkowskiUnion",
    "NeighbourTable",
    "PoolingMode",
    "RegionType",
    "SparseTensor",
    "SparseTensorOperationMode",
    "SparseTensorQuantizationMode",
    "TensorField",
    "cat",
    "clear_global_coordinate_manager",
    "convolve",
    "dense_coordinates",
    "explain_fusion",
    "fold_batch_norm",
    "fuse",
    "global_coordinate_manager",
    "is_cuda_available",
    "mean",
    "modules",
    "set_global_coordinate_manager",
    "set_gpu_allocator",
    "set_sparse_tensor_operation_mode",
    "sparse_tensor_operation_mode",
    "spmm",
    "sum",
    "to_sparse",
    "to_sparse_all",
    "utils",
    "var",
]


def is_cuda_available() -> bool:
    """Whether torch finds a GPU. ``python -m geomops.sparsetensor`` says whether this build can use it."""
    return torch.cuda.is_available()


_add_modules(__name__)
_keep_stored_names(
    globals(),
    plain=[CoordinateManager, CoordinateMapKey, NeighbourTable, SparseTensor, TensorField],
    moved={
        "_batch_norm": "minkowski.normalization",
        "_collate": "minkowski.collate",
        "_combining": "minkowski.ops",
        "_conversions": "minkowski.conversions",
        "_engine": "engine.convolution",
        "_folding": "fusion.folding",
        "_manager": "minkowski.settings",
        "_products": "minkowski.spmm",
        "_quantize": "minkowski.quantize",
    },
)

if not TYPE_CHECKING:
    __getattr__ = _explain_missing(__name__)
