"""MinkowskiEngine's names and keywords that this package leaves out, and what to use instead."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NoReturn, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

_INSTEAD = {
    # Internals
    "Minkowski*Function": "the layer of that name, such as MinkowskiConvolution, or convolve",
    "MinkowskiEngineBackend": "the classes and enums at the top level",
    "KernelRegion": "KernelGenerator",
    "convert_*": "ints or lists of ints, and KernelGenerator",
    "prep_args": "ints or lists of ints, and KernelGenerator",
    "get_kernel_volume": "KernelGenerator(...).kernel_volume",
    "get_minkowski_function": "the layers, or convolve",
    "get_postfix": "Tensor.is_cuda",
    "save_ctx": "the layers, or convolve",
    "create_splat_coordinates": "TensorField.splat",
    # Debugging aids
    "diagnostics": "python -m geomops.sparsetensor",
    "print_diagnostics": "python -m torch.utils.collect_env",
    "cuda_version": "torch.version.cuda",
    "cudart_version": "torch.version.cuda",
    "get_gpu_memory_info": "torch.cuda.mem_get_info",
    "*summary": "print(model)",
    "gradcheck": "torch.autograd.gradcheck",
    # Broken in 0.5.4
    "MinkowskiAdaptiveLogSoftmaxWithLoss": "torch.nn.AdaptiveLogSoftmaxWithLoss on the features",
    "MinkowskiStableInstanceNorm": "MinkowskiInstanceNorm",
    "senet_block": "MinkowskiGlobalPooling, MinkowskiLinear and MinkowskiBroadcastMultiplication",
    # Retired after 0.4
    "coords_key": "coordinate_map_key",
    "coords_man": "coordinate_manager",
    "CoordsKey": "CoordinateMapKey",
    "CoordsManager": "CoordinateManager",
    "MinkowskiCoords": "MinkowskiCoordinateManager",
    "clear_global_coords_man": "clear_global_coordinate_manager",
    "set_memory_manager_backend": "set_gpu_allocator",
    "MemoryManagerBackend": "GPUMemoryAllocatorType",
    "GlobalPoolingMode": "PoolingMode",
    "MinkowskiAvgUnpooling": "MinkowskiPoolingTranspose",
    "RegionType.HYPERCUBE": "RegionType.HYPER_CUBE",
    "RegionType.HYPERCROSS": "RegionType.HYPER_CROSS",
    "RegionType.HYBRID": "RegionType.CUSTOM with region_offsets",
    "SparseTensorOperationMode.SEPARATE_COORDS_MANAGER": "SEPARATE_COORDINATE_MANAGER",
    "SparseTensorOperationMode.SHARE_COORDS_MANAGER": "SHARE_COORDINATE_MANAGER",
    "SparseTensor.coords": "coordinates, or C,",
    "SparseTensor.feats": "features, or F,",
}

_RETIRED_KEYWORDS = {
    "coords": "coordinates=",
    "feats": "features=",
    "coords_key": "coordinate_map_key=",
    "coords_man": "coordinate_manager=",
    "coords_manager": "coordinate_manager=",
    "force_creation": "coordinates= alone, which always makes a new map,",
    "allow_duplicate_coords": "quantization_mode=",
    "memory_manager_backend": "allocator_type=",
    "has_bias": "bias=",
    "generate_new_coords": "expand_coordinates=, or MinkowskiGenerativeConvolutionTranspose,",
    "out_coords_key": "the second argument of the layer's call",
    "average": "MinkowskiGlobalAvgPooling or MinkowskiGlobalSumPooling",
}

_KEYWORD_ADVICE = {
    **{name: f"is an argument of MinkowskiEngine 0.4: use {new} instead" for name, new in _RETIRED_KEYWORDS.items()},
    "padding": "is not needed, since absent neighbours add nothing: leave it out",
    "groups": "is not offered: use MinkowskiChannelwiseConvolution to keep all channels apart",
}


def advice_on(name: str) -> str | None:
    instead = next((text for pattern, text in _INSTEAD.items() if fnmatchcase(name, pattern)), None)
    return instead and f"MinkowskiEngine's {name} is left out of geomops.sparsetensor: use {instead} instead"


def explain_missing(module: str, package: str | None = None) -> Callable[[str], Any]:
    """A module's ``__getattr__``. It finds the public names of `package` too: MinkowskiEngine's files import many of
    each other's names, and so projects take a name from any of them."""

    def find(name: str) -> Any:
        if package and name in getattr(sys.modules[package], "__all__", ()):
            return getattr(sys.modules[package], name)
        raise AttributeError(advice_on(name) or f"module {module!r} has no attribute {name!r}")

    return find


def retired_attribute(name: str) -> property:
    """A property, since a ``__getattr__`` would slow down every other attribute."""

    def refuse(self: object) -> NoReturn:
        raise AttributeError(advice_on(name))

    return property(refuse, doc="MinkowskiEngine 0.4 had this. It raises an error that names its successor.")


def _translate(kwargs: dict[str, Any], other_names: dict[str, str]) -> None:
    for name in list(kwargs):
        if name in other_names and other_names[name] not in kwargs:
            kwargs[other_names[name]] = kwargs.pop(name)
        elif name in _KEYWORD_ADVICE:
            raise TypeError(f"{name}= {_KEYWORD_ADVICE[name]}")


def keywords(**other_names: str) -> Callable[[_Function], _Function]:
    """A decorator that explains the keywords of MinkowskiEngine 0.4 and of dense layers, and takes each of
    `other_names` for the parameter that it is set to."""

    special = frozenset([*other_names, *_KEYWORD_ADVICE])

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not special.isdisjoint(kwargs):
                _translate(kwargs, other_names)
            return function(*args, **kwargs)

        return cast(_Function, call)

    return decorate
