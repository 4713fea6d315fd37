"""Times geomops.scatter beside plain PyTorch.

The recorded originals are mmcv 2.2.0 and torch_scatter 2.1.2. The best other is mostly torch.unique on keys packed
by hand, then torch_scatter; for hard voxelization it is mmcv's unrepeatable mode.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import product

import torch
from timer import BLOCK_SECONDS, Bench, Op, Recorded, main
from torch import Tensor
from workloads import LIDAR_RANGE, PILLAR, SCATTER, VOXEL, Size, lidar_point_coors, lidar_sweep

from geomops import scatter
from geomops.scatter import DynamicScatter, Voxelization, dynamic_scatter, scatter_max, scatter_sum, voxelization

RECORDED = {  # original, best other, floor, target
    "pillars_1x4 mean": Recorded((1027, 1503), (599, 807), (2, 4), (120, 210)),
    "pillars_1x4 max": Recorded((1006, 1473), (548, 832), (2, 4), (120, 220)),
    "pillars_4x64 mean": Recorded((4435, 7628), (894, 1643), (78, 153), (220, 330)),
    "pillars_4x64 max": Recorded((5959, 8714), (1066, 1587), (78, 153), (220, 350)),
    "voxels_16x64 mean": Recorded((17983, 44009), (3100, 5982), (453, 881), (860, 1400)),
    "voxels_16x64 max": Recorded((26613, 60568), (3248, 7372), (453, 881), (860, 1700)),
    "hard pillars": Recorded((60119,), (669,), (3,), (120,)),
    "hard voxels": Recorded((66691,), (686,), (4,), (130,)),
    "scatter_sum": Recorded((163, 646), (388, 873), (76, 152), (140, 240)),
    "scatter_max": Recorded((685, 867), (465, 1473), (89, 165), (160, 270)),
}
HARD = {"hard pillars": (PILLAR, 32, 40_000), "hard voxels": (VOXEL, 5, 150_000)}  # size, max_points, max_voxels
BYTES_PER_MICROSECOND = 3e6  # an H100's memory
WIDTHS = (1, 3, 4, 16, 24, 32, 64, 131, 256)


def plain_sum(src: Tensor, index: Tensor, size: int) -> Tensor:
    return src.new_zeros(size, src.shape[1]).scatter_add_(0, index[:, None].expand_as(src), src)


def plain_reduce(src: Tensor, index: Tensor, size: int, how: str) -> Tensor:
    out, reduce = src.new_zeros(size, src.shape[1]), "amax" if how == "max" else how
    return out.scatter_reduce_(0, index[:, None].expand_as(src), src, reduce, include_self=False)


def plain_gather(src: Tensor, index: Tensor) -> Tensor:
    return src.index_select(0, index)


def plain_segments(src: Tensor, indptr: Tensor, how: str) -> Tensor:
    return torch.segment_reduce(src, how, offsets=indptr, unsafe=True)


def plain_repeat(src: Tensor, indptr: Tensor) -> Tensor:
    return src.repeat_interleave(indptr.diff(), 0)


def plain_statistic(src: Tensor, index: Tensor, size: int, name: str) -> Tensor:
    if name == "std":
        counts = plain_sum(torch.ones_like(src[:, :1]), index, size)
        distances = src - plain_gather(plain_sum(src, index, size) / counts.clamp(min=1), index)
        return (plain_sum(distances**2, index, size) / (counts - 1).clamp(min=1)).sqrt()
    peaks = plain_reduce(src.detach(), index, size, "max")
    shifted = src - plain_gather(peaks, index)
    powers = shifted.exp()
    totals = plain_sum(powers, index, size)
    if name == "softmax":
        return powers / plain_gather(totals, index)
    return peaks + totals.log() if name == "logsumexp" else shifted - plain_gather(totals.log(), index)


def plain_pool(feats: Tensor, coors: Tensor, how: str) -> tuple[Tensor, Tensor]:
    kept = (coors >= 0).all(1)
    voxel_coors, index = coors[kept].unique(dim=0, return_inverse=True)
    return plain_reduce(feats[kept], index, len(voxel_coors), how), voxel_coors


def plain_hard(points: Tensor, voxel_size: Size, max_points: int, max_voxels: int) -> tuple[Tensor, Tensor, Tensor]:
    """Repeatable hard voxelization from two sorts, which is as quick as plain PyTorch gets."""
    low, high, size = points.new_tensor([LIDAR_RANGE[:3], LIDAR_RANGE[3:], voxel_size])
    grid, cells = ((high - low) / size).round().long(), ((points[:, :3] - low) / size).floor().long()
    rows = ((cells >= 0) & (cells < grid)).all(1).nonzero()[:, 0]
    x, y, z = cells[rows].T
    keys, order = ((z * grid[1] + y) * grid[0] + x).sort(stable=True)
    _, group, counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
    rows, starts = rows[order], counts.cumsum(0) - counts
    by_arrival = rows[starts].argsort()
    voxel, slot = by_arrival.argsort()[group], torch.arange(len(rows), device=rows.device) - starts[group]
    stored, chosen = ((voxel < max_voxels) & (slot < max_points)).nonzero()[:, 0], by_arrival[:max_voxels]
    voxels = points.new_zeros(len(chosen), max_points, points.shape[1])
    voxels[voxel[stored], slot[stored]] = points[rows[stored]]
    return voxels, cells[rows[starts[chosen]]].flip(1).int(), counts[chosen].clamp(max=max_points).int()


def _coors(bench: Bench, batch: int, voxel_size: Size) -> Tensor:
    return torch.from_numpy(lidar_point_coors(bench.data, batch, voxel_size)).to(bench.device)


def _pillar_index(bench: Bench, batch: int) -> tuple[Tensor, int]:
    """The pillar of each point that has one, and how many pillars there are."""
    coors = _coors(bench, batch, PILLAR).long()
    item, _, y, x = coors[(coors >= 0).all(1)].T
    pillars, index = ((item << 32) + (y << 16) + x).unique(return_inverse=True)
    return index, len(pillars)


def _pooling(bench: Bench, name: str, batch: int, voxel_size: Size, channels: int, wanted: int | None = None) -> None:
    if not bench.wants(f"{name} mean", f"{name} max"):
        return
    coors = _coors(bench, batch, voxel_size)
    feats = torch.randn(len(coors), channels, device=bench.device)
    for how in ("mean", "max"):
        ours = partial(DynamicScatter(voxel_size, LIDAR_RANGE, average_points=how == "mean"), coors=coors)
        case, plain = f"{name} {how}", partial(plain_pool, coors=coors, how=how)
        bench.compare(case, ours, plain, [feats], None if wanted else RECORDED[case], wanted_speedup=wanted)


def targets(bench: Bench) -> None:
    """DynamicScatter, hard Voxelization and index reductions on LiDAR sweeps, in float32."""
    for name, workload in SCATTER.items():
        _pooling(bench, name, *workload)
    points = torch.from_numpy(lidar_sweep(bench.data)).to(bench.device)
    for case, (size, max_points, max_voxels) in HARD.items():
        ours: Op = partial(Voxelization(size, LIDAR_RANGE, max_points, max_voxels), points)
        bench.compare(case, ours, partial(plain_hard, points, size, max_points, max_voxels), [], RECORDED[case])
    if bench.wants("scatter_sum", "scatter_max"):
        index, count = _pillar_index(bench, 4)
        src = torch.randn(len(index), 64, device=bench.device)
        for case, op, plain in [
            ("scatter_sum", scatter_sum, partial(plain_sum, index=index, size=count)),
            ("scatter_max", scatter_max, partial(plain_reduce, index=index, size=count, how="max")),
        ]:
            bench.compare(case, partial(op, index=index, dim=0, dim_size=count), plain, [src], RECORDED[case])


def _floor(rows: int, groups: int, row_passes: tuple[int, int], group_passes: tuple[int, int]) -> Recorded:
    """The time to move 64 float32 channels of each row and each group so many times, forward and in all."""
    moved = [
        256 * (rows * by_row + groups * by_group) for by_row, by_group in zip(row_passes, group_passes, strict=True)
    ]
    return Recorded(floor=tuple(each / BYTES_PER_MICROSECOND for each in moved))


def segments(bench: Bench) -> None:
    """Sorted reductions, gathers and statistics of the pillars of four sweeps, at 64 channels."""
    shuffled, count = _pillar_index(bench, 4 if bench.device.type == "cuda" else 1)
    index, rows = shuffled.sort().values, len(shuffled)
    indptr = torch.searchsorted(index, torch.arange(count + 1, device=bench.device))
    src, pooled = torch.randn(rows, 64, device=bench.device), torch.randn(count, 64, device=bench.device)
    once = _floor(rows, count, (1, 2), (1, 2))
    for how in ("sum", "mean", "max"):
        ours: Op = partial(scatter.segment_coo, index=index, dim_size=count, reduce=how)
        by_index = partial(plain_sum) if how == "sum" else partial(plain_reduce, how=how)
        bench.compare(f"segment_coo {how}", ours, partial(by_index, index=index, size=count), [src], once)
        ours = partial(scatter.segment_csr, indptr=indptr, reduce=how)
        bench.compare(f"segment_csr {how}", ours, partial(plain_segments, indptr=indptr, how=how), [src], once)
    for case, ours, plain in [
        ("gather_coo", partial(scatter.gather_coo, index=index), partial(plain_gather, index=index)),
        ("gather_csr", partial(scatter.gather_csr, indptr=indptr), partial(plain_repeat, indptr=indptr)),
    ]:
        bench.compare(case, ours, plain, [pooled], once)
    for name in ("softmax", "log_softmax", "logsumexp", "std"):
        floor = _floor(rows, count, *((2, 5), (0, 0)) if "softmax" in name else ((1, 3), (1, 2)))
        ours = partial(getattr(scatter, f"scatter_{name}"), index=shuffled, dim=0, dim_size=count)
        plain = partial(plain_statistic, index=shuffled, size=count, name=name)
        bench.compare(f"scatter_{name}", ours, plain, [src], floor)


def widths(bench: Bench) -> None:
    """scatter_sum beside scatter_add_. On a GPU it should never be more than 10% or 20 microseconds behind."""
    large = _pillar_index(bench, 4) if bench.device.type == "cuda" else _random_index(bench, 50_000)
    indices = {"small": _random_index(bench, 10_000), "large": large}
    for dtype, (name, (index, count)), width in product(("float32", "float16"), indices.items(), WIDTHS):
        case = f"{dtype} {name} {len(index)}x{width}"
        if bench.wants(case):
            src = torch.randn(len(index), width, device=bench.device, dtype=getattr(torch, dtype))
            ours = partial(scatter_sum, index=index, dim=0, dim_size=count)
            plain = partial(plain_sum, index=index, size=count)
            bench.compare(case, ours, plain, [src], block_seconds=BLOCK_SECONDS / 6)


def _random_index(bench: Bench, rows: int) -> tuple[Tensor, int]:
    return torch.randint(rows // 10, (rows,), device=bench.device), rows // 10


def growth(bench: Bench) -> None:
    """Ten times the input should cost at most twelve times the time and memory."""

    def build(op: str, spread: bool, rows: int) -> tuple[Op, Sequence[Tensor]]:
        index = torch.randperm(rows, device=bench.device) * spread
        cells = torch.stack([index // 10_000, index // 100 % 100, index % 100], 1)
        if op == "hard":
            return partial(voxelization, cells + 0.5, (1, 1, 1), (0, 0, 0, 100, 100, 100), 5, rows), []
        feats = torch.randn(rows, 32, device=bench.device)
        if op in ("mean", "max"):
            return partial(dynamic_scatter, coors=cells.int(), reduce_type=op), [feats]
        reduce: Op = scatter_sum if op == "scatter_sum" else scatter_max
        return partial(reduce, index=index, dim=0, dim_size=rows if spread else 1), [feats]

    for op, spread in product(("mean", "max", "hard", "scatter_sum", "scatter_max"), (True, False)):
        bench.grow(f"{op}, {'one row a group' if spread else 'all in one group'}", partial(build, op, spread), 10**6)


def cpu(bench: Bench) -> None:
    """DynamicScatter beside unique(dim=0) with scatter_reduce. The speed-up wanted is for forward+backward."""
    for channels in (4, 64):
        _pooling(bench, f"pillars_1x{channels}", 1, PILLAR, channels, wanted=8)


if __name__ == "__main__":
    main(__doc__, gpu=[targets, segments, widths, growth], cpu=[cpu, segments, widths, growth])
