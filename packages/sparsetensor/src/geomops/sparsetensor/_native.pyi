from collections.abc import Sequence

from torch import Tensor

cuda_architectures: str

def allocate_with(empty: object, allocate: object, free: object, /) -> None: ...
def reverse_table(
    neighbours: Tensor, order: Tensor | None, input_rows: int, input_order: Tensor | None, /
) -> Tensor: ...
def plan_table(neighbours: Tensor, order: Tensor | None, groups: int, /) -> Tensor: ...
def wanted_plan(
    neighbours: Tensor, dtype: int, tf32: bool, inputs: int, outputs: int, architecture: int, /
) -> tuple[int, int]: ...

# These take an op's arguments and the architecture: see conv/entries.h.
def convolve(*arguments: object) -> Tensor: ...
def convolve_normalize(*arguments: object) -> Tensor: ...
def weight_gradient(*arguments: object) -> Tensor: ...
def both_gradients(*arguments: object) -> tuple[Tensor, Tensor]: ...
def insert_coordinates(
    coordinates: Tensor, stride: Sequence[int], any_batch: bool, /
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None]: ...
def distinct_rows(rows: Tensor, /) -> tuple[Tensor, Tensor]: ...
def count_halvings(bricks: Tensor, stride: Sequence[int], /) -> list[int]: ...
def halve_coordinates(
    bricks: Tensor, stride: Sequence[int], rows: int, families: int, /
) -> tuple[Tensor, Tensor, Tensor]: ...
def stride_coordinates(coordinates: Tensor, stride: Sequence[int], /) -> tuple[Tensor, Tensor, Tensor]: ...
def expand_coordinates(
    coordinates: Tensor, stride: Sequence[int], offsets: Sequence[int], on_grid: bool, /
) -> tuple[Tensor, Tensor, Tensor]: ...
def find_rows(
    slots: Tensor, bricks: Tensor, order: Tensor | None, stride: Sequence[int], queries: Tensor, to_cells: bool, /
) -> Tensor: ...
def find_neighbours(
    slots: Tensor,
    bricks: Tensor,
    order: Tensor | None,
    stride: Sequence[int],
    centres: Tensor,
    centre_order: Tensor | None,
    offsets: Sequence[int],
    /,
) -> Tensor: ...
def slide_window(
    coordinates: Tensor,
    shape: Sequence[int],
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    /,
) -> tuple[Tensor, Tensor]: ...
def search_neighbours(coordinates: Tensor, size: Sequence[int], dilation: Sequence[int], /) -> Tensor: ...
def place_rows(coordinates: Tensor, shape: Sequence[int], /) -> tuple[Tensor, Tensor]: ...
def to_planes(rows: Tensor, row_of_cell: Tensor, /) -> Tensor: ...
def from_planes(planes: Tensor, row_of_cell: Tensor, cell_of_row: Tensor, /) -> Tensor: ...
def fill_voxels(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int,
    max_voxels: int,
    with_means: bool,
    with_ids: bool,
    serial: bool,
    /,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]: ...
def window_sum(
    rows: Tensor,
    neighbours: Tensor,
    order: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    input_counts: Tensor | None,
    output_counts: Tensor | None,
    /,
) -> Tensor: ...
def window_products(rows: Tensor, others: Tensor, neighbours: Tensor, order: Tensor | None, /) -> Tensor: ...
def window_max(
    rows: Tensor, neighbours: Tensor, order: Tensor | None, with_winners: bool, /
) -> tuple[Tensor, Tensor]: ...
def window_select(
    rows: Tensor, winners: Tensor, neighbours: Tensor, order: Tensor | None, reversed: bool, /
) -> Tensor: ...
def window_ties(
    rows: Tensor, keys: Tensor, output_keys: Tensor, neighbours: Tensor, order: Tensor | None, /
) -> Tensor: ...
def normalize(
    input: Tensor,
    residual: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    relu: bool,
    /,
) -> Tensor: ...
def batch_norm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_variance: Tensor,
    batches: Tensor,
    momentum: float,
    eps: float,
    relu: bool,
    /,
) -> tuple[Tensor, Tensor]: ...
def batch_norm_gradients(
    grad: Tensor,
    input: Tensor,
    statistics: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor | None,
    eps: float,
    frozen: bool,
    /,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]: ...
def sort_groups(index: Tensor, size: int, /) -> Tensor: ...
def group_sum(rows: Tensor, index: Tensor, layout: Tensor, mean: bool, /) -> Tensor: ...
def group_gather(values: Tensor, index: Tensor, layout: Tensor | None, mean: bool, /) -> Tensor: ...
def group_max(rows: Tensor, index: Tensor, layout: Tensor, /) -> tuple[Tensor, Tensor]: ...
def route_to_winners(values: Tensor, index: Tensor, winners: Tensor, /) -> Tensor: ...
def sparse_product(
    values: Tensor, targets: Tensor | None, sources: Tensor | None, weights: Tensor, size: int, /
) -> Tensor: ...
def term_dots(left: Tensor, right: Tensor, targets: Tensor | None, sources: Tensor | None, /) -> Tensor: ...
def cell_corners(points: Tensor, stride: Sequence[int], wide: bool, /) -> tuple[Tensor, Tensor, Tensor]: ...
