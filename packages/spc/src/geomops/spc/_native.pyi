from collections.abc import Sequence

from torch import Tensor

cuda_architectures: str

def reverse_table(
    neighbours: Tensor, order: Tensor | None, input_rows: int, input_order: Tensor | None, /
) -> Tensor: ...
def plan_table(neighbours: Tensor, order: Tensor | None, /) -> Tensor: ...
def convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    neighbours: Tensor,
    order: Tensor | None,
    plan: Tensor | None,
    flipped: bool,
    tf32: bool,
    architecture: int,
    /,
) -> Tensor: ...
def weight_gradient(
    features: Tensor,
    grad: Tensor,
    neighbours: Tensor,
    order: Tensor | None,
    flipped: bool,
    wide: bool,
    tf32: bool,
    architecture: int,
    /,
) -> Tensor: ...
def wants_plan(element_bytes: int, rows: int, taps: int, inputs: int, outputs: int, uses: int, /) -> bool: ...
def mesh_to_octree(face_vertices: Tensor, level: int, /) -> tuple[Tensor, Tensor, Tensor]: ...
def raytrace(
    octree: Tensor, hierarchy: Tensor, exsum: Tensor, origin: Tensor, direction: Tensor, level: int, depths: int, /
) -> tuple[Tensor, Tensor, Tensor]: ...
def pack_diff(feats: Tensor, boundaries: Tensor, transposed: bool, /) -> Tensor: ...
def pack_reduce(feats: Tensor, boundaries: Tensor, product: bool, /) -> Tensor: ...
def pack_spread(totals: Tensor, boundaries: Tensor, /) -> Tensor: ...
def pack_scan(feats: Tensor, boundaries: Tensor, product: bool, exclusive: bool, reverse: bool, /) -> Tensor: ...
def pack_recur(scale: Tensor, shift: Tensor, boundaries: Tensor, reverse: bool, /) -> Tensor: ...
def integrate(feats: Tensor, tau: Tensor, boundaries: Tensor, exclusive: bool, /) -> tuple[Tensor, Tensor, Tensor]: ...
def integrate_backward(
    grad_totals: Tensor,
    grad_weights: Tensor | None,
    feats: Tensor,
    tau: Tensor,
    transmittance: Tensor,
    boundaries: Tensor,
    exclusive: bool,
    /,
) -> tuple[Tensor, Tensor]: ...
def points_to_morton(points: Tensor, /) -> Tensor: ...
def morton_to_points(morton: Tensor, /) -> Tensor: ...
def grid_places(point_hierarchies: Tensor, starts: Sequence[int], depth: int, level: int, /) -> Tensor: ...
def points_to_octree(points: Tensor, level: int, sorted: bool, /) -> Tensor: ...
def sum_rows(values: Tensor, index: Tensor, groups: int, /) -> Tensor: ...
def scan_octrees(octrees: Tensor, lengths: Sequence[int], /) -> tuple[Tensor, Tensor]: ...
def generate_points(octrees: Tensor, exsum: Tensor, starts: Sequence[int], depth: int, /) -> Tensor: ...
def query(octree: Tensor, exsum: Tensor, query_coords: Tensor, level: int, with_parents: bool, /) -> Tensor: ...
def make_dual(point_hierarchy: Tensor, starts: Sequence[int], /) -> tuple[Tensor, Tensor]: ...
def make_trinkets(
    point_hierarchy: Tensor, point_hierarchy_dual: Tensor, starts: Sequence[int], dual_starts: Sequence[int], /
) -> tuple[Tensor, Tensor]: ...
def blend(
    coords: Tensor, pidx: Tensor, point_hierarchy: Tensor, trinkets: Tensor, feats: Tensor, level: int, axes: int, /
) -> Tensor: ...
def spread(
    coords: Tensor,
    pidx: Tensor,
    point_hierarchy: Tensor,
    trinkets: Tensor,
    grad: Tensor,
    corners: int,
    level: int,
    axes: int,
    /,
) -> Tensor: ...
def slopes(
    coords: Tensor,
    pidx: Tensor,
    point_hierarchy: Tensor,
    trinkets: Tensor,
    feats: Tensor,
    grad: Tensor,
    level: int,
    axes: int,
    /,
) -> Tensor: ...
def find_neighbours(
    octrees: Tensor,
    exsum: Tensor,
    point_hierarchies: Tensor,
    kernel_vectors: Tensor,
    starts: Sequence[int],
    depth: int,
    input_level: int,
    output_level: int,
    transposed: bool,
    mirrored: bool,
    /,
) -> Tensor: ...
