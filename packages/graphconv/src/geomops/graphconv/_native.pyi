from torch import Tensor

cuda_architectures: str

def allocate_with(empty: object, allocate: object, free: object, /) -> None: ...
def sort_edges(edges: Tensor, verts: int, direction: int, weighted: bool, hops: int, /) -> Tensor: ...
def neighbour_sum(
    input: Tensor,
    edges: Tensor,
    layout: Tensor | None,
    reversed_layout: Tensor | None,
    weights: Tensor | None,
    base: Tensor | None,
    direction: int,
    longest: int | None,
    mean: bool,
    /,
) -> Tensor: ...
def edge_dots(receivers: Tensor, senders: Tensor, edges: Tensor, direction: int, /) -> Tensor: ...
def should_sort(cuda_index: int, terms: int, verts: int, channels: int, /) -> bool: ...
def cluster_hops(cuda_index: int, verts: int, row_bytes: int, /) -> int: ...
