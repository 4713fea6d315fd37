"""What the layers that slide a kernel over a tensor have in common: their settings, and where their output goes."""

from __future__ import annotations

from torch import Tensor

from .._core.arguments import PerAxis
from .._core.kernel_maps import KernelMap
from .._runtime.watchers import outside_tools
from .base import TensorBase
from .errors import BATCH_COLUMN_ADVICE, AssertedTypeError, AssertedValueError, per_axis
from .kernel import KernelGenerator, offsets_of
from .keys import CoordinateMapKey
from .manager import CoordinateManager, as_coordinates, coarser, finer, require_columns
from .network import MinkowskiModuleBase
from .tensor import SparseTensor, require_sparse_tensor

Target = CoordinateMapKey | SparseTensor | Tensor | None
Route = tuple[CoordinateMapKey, KernelMap]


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
        """The output's key, and the kernel map between it and the input."""
        if target is not None or self.expand_coordinates:
            return self._find_route(input, as_coordinates(target) if isinstance(target, Tensor) else target)
        # A key's own hash would be a Python call. Whether a layer has taps follows from its class and its kernel.
        key, routes = input._key, input._manager._routes
        name = key._stride, key._id, self.kernel_generator._name, self.is_transpose, type(self)
        route = routes.get(name)
        if route is None:
            route = routes[name] = self._find_route(input, None)
        return route

    @outside_tools
    def _find_route(self, input: SparseTensor, target: Target) -> Route:
        manager = input._manager
        key = self._output_key(manager, input._key) if target is None else self._target_key(input, target)
        fine, coarse = map(manager._map, (key, input._key) if self.is_transpose else (input._key, key))
        offsets = offsets_of(self.kernel_generator._region, fine.stride) if self._has_taps() else None
        return key, manager._kernel_maps[fine, coarse, offsets]

    def _has_taps(self) -> bool:
        return True

    def _output_stride(self, key: CoordinateMapKey) -> tuple[int, ...]:
        return (finer if self.is_transpose else coarser)(key._stride, self.kernel_generator._stride)

    def _output_key(self, manager: CoordinateManager, key: CoordinateMapKey) -> CoordinateMapKey:
        if not self.is_transpose and not self.expand_coordinates:
            return manager._strided(key, self.kernel_generator._stride)
        stride = self._output_stride(key)
        first = CoordinateMapKey._of(stride, "")
        if not self.expand_coordinates and first in manager._maps:
            return first
        offsets = offsets_of(self.kernel_generator._region, stride if self.is_transpose else key._stride)
        return manager._add(manager._map(key).expanded(stride, offsets.flat, on_grid=not self.is_transpose), "")

    def _target_key(self, input: SparseTensor, target: Target) -> CoordinateMapKey:
        key = key_for_output(input, target, self._output_stride(input._key) if isinstance(target, Tensor) else 1)
        if not key.is_key_set():
            key.set_key(*self._output_key(input._manager, input._key).get_key())
        return key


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
        return manager._insert(as_coordinates(coordinates).to(input.device), stride)[0]
    if isinstance(coordinates, SparseTensor):
        if coordinates._manager is not manager:
            raise AssertedValueError("coordinates is a tensor with another coordinate manager, expected the input's")
        return coordinates._key
    if not isinstance(coordinates, CoordinateMapKey):
        raise AssertedTypeError(
            f"coordinates is a {type(coordinates).__name__}, expected a key, a SparseTensor or a Tensor"
        )
    return coordinates
