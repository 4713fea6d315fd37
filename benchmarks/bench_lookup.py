"""Times the look-up of geomops.correlation beside a stored volume in plain PyTorch.

A time is for building a block and making all of its calls. The recorded original is the model's own all-pairs block.
The best other is the quickest of tuned plain PyTorch, RAFT-Stereo's corr_sampler and localcorr 0.1.1.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timer import Bench, Times, main, peak_megabytes, time_call
from torch import Tensor
from workloads import LOOKUP, LookupCase, lookup_coords

from geomops.correlation import CorrBlock, CorrBlock1D

Build = Callable[[Tensor, Tensor], Callable[[Tensor], Tensor]]
MOST_PLAIN_BYTES = 4e9  # of its finest volume. Backward holds several


class Peers(NamedTuple):
    original: Times = ()
    stored: Times = ()
    on_demand: Times = ()
    target: Times = ()


RECORDED = {
    "chairs float32": Peers((9574, 20420), (3314, 13636), (16746, 192132), (1200, 3800)),
    "chairs float16": Peers((), (2982, 11400), (8001, 86497), (550, 1900)),
    "things float32": Peers((9727, 31276), (5658, 23870), (25772, 193367), (2400, 7500)),
    "things float16": Peers((), (4806, 20270), (12073, 142594), (800, 2700)),
    "sintel float32": Peers((23078, 42621), (5023, 23384), (19927, 155325), (1600, 5500)),
    "sintel float16": Peers((), (5050, 21919), (10177, 110501), (1100, 4000)),
    "1080p float32": Peers((38143, 333215), (26857, 292511), (83420, 683746), (11000, 40000)),
    "1080p float16": Peers((), (18325, 261264), (39365, 510052), (3300, 14000)),
    "4k float32": Peers((), (), (330711,), (44000, 160000)),
    "4k float16": Peers((), (), (152588,), (13000, 56000)),
    "sceneflow float32": Peers((16562, 28003), (5457, 17530), (), (1100, 3500)),
    "sceneflow float16": Peers((), (5322, 13326), (), (700, 2400)),
    "middlebury float32": Peers((48086, 153099), (18788, 133451), (), (6000, 19000)),
    "middlebury float16": Peers((), (13303, 83091), (), (2800, 9000)),
    "1080p_random float32": Peers(on_demand=(102241,)),
    "1080p_random float16": Peers(on_demand=(47735,)),
}


class PlainBlock:
    """All pairs, pooled into four levels, and `grid_sample` at radius 4."""

    def __init__(self, fmap1: Tensor, fmap2: Tensor, along_rows: bool) -> None:
        volume = torch.einsum("ncyx,ncyu->nyxu" if along_rows else "ncyx,ncvu->nyxvu", fmap1, fmap2)
        self.levels = [
            (volume * fmap1.shape[1] ** -0.5).reshape(-1, 1, 1 if along_rows else fmap2.shape[2], fmap2.shape[3])
        ]
        for _ in range(3):
            self.levels.append(F.avg_pool2d(self.levels[-1], (1, 2) if along_rows else 2))
        steps = torch.arange(-4.0, 5.0, device=fmap1.device)
        self.window = torch.stack(torch.meshgrid(steps, steps[4:5] if along_rows else steps, indexing="ij"), 2)
        self.axes = steps.new_tensor([1, not along_rows])
        self.sizes = [steps.new_tensor(level.shape[:1:-1]) for level in self.levels]

    def __call__(self, coords: Tensor) -> Tensor:
        centres = coords.permute(0, 2, 3, 1).reshape(-1, 1, 1, 2) * self.axes
        windows = []
        for number, (level, size) in enumerate(zip(self.levels, self.sizes, strict=True)):
            grid = (2 * (centres / 2**number + self.window) + 1) / size - 1
            windows.append(F.grid_sample(level, grid, align_corners=False).view(len(coords), *coords.shape[2:], -1))
        return torch.cat(windows, 3).permute(0, 3, 1, 2).contiguous()


def passes(build: Build, fmap1: Tensor, fmap2: Tensor, coords: Tensor) -> list[Callable[[], object]]:
    """Forward, which drops each result as a model does, and forward+backward with a ready gradient for each call."""
    calls, leaves = coords.unbind(), [each.detach().requires_grad_() for each in (fmap1, fmap2)]

    @torch.no_grad()
    def forward() -> Tensor:
        block = build(fmap1, fmap2)
        for at in calls:
            result = block(at)
        return result

    like = forward()
    gradients = [torch.randn_like(like) for _ in calls]

    def both() -> object:
        block = build(*leaves)
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad([block(at) for at in calls], leaves, gradients)

    return [forward, both]


def _measure(bench: Bench, build: Build, case: LookupCase, dtype: str) -> tuple[Times, tuple[float, ...] | None]:
    fmap1, fmap2 = torch.randn(2, *case.shape, device=bench.device, dtype=getattr(torch, dtype))
    calls = passes(build, fmap1, fmap2, torch.from_numpy(lookup_coords(case)).to(bench.device))
    times = tuple(time_call(call, bench.device) for call in calls)
    return times, tuple(peak for call in calls if (peak := peak_megabytes(call, bench.device))) or None


def _compare(bench: Bench, name: str, case: LookupCase, dtype: str, peers: Peers | None = None) -> None:
    if not bench.wants(name):
        return
    stereo, (batch, _, height, width) = case.motion == "stereo", case.shape
    times, peaks = _measure(bench, CorrBlock1D if stereo else CorrBlock, case, dtype)
    row: dict[str, Any] = {"case": name, "ours": times}
    fits = 4 * batch * height * width * width * (1 if stereo else height) < MOST_PLAIN_BYTES
    if bench.baselines and dtype == "float32" and fits:  # grid_sample would round its positions to 16 bits
        row["PyTorch"], _ = _measure(bench, lambda fmap1, fmap2: PlainBlock(fmap1, fmap2, stereo), case, dtype)
    if peers:
        best = tuple(map(min, zip(*filter(None, (peers.stored, peers.on_demand)), strict=True)))
        row |= {"target": peers.target, "original": peers.original, "best other": best}
    bench.rows.append(row | {"peak MB": peaks})


def targets(bench: Bench) -> None:
    """The look-ups of RAFT and RAFT-Stereo, with TF32 off. Peak memory with backward includes every call's result."""
    for (name, case), dtype in product(LOOKUP.items(), ("float32", "float16")):
        _compare(bench, f"{name} {dtype}", case, dtype, RECORDED[f"{name} {dtype}"])


def tf32(bench: Bench) -> None:
    """The same in float32, with TF32 allowed."""
    torch.set_float32_matmul_precision("high")
    for name, case in LOOKUP.items():
        _compare(bench, f"{name} tf32", case, "float32")
    torch.set_float32_matmul_precision("highest")


def cpu(bench: Bench) -> None:
    """One pair of frames in float32. 720p is past the size at which a block stores its volume."""
    cases = {name: LOOKUP[name] for name in ("chairs", "sintel", "sceneflow")}
    for name, case in (cases | {"720p": LookupCase((1, 256, 90, 160), 12)}).items():
        _compare(bench, f"{name} x1", case._replace(shape=(1, *case.shape[1:])), "float32")


if __name__ == "__main__":
    main(__doc__, gpu=[targets, tf32], cpu=[cpu])
