"""The product of a sparse matrix and a dense one."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.products import sparse_product, weight_dtype
from .._runtime.checks import FLOATING, require_count, require_dtype, require_same_device, require_tensor


def spmm(
    rows: Tensor,
    cols: Tensor,
    vals: Tensor,
    size: Sequence[int],
    mat: Tensor,
    is_sorted: bool = False,
    cuda_spmm_alg: int = 1,
) -> Tensor:
    """The product of a COO matrix of shape `size` and `mat`. Repeated entries add. The last two arguments are hints
    that change nothing.

    `rows`, `cols` and `vals` are ``[entries]``, `mat` is ``[size[1], C]`` and the result ``[size[0], C]``.
    """
    require_dtype(rows, "rows", (torch.int32, torch.int64))
    require_dtype(cols, "cols", (torch.int32, torch.int64))
    require_tensor(vals, "vals")
    require_dtype(mat, "mat", FLOATING)
    if rows.dim() != 1 or not rows.shape == cols.shape == vals.shape:
        shapes = [list(each.shape) for each in (rows, cols, vals)]
        raise ValueError(f"rows, cols and vals have shapes {shapes}, expected three vectors of one length")
    if len(size) != 2 or mat.dim() != 2 or size[0] < 0 or size[1] != mat.shape[0]:
        raise ValueError(f"size is {list(size)} and mat has shape {list(mat.shape)}, expected [M, N] and [N, C]")
    require_count(rows.shape[0], "entries")
    for each, name in ((rows, "rows"), (cols, "cols"), (vals, "vals")):
        require_same_device(each, name, mat, "mat")
    return sparse_product(mat, rows[:, None], cols[:, None], vals.to(weight_dtype(mat))[:, None], size[0])
