"""The convolution layers."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._core.arguments import PerAxis, checked_channels
from .._core.convolution import Convolution, convolve
from .._runtime.watchers import eager
from .kernel import KernelGenerator
from .keys import CoordinateMapKey
from .sliding import SlidingLayer, Target
from .tensor import SparseTensor


class WeightedLayer(SlidingLayer):
    """A sliding layer with a `kernel` and, perhaps, a `bias` of `[1, out_channels]`."""

    def _make_parameters(self, in_channels: int, out_channels: int, kernel_shape: tuple[int, ...], bias: bool) -> None:
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel = nn.Parameter(torch.empty(kernel_shape))
        self.bias = nn.Parameter(torch.empty(1, out_channels)) if bias else None
        if self.is_transpose:
            self.reset_parameters(True)
        else:
            self.reset_parameters()  # a subclass's may take no argument

    def reset_parameters(self, is_transpose: bool = False) -> None:
        """Draws `kernel`, then `bias`, uniformly within `1 / sqrt(K * in)`, or `K * out` if `is_transpose`."""
        channels = self.out_channels if is_transpose else self.in_channels
        bound = 1 / math.sqrt(self.kernel_generator.kernel_volume * channels)
        nn.init.uniform_(self.kernel, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        return f"in={self.in_channels}, out={self.out_channels}, {super().extra_repr()}, bias={self.bias is not None}"

    def _checked_features(self, input: SparseTensor) -> Tensor:
        self._require_input(input)
        features = input._features
        if features.shape[1] != self.in_channels:
            raise ValueError(f"input has {features.shape[1]} channels, expected in_channels, {self.in_channels}")
        return features


class _Convolution(WeightedLayer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        convolution_mode: Any = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, expand_coordinates, dimension)
        channels = checked_channels(in_channels, "in_channels"), checked_channels(out_channels, "out_channels")
        generator = self.kernel_generator
        is_matrix = generator.kernel_volume == 1 and max(generator.kernel_stride) == 1
        # A custom region's only tap may be off centre.
        self._is_product = is_matrix and not any(map(any, generator._region.steps()))
        self._make_parameters(*channels, channels if is_matrix else (generator.kernel_volume, *channels), bias)

    def forward(self, input: SparseTensor, coordinates: Target = None) -> SparseTensor:
        """Features ``[N, in]`` to ``[M, out]``. `coordinates` chooses the output's map: a key or a tensor of the
        input's manager, or int32 ``[M, 1 + D]`` rows to insert."""
        return self._multiply(input) if self._is_product else self._slide(input, coordinates)

    def _multiply(self, input: SparseTensor) -> SparseTensor:
        layer = Convolution(self.kernel, self.bias, None, self.in_channels, self.out_channels)
        return SparseTensor._on(convolve(self._checked_features(input), layer), input._key, input._manager)

    @eager
    def _slide(self, input: SparseTensor, coordinates: Target) -> SparseTensor:
        features = self._checked_features(input)
        key, layer = self._placed(input, coordinates, self.kernel, self.bias)
        return SparseTensor._on(convolve(features, layer), key, input._manager)

    def _placed(
        self, input: SparseTensor, coordinates: Target, kernel: Tensor, bias: Tensor | None
    ) -> tuple[CoordinateMapKey, Convolution]:
        """The output's key, and the arithmetic that leads there."""
        if self._is_product:
            return input._key, Convolution(kernel, bias, None, self.in_channels, self.out_channels)
        key, kernel_map = self._route(input, coordinates)
        kernel, table = kernel[None] if kernel.dim() == 2 else kernel, kernel_map.table(self.is_transpose)
        return key, Convolution(kernel, bias, table, self.in_channels, self.out_channels)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """A kernel of one tap loads with or without that axis."""
        saved, matrix = state_dict.get(f"{prefix}kernel"), (self.in_channels, self.out_channels)
        if isinstance(saved, Tensor) and {saved.shape, self.kernel.shape} == {matrix, (1, *matrix)}:
            state_dict[f"{prefix}kernel"] = saved.reshape(self.kernel.shape)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class MinkowskiConvolution(_Convolution):
    """`out[q] = bias + sum(input[q + offset[k]] @ kernel[k])`, over the taps `k` whose neighbour is present.

    `kernel` is `[K, in, out]`; with one tap and stride 1 it is `[in, out]`, and the layer is a matrix product. The
    output is on the input's coordinates, rounded down to the new tensor stride. With `expand_coordinates` it is on a
    new map, of each coordinate plus each offset that is a multiple of that stride. `convolution_mode` is ignored.
    """


class MinkowskiConvolutionTranspose(_Convolution):
    """`out[p + offset[k]] += input[p] @ kernel[k]`, at the input's tensor stride divided by `stride`.

    The output is on the first map that the manager had at that stride. If there is none, or with `expand_coordinates`,
    it is on a new map of each coordinate plus each offset.
    """

    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(_Convolution):
    """A transposed convolution whose output is always on a new map, of each coordinate plus each offset."""

    is_transpose = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        convolution_mode: Any = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator, True, None, dimension
        )
