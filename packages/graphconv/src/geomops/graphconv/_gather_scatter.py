"""The neighbour sum, with PyTorch3D's names and arguments."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _ops
from ._runtime.checks import FLOATING, require_count, require_dtype, require_same_device, require_tensor
from ._runtime.watchers import needs_gradient
from .adjacency import Adjacency, check_edges, require_terms

Graph = tuple[Tensor, Tensor | None, Tensor | None, int, int | None]


def read_graph(input: Tensor, edges: Tensor | Adjacency, directed: bool | None, weighted: bool = False) -> Graph:
    """Checks the arguments. Returns `neighbour_sum`'s edges, two layouts, direction and longest."""
    if not isinstance(input, Tensor) or input.ndim != 2:
        require_tensor(input, "input")
        raise ValueError("input can only have 2 dimensions.")
    if not isinstance(edges, Adjacency):
        check_edges(edges)
        if input.dtype not in FLOATING:  # which spares a small sum a call
            require_dtype(input, "input", FLOATING)
        return edges, None, None, _ops.TO_FIRST if directed else _ops.TO_BOTH, None
    require_dtype(input, "input", FLOATING)
    if directed is not None and bool(directed) != edges._directed:
        raise ValueError(f"directed is {directed}, but the Adjacency was built with directed={edges._directed}")
    if input.shape[0] != edges._num_verts:
        raise ValueError(f"input has {input.shape[0]} rows, expected the Adjacency's {edges._num_verts} vertices")
    layout, reversed_layout = edges._layouts[1 if weighted else 0]
    return edges._edges, layout, reversed_layout, _ops.TO_FIRST if edges._directed else _ops.TO_BOTH, edges._longest


def sum_neighbours(input: Tensor, graph: Graph, weights: Tensor | None, base: Tensor | None, mean: bool) -> Tensor:
    edges, layout, reversed_layout, direction, longest = graph
    if layout is None and needs_gradient(input):
        layout = _ops.layout_if_worthwhile(input, edges, direction, weights is not None)
        if layout is None and weights is None and base is None and not mean:
            return _ops.edge_sum(input, edges, direction)
    return _ops.neighbour_sum(input, edges, layout, reversed_layout, weights, base, direction, longest, mean)


def gather_scatter(
    input: Tensor,
    edges: Tensor | Adjacency,
    directed: bool | None = None,
    *,
    reduce: str = "sum",
    weights: Tensor | None = None,
) -> Tensor:
    """Sums the rows of each vertex's neighbours. Nothing is deduplicated, and nothing waits for the device.

    Args:
        input: ``[V, D]``, floating.
        edges: ``[E, 2]``, int64 or int32, or an `Adjacency`. A row ``(a, b)`` adds ``input[b]`` to ``out[a]``.
        directed: if false, each row also adds ``input[a]`` to ``out[b]``. By default false for raw edges, and the
            `Adjacency`'s own otherwise.
        reduce: "sum", or "mean" to divide by the number of rows received.
        weights: ``[E]``, a differentiable factor for each edge's rows. It has the dtype of `input`, and under
            autocast is cast to it.

    Returns:
        ``[V, D]``, with 0 for a vertex that receives nothing.

    Example:
        >>> import torch
        >>> from geomops.graphconv import gather_scatter
        >>> gather_scatter(torch.tensor([[1.0], [2], [4]]), torch.tensor([[0, 1], [1, 2]]))
        tensor([[2.],
                [5.],
                [2.]])
    """
    graph = read_graph(input, edges, directed, weights is not None)
    if reduce not in ("sum", "mean"):
        raise ValueError(f"reduce is {reduce!r}, expected 'sum' or 'mean'")
    if weights is not None:
        pairs = graph[0]
        require_dtype(weights, "weights", FLOATING)
        if not input.is_meta and torch.is_autocast_enabled(input.device.type):
            weights = weights.to(input.dtype)
        require_dtype(weights, "weights", (input.dtype,))
        if weights.shape != pairs.shape[:1]:
            raise ValueError(f"weights has shape {list(weights.shape)}, expected [{pairs.shape[0]}], one for each edge")
    return sum_neighbours(input, graph, weights, None, reduce == "mean")


def gather_scatter_python(input: Tensor, edges: Tensor | Adjacency, directed: bool | None = None) -> Tensor:
    """The sum of `gather_scatter` from ordinary PyTorch operations: slower, but it runs on any device.

    Args:
        input: ``[V, D]``, floating.
        edges: ``[E, 2]``, int64 or int32, or an `Adjacency`.
        directed: whether only column 0 of an edge receives.

    Returns:
        ``[V, D]``.
    """
    pairs, _, _, direction, _ = read_graph(input, edges, directed)
    require_same_device(pairs, "edges", input, "input")
    require_count(input.shape[0], "vertices")
    require_terms(pairs, direction != _ops.TO_BOTH)
    receivers, senders = pairs.long().unbind(1)
    if direction == _ops.TO_BOTH:
        receivers, senders = torch.cat([receivers, senders]), torch.cat([senders, receivers])
    rows = input.to(torch.promote_types(input.dtype, torch.float32))
    try:
        return rows.new_zeros(rows.shape).index_add(0, receivers, rows.index_select(0, senders)).to(input.dtype)
    except RuntimeError as error:
        if "out of" not in str(error) or "memory" in str(error):
            raise
        raise IndexError(f"edges names a vertex outside 0 to {input.shape[0] - 1}: {error}") from None
