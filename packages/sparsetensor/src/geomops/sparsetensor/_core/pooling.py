"""Pooling and the channel-wise convolution, over a kernel map."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from .._runtime.watchers import may_need_gradient
from .grids import Slide
from .kernel_maps import KernelMap
from .pooling_ops import PoolingTable, window_max, window_sum, window_tied_max

Reduction = Literal["sum", "mean", "max", "tied max"]


def pool(features: Tensor, kernel_map: KernelMap | Slide, how: Reduction) -> Tensor:
    """From the fine map to the coarse one, over the rows that are present. A maximum has one winner, and a tied
    one gives its whole gradient to each row that equals it."""
    back = kernel_map.back() if may_need_gradient(features) else PoolingTable()
    if how == "max":
        return window_max(features, *kernel_map.ahead(), *back)[0]
    if how == "tied max":
        return window_tied_max(features, *kernel_map.ahead(), *back)
    return window_sum(features, None, None, *kernel_map.ahead(mean=how == "mean"), *back)


def unpool(features: Tensor, kernel_map: KernelMap) -> Tensor:
    """The transpose of sum pooling."""
    ahead = kernel_map.ahead() if may_need_gradient(features) else PoolingTable()
    return window_sum(features, None, None, *kernel_map.back(), *ahead)


def convolve_channelwise(features: Tensor, weight: Tensor, bias: Tensor | None, kernel_map: KernelMap) -> Tensor:
    back = kernel_map.back() if may_need_gradient(features) else PoolingTable()
    return window_sum(features, weight, bias, *kernel_map.ahead(), *back)
