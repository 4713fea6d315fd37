"""What the layers that slide a kernel over a tensor have in common: their settings, and where their output goes."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._core.arguments import PerAxis
from .._core.kernel_maps import KernelMapCache
from .._core.maps import CoordinateMap, keep
from .._runtime.watchers import outside_tools
from .base import TensorBase
from .coordinates import as_coordinates, coarser, finer, require_columns
from .errors import BATCH_COLUMN_ADVICE, AssertedTypeError, AssertedValueError, per_axis
from .kernel import KernelGenerator, offsets_of
from .keys import CoordinateMapKey
from .network import MinkowskiModuleBase
from .store import MapStore
from .tensor import SparseTensor, require_sparse_tensor

Target = CoordinateMapKey | SparseTensor | Tensor | None
Route = tuple[CoordinateMapKey, Any]  # the output's key, and what `SlidingLayer._way` gives


class SlidingLayer(MinkowskiModuleBase):
    is_transpose = False

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis,
        kernel_generator: KernelGenerator | None,
        expand_coordinates: bool,
        dimension: int | None,
    ) -> None:
        super().__init__()
        if kernel_generator is None:
            kernel_generator = KernelGenerator(
                kernel_size,
                stride,
                dilation,
                self.is_transpose,
                expand_coordinates=expand_coordinates,
                dimension=dimension,
            )
        elif not isinstance(kernel_generator, KernelGenerator):
            raise AssertedTypeError(
                f"kernel_generator is a {type(kernel_generator).__name__}, expected a KernelGenerator"
            )
        elif dimension not in (None, -1, kernel_generator.dimension):
            raise AssertedValueError(
                f"dimension is {dimension}, expected its kernel_generator's, {kernel_generator.dimension}"
            )
        self.kernel_generator, self.dimension = kernel_generator, kernel_generator.dimension
        self.expand_coordinates = bool(expand_coordinates or kernel_generator.expand_coordinates)

    def extra_repr(self) -> str:
        return self.kernel_generator._settings()

    def _require_input(self, input: SparseTensor) -> None:
        if not isinstance(input, SparseTensor):
            require_sparse_tensor(input)
        if self.dimension != input._manager.D:
            raise AssertedValueError(
                f"input has dimension {input._manager.D}, expected the layer's, {self.dimension}. Its coordinates have "
                f"{1 + input._manager.D} columns, and the first is the batch index"
                + (f". {BATCH_COLUMN_ADVICE}" if self.dimension - 1 == input._manager.D else "")
            )

    def _route(self, input: SparseTensor, target: Target) -> Route:
        """The output's key, and the way to it from the input."""
        if target is not None or self.expand_coordinates:
            return self._find_route(input, as_coordinates(target) if isinstance(target, Tensor) else target)
        # A key's own hash would be a Python call. A layer's way follows from its class and its kernel.
        key, routes = input._key, input._manager._routes
        name = key._stride, key._id, self.kernel_generator._name, self.is_transpose, type(self)
        route = routes.get(name)
        if route is None:
            route = keep(routes, name, self._find_route(input, None))
        return route

    @outside_tools
    def _find_route(self, input: SparseTensor, target: Target) -> Route:
        maps = input._manager._maps
        source = maps[input._key]
        key, result = self._output(maps, input._key, source) if target is None else self._target(input, target)
        fine, coarse = (result, source) if self.is_transpose else (source, result)
        return key, self._way(input._manager._kernel_maps, fine, coarse)

    def _way(self, kernel_maps: KernelMapCache, fine: CoordinateMap, coarse: CoordinateMap) -> Any:
        """The kernel map between these two, in the form that the layer reads."""
        return kernel_maps.between(fine, coarse, offsets_of(self.kernel_generator._region, fine.stride))

    def _output(
        self, maps: MapStore, key: CoordinateMapKey, source: CoordinateMap
    ) -> tuple[CoordinateMapKey, CoordinateMap]:
        """The output's key and map, from the input's."""
        factors = self.kernel_generator._stride
        if not self.is_transpose and not self.expand_coordinates:
            if max(factors) == 1:
                return key, source
            strided = CoordinateMapKey._of(coarser(key._stride, factors), key._id)
            return strided, maps.rounded(source, strided)
        stride = (finer if self.is_transpose else coarser)(key._stride, factors)
        if not self.expand_coordinates and (found := maps.get(first := CoordinateMapKey._of(stride, ""))):
            return first, found
        offsets = offsets_of(self.kernel_generator._region, stride if self.is_transpose else key._stride)
        grown = source.expanded(stride, offsets.flat, on_grid=not self.is_transpose)
        return maps.add(grown, ""), grown

    def _target(self, input: SparseTensor, target: Target) -> tuple[CoordinateMapKey, CoordinateMap]:
        maps, scale = input._manager._maps, finer if self.is_transpose else coarser
        stride = scale(input._key._stride, self.kernel_generator._stride) if isinstance(target, Tensor) else 1
        key = key_for_output(input, target, stride)
        if not key.is_key_set():
            key.set_key(*self._output(maps, input._key, maps[input._key])[0].get_key())
        return key, maps[key]


def key_for_output(
    input: TensorBase, coordinates: Target = None, tensor_stride: PerAxis = 1, expand_coordinates: bool = False
) -> CoordinateMapKey:
    """The key that a layer's `coordinates` stand for. Rows ``[M, 1 + D]`` are inserted at `tensor_stride`. Without
    `coordinates`, or with `expand_coordinates`, the key is unset."""
    manager = input._manager
    if coordinates is None or expand_coordinates:
        return CoordinateMapKey(1 + manager.D)
    if isinstance(coordinates, Tensor):
        require_columns(coordinates, "coordinates", manager.D)
        stride = per_axis(tensor_stride, manager.D, "tensor_stride", least=0)
        return manager._maps.insert(as_coordinates(coordinates).to(input.device), stride)[0]
    if isinstance(coordinates, SparseTensor):
        if coordinates._manager is not manager:
            raise AssertedValueError("coordinates is a tensor with another coordinate manager, expected the input's")
        return coordinates._key
    if not isinstance(coordinates, CoordinateMapKey):
        raise AssertedTypeError(
            f"coordinates is a {type(coordinates).__name__}, expected a key, a SparseTensor or a Tensor"
        )
    return coordinates
