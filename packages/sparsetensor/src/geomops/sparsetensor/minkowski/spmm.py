"""The product of a sparse matrix and a dense one."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.products import sparse_product, weight_dtype
from .._runtime.checks import FLOATING, require_count
from .errors import AssertedValueError, require_dtype, require_same_device, require_tensor

INDICES = torch.int32, torch.int64


def _require_operands(rows: Tensor, cols: Tensor, size: Sequence[int], mat: Tensor) -> None:
    require_dtype(mat, "mat", FLOATING)
    for each, name in ((rows, "rows"), (cols, "cols")):
        require_dtype(each, name, INDICES)
        require_same_device(each, name, mat, "mat")
    if rows.dim() != 1 or rows.shape != cols.shape:
        raise AssertedValueError(
            f"rows and cols have shapes {[list(rows.shape), list(cols.shape)]}, expected two vectors of one length"
        )
    if len(size) != 2 or mat.dim() != 2 or size[0] < 0 or size[1] != mat.shape[0]:
        raise AssertedValueError(
            f"size is {list(size)} and mat has shape {list(mat.shape)}, expected [M, N] and [N, C]"
        )
    require_count(rows.shape[0], "entries")


def spmm(
    rows: Tensor,
    cols: Tensor,
    vals: Tensor,
    size: Sequence[int],
    mat: Tensor,
    is_sorted: bool = False,
    cuda_spmm_alg: int = 1,
) -> Tensor:
    """The product of a sparse matrix, given by its E entries, and a dense one. Repeated entries add.

    Args:
        rows: int32 or int64 ``[E]``, each entry's row.
        cols: int32 or int64 ``[E]``, each entry's column.
        vals: ``[E]`` or ``[E, 1]``, each entry's value.
        size: the sparse matrix's shape, ``[M, N]``.
        mat: floating ``[N, C]``.
        is_sorted: a hint that changes nothing.
        cuda_spmm_alg: a hint that changes nothing.

    Returns:
        ``[M, C]``.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> rows, cols, vals = torch.tensor([0, 0]), torch.tensor([0, 1]), torch.tensor([1.0, 10.0])
        >>> ME.spmm(rows, cols, vals, (2, 2), torch.tensor([[2.0], [3.0]])).tolist()
        [[32.0], [0.0]]
    """
    _require_operands(rows, cols, size, mat)
    require_tensor(vals, "vals")
    require_same_device(vals, "vals", mat, "mat")
    if vals.shape not in (rows.shape, (rows.shape[0], 1)):
        raise AssertedValueError(
            f"vals has shape {list(vals.shape)}, expected {list(rows.shape)}: three vectors of one length"
        )
    return sparse_product(mat, rows[:, None], cols[:, None], vals.to(weight_dtype(mat)).reshape(-1, 1), size[0])


def averaging_weights(rows: Tensor, cols: Tensor, size: Sequence[int], mat: Tensor) -> Tensor:
    """For each entry, 1 over the number of entries in its row."""
    _require_operands(rows, cols, size, mat)
    ones = mat.new_ones(1, 1, dtype=weight_dtype(mat))
    counts = spmm(rows, torch.zeros_like(rows), ones.expand(rows.shape[0], 1), (size[0], 1), ones)
    return counts[:, 0].index_select(0, rows).reciprocal()


def spmm_average(
    rows: Tensor, cols: Tensor, size: Sequence[int], mat: Tensor, cuda_spmm_alg: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean of the rows of `mat` that each row of a sparse matrix lists. The arguments are those of `spmm`.

    Returns:
        The ``[M, C]`` means, and the matrix that gives them, in order of its rows: int64 ``[2, E]`` rows and columns,
        and ``[E]`` values.
    """
    vals = averaging_weights(rows, cols, size, mat)
    order = rows.argsort(stable=True)
    entries = torch.stack([rows.long(), cols.long()])
    return spmm(rows, cols, vals, size, mat), entries[:, order], vals[order].to(mat.dtype)
