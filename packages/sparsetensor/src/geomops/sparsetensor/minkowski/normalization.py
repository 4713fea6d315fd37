"""Batch norm, in one process or across several, and instance norm, over the rows of a tensor or a field."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.autograd import Function

from .._core.arguments import checked_channels
from .._core.groups import as_floating
from .._core.norm import batch_norm
from .base import Kind, require_channels, require_tensor_or_field
from .network import MinkowskiModuleBase


class MinkowskiBatchNorm(nn.Module):
    """Batch norm over all rows of a tensor or a field: features ``[N, num_features]`` to the same shape and key.

    Args:
        num_features: the number of channels.
        eps: what is added to the variance before its root is taken.
        momentum: a batch's share in the running statistics, or None for their plain average.
        affine: whether to learn a scale and a shift for each channel.
        track_running_stats: whether to keep running statistics, which eval mode then uses.

    Attributes:
        bn: the ``torch.nn.BatchNorm1d`` that holds the parameters and statistics.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [5.0]]), torch.IntTensor([[0, 0], [1, 7]]))
        >>> ME.MinkowskiBatchNorm(1)(x).F.round().tolist()
        [[-1.0], [1.0]]
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Kind) -> Kind:
        """Features ``[N, C]`` to ``[N, C]``, on the same key."""
        require_tensor_or_field(input)
        bn, features = self.bn, input._features
        # With nothing to fuse, torch's kernel does as well on the CPU.
        if features.is_cuda and (out := batch_norm(bn, features)) is not None:
            return input._like(out)
        if isinstance(bn, nn.BatchNorm1d) and bn.num_features not in (0, features.shape[1]):  # a lazy one has 0
            raise ValueError(f"input has {features.shape[1]} channels, expected num_features, {bn.num_features}")
        return input._like(bn(features))


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """A `MinkowskiBatchNorm` that, in training, takes its statistics from the ``[N, C]`` rows of all processes.

    It works on the CPU and on CUDA, and a process may have no rows. The state dict and the first five arguments are
    those of `MinkowskiBatchNorm`.

    Args:
        process_group: the processes that share their statistics. By default, all there are.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> model = torch.nn.Sequential(ME.MinkowskiLinear(3, 8), ME.MinkowskiBatchNorm(8))
        >>> type(ME.MinkowskiSyncBatchNorm.convert_sync_batchnorm(model)[1]).__name__
        'MinkowskiSyncBatchNorm'
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__(num_features)
        self.bn = SynchronisedBatchNorm(num_features, eps, momentum, affine, track_running_stats, process_group)

    @classmethod
    def convert_sync_batchnorm(cls, module: nn.Module, process_group: Any = None) -> nn.Module:
        """Replaces each `MinkowskiBatchNorm` under `module` with one of these, which takes over its parameters, buffers
        and mode. Returns `module`, or its replacement."""
        if not isinstance(module, MinkowskiBatchNorm):
            # Not named_children(), which lists a child that has two names only once.
            for name, child in module._modules.items():
                if child is not None:
                    module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
            return module
        old = module.bn
        converted = cls(old.num_features, old.eps, old.momentum, old.affine, old.track_running_stats, process_group)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(converted.bn, name, getattr(old, name))
        converted.training, converted.bn.training = module.training, old.training
        return converted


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
        together = self.training and distributed.is_available() and distributed.is_initialized()
        if not together or distributed.get_world_size(self.process_group) < 2:
            return super().forward(input)
        # torch has kernels for CUDA. They need nothing of the module that this one lacks.
        return nn.SyncBatchNorm.forward(self, input) if input.is_cuda else self._on_the_cpu(input)  # type: ignore[arg-type]

    def _check_non_zero_input_channels(self, input: Tensor) -> None:
        """torch's forward calls this. `MinkowskiBatchNorm` has checked the channels."""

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


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """Normalises every channel of each sample: features ``[N, num_features]`` to the same shape and key.

    ``(x - mean) / sqrt(variance + 1e-8) * weight + bias``, with the biased variance of the sample's rows.

    Args:
        num_features: the number of channels.
        dimension: ignored.

    Attributes:
        weight: ``[1, num_features]``, which starts at 1.
        bias: ``[1, num_features]``, which starts at 0.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [1, 5]])  # two samples on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [3.0], [8.0]]), coordinates)
        >>> ME.MinkowskiInstanceNorm(1)(x).F.tolist()
        [[-1.0], [1.0], [0.0]]
    """

    def __init__(self, num_features: int, dimension: int | None = None) -> None:
        super().__init__()
        self.num_features, self.eps = checked_channels(num_features, "num_features"), 1e-8
        self.weight = nn.Parameter(torch.ones(1, num_features))
        self.bias = nn.Parameter(torch.zeros(1, num_features))

    def reset_parameters(self) -> None:
        """Sets `weight` to 1 and `bias` to 0."""
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Kind) -> Kind:
        require_channels(input, self.num_features)
        _, samples = input._samples()
        features = as_floating(input._features)
        wide = features.to(torch.promote_types(features.dtype, torch.float32))
        centred = wide - samples.gather(samples.mean(wide))
        scale = (samples.mean(centred * centred) + self.eps).rsqrt() * self.weight
        return input._like(torch.addcmul(self.bias, centred, samples.gather(scale)).to(features.dtype))

    def extra_repr(self) -> str:
        return f"num_features={self.num_features}"
