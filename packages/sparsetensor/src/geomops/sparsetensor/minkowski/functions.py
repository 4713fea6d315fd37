"""The ``...Function`` classes that models call by ``apply``, on the class or on an instance.

They are not `torch.autograd.Function` classes, since the ops that they call have gradients of their own.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.cells import present_corners
from .._core.groups import Groups
from .._runtime.checks import FLOATING, plain_integer, require_count
from .._runtime.watchers import constant, eager
from .errors import AssertedValueError, require_dtype, require_same_device
from .keys import CoordinateMapKey
from .manager import CoordinateManager
from .spmm import INDICES, averaging_weights, spmm
from .tensor import SparseTensor


class MinkowskiInterpolationFunction:
    """`MinkowskiInterpolation` on bare ``[N, C]`` features, with the terms that it summed."""

    @staticmethod
    def apply(
        input_features: Tensor,
        tfield: Tensor,
        in_coordinate_map_key: CoordinateMapKey,
        coordinate_manager: CoordinateManager | None = None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Interpolates the features of a map.

        Args:
            input_features: ``[N, C]``, a row for each of the map's.
            tfield: float positions ``[M, 1 + D]``, batch index first.
            in_coordinate_map_key: the map's key.
            coordinate_manager: the map's manager.

        Returns:
            The ``[M, C]`` result and, for each of the T corners that are present, its int64 row of the map ``[T]``, its
            int64 row of `tfield` ``[T]``, and its weight ``[T]`` in the result's dtype.
        """
        x = SparseTensor(input_features, None, 1, in_coordinate_map_key, coordinate_manager)
        features, rows, weights = x._interpolate(tfield)
        return features, *present_corners(rows, weights.to(features.dtype))


def _as_index(index: Tensor) -> Tensor:
    return index.long() if isinstance(index, Tensor) and index.is_floating_point() else index


class MinkowskiSPMMFunction:
    """`spmm`: a COO matrix ``[M, N]`` times a dense one ``[N, C]``."""

    @staticmethod
    def apply(
        rows: Tensor, cols: Tensor, vals: Tensor, size: Sequence[int], mat: Tensor, cuda_spmm_alg: int = 1
    ) -> Tensor:
        """The ``[M, C]`` product. The arguments are those of `spmm`, but floating indices are truncated."""
        return spmm(_as_index(rows), _as_index(cols), vals, size, mat)


class MinkowskiSPMMAverageFunction:
    """The mean of the rows of ``[N, C]`` that each row of a COO matrix ``[M, N]`` lists."""

    @staticmethod
    def apply(rows: Tensor, cols: Tensor, size: Sequence[int], mat: Tensor, cuda_spmm_alg: int = 1) -> Tensor:
        """The ``[M, C]`` means, or 0 where a row lists none. The arguments are those of `MinkowskiSPMMFunction`,
        without `vals`."""
        rows, cols = _as_index(rows), _as_index(cols)
        return spmm(rows, cols, averaging_weights(rows, cols, size, mat), size, mat)


class MinkowskiDirectMaxPoolingFunction:
    """Max pooling of ``[N, C]`` features over listed pairs of an input row and an output row."""

    @staticmethod
    @eager
    def apply(in_map: Tensor, out_map: Tensor, in_feat: Tensor, out_nrows: int, is_sorted: bool = False) -> Tensor:
        """Each output row's channel-wise maximum, or 0 where it has no pair. Its gradient goes to one winner.

        Args:
            in_map: int32 or int64 ``[P]``, each pair's row of `in_feat`. A -1 in either map drops the pair.
            out_map: int32 or int64 ``[P]``, each pair's row of the result.
            in_feat: floating ``[N, C]``.
            out_nrows: M, the number of the result's rows.
            is_sorted: a hint that changes nothing.

        Returns:
            ``[M, C]``.
        """
        require_dtype(in_feat, "in_feat", FLOATING)
        for each, name in ((in_map, "in_map"), (out_map, "out_map")):
            require_dtype(each, name, INDICES)
            require_same_device(each, name, in_feat, "in_feat")
        if in_map.dim() != 1 or in_map.shape != out_map.shape or in_feat.dim() != 2:
            shapes = [list(each.shape) for each in (in_map, out_map, in_feat)]
            raise AssertedValueError(f"in_map, out_map and in_feat have shapes {shapes}, expected [P], [P] and [N, C]")
        require_count(in_map.shape[0], "pairs")
        if (size := plain_integer(out_nrows, "out_nrows")) < 0:
            raise AssertedValueError(f"out_nrows is {size}, expected at least 0")
        require_count(size, "output rows")
        sources = Groups(constant(in_map, "in_map"), in_feat.shape[0])
        targets = Groups(constant(torch.where(in_map == -1, -1, out_map), "out_map"), size)
        return targets.max(sources.gather(in_feat))
