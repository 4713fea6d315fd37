"""Times geomops.spc beside plain PyTorch, on the octree of a model's surface at levels 8 and 10.

"build" is unbatched_points_to_octree; "decode" is scan_octrees and generate_points; "corners" is the dual and the
trinkets. "query" and "interpolate" (32 channels) take a million positions, "mesh" the model's triangles and "raytrace"
a million camera rays. "integrate" is exponential_integration of 3 channels over the level-10 hits. "conv3d LEVEL
CHANNELS" is 3x3x3, and finds its neighbours in every call. The recorded original is Kaolin d52da9f.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import product
from pathlib import Path

import plain_spc as plain
import torch
from timer import Bench, Op, Recorded, main, peak_megabytes
from torch import Tensor
from workloads import Array, camera_rays, cow_triangles, surface_positions, surface_voxels

from geomops import spc

RECORDED = {
    "build 8": Recorded((945,), target=(91,)),
    "build 10": Recorded((3168,), target=(250,)),
    "decode 8": Recorded((319,), target=(80,)),
    "decode 10": Recorded((366,), target=(120,)),
    "query 8": Recorded((47,), target=(25,)),
    "query 10": Recorded((65,), target=(42,)),
    "corners 8": Recorded((637903,), target=(230,)),
    "corners 10": Recorded((10653715,), target=(1800,)),
    "interpolate 8": Recorded((4790, 10307), target=(270, 900)),
    "interpolate 10": Recorded((9570, 15305), target=(490, 1600)),
    "mesh 8": Recorded((1123,), target=(310,)),
    "mesh 10": Recorded((2496,), target=(610,)),
    "raytrace 8": Recorded((2243,), target=(380,)),
    "raytrace 10": Recorded((2775,), target=(600,)),
    "integrate": Recorded((314, 685), target=(83, 220)),
    "conv3d 8 32": Recorded((1295, 3449), target=(280, 720)),
    "conv3d 8 128": Recorded((8127, 27389), target=(1900, 5500)),
    "conv3d 10 32": Recorded((13441, 38206), target=(2800, 7900)),
    "conv3d 10 128": Recorded((118764, 408478), target=(26000, 76000)),
}

Case = tuple[Op, Op, Sequence[Tensor]]  # ours, the baseline, and the inputs that get gradients


class Scene:
    """One octree, and a method for each kind of row. There are `image` squared rays, and about as many positions."""

    def __init__(self, device: torch.device, data: Path | None, level: int, image: int) -> None:
        self.device, self.data, self.level, self.image = device, data, level, image
        self.cells = self._tensor(surface_voxels(data, level)).short()
        self.tree = spc.Spc.from_list([spc.unbatched_points_to_octree(self.cells, level)])
        self.octree, self.exsum = self.tree.octrees, self.tree.exsum
        self.points, self.pyramid = self.tree.point_hierarchies, self.tree.pyramids[0]

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    @cached_property
    def positions(self) -> Tensor:
        return self._tensor(surface_positions(self.data, self.level, 10**6 * self.image**2 // 1024**2))

    @cached_property
    def rays(self) -> list[Tensor]:
        return [self._tensor(each) for each in camera_rays(self.image)]

    def _dual_and_trinkets(self) -> tuple[Tensor, Tensor]:
        dual, dual_pyramid = spc.unbatched_make_dual(self.points, self.pyramid)
        return spc.unbatched_make_trinkets(self.points, self.pyramid, dual, dual_pyramid)[0], dual_pyramid

    def build(self) -> Case:
        args = self.cells, self.level
        return partial(spc.unbatched_points_to_octree, *args), partial(plain.build, *args), []

    def decode(self) -> Case:
        def ours() -> tuple[Tensor, Tensor]:
            _, pyramids, exsum = spc.scan_octrees(self.octree, self.tree.lengths)
            return spc.generate_points(self.octree, pyramids, exsum), exsum

        return ours, partial(plain.decode, self.octree, self.level), []

    def query(self) -> Case:
        args = self.positions, self.level
        return (
            partial(spc.unbatched_query, self.octree, self.exsum, *args),
            partial(plain.query, self.octree, *args),
            [],
        )

    def corners(self) -> Case:
        return self._dual_and_trinkets, partial(plain.trinkets, self.points, self.pyramid), []

    def interpolate(self, channels: int = 32, positions: Tensor | None = None) -> Case:
        positions = self.positions if positions is None else positions
        trinkets, dual_pyramid = self._dual_and_trinkets()
        pidx = spc.unbatched_query(self.octree, self.exsum, positions, self.level).int()
        args = positions[:, None], pidx, self.points, trinkets
        return (
            lambda feats: spc.unbatched_interpolate_trilinear(*args, feats, self.level),
            lambda feats: plain.interpolate(feats, *args, self.level),
            [torch.randn(int(dual_pyramid[0, self.level]), channels, device=self.device)],
        )

    def mesh(self) -> Case:
        args = self._tensor(cow_triangles(self.data)), self.level
        return partial(spc.unbatched_mesh_to_spc, *args), partial(plain.mesh, *args), []

    def raytrace(self, rays: Sequence[Tensor] = ()) -> Case:
        origin, direction = rays or self.rays
        args = origin, direction, self.level
        ours = partial(spc.unbatched_raytrace, self.octree, self.points, self.pyramid, self.exsum, *args)
        return ours, partial(plain.raytrace, self.octree, self.points, *args), []

    def integrate(self, channels: int = 3) -> Case:
        return _integration(spc.mark_pack_boundaries(self.raytrace()[0]()[0]), channels)

    def conv3d(self, channels: int) -> Case:
        vectors = torch.tensor(list(product((-1, 0, 1), repeat=3)), dtype=torch.int16, device=self.device)
        cells = spc.unbatched_get_level_points(self.points, self.pyramid, self.level)
        args = self.octree, self.points, self.level, self.tree.pyramids, self.exsum
        feats, weight = (torch.randn(*rows, channels, device=self.device) for rows in ([len(cells)], [27, channels]))
        return (
            lambda feats, weight: spc.conv3d(*args, feats, weight, vectors),
            partial(plain.conv3d, cells=cells, kernel_vectors=vectors),
            [feats, weight],
        )


_scene = cache(Scene)


def _integration(boundaries: Tensor, channels: int) -> Case:
    inputs = [torch.rand(len(boundaries), width, device=boundaries.device) for width in (channels, 1)]
    ours, baseline = (partial(each, boundaries=boundaries) for each in (spc.exponential_integration, plain.integrate))
    return ours, baseline, inputs


def _cases(bench: Bench, names: Sequence[str], image: int) -> Iterator[tuple[str, Case]]:
    """A name is a method of `Scene`, the level (by default 10), and the method's arguments."""
    for name in filter(bench.wants, names):
        method, *numbers = name.split()
        level, *args = map(int, numbers or ["10"])
        yield name, getattr(_scene(bench.device, bench.data, level, image), method)(*args)


