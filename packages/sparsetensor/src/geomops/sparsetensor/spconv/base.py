"""The base of every layer, and what convolutions and pools have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.arguments import PerAxis, per_axis
from .._core.grids import Sizes, Window
from .._runtime.checks import require_same_device
from .._runtime.watchers import outside_tools
from .constants import ConvAlgo
from .indices import IndiceData
from .tensor import SparseConvTensor

_MOST_ROWS = "max_num_voxels_during_training"


class SparseModule(nn.Module):
    """A module that takes a `SparseConvTensor` itself, where `SparseSequential` would give another its features.

    Args:
        name: is only kept.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


@outside_tools
def _raise_to(most: Tensor, rows: int) -> None:
    with torch.inference_mode(most.is_inference()):  # a layer that was made in that mode can change only in it
        most.clamp_min_(rows)


def _keep_most_rows(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    state.setdefault(prefix + _MOST_ROWS, getattr(module, _MOST_ROWS))


class KernelLayer(SparseModule):
    """A layer with a kernel, which finds its own output rows unless a subclass knows them."""

    kernel_size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]

    def __init__(
        self, ndim: int, indice_key: Any, algo: ConvAlgo | None, record_voxel_count: bool, name: str | None
    ) -> None:
        super().__init__(name)
        if ndim not in (1, 2, 3, 4):
            raise ValueError(f"ndim is {ndim}, expected 1 to 4 spatial axes")
        self.ndim, self.indice_key, self.algo, self.record_voxel_count = ndim, indice_key, algo, record_voxel_count
        if record_voxel_count:
            self.register_buffer(_MOST_ROWS, torch.zeros(1, dtype=torch.int32))
            self.register_load_state_dict_pre_hook(_keep_most_rows)

    def get_max_num_voxels(self) -> Tensor | None:
        """With `record_voxel_count`, the most output rows seen, as int32 ``[1]``."""
        return self._buffers.get(_MOST_ROWS)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "indice_key"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _sizes(self, value: PerAxis, name: str, least: int = 1) -> list[int]:
        return list(per_axis(value, self.ndim, name, least))

    def _window(self, transposed: bool = False) -> Window:
        return Window(
            tuple(self.kernel_size), tuple(self.stride), tuple(self.padding), tuple(self.dilation), transposed
        )

    def _output_shape(self, shape: Sequence[int], window: Window) -> list[int]:
        return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(shape, *window[:4], strict=True)]

    def _slide(self, input: SparseConvTensor, window: Window) -> tuple[SparseConvTensor, IndiceData]:
        """The result, which still has the input's features, and its entry."""
        if self.indice_key is not None and self.indice_key in input.indice_dict:
            raise ValueError(
                f"indice_key {self.indice_key!r} is already in the input's indice_dict, expected a new one: only "
                "submanifold and inverse convolutions reuse a key"
            )
        shape = self._output_shape(input._spatial_shape, window)
        if min(shape) < 1:
            raise ValueError(
                f"the output's spatial_shape would be {shape}, expected sizes of at least 1: the input's is "
                f"{input._spatial_shape}, and the layer has {KernelLayer.extra_repr(self)}"
            )
        entry = new_entry(input, window, (input._batch_size, *shape))
        output = result_of(input, entry, self.indice_key)
        output._indices, output._spatial_shape = entry._output, shape
        if self.record_voxel_count:
            _raise_to(getattr(self, _MOST_ROWS), entry._table.num_outputs)
        return output, entry


def new_entry(input: SparseConvTensor, window: Window, out_shape: Sizes | None) -> IndiceData:
    """For the input's indices as they are now. A submanifold convolution has no `out_shape`."""
    indices = input._indices
    require_same_device(indices.current, "indices", input._features, "features")
    return IndiceData(indices, indices.sites(), input._spatial_shape, window, out_shape)


def result_of(input: SparseConvTensor, entry: IndiceData, key: Any) -> SparseConvTensor:
    """A copy of the input with a dict of its own, which has `entry` unless `key` is None."""
    output = input.shadow_copy()
    output._kept, output.indice_dict = entry._sites, input.indice_dict.copy()
    if key is not None:
        output.indice_dict[key] = entry
    return output
