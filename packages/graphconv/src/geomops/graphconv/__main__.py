"""``python -m geomops.graphconv`` describes this build and checks it."""

import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from . import Adjacency, gather_scatter, reference
from ._runtime.selfcheck import Case, main


def _with_adjacency(input: Tensor, edges: Tensor, weights: Tensor) -> Tensor:
    return gather_scatter(input, Adjacency(edges, len(input)), weights=weights)


def _plain(input: Tensor, edges: Tensor, weights: Tensor) -> Tensor:
    return reference.gather_scatter(input, edges, weights=weights)


def cases() -> Iterator[Case]:
    input, edges = torch.randn(1000, 16), torch.randint(1000, (3000, 2))
    yield Case("gather_scatter", gather_scatter, reference.gather_scatter, [input, edges])
    yield Case(
        "gather_scatter with weights and an Adjacency", _with_adjacency, _plain, [input, edges, torch.randn(3000)]
    )


if __name__ == "__main__":
    sys.exit(main("graphconv", cases))
