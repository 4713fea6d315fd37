"""The steps that the constructors of `SparseTensor` and `TensorField` share."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._runtime.checks import MAX_COUNT, require_count
from .base import Sites
from .coordinates import order_advice
from .errors import BATCH_COLUMN_ADVICE, AssertedRuntimeError, AssertedTypeError, AssertedValueError, require_tensor
from .keys import CoordinateMapKey
from .manager import CoordinateManager
from .settings import require_manager


def checked_features(features: Tensor, device: Any) -> Tensor:
    if not isinstance(features, Tensor) or features.dim() != 2:
        require_tensor(features, "features")
        raise AssertedValueError(f"features has shape {list(features.shape)}, expected [N, C]")
    if type(rows := features.shape[0]) is int and rows > MAX_COUNT:
        require_count(rows, "rows of features")
    return features if device is None else features.to(device)


def checked_coordinates(coordinates: Tensor, key: object, features: Tensor, device: Any) -> Tensor:
    if not isinstance(coordinates, Tensor):
        require_tensor(coordinates, "coordinates")
    if key is not None:
        raise AssertedValueError("got both coordinates and a key, expected one of them")
    shape = coordinates.shape
    if len(shape) != 2 or shape[1] < 2 or shape[0] != features.shape[0]:
        advice = order_advice(features, coordinates) or (f". {BATCH_COLUMN_ADVICE}" if shape[1:] in ((), (1,)) else "")
        raise AssertedValueError(
            f"coordinates has shape {list(shape)}, expected [{features.shape[0]}, 1 + D], with D >= 1: a batch index "
            f"and a position for each row of features{advice}"
        )
    if device is not None:
        return coordinates.to(device)
    if coordinates.device != features.device:
        raise AssertedRuntimeError(
            f"coordinates is on {coordinates.device}, expected the same device as features, {features.device}; "
            "device= moves both"
        )
    return coordinates


def checked_key(key: Any, manager: Any) -> tuple[CoordinateMapKey, CoordinateManager]:
    if key is None or manager is None:
        raise AssertedValueError("expected either coordinates, or a key together with its coordinate_manager")
    if not isinstance(key, CoordinateMapKey):
        raise AssertedTypeError(f"the key is a {type(key).__name__}, expected a CoordinateMapKey")
    if not isinstance(manager, CoordinateManager):
        require_manager(manager)
    return key, manager


def require_row_each(features: Tensor, sites: Sites) -> None:
    if features.shape[0] != sites.rows:
        raise AssertedValueError(
            f"features has {features.shape[0]} rows, expected one for each of {sites.rows} coordinates"
        )
    if features.device != sites.coordinates.device:
        raise AssertedRuntimeError(
            f"features is on {features.device}, expected the device of its coordinates, {sites.coordinates.device}"
        )


def with_requires_grad(features: Tensor, requires_grad: bool) -> Tensor:
    if requires_grad == features.requires_grad:
        return features
    return features.requires_grad_(requires_grad) if features.is_leaf else features.detach()
