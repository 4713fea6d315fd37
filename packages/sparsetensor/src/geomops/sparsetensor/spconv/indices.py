"""Who owns a tensor's indices, and what an `indice_key` stands for."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.grids import Sites, Sizes, Slide, Window
from .._runtime.checks import require_dtype
from .._runtime.storage import require_format
from .._runtime.watchers import constant, outside_tools
from ..engine.table import NeighbourTable

__all__ = ["IndiceData"]

_FORMAT_VERSION = 1
_copy = outside_tools(Tensor.clone)


class Indices:
    """The indices that some tensors share, and the `Sites` that hold their tables.

    A program may edit indices in place, in ways that leave no trace. So sites have a private copy. While the program
    has never held the indices, which is usual for a layer's result, the sites are right for certain. From then on they
    are compared before each use, and are held only weakly: it is a layer's result that keeps them, and so an input that
    is stored does not pin its tables.
    """

    __slots__ = ("_found", "_own", "current")

    def __init__(self, source: Tensor | Sites) -> None:
        self._own = source if isinstance(source, Sites) else None
        self._found: weakref.ref[Sites] | None = None
        self.current = source.indices if isinstance(source, Sites) else source  # only to be read

    def handed_out(self) -> Tensor:
        if self._own is not None and self.current is self._own.indices:
            self.current = _copy(self.current)
        return self.current

    def sites(self) -> Sites:
        known = self._own if self._found is None else self._found()
        if known is not None and self.current is known.indices:
            return known
        require_dtype(self.current, "indices", (torch.int32,))
        indices = constant(self.current, "indices")
        if known is None or not known.equal(indices):
            known = Sites.inserted(indices)
            self._own, self._found = None, weakref.ref(known)
        return known


class IndiceData:
    """An entry of `SparseConvTensor.indice_dict`: what a layer with an `indice_key` did. Only layers make entries.

    Attributes:
        indices, out_indices: int32 ``[N, 1 + D]`` and ``[M, 1 + D]``, those of the layer's input and result.
        spatial_shape, out_spatial_shape: the sizes of their grids.
        is_subm: whether the layer was a submanifold convolution.
        ksize, stride, padding, dilation: the layer's settings, as lists.
    """

    def __init__(
        self, indices: Indices, sites: Sites, spatial_shape: Sequence[int], window: Window, out_shape: Sizes | None
    ) -> None:
        self._input, self._sites, self._window, self._out_shape = indices, sites, window, out_shape
        self.is_subm, self.spatial_shape = out_shape is None, list(spatial_shape)
        self.ksize, self.stride, self.padding, self.dilation = map(list, window[:4])
        self._slide: Slide
        self._table: NeighbourTable
        if out_shape is None:
            self._output, self.out_spatial_shape = indices, self.spatial_shape
            self._table = sites.centred(window.size, window.dilation)
        else:
            self._slide = sites.slide(window, out_shape)
            self._output, self.out_spatial_shape = Indices(self._slide.outputs), list(out_shape[1:])
            self._table = self._slide.table

    @property
    def indices(self) -> Tensor:
        """The indices of the layer's input."""
        return self._input.handed_out()

    @property
    def out_indices(self) -> Tensor:
        """The indices of the layer's result."""
        return self._output.handed_out()

    def __getstate__(self) -> dict[str, Any]:
        """Only what it was built from, so that the tables' layout is free to change."""
        return {
            "version": _FORMAT_VERSION,
            "indices": self._sites.indices.clone(),
            "spatial_shape": self.spatial_shape,
            "window": tuple(self._window),
            "out_shape": self._out_shape,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(self, state.get("version"), _FORMAT_VERSION)
        self._stored = state  # torch's older file format fills its tensors only after this

    def __getattr__(self, name: str) -> Any:
        """A loaded entry is rebuilt when it is first read."""
        state = vars(self).get("_stored")
        if state is None:
            raise AttributeError(f"an entry of indice_dict has no {name!r}: it has indices and settings, but no pairs")
        sites, window = Sites.inserted(state["indices"]), Window(*state["window"])
        IndiceData.__init__(self, Indices(sites), sites, state["spatial_shape"], window, state["out_shape"])
        del self._stored
        return getattr(self, name)
