"""The graph convolution layer, with PyTorch3D's arguments and state dict."""

from __future__ import annotations

from torch import Tensor, nn

from ._gather_scatter import read_graph, sum_neighbours
from ._runtime.checks import require_count, require_tensor
from .adjacency import Adjacency


class GraphConv(nn.Module):
    """``w0(verts) + gather_scatter(w1(verts), edges)``, where `w0` and `w1` are linear layers.

    Args:
        input_dim: the features of a vertex before the layer.
        output_dim: the features after it.
        init: "normal" for weights of deviation 0.01 and no bias, or "zero" for weights of 0.
        directed: whether only column 0 of an edge receives.

    Example:
        >>> import torch
        >>> from geomops.graphconv import GraphConv
        >>> conv = GraphConv(3, 16)
        >>> conv(torch.randn(4, 3), torch.tensor([[0, 1], [0, 2], [1, 3]])).shape
        torch.Size([4, 16])
    """

    def __init__(self, input_dim: int, output_dim: int, init: str = "normal", directed: bool = False) -> None:
        super().__init__()
        if init not in ("normal", "zero"):
            raise ValueError(f'Invalid GraphConv initialization "{init}"')
        self.input_dim = input_dim
        self.output_dim = output_dim
        self.directed = directed
        self.w0 = nn.Linear(input_dim, output_dim)
        self.w1 = nn.Linear(input_dim, output_dim)
        for linear in (self.w0, self.w1):
            if init == "normal":
                nn.init.normal_(linear.weight, std=0.01)
                nn.init.zeros_(linear.bias)
            else:
                nn.init.zeros_(linear.weight)

    def forward(self, verts: Tensor, edges: Tensor | Adjacency) -> Tensor:
        """Convolves the features of a graph's vertices.

        Args:
            verts: ``[V, input_dim]``.
            edges: ``[E, 2]``, int64 or int32, or an `Adjacency`.

        Returns:
            ``[V, output_dim]``.
        """
        require_tensor(verts, "verts")
        pairs = edges._edges if isinstance(edges, Adjacency) else edges
        require_tensor(pairs, "edges")
        if verts.is_cuda != pairs.is_cuda:
            raise ValueError("verts and edges tensors must be on the same device.")
        if verts.shape[:1] == (0,):
            # Through both layers, so that every parameter gets a gradient.
            nothing = verts.reshape(0, self.input_dim).to(self.w0.weight)
            return self.w0(nothing) + self.w1(nothing)
        graph = read_graph(verts, edges, self.directed)
        if verts.shape[1] != self.input_dim:
            raise ValueError(f"verts has shape {list(verts.shape)}, expected [V, {self.input_dim}]")
        require_count(verts.shape[0], "vertices")
        own = self.w0(verts)
        return sum_neighbours(self.w1(verts), graph, None, own, False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.input_dim} -> {self.output_dim}, directed={self.directed})"
