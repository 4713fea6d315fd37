"""The convolutions as modules."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, distributed, nn

from ._checks import require_cells, require_known_keywords
from ._convolution import checked_jump, checked_kernel, is_symmetric, may_read
from ._runtime.checks import require_integer
from .engine.table import NeighbourTable


class _Convolution(nn.Module):
    _transposed: ClassVar[bool]
    # The kernel vectors that were last looked at, their version, and whether they were symmetric.
    _seen: tuple[Tensor, int, bool] | None = None
    _widened = False
    kernel_vectors: Tensor

    def __init__(
        self, in_channels: int, out_channels: int, kernel_vectors: Tensor, jump: int = 0, bias: bool = True
    ) -> None:
        super().__init__()
        for name, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            require_integer(channels, name)
            if channels < 0:
                raise ValueError(f"{name} is {channels}, expected at least 0")
        require_cells(kernel_vectors, "kernel_vectors")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.jump = checked_jump(jump)
        self.kernel_vectors_size = kernel_vectors.shape[0]
        self.kernel_shape = (self.kernel_vectors_size, in_channels, out_channels)
        self.register_buffer("kernel_vectors", kernel_vectors)
        self.weight = nn.Parameter(torch.empty(self.kernel_shape))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()
        self._allow_broadcast()

    def _allow_broadcast(self) -> None:
        """DistributedDataParallel broadcasts every buffer, and neither gloo nor NCCL takes int16. So a layer that is
        built or moved in a process group holds its vectors as int32. Its state dict still has int16."""
        if self.kernel_vectors.dtype == torch.int16 and distributed.is_available() and distributed.is_initialized():
            self.kernel_vectors, self._widened = self.kernel_vectors.int(), True

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._allow_broadcast()
        vectors = self.kernel_vectors
        super()._apply(*args, **kwargs)
        if self.kernel_vectors.is_floating_point():  # Module.type casts every buffer
            self.kernel_vectors = vectors.to(self.kernel_vectors.device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._widened:
            destination[f"{prefix}kernel_vectors"] = self.kernel_vectors.short()

    def reset_parameters(self) -> None:
        """Draws `weight`, then `bias`, uniformly within ``1 / sqrt(K * Cin)``, or ``K * Cout`` if transposed."""
        fan = self.kernel_vectors_size * (self.out_channels if self._transposed else self.in_channels)
        bound = 1 / math.sqrt(fan) if fan else 0
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def _is_known_symmetric(self) -> bool:
        """Symmetric vectors spare the backward pass a second table. Looking takes a wait, so it is done once."""
        vectors = self.kernel_vectors
        if self.jump or not torch.is_grad_enabled() or torch.compiler.is_compiling() or vectors.is_inference():
            return False
        if vectors.is_cpu or self._seen is None or self._seen[0] is not vectors or self._seen[1] != vectors._version:
            if not may_read(vectors):
                return False
            self._seen = vectors, vectors._version, is_symmetric(vectors)
        return self._seen[2]

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a tensor starts its versions again.
        return {name: value for name, value in super().__getstate__().items() if name != "_seen"}

    def forward(
        self,
        octrees: Tensor,
        point_hierarchies: Tensor,
        level: int,
        pyramids: Tensor,
        exsum: Tensor,
        input: Tensor,
        *,
        table: NeighbourTable | None = None,
        **kwargs: object,
    ) -> tuple[Tensor, int]:
        """Returns the output's features ``[M, out_channels]`` and its level. The arguments are as in `conv3d`."""
        require_known_keywords(f"{type(self).__name__}.forward", kwargs)
        vectors, jump = self.kernel_vectors, self.jump
        # Module.__call__ puts two frames between the caller and this one.
        kernel = checked_kernel(octrees, point_hierarchies, level, pyramids, exsum, vectors, jump, self._transposed, 4)
        return kernel.run(input, self.weight, self.bias, table, table is None and self._is_known_symmetric())

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, kernel_vector_size={self.kernel_vectors_size}"


class Conv3d(_Convolution):
    """`conv3d` as a layer, with learnt weights.

    Args:
        in_channels: the number of input channels.
        out_channels: the number of output channels.
        kernel_vectors: integer ``[K, 3]``, the kernel's offsets, in cells of the finer level.
        jump: how many levels coarser the output is. It acts as a stride of ``2**jump``.
        bias: whether to add a learnt bias.

    Attributes:
        weight: ``[K, in_channels, out_channels]``.
        bias: ``[out_channels]``, or None.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> tree = spc.Spc.make_dense(level=1, device="cpu")
        >>> conv = spc.Conv3d(4, 16, kernel_vectors=torch.cartesian_prod(*[torch.tensor([-1, 0, 1])] * 3))
        >>> features, level = conv(**tree.to_dict(), level=1, input=torch.randn(8, 4))
        >>> features.shape, level
        (torch.Size([8, 16]), 1)
    """

    _transposed = False


class ConvTranspose3d(_Convolution):
    """`conv_transpose3d` as a layer, with learnt weights.

    Args:
        in_channels: the number of input channels.
        out_channels: the number of output channels.
        kernel_vectors: integer ``[K, 3]``, the kernel's offsets, in cells of the finer level.
        jump: how many levels finer the output is. It acts as a stride of ``2**jump``.
        bias: whether to add a learnt bias.

    Attributes:
        weight: ``[K, in_channels, out_channels]``.
        bias: ``[out_channels]``, or None.

    Example:
        >>> import torch
        >>> from geomops import spc
        >>> tree = spc.Spc.make_dense(level=1, device="cpu")
        >>> up = spc.ConvTranspose3d(4, 16, kernel_vectors=torch.cartesian_prod(*[torch.arange(2)] * 3), jump=1)
        >>> features, level = up(**tree.to_dict(), level=0, input=torch.randn(1, 4))
        >>> features.shape, level
        (torch.Size([8, 16]), 1)
    """

    _transposed = True
