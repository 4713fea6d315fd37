"""MinkowskiEngine's names that this package leaves out, and what to use instead."""

from __future__ import annotations

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NoReturn

_INSTEAD = {
    "Minkowski*Function": "the layer of that name, such as MinkowskiConvolution, or convolve",
    "MinkowskiEngineBackend": "the classes and enums at the top level",
    "KernelRegion": "KernelGenerator",
    "convert_*": "ints or lists of ints, and KernelGenerator",
    "get_kernel_volume": "KernelGenerator(...).kernel_volume",
    "print_diagnostics": "python -m torch.utils.collect_env",
    "cuda_version": "torch.version.cuda",
    "cudart_version": "torch.version.cuda",
    "get_gpu_memory_info": "torch.cuda.mem_get_info",
    "summary": "print(model)",
    "gradcheck": "torch.autograd.gradcheck",
    "MinkowskiAdaptiveLogSoftmaxWithLoss": "torch.nn.AdaptiveLogSoftmaxWithLoss on the features",
    "MinkowskiStableInstanceNorm": "MinkowskiInstanceNorm",
    "senet_block": "MinkowskiGlobalPooling, MinkowskiLinear and MinkowskiBroadcastMultiplication",
    "coords_key": "coordinate_map_key",
    "CoordsManager": "CoordinateManager",
    "set_memory_manager_backend": "set_gpu_allocator",
    "MinkowskiAvgUnpooling": "MinkowskiPoolingTranspose",
}


def advice_on(name: str) -> str | None:
    instead = next((text for pattern, text in _INSTEAD.items() if fnmatchcase(name, pattern)), None)
    return instead and f"MinkowskiEngine's {name} is left out of geomops.sparsetensor: use {instead} instead"


def explain_missing(module: str) -> Callable[[str], NoReturn]:
    """A module's ``__getattr__``."""

    def refuse(name: str) -> NoReturn:
        raise AttributeError(advice_on(name) or f"module {module!r} has no attribute {name!r}")

    return refuse
