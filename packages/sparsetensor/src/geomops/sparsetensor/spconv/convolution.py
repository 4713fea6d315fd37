"""The layer that does the work of every kind of convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.arguments import PerAxis, checked_channels
from .._core.convolution import Convolution
from .._core.grids import Window, convolve_rows
from .._core.groups import Groups
from .._core.offsets import require_taps
from .._runtime.checks import AUTOCAST
from .._runtime.watchers import eager
from . import constants
from .base import KernelLayer, new_entry, result_of
from .constants import ConvAlgo
from .indices import IndiceData
from .tensor import SparseConvTensor, checked_features


class Placed(NamedTuple):
    """A layer on its input: the result, which still has the input's features, and the arguments of `convolve_rows`."""

    output: SparseConvTensor
    convolution: Convolution
    merge: Groups | None = None
    spread: Groups | None = None


class SparseConvolution(KernelLayer):
    """The base of all convolutions, from features ``[N, in_channels]`` to ``[M, out_channels]``.

    `weight` is ``[out_channels, *kernel_size, in_channels]`` and `bias` is ``[out_channels]``. A kernel of one tap
    that keeps its rows is a matrix product, which reads the weight's memory as ``[in_channels, out_channels]``, as
    spconv's checkpoints need. Autocast and TF32 apply as they do to ``nn.Linear``.

    Args:
        ndim: the number of spatial axes, 1 to 4.
        in_channels: the number of input channels.
        out_channels: the number of output channels.
        kernel_size: the kernel's extent. It and the other sizes are an int, or one for each axis.
        stride: the step between the windows of neighbouring outputs.
        padding: the empty cells that are added at both ends of each axis.
        dilation: the distance between taps.
        groups: must be 1.
        bias: whether to add a learned bias to every output row.
        subm: makes it a submanifold convolution, as `SubMConv3d` is.
        output_padding: the cells that a transposed convolution adds at the end of each axis.
        transposed: makes it a transposed convolution, as `SparseConvTranspose3d` is.
        inverse: makes it an inverse convolution, as `SparseInverseConv3d` is.
        indice_key: the name under which the layer's kernel map is kept in `SparseConvTensor.indice_dict`.
        algo: has no effect.
        fp32_accum: has no effect, since 16-bit products are always summed in float32.
        record_voxel_count: adds the buffer `max_num_voxels_during_training`, the most output rows seen.
        large_kernel_fast_algo: has no effect.
        name: is only kept.
    """

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: PerAxis = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(ndim, indice_key, algo, record_voxel_count and not (subm or inverse), name)
        if groups != 1:
            raise ValueError(f"groups is {groups}, expected 1")
        self.in_channels = checked_channels(in_channels, "in_channels")
        self.out_channels = checked_channels(out_channels, "out_channels")
        self.kernel_size, self.dilation = self._sizes(kernel_size, "kernel_size"), self._sizes(dilation, "dilation")
        self.stride = _listed(stride, ndim) if subm else self._sizes(stride, "stride")
        self.padding = _listed(padding, ndim) if subm else self._sizes(padding, "padding", 0)
        self.output_padding = self._sizes(output_padding, "output_padding", 0)
        self.groups, self.subm, self.transposed, self.inverse = groups, subm, transposed, inverse
        self.fp32_accum, self.large_kernel_fast_algo = fp32_accum, large_kernel_fast_algo
        taps = math.prod(self.kernel_size)
        require_taps(taps, self.kernel_size)
        self.conv1x1 = taps == 1 and (subm or inverse or max(self.stride) == 1)
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError(f"padding is {self.padding}, expected 0 for a kernel of size 1 at stride 1")

        self.weight = nn.Parameter(torch.empty(self.out_channels, *self.kernel_size, self.in_channels))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(self.out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws `weight`, then `bias`, uniformly within ``1 / sqrt(in_channels * taps)``."""
        bound = (self.in_channels * math.prod(self.kernel_size)) ** -0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}, bias={self.bias is not None}"

    @eager
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        features, weight, bias = checked_features(input, self.ndim), self.weight, self.bias
        if features.shape[1] != self.in_channels:
            raise ValueError(f"input has {features.shape[1]} channels, expected in_channels, {self.in_channels}")
        if features.dtype is not weight.dtype or not (bias is None or bias.dtype is weight.dtype):
            _require_autocast(features, weight, bias)
        output, convolution, merge, spread = self._placed(input, weight, bias)
        output._features = convolve_rows(features, convolution, merge, spread)
        return output

    def _placed(self, input: SparseConvTensor, weight: Tensor, bias: Tensor | None) -> Placed:
        """It reads only the input's indices, which the caller has checked."""
        outputs = self.out_channels
        if self.conv1x1:
            return Placed(input.shadow_copy(), Convolution(weight.reshape(self.in_channels, outputs), bias, outputs))
        if self.subm:
            entry = self._submanifold_entry(input)
            output, table = result_of(input, entry, self.indice_key), entry._table
            merge, spread = entry._sites.merge, entry._sites.spread
        elif self.inverse:
            entry = self._partners_entry(input)
            output, table = result_of(input, entry, None), entry._table.reversed()
            output._indices, output._spatial_shape = entry._input, list(entry.spatial_shape)
            merge, spread = None, entry._sites.spread
        else:
            output, entry = self._slide(input, self._window(self.transposed))
            table, merge, spread = entry._table, entry._sites.merge, None
        setup = table, True, bool(constants.SPCONV_ALLOW_TF32)
        return Placed(output, Convolution(weight.contiguous(), bias, outputs, setup), merge, spread)

    def _output_shape(self, shape: Sequence[int], window: Window) -> list[int]:
        if not window.transposed:
            return super()._output_shape(shape, window)
        axes = zip(shape, window.size, window.stride, window.padding, self.output_padding, strict=True)
        return [(n - 1) * s - 2 * p + k + extra for n, k, s, p, extra in axes]

    def _submanifold_entry(self, input: SparseConvTensor) -> IndiceData:
        entry = input.find_indice_pair(self.indice_key)
        if entry is None:
            if not all(size % 2 for size in self.kernel_size):
                raise ValueError(f"kernel_size is {self.kernel_size}, expected odd sizes in a submanifold convolution")
            return new_entry(input, self._window(), None)
        if not entry.is_subm:
            raise ValueError(f"indice_key {self.indice_key!r} is not a submanifold convolution's, expected one that is")
        self._require_match(input, entry, entry._sites.indices, entry.spatial_shape, entry.dilation)
        return entry

    def _partners_entry(self, input: SparseConvTensor) -> IndiceData:
        entry = input.find_indice_pair(self.indice_key)
        if entry is None or entry.is_subm:
            found = "not in the input's indice_dict" if entry is None else "a submanifold convolution's"
            raise ValueError(f"indice_key {self.indice_key!r} is {found}, expected the key of a layer to invert")
        self._require_match(input, entry, entry._slide.outputs.indices, entry.out_spatial_shape, self.dilation)
        return entry

    def _require_match(
        self, input: SparseConvTensor, entry: IndiceData, indices: Tensor, shape: list[int], dilation: list[int]
    ) -> None:
        found = self.kernel_size, self.dilation, input._spatial_shape, input._indices.current.shape[0]
        expected = entry.ksize, dilation, shape, indices.shape[0]
        if found == expected:
            return
        names = "kernel_size", "dilation", "the input's spatial_shape", "the input's number of rows"
        for name, one, other in zip(names, found, expected, strict=True):
            if _listed(one, 1) != _listed(other, 1):
                raise ValueError(f"{name} is {one}, expected {other} as in the entry of indice_key {self.indice_key!r}")


def _listed(value: Any, ndim: int) -> list[Any]:
    """A value for each axis, unchecked."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Sequence) else [value] * ndim


def _require_autocast(features: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """For operands whose types differ."""
    casting = torch.is_autocast_enabled("cuda" if features.is_cuda else "cpu") and weight.dtype in AUTOCAST
    for operand, name in ((features, "features"), (bias, "bias")):
        if operand is not None and operand.dtype is not weight.dtype and not (casting and operand.dtype in AUTOCAST):
            raise RuntimeError(f"{name} is {operand.dtype}, expected the weight's dtype, {weight.dtype}")
