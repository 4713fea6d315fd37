"""From point clouds to voxels, as a dataset does before it batches them. Nothing here touches CUDA unless asked."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._core.cells import floor_to_int32
from .._core.map_ops import distinct_rows
from .._runtime.checks import require_count
from .errors import AssertedTypeError, AssertedValueError
from .left_out import keywords

Array = Tensor | NDArray[Any]


def as_tensor(array: object, name: str) -> Tensor:
    if isinstance(array, Tensor):
        return array
    if not isinstance(array, np.ndarray):
        raise AssertedTypeError(f"{name} is a {type(array).__name__}, expected a torch.Tensor or a NumPy array")
    # torch takes neither negative strides, nor another byte order, nor (without a warning) read-only memory.
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def as_matrix(array: object, name: str) -> Tensor:
    matrix = as_tensor(array, name)
    if matrix.dim() != 2 or matrix.shape[1] == 0:
        raise AssertedValueError(f"{name} has shape {list(matrix.shape)}, expected [N, D]")
    require_count(matrix.shape[0], f"rows of {name}")
    return matrix


def _voxels(points: Tensor, size: Any) -> Tensor:
    if size is not None:
        sizes = torch.as_tensor(size, dtype=torch.float64, device="cpu").reshape(-1)
        if len(sizes) not in (1, points.shape[1]) or not (sizes.isfinite() & (sizes > 0)).all():
            raise AssertedValueError(
                f"quantization_size is {size}, expected a positive number, or {points.shape[1]} of them"
            )
        # By a tensor with an axis, since CUDA would multiply by a lone number's reciprocal, which rounds otherwise.
        points = points / sizes.to(points.device, points.dtype if points.is_floating_point() else torch.float64)
    return floor_to_int32(points, "coordinates")


def _agreed_labels(labels: Tensor, ignore_label: int, first_rows: Tensor, inverse: Tensor) -> Tensor:
    """Each voxel's label, or `ignore_label` where its points disagree. A column of labels becomes a vector."""
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if not labels.is_floating_point():
        held = torch.iinfo(labels.dtype) if labels.dtype.is_signed or labels.dtype == torch.uint8 else None
        labels = labels if held and held.min <= ignore_label <= held.max else labels.long()
    firsts = labels[first_rows]
    differing = (labels != firsts[inverse]).nonzero(as_tuple=True)
    firsts[(inverse[differing[0]], *differing[1:])] = ignore_label
    return firsts


@keywords()
def sparse_quantize(
    coordinates: Array,
    features: Array | None = None,
    labels: Array | None = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: torch.device | str | int = "cpu",
) -> Any:
    """Keeps the first of N points in each of the M voxels ``floor(coordinates / quantization_size)``, in order.

    Args:
        coordinates: ``[N, D]`` points, without a batch column: a tensor or a NumPy array, as the next two are.
        features: ``[N, ...]``.
        labels: ``[N]`` or ``[N, 1]``.
        ignore_label: the label of a voxel whose points' labels disagree.
        return_index: whether to return ``unique_index``, each voxel's first point.
        return_inverse: whether to return ``inverse_mapping``, each point's voxel.
        return_maps_only: whether to return only ``unique_index`` and, if asked for, ``inverse_mapping``.
        quantization_size: a voxel's width: a number, or one for each axis. By default, 1.
        device: where to work.

    Returns:
        What was given or asked for, of int32 coordinates ``[M, D]``, features ``[M, ...]``, labels ``[M]``, int64
        ``unique_index`` ``[M]`` and int64 ``inverse_mapping`` ``[N]``. One result alone is not a tuple. Features keep
        their type. The rest are tensors on `device`, except that NumPy coordinates with labels give int32 arrays.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> points, labels = torch.tensor([[0.1, 0.1], [0.3, 0.2], [1.2, 0.0]]), torch.tensor([7, 8, 9])
        >>> voxels, labels = ME.utils.sparse_quantize(points, labels=labels, quantization_size=0.5)
        >>> voxels.tolist(), labels.tolist()
        ([[0, 0], [2, 0]], [-100, 9])
    """
    points = as_matrix(coordinates, "coordinates")
    for array, name in ((features, "features"), (labels, "labels")):
        if array is not None and not isinstance(array, Tensor | np.ndarray):
            raise AssertedTypeError(f"{name} is a {type(array).__name__}, expected a torch.Tensor or a NumPy array")
        if array is not None and tuple(array.shape[:1]) != (len(points),):
            raise AssertedValueError(
                f"{name} has shape {list(array.shape)}, expected a row for each of {len(points)} points"
            )
    if labels is not None and not return_maps_only and not isinstance(ignore_label, numbers.Real | Tensor):
        raise AssertedTypeError(f"ignore_label is {ignore_label!r}, expected the label to give a voxel of mixed labels")
    voxels = _voxels(points.to(device), quantization_size)
    first_rows, inverse = distinct_rows(voxels)

    def given(result: Tensor) -> Array:
        in_numpy = labels is not None and isinstance(coordinates, np.ndarray)
        return floor_to_int32(result, "labels").cpu().numpy() if in_numpy else result

    results: list[Array] = []
    if not return_maps_only:
        results.append(given(voxels[first_rows]))
        if features is not None:
            results.append(
                features[first_rows.to(features.device) if isinstance(features, Tensor) else first_rows.cpu().numpy()]
            )
        if labels is not None:
            results.append(
                given(_agreed_labels(as_tensor(labels, "labels").to(device), ignore_label, first_rows, inverse))
            )
    if return_index or return_maps_only:
        results.append(given(first_rows))
    if return_inverse:
        results.append(given(inverse))
    return results[0] if len(results) == 1 else tuple(results)


