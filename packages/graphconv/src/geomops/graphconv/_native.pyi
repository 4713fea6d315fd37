from torch import Tensor

cuda_architectures: str

def sort_edges(edges: Tensor, verts: int, direction: int, weighted: bool, /) -> Tensor: ...
def neighbour_sum(
    input: Tensor,
    edges: Tensor,
    layout: Tensor | None,
    weights: Tensor | None,
    base: Tensor | None,
    direction: int,
    mean: bool,
    /,
) -> Tensor: ...
def edge_dots(receivers: Tensor, senders: Tensor, edges: Tensor, direction: int, /) -> Tensor: ...
def should_sort(cuda_index: int, terms: int, verts: int, channels: int, deterministic: bool, /) -> bool: ...
