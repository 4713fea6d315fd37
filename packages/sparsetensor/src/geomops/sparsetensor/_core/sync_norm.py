"""Batch norm whose statistics come from the rows of several processes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.autograd import Function


def is_shared(bn: Any) -> bool:
    """Whether a batch norm now takes its statistics from more than this process."""
    together = (
        isinstance(bn, _SYNCHRONISED) and bn.training and distributed.is_available() and distributed.is_initialized()
    )
    return together and distributed.get_world_size(bn.process_group) > 1


class SynchronisedBatchNorm(nn.BatchNorm1d):
    """Not a ``torch.nn.SyncBatchNorm``, since DistributedDataParallel refuses those on the CPU."""

    def __init__(
        self,
        num_features: int,
        eps: float,
        momentum: float | None,
        affine: bool,
        track_running_stats: bool,
        process_group: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group = process_group

    def forward(self, input: Tensor) -> Tensor:
        if not is_shared(self):
            return super().forward(input)
        # torch has kernels for CUDA. They need nothing of the module that this one lacks.
        return nn.SyncBatchNorm.forward(self, input) if input.is_cuda else self._on_the_cpu(input)  # type: ignore[arg-type]

    def _check_non_zero_input_channels(self, input: Tensor) -> None:
        """torch's forward calls this. The layer around this one has checked the channels."""

    def _on_the_cpu(self, input: Tensor) -> Tensor:
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        rows = torch.tensor([len(input)], dtype=torch.float64)
        totals = SumOverProcesses.apply(torch.cat([rows, wide.sum(0)]), self.process_group)
        count = int(totals[0].detach())
        if count == 1:
            raise ValueError(
                "Expected more than 1 value per channel when training, got 1 row in all processes together"
            )
        mean = (totals[1:] / max(count, 1)).to(wide.dtype)
        centred = wide - mean
        variance = SumOverProcesses.apply(centred.square().sum(0), self.process_group) / max(count, 1)
        if self.track_running_stats:
            self._track(mean.detach(), variance.detach(), count)
        scale = (variance + self.eps).rsqrt()
        if self.weight is not None:
            scale = scale * self.weight
        return (centred * scale if self.bias is None else torch.addcmul(self.bias, centred, scale)).to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += 1
        if count > 0:
            share = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            for running, value in ((self.running_mean, mean), (self.running_var, variance * (count / (count - 1)))):
                running.copy_(running.to(value.dtype).lerp(value, share))


_SYNCHRONISED = nn.SyncBatchNorm, SynchronisedBatchNorm


class SumOverProcesses(Function):
    """Every process gets the sum, and so every term's gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return SumOverProcesses.apply(grad, ctx.group), None
