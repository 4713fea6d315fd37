"""Times geomops.graphconv beside plain PyTorch, on undirected graphs.

"edges" passes the raw edge list at every call and "layer" is GraphConv(C, C) on it; their baseline is index_add_.
"adjacency" passes a structure built beforehand; its baseline is a product with a ready sparse matrix (cuSPARSE on a
GPU). The recorded original is PyTorch3D 0.7.9.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from timer import BLOCK_SECONDS, Bench, Op, Recorded, main
from torch import Tensor, nn
from workloads import GRAPHS, Graph, hub_graph, mesh_graph

from geomops.graphconv import Adjacency, GraphConv, gather_scatter

RECORDED = {  # original, best other, floor, target
    "one_mesh edges": Recorded((26, 91), (36, 127), (1, 2), (21, 85)),
    "one_mesh adjacency": Recorded((), (34, 129), (1, 2), (17, 75)),
    "one_mesh layer": Recorded((104, 469), (), (3, 9), (90, 420)),
    "mesh_batch edges": Recorded((156, 313), (528, 1051), (34, 67), (90, 150)),
    "mesh_batch adjacency": Recorded((), (99, 200), (34, 67), (45, 94)),
    "mesh_batch layer": Recorded((382, 1161), (), (92, 275), (290, 980)),
    "big_mesh edges": Recorded((1676, 3363), (4393, 8756), (268, 536), (700, 1200)),
    "big_mesh adjacency": Recorded((), (981, 1965), (268, 536), (400, 800)),
    "big_mesh layer": Recorded((3302, 8317), (), (733, 2200), (2100, 5900)),
    "hubs edges": Recorded((950, 1907), (2085, 4170), (45, 90), (380, 580)),
    "hubs adjacency": Recorded((), (381, 761), (45, 90), (200, 400)),
    "hubs layer": Recorded((1136, 2547), (), (49, 147), (550, 1300)),
}
WIDTHS = (1, 3, 4, 32, 128, 131)


def plain_sum(feats: Tensor, edges: Tensor) -> Tensor:
    a, b = edges.T
    out = torch.zeros_like(feats).index_add_(0, a, feats.index_select(0, b))
    return out.index_add_(0, b, feats.index_select(0, a))


class SymmetricProduct(torch.autograd.Function):
    """matrix @ feats. A symmetric matrix serves the gradient too, where autograd would transpose it at every call."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, feats: Tensor) -> Tensor:
        ctx.matrix = matrix
        return matrix @ feats

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.matrix @ grad


def sparse_product(edges: Tensor, num_verts: int) -> Op:
    pairs, shape = torch.cat([edges, edges.flip(1)]).T, (num_verts, num_verts)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls its sparse tensors a beta
        csr = torch.sparse_coo_tensor(pairs, torch.ones(pairs.shape[1], device=edges.device), shape).to_sparse_csr()
        matrix = torch.sparse_csr_tensor(csr.crow_indices().int(), csr.col_indices().int(), csr.values(), shape)
    return partial(SymmetricProduct.apply, matrix)


def _on_device(bench: Bench, graph: Graph) -> tuple[int, Tensor]:
    return graph[0], torch.from_numpy(graph[1]).to(bench.device)


def _layer(bench: Bench, case: str, feats: Tensor, edges: Tensor) -> None:
    layer: nn.Module = GraphConv(feats.shape[1], feats.shape[1]).to(bench.device)
    bench.compare(case, OnGraph(layer, edges), OnGraph(layer, edges, plain=True), [feats], RECORDED[case])


class OnGraph(nn.Module):
    """A layer with its edges, as a module so that the timer differentiates its parameters too."""

    def __init__(self, layer: Any, edges: Tensor, plain: bool = False) -> None:
        super().__init__()
        self.layer, self.edges, self.plain = layer, edges, plain

    def forward(self, verts: Tensor) -> Tensor:
        if self.plain:
            return self.layer.w0(verts) + plain_sum(self.layer.w1(verts), self.edges)
        return self.layer(verts, self.edges)


def targets(bench: Bench) -> None:
    """The neighbour sum and the layer, in float32."""
    for name, (build, channels) in GRAPHS.items():
        raw, ready, whole = (f"{name} {kind}" for kind in ("edges", "adjacency", "layer"))
        if not bench.wants(raw, ready, whole):
            continue
        num_verts, edges = _on_device(bench, build(bench.data))
        feats = torch.randn(num_verts, channels, device=bench.device)
        bench.compare(
            raw, partial(gather_scatter, edges=edges), partial(plain_sum, edges=edges), [feats], RECORDED[raw]
        )
        ours = partial(gather_scatter, edges=Adjacency(edges, num_verts))
        bench.compare(ready, ours, sparse_product(edges, num_verts), [feats], RECORDED[ready])
        _layer(bench, whole, feats, edges)


def widths(bench: Bench) -> None:
    """The neighbour sum at several widths, none of which should be a cliff."""
    for name in ("one_mesh", "mesh_batch", "hubs") if bench.device.type == "cuda" else ("one_mesh",):
        num_verts, edges = _on_device(bench, GRAPHS[name][0](bench.data))
        kinds: dict[str, tuple[Tensor | Adjacency, Op]] = {
            "edges": (edges, partial(plain_sum, edges=edges)),
            "adjacency": (Adjacency(edges, num_verts), sparse_product(edges, num_verts)),
        }
        for (kind, (graph, plain)), width in product(kinds.items(), WIDTHS):
            ours, feats = partial(gather_scatter, edges=graph), torch.randn(num_verts, width, device=bench.device)
            bench.compare(f"{name} {kind} {width}", ours, plain, [feats], block_seconds=BLOCK_SECONDS / 6)


def growth(bench: Bench) -> None:
    """Ten times the edges should cost at most twelve times the time and memory."""

    def build(shape: str, kind: str, size: int) -> tuple[Op, Sequence[Tensor]]:
        leaves = torch.arange(1, size + 1, device=bench.device)
        edges = torch.stack([leaves - 1 if shape == "path" else torch.zeros_like(leaves), leaves], 1)
        graph = edges if kind == "edges" else Adjacency(edges, size + 1)
        return partial(gather_scatter, edges=graph), [torch.randn(size + 1, 32, device=bench.device)]

    for shape, kind in product(("path", "star"), ("edges", "adjacency")):
        bench.grow(f"{shape} {kind}", partial(build, shape, kind), 10**6)


def cpu(bench: Bench) -> None:
    """The neighbour sum from raw edges beside index_add_. The speed-up wanted is for forward+backward."""
    for case, graph, channels in [
        ("one_mesh edges", mesh_graph(bench.data, 1), 128),
        ("mesh_batch edges", mesh_graph(bench.data, 32), 128),
        ("a tenth of hubs edges", hub_graph(20_000, 200_000), 64),
    ]:
        num_verts, edges = _on_device(bench, graph)
        ours, plain = partial(gather_scatter, edges=edges), partial(plain_sum, edges=edges)
        bench.compare(case, ours, plain, [torch.randn(num_verts, channels, device=bench.device)], wanted_speedup=3)


if __name__ == "__main__":
    main(__doc__, gpu=[targets, widths, growth], cpu=[cpu, widths, growth])
