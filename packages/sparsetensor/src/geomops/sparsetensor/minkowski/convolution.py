"""The convolution layers."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._core.arguments import PerAxis, checked_channels
from .._core.convolution import Convolution, convolve, row_by_row
from .._core.kernel_maps import KernelMapCache
from .._core.maps import CoordinateMap
from .._runtime.checks import AUTOCAST
from .._runtime.watchers import eager, is_capturing, is_intercepted, outside_tools
from ..engine import ops
from ..engine.convolution import cast_for_product
from ..engine.table import NeighbourTable
from .enums import ConvolutionMode
from .errors import AssertedRuntimeError, AssertedValueError
from .kernel import KernelGenerator, offsets_of
from .keys import CoordinateMapKey
from .left_out import keywords
from .sliding import SlidingLayer, Target
from .tensor import SparseTensor

_FEW_PRODUCTS = 1 << 32  # about as many as a GPU works out while a matrix product is launched


class WeightedLayer(SlidingLayer):
    """A sliding layer with a `kernel` and, perhaps, a `bias` of `[1, out_channels]`."""

    convolution_mode = ConvolutionMode.DEFAULT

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
            raise AssertedValueError(
                f"input has {features.shape[1]} channels, expected in_channels, {self.in_channels}"
            )
        if (kernel := self._parameters.get("kernel")) is not None:  # a parametrised one is computed at each access
            _require_like_kernel(features, kernel)
        return features


def _require_like_kernel(features: Tensor, kernel: Tensor) -> None:
    if features.is_cuda is not kernel.is_cuda:
        raise AssertedRuntimeError(
            f"the input's features are on {features.device}, expected the same device as the layer's kernel, "
            f"{kernel.device}: move the model with to(device), and build the tensor with device="
        )
    if features.dtype is not kernel.dtype and not (
        features.dtype in AUTOCAST
        and kernel.dtype in AUTOCAST
        and torch.is_autocast_enabled("cuda" if features.is_cuda else "cpu")
    ):
        raise AssertedValueError(
            f"the input's features are {features.dtype}, expected {kernel.dtype} like the layer's kernel: "
            f"cast them with to({kernel.dtype})" + (", or cast the model" if features.is_floating_point() else "")
        )


@outside_tools
def _keep_row_by_row(routes: dict[Any, Any], name: object, input: SparseTensor) -> ops.Setup | None:
    return None if is_capturing() else routes.setdefault(name, row_by_row(input._sites().rows, input.device))


class MinkowskiConvolutionBase(WeightedLayer):
    """The base of the three convolutions. It has the arguments of `MinkowskiConvolution`, and `is_transpose`."""

    @keywords()
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        bias: bool = False,
        kernel_generator: KernelGenerator | None = None,
        is_transpose: bool = False,
        expand_coordinates: bool = False,
        convolution_mode: Any = None,
        dimension: int | None = None,
    ) -> None:
        self.is_transpose = bool(is_transpose)
        if convolution_mode is not None:
            self.convolution_mode = convolution_mode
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
        features = self._checked_features(input)
        return SparseTensor._on(
            convolve(features, self._as_product(input, self.kernel, self.bias)), input._key, input._manager
        )

    def _as_product(self, input: SparseTensor, kernel: Tensor, bias: Tensor | None) -> Convolution:
        features, setup = input._features, None
        # Under autocast torch would first cast the kernel, and that with its product takes twice as long as the engine.
        if features.dtype is not kernel.dtype and features.is_cuda and not is_intercepted((features, kernel)):
            routes, name = input._manager._routes, (input._key._stride, input._key._id)
            if features.shape[0] * kernel.numel() <= _FEW_PRODUCTS:
                setup = routes.get(name) or _keep_row_by_row(routes, name, input)
        return Convolution(kernel, bias, self.out_channels, setup)

    @eager
    def _slide(self, input: SparseTensor, coordinates: Target) -> SparseTensor:
        if type(input) is not SparseTensor or self.dimension != input._manager.D:
            self._require_input(input)
        features, kernel = input._features, self._parameters.get("kernel")  # quicker than the attribute
        kernel = self.kernel if kernel is None else kernel
        if features.shape[1] != self.in_channels or features.is_cuda is not kernel.is_cuda:
            self._checked_features(input)
        key, table = self._route(input, coordinates)
        bias = self.bias
        try:
            out = ops.convolve(cast_for_product(features, kernel, bias), kernel, bias, table, False, False)
        except ValueError:
            _require_like_kernel(features, kernel)  # the same fault, in this layer's words
            raise
        return SparseTensor._on(out, key, input._manager)

    def _way(self, kernel_maps: KernelMapCache, fine: CoordinateMap, coarse: CoordinateMap) -> NeighbourTable:
        offsets = offsets_of(self.kernel_generator._region, fine.stride)
        return kernel_maps.between(fine, coarse, offsets).table(self.is_transpose)

    def _placed(
        self, input: SparseTensor, coordinates: Target, kernel: Tensor, bias: Tensor | None
    ) -> tuple[CoordinateMapKey, Convolution]:
        """The output's key, and the arithmetic that leads there."""
        if self._is_product:
            return input._key, self._as_product(input, kernel, bias)
        key, table = self._route(input, coordinates)
        return key, Convolution(kernel, bias, self.out_channels, (table, False, False))

    @property
    def use_mm(self) -> bool:
        """Whether the layer is a matrix product on the input's map, with a `kernel` of ``[in, out]``."""
        return self._is_product

    @use_mm.setter
    def use_mm(self, value: bool) -> None:
        self._is_product = bool(value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """A kernel of one tap loads with or without that axis."""
        saved, matrix = state_dict.get(f"{prefix}kernel"), (self.in_channels, self.out_channels)
        if isinstance(saved, Tensor) and {saved.shape, self.kernel.shape} == {matrix, (1, *matrix)}:
            state_dict[f"{prefix}kernel"] = saved.reshape(self.kernel.shape)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _Convolution(MinkowskiConvolutionBase):
    """One whose class says whether it is transposed."""

    @keywords()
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
        shape = in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator
        super().__init__(*shape, self.is_transpose, expand_coordinates, convolution_mode, dimension)


class MinkowskiConvolution(_Convolution):
    """A convolution over the occupied sites: features ``[N, in_channels]`` to ``[M, out_channels]``.

    ``out[q] = bias + sum(input[q + offset[k]] @ kernel[k])``, over the taps `k` whose neighbour is present. An offset
    is the tap's step (see `KernelGenerator`) times the dilation and the input's tensor stride. At stride 1 the output
    has the input's rows. Otherwise it has the distinct coordinates rounded down to the new tensor stride, ascending by
    batch index.

    Args:
        in_channels: the number of the input's channels.
        out_channels: the number of the output's channels.
        kernel_size: the kernel's extent: an int, or one for each axis. An even size is not centred.
        stride: the factor by which the tensor stride grows: an int, or one for each axis.
        dilation: the distance between taps, in cells of the input: an int, or one for each axis.
        bias: whether to add a learnt bias to every output row.
        kernel_generator: a `KernelGenerator`, which takes the place of `kernel_size`, `stride` and `dilation`.
        expand_coordinates: whether the output is on a new map, of each coordinate plus each offset that is a multiple
            of the new tensor stride.
        convolution_mode: a hint that changes no result.
        dimension: D, the number of spatial axes. It is required unless `kernel_generator` is given.

    Attributes:
        kernel: ``[K, in_channels, out_channels]`` for K taps. With one tap and stride 1 it is
            ``[in_channels, out_channels]``, and the layer is a matrix product.
        bias: ``[1, out_channels]``, or None.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [0, 3]])  # one sample, at 0, 1 and 3 on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), coordinates)
        >>> conv = ME.MinkowskiConvolution(1, 1, kernel_size=3, dimension=1)
        >>> _ = conv.load_state_dict({"kernel": torch.tensor([1.0, 10.0, 100.0]).view(3, 1, 1)})
        >>> conv(x).F.tolist()
        [[210.0], [21.0], [40.0]]
        >>> y = ME.MinkowskiConvolution(1, 8, kernel_size=2, stride=2, dimension=1)(x)
        >>> y.shape, y.tensor_stride
        (torch.Size([2, 8]), [2])
    """


class MinkowskiConvolutionTranspose(_Convolution):
    """A convolution's transpose, which goes to a finer map: features ``[N, in_channels]`` to ``[M, out_channels]``.

    ``out[p + offset[k]] += input[p] @ kernel[k]``, with offsets in cells of the output. The output is on the first map
    that the manager had at its tensor stride, so a decoder lands on its encoder's rows. If there is none, it is on a
    new map of each coordinate plus each offset. To choose the map, call the layer as ``up(y, skip)``.

    The arguments and attributes are those of `MinkowskiConvolution`, but for these two.

    Args:
        stride: the factor by which the tensor stride shrinks, which must divide it: an int, or one for each axis.
        expand_coordinates: whether the output is on a new map even if the manager has one at that tensor stride.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> coordinates = torch.IntTensor([[0, 0], [0, 1], [0, 3]])  # one sample, at 0, 1 and 3 on a line
        >>> x = ME.SparseTensor(torch.tensor([[1.0], [2.0], [4.0]]), coordinates)
        >>> down = ME.MinkowskiConvolution(1, 8, kernel_size=2, stride=2, dimension=1)
        >>> up = ME.MinkowskiConvolutionTranspose(8, 4, kernel_size=2, stride=2, dimension=1)
        >>> ME.cat(up(down(x)), x).shape
        torch.Size([3, 5])
    """

    is_transpose = True


class MinkowskiGenerativeConvolutionTranspose(_Convolution):
    """A transposed convolution that grows new sites: features ``[N, in_channels]`` to ``[M, out_channels]``.

    The output is always on a new map, of each coordinate plus each offset, ascending by batch index. The arguments and
    attributes are those of `MinkowskiConvolutionTranspose`, without `expand_coordinates`.

    Example:
        >>> import torch
        >>> import geomops.sparsetensor as ME
        >>> x = ME.SparseTensor(torch.ones(1, 8), torch.IntTensor([[0, 4]]), tensor_stride=2)
        >>> grow = ME.MinkowskiGenerativeConvolutionTranspose(8, 4, kernel_size=2, stride=2, dimension=1)
        >>> sorted(grow(x).C.tolist())
        [[0, 4], [0, 5]]
    """

    is_transpose = True

    @keywords()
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
        shape = in_channels, out_channels, kernel_size, stride, dilation, bias, kernel_generator
        super().__init__(*shape, True, convolution_mode, dimension)