def quantize(coords: Array) -> tuple[Array, Array]:
    """`unique_coordinate_map` of ``[N, D]`` coordinates, but NumPy coordinates give int32 NumPy arrays."""
    unique_index, inverse = unique_coordinate_map(coords)
    if isinstance(coords, np.ndarray):
        return unique_index.int().numpy(), inverse.int().numpy()
    return unique_index, inverse


def quantize_label(coords: Array, labels: Array, ignore_label: int) -> tuple[Array, Array, Array]:
    """`quantize` of ``[N, D]`` coordinates, and then each voxel's label ``[M]``: that of its points in `labels`
    ``[N]``, or `ignore_label` where they disagree."""
    device = coords.device if isinstance(coords, Tensor) else "cpu"
    _, agreed, unique_index, inverse = sparse_quantize(
        coords, labels=labels, ignore_label=ignore_label, return_index=True, return_inverse=True, device=device
    )
    return unique_index, inverse, agreed


def unique_coordinate_map(coordinates: Array, tensor_stride: Any = 1) -> tuple[Tensor, Tensor]:
    """Finds the distinct rows of some coordinates.

    Args:
        coordinates: integer ``[N, D]``.
        tensor_stride: changes nothing.

    Returns:
        The first row of each distinct coordinate ``[M]``, in order, and each row's place among those ``[N]``.
    """
    return distinct_rows(floor_to_int32(as_matrix(coordinates, "coordinates"), "coordinates"))


def _as_rows(arr: Any) -> NDArray[Any]:
    """With narrow integers widened, so that their differences fit."""
    array = np.asarray(arr)
    if array.ndim != 2:
        raise AssertedValueError(f"arr has shape {list(array.shape)}, expected [N, D]")
    return array if array.dtype == np.uint64 or array.dtype.kind == "f" else array.astype(np.int64)


def fnv_hash_vec(arr: NDArray[Any]) -> NDArray[np.uint64]:
    """The 64-bit FNV-1 hashes ``[N]`` of the rows of `arr` ``[N, D]``, taking a column at a time."""
    array = _as_rows(arr)
    array = (array.astype(np.int64) if array.dtype.kind == "f" else array).astype(np.uint64)
    hashes = np.full(len(array), 14695981039346656037, np.uint64)
    for column in array.T:
        hashes = hashes * np.uint64(1099511628211) ^ column
    return hashes


def ravel_hash_vec(arr: NDArray[Any]) -> NDArray[np.uint64]:
    """The C-order indices ``[N]`` of the rows of `arr` ``[N, D]`` in their bounding box, whose least corner is 0."""
    array = _as_rows(arr)
    hashes = np.zeros(len(array), np.uint64)
    if len(array):
        offsets = (array - array.min(0)).astype(np.uint64)
        for column, size in zip(offsets.T, offsets.max(0) + np.uint64(1), strict=True):
            hashes = hashes * size + column
    return hashes
