"""The enumerations. Each counts from 0, and can be built from an int."""

from enum import IntEnum


class SparseTensorQuantizationMode(IntEnum):
    """How the rows of equal coordinates are merged."""

    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4
    SPLAT_LINEAR_INTERPOLATION = 5


class SparseTensorOperationMode(IntEnum):
    """Whether a tensor built without a manager gets a new one or the global one."""

    SEPARATE_COORDINATE_MANAGER = 0
    SHARE_COORDINATE_MANAGER = 1


class RegionType(IntEnum):
    """The shape of a kernel."""

    HYPER_CUBE = 0
    HYPER_CROSS = 1
    CUSTOM = 2


class PoolingMode(IntEnum):
    """The reduction of a global pooling. The rest of a name changes no result."""

    GLOBAL_SUM_POOLING_DEFAULT = 0
    GLOBAL_AVG_POOLING_DEFAULT = 1
    GLOBAL_MAX_POOLING_DEFAULT = 2
    GLOBAL_SUM_POOLING_KERNEL = 3
    GLOBAL_AVG_POOLING_KERNEL = 4
    GLOBAL_MAX_POOLING_KERNEL = 5
    GLOBAL_SUM_POOLING_PYTORCH_INDEX = 6
    GLOBAL_AVG_POOLING_PYTORCH_INDEX = 7
    GLOBAL_MAX_POOLING_PYTORCH_INDEX = 8


class MinkowskiAlgorithm(IntEnum):
    """A hint that changes no result."""

    DEFAULT = 0
    MEMORY_EFFICIENT = 1
    SPEED_OPTIMIZED = 2


class CoordinateMapType(IntEnum):
    """A hint that changes no result: a map is on the device of its coordinates."""

    CPU = 0
    CUDA = 1


class GPUMemoryAllocatorType(IntEnum):
    """A hint that changes no result: all memory comes from torch."""

    PYTORCH = 0
    CUDA = 1
