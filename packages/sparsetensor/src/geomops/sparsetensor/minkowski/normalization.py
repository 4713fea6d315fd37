"""Batch norm, in one process or across several, and instance norm, over the rows of a tensor or a field."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .._core.arguments import checked_channels
from .._core.groups import as_floating
from .._core.norm import batch_norm
from .._core.sync_norm import SynchronisedBatchNorm
from .base import Kind, require_channels, require_tensor_or_field
from .network import MinkowskiModuleBase
from .samples import group_by_sample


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
        bn: Any
        bn, features = self._modules["bn"], input._features  # quicker than the attribute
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
        _, samples = group_by_sample(input)
        features = as_floating(input._features)
        wide = features.to(torch.promote_types(features.dtype, torch.float32))
        centred = wide - samples.gather(samples.mean(wide))
        scale = (samples.mean(centred * centred) + self.eps).rsqrt() * self.weight
        return input._like(torch.addcmul(self.bias, centred, samples.gather(scale)).to(features.dtype))

    def extra_repr(self) -> str:
        return f"num_features={self.num_features}"
