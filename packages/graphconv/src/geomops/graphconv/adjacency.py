"""A graph that is checked and sorted once."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _ops
from ._runtime.checks import require_count, require_device, require_dtype, require_integer, require_tensor
from ._runtime.storage import rebuild, require_format
from ._runtime.watchers import constant, eager, is_constant, is_jit_tracing, outside_inference_mode, outside_tools

INTEGERS = (torch.int64, torch.int32)
_FORMAT_VERSION = 1
# A graph whose rows may not fit in the cache is summed cluster by cluster: see csrc/sorting.cpp.
_CACHED_VERTS, _CLUSTER_HOPS = 100_000, 8


def check_edges(edges: Tensor) -> None:
    if isinstance(edges, Tensor) and edges.dtype in INTEGERS and len(shape := edges.shape) == 2 and shape[1] == 2:
        return
    require_tensor(edges, "edges")
    if edges.dim() != 2:
        raise ValueError("edges can only have 2 dimensions.")
    if edges.shape[1] != 2:
        raise ValueError("edges must be of shape (num_edges, 2).")
    require_dtype(edges, "edges", INTEGERS)


def require_terms(edges: Tensor, directed: bool) -> None:
    require_count(edges.shape[0] * (1 if directed else 2), "terms (edges, doubled if undirected)")


def _check_vertices(rows: Tensor, name: str, num_verts: int) -> None:
    """Waits for the device, so that a bad row is an exception there too. In a trace, only the kernels can check."""
    require_integer(num_verts, "num_verts")
    if num_verts < 0:
        raise ValueError(f"num_verts is {num_verts}, expected 0 or more")
    require_count(num_verts, "vertices")
    if is_constant(rows):
        _refuse_bad_rows(constant(rows, name), name, num_verts)


@outside_tools
def _refuse_bad_rows(rows: Tensor, name: str, num_verts: int) -> None:
    bad = ((rows < 0) | (rows.long() >= num_verts)).any(1).nonzero()
    if len(bad) > 0:
        first = int(bad[0])
        raise IndexError(f"{name}[{first}] is {rows[first].tolist()}, expected vertices from 0 to {num_verts - 1}")


@outside_tools
def _most_terms(edges: Tensor, directed: bool) -> int:
    """The most rows that a vertex receives or sends."""
    return max(int(each.bincount(minlength=1).max()) for each in (edges.unbind(1) if directed else [edges.flatten()]))


@outside_tools
def _edges_of(faces: Tensor) -> Tensor:
    corners = faces.long()
    following = corners.roll(1, 1)
    keys = (torch.minimum(corners, following) << 32 | torch.maximum(corners, following)).unique()
    return torch.stack([keys >> 32, keys & 0xFFFFFFFF], 1).to(faces.dtype)


class Adjacency:
    """A graph, sorted for summing over neighbours. `GraphConv` and `gather_scatter` take it in place of edges.

    Sums over it repeat bit for bit and never wait for the device. Later changes to `edges` do not affect it.

    Args:
        edges: ``[E, 2]``, int64 or int32, in any order. A vertex outside the graph raises ``IndexError``.
        num_verts: the number of vertices.
        directed: whether only column 0 receives.

    Example:
        >>> import torch
        >>> from geomops.graphconv import Adjacency, gather_scatter
        >>> graph = Adjacency(torch.tensor([[0, 1], [1, 2]]), num_verts=3)
        >>> gather_scatter(torch.tensor([[1.0], [2], [4]]), graph, reduce="mean")
        tensor([[2.0000],
                [2.5000],
                [2.0000]])
    """

    @eager
    @outside_inference_mode
    def __init__(self, edges: Tensor, num_verts: int, directed: bool = False) -> None:
        check_edges(edges)
        require_terms(edges, directed)
        _check_vertices(edges, "edges", num_verts)
        self._edges = edges.clone(memory_format=torch.contiguous_format)
        is_traced = isinstance(num_verts, torch.SymInt) or (isinstance(num_verts, Tensor) and is_jit_tracing())
        self._num_verts, self._directed = num_verts if is_traced else int(num_verts), bool(directed)

        # A low bound allows a simpler kernel.
        self._longest = _most_terms(constant(edges, "edges"), directed) if is_constant(edges) else None
        hops = _CLUSTER_HOPS if num_verts > _CACHED_VERTS else 0

        def sort(direction: int, weighted: bool) -> Tensor:
            return _ops.sort_edges(self._edges, self._num_verts, direction, weighted, hops)

        # For plain sums and for weighted ones: the layout, and the reversed layout if it differs.
        self._layouts: list[tuple[Tensor, Tensor | None]] = [
            (sort(_ops.TO_FIRST, weighted), sort(_ops.TO_SECOND, weighted))
            if directed
            else (sort(_ops.TO_BOTH, weighted), None)
            for weighted in (False, True)
        ]

    @classmethod
    def from_faces(cls, faces: Tensor, num_verts: int) -> Adjacency:
        """The undirected graph of a triangle mesh: each edge once, lower vertex first, in order.

        Args:
            faces: ``[F, 3]``, int64 or int32.
            num_verts: the number of vertices.

        Example:
            >>> import torch
            >>> from geomops.graphconv import Adjacency
            >>> Adjacency.from_faces(torch.tensor([[2, 0, 1]]), num_verts=3).edges.tolist()
            [[0, 1], [0, 2], [1, 2]]
        """
        require_dtype(faces, "faces", INTEGERS)
        if faces.dim() != 2 or faces.shape[1] != 3:
            raise ValueError(f"faces has shape {list(faces.shape)}, expected [F, 3]")
        require_count(3 * faces.shape[0], "sides of faces")
        _check_vertices(faces, "faces", num_verts)
        return cls(_edges_of(constant(faces, "faces")), num_verts)

    @property
    def edges(self) -> Tensor:
        """A copy of the ``[E, 2]`` edges, in the order that per-edge weights follow."""
        return self._edges.clone()

    @property
    def num_verts(self) -> int:
        """V, the number of vertices."""
        return self._num_verts

    @property
    def num_edges(self) -> int:
        """E, the number of rows in `edges`."""
        return self._edges.shape[0]

    @property
    def directed(self) -> bool:
        """Whether only column 0 of an edge receives."""
        return self._directed

    @property
    def device(self) -> torch.device:
        """The device of the edges."""
        return self._edges.device

    @outside_inference_mode
    def to(self, device: torch.device | str | int) -> Adjacency:
        """The same graph on `device`."""
        require_device(device)
        edges = self._edges.to(device)
        if edges is self._edges:
            return self
        moved = object.__new__(type(self))
        vars(moved).update(vars(self))
        moved._edges = edges
        moved._layouts = [(one.to(device), None if other is None else other.to(device)) for one, other in self._layouts]
        return moved

    def __repr__(self) -> str:
        size = f"{self.num_verts} vertices, {self.num_edges} edges"
        return f"Adjacency({size}, directed={self.directed}, device={self.device})"

    def __getstate__(self) -> dict[str, Any]:
        """Only the arguments, so that the layout is free to change."""
        return {
            "version": _FORMAT_VERSION,
            "edges": self._edges,
            "num_verts": self.num_verts,
            "directed": self.directed,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(self, state.get("version"), _FORMAT_VERSION)
        rebuild(self, Adjacency.__init__, state["edges"], state["num_verts"], state["directed"])