def targets(bench: Bench) -> None:
    """Every operation, in float32."""
    for name, case in _cases(bench, list(RECORDED), 1024):
        bench.compare(name, *case, RECORDED[name])


def _memory_row(op: Op, inputs: Sequence[Tensor], device: torch.device) -> dict[str, float]:
    def first() -> Tensor:
        result = op(*inputs)
        return result[0] if isinstance(result, tuple) else result

    inputs = [each.requires_grad_() for each in inputs]
    upstream = torch.randn_like(first())
    needed = sum(each.nbytes for each in (upstream, *inputs)) / 1e6
    peak = peak_megabytes(lambda: torch.autograd.grad(first(), inputs, upstream), device) or 0.0
    return {"peak MB": peak, "result and gradients": needed, "the rest": peak - needed}


def memory(bench: Bench) -> None:
    """Forward+backward at 16 and 128 channels, on a GPU. Scratch space should not follow the channels."""
    names = [f"{kind} 8 {channels}" for kind in ("interpolate", "integrate", "conv3d") for channels in (16, 128)]
    for name, (op, _, inputs) in _cases(bench, names if bench.device.type == "cuda" else [], 1024):
        bench.rows.append({"case": name, **_memory_row(op, inputs, bench.device)})


def growth(bench: Bench) -> None:
    """Ten times the input should cost at most twelve times the time and memory, spread out or all in one place."""
    device, size = bench.device, 2 * 10**6 if bench.device.type == "cuda" else 2 * 10**5
    scene = partial(_scene, device, bench.data, 8, 1024)

    def rows(tensor: Tensor, spread: bool, count: int) -> Tensor:
        return tensor[torch.randint(len(tensor) if spread else 1, (count,), device=device)]

    def build(spread: bool, count: int) -> tuple[Op, Sequence[Tensor]]:
        return partial(spc.unbatched_points_to_octree, rows(scene().cells, spread, count), 8), []

    def interpolate(spread: bool, count: int) -> tuple[Op, Sequence[Tensor]]:
        return scene().interpolate(32, rows(scene().positions, spread, count))[::2]

    def mesh(spread: bool, count: int) -> tuple[Op, Sequence[Tensor]]:
        faces = rows(scene().positions, spread, count)[:, None] + torch.rand(count, 3, 3, device=device) / 2**13
        return partial(spc.unbatched_mesh_to_spc, faces, 8), []

    def raytrace(spread: bool, count: int) -> tuple[Op, Sequence[Tensor]]:
        origin = torch.full((count, 3), 2.0, device=device)
        return scene().raytrace([origin, rows(scene().positions, spread, count) - origin])[::2]

    def boundaries(spread: bool, count: int) -> Tensor:
        return (torch.rand(count, device=device) < spread / 8).index_fill_(0, torch.tensor(0, device=device), True)

    def integrate(spread: bool, count: int) -> tuple[Op, Sequence[Tensor]]:
        return _integration(boundaries(spread, count), 3)[::2]

    def cumprod(spread: bool, count: int) -> tuple[Op, Sequence[Tensor]]:
        factors = 1 + torch.randn(count, 3, device=device) / 1000
        return partial(spc.cumprod, boundaries=boundaries(spread, count)), [factors]

    makers: list[Callable[[bool, int], tuple[Op, Sequence[Tensor]]]]
    makers = [build, interpolate, mesh, raytrace, integrate, cumprod]
    for make, spread in product(makers, (True, False)):
        bench.grow(f"{make.__name__} {'spread' if spread else 'in one place'}", partial(make, spread), size)


def cpu(bench: Bench) -> None:
    """Level 7, with 65,536 rays and 62,500 positions. The speed-up wanted is for forward+backward."""
    kinds = "build", "decode", "query", "corners", "interpolate", "mesh", "raytrace", "integrate"
    for name, case in _cases(bench, [*(f"{kind} 7" for kind in kinds), "conv3d 7 32", "conv3d 7 128"], 256):
        bench.compare(name, *case, wanted_speedup=1.5 if name.startswith("conv3d") else None)


if __name__ == "__main__":
    main(__doc__, gpu=[targets, memory, growth], cpu=[cpu, growth])
