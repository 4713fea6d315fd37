"""The stops of the demo's tour: what each package makes of one scan, whose points lie in the cube [-1, 1]^3.

Nothing is learned. Cells are the leaves of the scan's octree, as integer [N, 3] coordinates.
demo.py draws what these functions return, and running this file starts it.
"""

from __future__ import annotations

import math
import runpy
from typing import NamedTuple

import torch
from optical_flow import describe
from torch import Tensor
from torch.nn.functional import normalize

import geomops.sparsetensor as ME
from geomops import spc
from geomops.correlation import spatial_correlation_sample
from geomops.graphconv import Adjacency, gather_scatter
from geomops.scatter import Groups, dynamic_scatter, voxelization

SUN = (-0.62, -0.35, 0.7)
EYE = (1.7, -3.3, 2.5)  # the camera looks from here at the middle of the cube
STEREO_SHIFTS = 33


def pillars_of(points: Tensor, level: int) -> Tensor:
    """Each point's pillar, as (0, y, x)."""
    cells = voxelization(points, (2 / 2**level, 2 / 2**level, 2), (-1, -1, -1, 1, 1, 1), max_points=-1)
    assert isinstance(cells, Tensor)  # with no limit on points, the result is just each point's cell
    return cells


def height_map(points: Tensor, level: int) -> Tensor:
    """geomops.scatter: the highest point of each pillar, as an image that is NaN where there is none."""
    tops, pillars = dynamic_scatter(points[:, 2:], pillars_of(points, level), "max")
    y, x = (pillars - pillars.amin(0)).long().T[1:]
    return points.new_full((int(y.max()) + 1, int(x.max()) + 1), math.nan).index_put((y, x), tops[:, 0])


class View(NamedTuple):
    """What each pixel shows."""

    cell: Tensor  # a row of the cells, or -1
    light: Tensor  # from 0 to 1


class Octree:
    """geomops.spc: the scan as an octree, which rays are traced through."""

    def __init__(self, points: Tensor, level: int) -> None:
        self.level, self.tree = level, spc.unbatched_pointcloud_to_spc(points, level)
        self.nodes, self.pyramid = self.tree.point_hierarchies, self.tree.pyramids[0]
        self.cells = spc.unbatched_get_level_points(self.nodes, self.pyramid, level).int()

    def trace(self, origin: Tensor, direction: Tensor) -> tuple[Tensor, ...]:
        """The ray, node and depth of every hit, nearest first."""
        tree = self.tree
        return spc.unbatched_raytrace(tree.octrees, self.nodes, self.pyramid, tree.exsum, origin, direction, self.level)

    def view(self, origin: Tensor, direction: Tensor) -> View:
        """Follows [H, W, 3] rays to their first cell, and from there towards the sun."""
        shape, origin, direction = origin.shape[:2], origin.flatten(0, 1), direction.flatten(0, 1)
        hits = self.trace(origin, direction)
        first = spc.mark_pack_boundaries(hits[0])
        ray, node, depth = (each[first] for each in hits)
        row, sun = node - self.pyramid[1, self.level], origin.new_tensor(SUN)

        spot = origin[ray] + depth * direction[ray]
        outward = (spot + 1) * 2 ** (self.level - 1) - self.cells[row] - 0.5
        face = outward.sign() * (outward.abs() == outward.abs().amax(1, keepdim=True))
        shaded, *_ = self.trace(spot + face * 2**-self.level, sun.expand_as(spot))
        light = 0.5 + 0.1 * face[:, 2] + 0.55 * (face @ sun).clamp(min=0).index_fill(0, shaded.long(), 0)
        cell = row.new_full((len(origin),), -1).index_put((ray,), row)
        return View(cell.view(shape), light.new_ones(len(origin)).index_put((ray,), light).view(shape))


