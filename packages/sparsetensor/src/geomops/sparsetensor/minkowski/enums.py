"""The enumerations. Each counts from 0, and can be built from an int."""

from enum import EnumMeta, IntEnum
from typing import TYPE_CHECKING, NoReturn

from .errors import AssertedValueError
from .left_out import advice_on


class _ExplainsMissing(EnumMeta):
    if not TYPE_CHECKING:

        def __getattr__(cls, name):
            raise AttributeError(advice_on(f"{cls.__name__}.{name}") or f"{cls.__name__} has no member {name!r}")


class _Enum(IntEnum, metaclass=_ExplainsMissing):
    def __bool__(self) -> bool:
        """As for a plain enum, or ``mode or default`` would pass over the first member."""
        return True

    @classmethod
    def _missing_(cls, value: object) -> NoReturn:
        raise AssertedValueError(f"{value!r} is not a valid {cls.__name__}, expected {' or '.join(cls.__members__)}")


class SparseTensorQuantizationMode(_Enum):
    """How the rows of equal coordinates are merged.

    `RANDOM_SUBSAMPLE` keeps the first, and the next two take the mean and the sum. `MAX_POOL` takes each channel's
    maximum, and `NO_QUANTIZATION` refuses repeats. The last merges nothing: use `TensorField.splat`.
    """

    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4
    SPLAT_LINEAR_INTERPOLATION = 5


class SparseTensorOperationMode(_Enum):
    """Whether a tensor built without a manager gets a new one or the global one."""

    SEPARATE_COORDINATE_MANAGER = 0
    SHARE_COORDINATE_MANAGER = 1


class RegionType(_Enum):
    """The shape of a kernel: every step within its size, only the steps along one axis, or a list of steps."""

    HYPER_CUBE = 0
    HYPER_CROSS = 1
    CUSTOM = 2


class PoolingMode(_Enum):
    """The reduction of a pooling, global or local. The rest of a name changes no result."""

    GLOBAL_SUM_POOLING_DEFAULT = 0
    GLOBAL_AVG_POOLING_DEFAULT = 1
    GLOBAL_MAX_POOLING_DEFAULT = 2
    GLOBAL_SUM_POOLING_KERNEL = 3
    GLOBAL_AVG_POOLING_KERNEL = 4
    GLOBAL_MAX_POOLING_KERNEL = 5
    GLOBAL_SUM_POOLING_PYTORCH_INDEX = 6
    GLOBAL_AVG_POOLING_PYTORCH_INDEX = 7
    GLOBAL_MAX_POOLING_PYTORCH_INDEX = 8
    LOCAL_SUM_POOLING = 9
    LOCAL_AVG_POOLING = 10
    LOCAL_MAX_POOLING = 11


class BroadcastMode(_Enum):
    """How a broadcast combines a row with its sample's pooled row. The first is spelt as MinkowskiEngine has it."""

    ELEMENTWISE_ADDITON = 0
    ELEMENTWISE_MULTIPLICATION = 1


class ConvolutionMode(_Enum):
    """A hint that changes no result."""

    DEFAULT = 0
    DIRECT_GEMM = 1
    COPY_GEMM = 2


class MinkowskiAlgorithm(_Enum):
    """A hint that changes no result."""

    DEFAULT = 0
    MEMORY_EFFICIENT = 1
    SPEED_OPTIMIZED = 2


class CoordinateMapType(_Enum):
    """A hint that changes no result: a map is on the device of its coordinates."""

    CPU = 0
    CUDA = 1


class GPUMemoryAllocatorType(_Enum):
    """A hint that changes no result: all memory comes from torch."""

    PYTORCH = 0
    CUDA = 1
