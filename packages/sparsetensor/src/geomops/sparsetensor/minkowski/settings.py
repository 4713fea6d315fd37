"""The settings of the whole process, which decide the manager that a new tensor gets."""

from __future__ import annotations

from typing import Any

from .enums import CoordinateMapType, GPUMemoryAllocatorType, SparseTensorOperationMode
from .errors import BATCH_COLUMN_ADVICE, AssertedTypeError, AssertedValueError
from .manager import CoordinateManager

_operation_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_global_manager: CoordinateManager | None = None


def require_manager(manager: object) -> None:
    if not isinstance(manager, CoordinateManager):
        raise AssertedTypeError(f"coordinate_manager is a {type(manager).__name__}, expected a CoordinateManager")


def manager_for(dimension: int, manager: Any, algorithm: Any) -> CoordinateManager:
    """The manager to insert coordinates in: the given one, the global one, or a new one."""
    global _global_manager
    if manager is None:
        if _operation_mode is SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
            return CoordinateManager(dimension, minkowski_algorithm=algorithm)
        manager = _global_manager = _global_manager or CoordinateManager(dimension, minkowski_algorithm=algorithm)
    require_manager(manager)
    if dimension != manager.D:
        raise AssertedValueError(
            f"coordinates has {dimension} axes after the batch index, expected its manager's {manager.D}"
            + (f". {BATCH_COLUMN_ADVICE}" if dimension == manager.D - 1 else "")
        )
    return manager


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    """Whether a tensor built without a manager gets a new one, or the global one."""
    return _operation_mode


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    """Chooses, by `operation_mode`, whether a tensor that is built without a manager gets a new one or the global one.

    The global one keeps every map until `clear_global_coordinate_manager` is called.
    """
    global _operation_mode
    _operation_mode = SparseTensorOperationMode(operation_mode)


def global_coordinate_manager() -> CoordinateManager | None:
    """The manager that tensors share under `SHARE_COORDINATE_MANAGER`, or None before its first use."""
    return _global_manager


def set_global_coordinate_manager(coordinate_manager: CoordinateManager | None) -> None:
    """Makes `coordinate_manager` the one that tensors share under `SHARE_COORDINATE_MANAGER`."""
    global _global_manager
    if coordinate_manager is not None:
        require_manager(coordinate_manager)
    _global_manager = coordinate_manager


def clear_global_coordinate_manager() -> None:
    """Lets go of the global manager and its maps. The next tensor that needs one makes another."""
    set_global_coordinate_manager(None)


def set_coordinate_map_type(coordinate_map_type: CoordinateMapType) -> None:
    """Checks the hint `coordinate_map_type` and changes nothing: a map is on the device of its coordinates."""
    CoordinateMapType(coordinate_map_type)


def set_gpu_allocator(backend: GPUMemoryAllocatorType) -> None:
    """Checks the hint `backend` and changes nothing: all memory comes from torch's allocator."""
    GPUMemoryAllocatorType(backend)