class Camera:
    """Zooms in until the points, with `margin` around them, fill a picture of `width` by 3/4 `width` pixels."""

    def __init__(self, points: Tensor, margin: float, width: int) -> None:
        self.eye = eye = points.new_tensor(EYE)
        self.right = normalize(torch.linalg.cross(-eye, eye.new_tensor([0, 0, 1])), dim=0)
        down = normalize(torch.linalg.cross(-eye, self.right), dim=0)
        # The picture lies in the plane through the origin. Perspective enlarges what is nearer than that.
        enlarged = 1 / (1 - points @ eye / (eye @ eye))
        low, high = (points @ torch.stack([down, self.right], 1) * enlarged[:, None]).aminmax(dim=0)
        shape = (width * 3 // 4, width)
        pixel = ((high - low + 3 * margin) / eye.new_tensor(shape)).max()
        y, x = ((torch.arange(n).to(eye) - (n - 1) / 2) * pixel + (low + high)[i] / 2 for i, n in enumerate(shape))
        self.pixels = y[:, None, None] * down + x[:, None] * self.right
        # The step aside after which the points have moved by most of the shifts that `disparity` tries.
        self.baseline = float(0.45 * STEREO_SHIFTS * pixel / (enlarged - 1).abs().max().clamp(min=0.05))

    def rays(self, aside: float = 0) -> tuple[Tensor, Tensor]:
        """[H, W, 3] origins and directions. A step `aside` leaves what is as far as the origin on the same pixels."""
        origin = self.eye + aside * self.right
        return origin.expand_as(self.pixels), self.pixels - origin


def as_sparse(cells: Tensor, features: Tensor) -> ME.SparseTensor:
    return ME.SparseTensor(features, torch.nn.functional.pad(cells, (1, 0)))  # a batch of one


def steps(size: int, device: torch.device) -> Tensor:
    """The offset of each tap of a cubic kernel. The first axis varies fastest."""
    return torch.cartesian_prod(*[torch.arange(size, device=device) - size // 2] * 3).flip(1)


@torch.no_grad()
def normals(cells: Tensor) -> Tensor:
    """geomops.sparsetensor: one convolution sums the moments of each cell's neighbours, which give their plane."""
    offsets = torch.nn.functional.pad(steps(5, cells.device), (1, 0), value=1).float()
    layer = ME.MinkowskiConvolution(1, 16, kernel_size=5, dimension=3).to(cells.device)
    layer.kernel.copy_((offsets[:, :, None] * offsets[:, None]).view(-1, 1, 16))
    sums = layer(as_sparse(cells, offsets.new_ones(len(cells), 1))).F.view(-1, 4, 4)
    moments = sums / sums[:, :1, :1]
    spread = moments[:, 1:, 1:] - moments[:, 1:, :1] * moments[:, :1, 1:] + 0.01 * torch.eye(3).to(sums)
    # The direction of least spread dominates the adjugate, so its longest row points that way.
    adjugate = torch.linalg.cross(spread.roll(1, 1), spread.roll(2, 1))
    return normalize(adjugate.take_along_dim(adjugate.norm(dim=2, keepdim=True).argmax(1, True), 1)[:, 0])


def touching(cells: Tensor) -> Tensor:
    """The [E, 2] pairs of cells that touch, each once."""
    sites = as_sparse(cells, cells)
    taps = sites.coordinate_manager.kernel_map(sites.coordinate_map_key, sites.coordinate_map_key, kernel_size=3)
    return torch.cat([cells.new_zeros(2, 0), *(pairs for tap, pairs in taps.items() if tap < 13)], 1).T.long()


def object_hues(cells: Tensor, rounds: int = 300) -> Tensor:
    """geomops.graphconv: random hues spread between the cells above the ground, which itself gets NaN."""
    blocks = Groups(cells[:, :2] // 32)
    above = cells[:, 2] > blocks.gather(blocks.reduce(cells[:, 2].float(), "min")) + 1
    graph = Adjacency(touching(cells[above]), int(above.sum()))
    # A few cells start far stronger than the rest, so that one hue takes over each object.
    strength, angle = torch.rand(2, int(above.sum()), dtype=torch.float64).to(cells.device)
    hues = torch.view_as_real(torch.polar((strength + 1e-9) ** -30, 2 * math.pi * angle))
    for _ in range(rounds):
        hues = hues.lerp(gather_scatter(hues, graph, reduce="mean"), 0.9)
    found = torch.view_as_complex(hues).angle().float() / (2 * math.pi) % 1
    return found.new_full((len(cells),), math.nan).masked_scatter(above, found)


def disparity(left: Tensor, right: Tensor) -> Tensor:
    """geomops.correlation: how far left each pixel of one [H, W] picture lies in the other, which is its nearness."""
    scores = spatial_correlation_sample(describe(left), describe(right), 5, (1, STEREO_SHIFTS), padding=2)
    return STEREO_SHIFTS // 2 - scores[0, 0].max(0).indices


if __name__ == "__main__":
    runpy.run_module("demo", run_name="__main__")
