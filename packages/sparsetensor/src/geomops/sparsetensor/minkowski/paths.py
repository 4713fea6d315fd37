"""A module for each of MinkowskiEngine's files that has no file here, so that projects can import from its path."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from .._core.arguments import PerAxis
from . import base, convolution, enums, global_pooling, init, pointwise, quantize, settings, sliding, spmm, tensor
from .left_out import explain_missing

_TENSOR_MODES = (
    "SparseTensorOperationMode SparseTensorQuantizationMode global_coordinate_manager set_global_coordinate_manager "
    "sparse_tensor_operation_mode"
)
_NONLINEARITIES = " ".join(name for name, value in vars(pointwise).items() if hasattr(value, "MODULE"))

# Each file's names that the package above it has too, and those that only the file has.
_FILES: dict[str, tuple[str, dict[str, Any]]] = {
    "MinkowskiBroadcast": (
        "BroadcastMode MinkowskiBroadcast MinkowskiBroadcastAddition MinkowskiBroadcastConcatenation "
        "MinkowskiBroadcastMultiplication",
        {"MinkowskiBroadcastBase": global_pooling.MinkowskiBroadcastBase},
    ),
    "MinkowskiChannelwiseConvolution": ("MinkowskiChannelwiseConvolution", {}),
    "MinkowskiCommon": ("MinkowskiModuleBase", {"StrideType": PerAxis}),
    "MinkowskiConvolution": (
        "MinkowskiConvolution MinkowskiConvolutionTranspose MinkowskiGenerativeConvolutionTranspose",
        {"ConvolutionMode": enums.ConvolutionMode, "MinkowskiConvolutionBase": convolution.MinkowskiConvolutionBase},
    ),
    "MinkowskiCoordinateManager": (
        "CoordinateManager CoordinateMapKey CoordinateMapType GPUMemoryAllocatorType MinkowskiAlgorithm "
        "set_gpu_allocator",
        {"set_coordinate_map_type": settings.set_coordinate_map_type},
    ),
    "MinkowskiDepthwiseConvolution": ("MinkowskiDepthwiseConvolution", {}),
    "MinkowskiInterpolation": ("MinkowskiInterpolation MinkowskiInterpolationFunction", {}),
    "MinkowskiKernelGenerator": ("KernelGenerator RegionType", {}),
    "MinkowskiNetwork": ("MinkowskiNetwork", {}),
    "MinkowskiNonlinearity": (
        f"{_NONLINEARITIES} MinkowskiModuleBase MinkowskiSinusoidal",
        {"MinkowskiNonlinearityBase": pointwise.MinkowskiNonlinearityBase},
    ),
    "MinkowskiNormalization": ("MinkowskiBatchNorm MinkowskiInstanceNorm MinkowskiSyncBatchNorm", {}),
    "MinkowskiPruning": ("MinkowskiPruning", {}),
    "MinkowskiSparseTensor": (f"SparseTensor {_TENSOR_MODES}", {"_get_coordinate_map_key": sliding.key_for_output}),
    "MinkowskiTensor": (
        f"{_TENSOR_MODES} clear_global_coordinate_manager set_sparse_tensor_operation_mode",
        {
            "Tensor": base.TensorBase,
            "COORDINATE_KEY_DIFFERENT_ERROR": "the keys differ, expected the same coordinates",
            "COORDINATE_MANAGER_DIFFERENT_ERROR": base.MANAGERS_DIFFER,
        },
    ),
    "MinkowskiTensorField": (f"SparseTensor TensorField {_TENSOR_MODES}", {}),
    "MinkowskiUnion": ("MinkowskiUnion", {}),
    "sparse_matrix_functions": (
        "MinkowskiSPMMAverageFunction MinkowskiSPMMFunction spmm",
        {"spmm_average": spmm.spmm_average},
    ),
    "utils.collation": ("SparseCollation batch_sparse_collate batched_coordinates sparse_collate", {}),
    "utils.coords": ("", {"get_coords_map": tensor.get_coords_map}),
    "utils.init": (
        "kaiming_normal_",
        {
            "_calculate_correct_fan": init.calculate_correct_fan,
            "_calculate_fan_in_and_fan_out": init.calculate_fan_in_and_fan_out,
        },
    ),
    "utils.quantization": (
        "fnv_hash_vec ravel_hash_vec sparse_quantize unique_coordinate_map",
        {"quantize": quantize.quantize, "quantize_label": quantize.quantize_label},
    ),
}

# Every path under the package that MinkowskiEngine has too.
PATHS = (*_FILES, "MinkowskiFunctional", "MinkowskiOps", "MinkowskiPooling", "modules", "modules.resnet_block", "utils")


def add_modules(package: str) -> None:
    """Registers the modules under `package`, whose own names must all be there."""
    for path, (shared, own) in _FILES.items():
        above, _, name = f"{package}.{path}".rpartition(".")
        parent, module = sys.modules[above], module_from_spec(ModuleSpec(f"{package}.{path}", None))
        names = {each: getattr(parent, each) for each in shared.split() if each not in own} | own
        vars(module).update(
            names,
            __all__=sorted(each for each in names if not each.startswith("_")),
            __doc__="Names that MinkowskiEngine projects import from this path.",
            __getattr__=explain_missing(module.__name__, package),
        )
        sys.modules[module.__name__] = module
        vars(parent).setdefault(name, module)  # a class of that name stays
