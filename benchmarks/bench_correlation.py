"""Times geomops.correlation beside a plain-PyTorch loop over shifts.

The recorded original is mmcv 2.2.0. The best other is a hand-arranged torch.compile version, or
spatial_correlation_sampler 0.5.0.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from timer import BLOCK_SECONDS, Bench, Op, Recorded, main, measure
from torch import Tensor
from workloads import CORRELATION, CorrelationCase

from geomops.correlation import Correlation, SpatialCorrelationSampler

RECORDED = {  # original, best other, floor, target
    "pwc_fine float32": Recorded((1250, 2838), (361, 825), (17, 41), (34, 120)),
    "pwc_fine float16": Recorded((1443, 3178), (603, 1080), (8, 20), (20, 110)),
    "pwc_coarse float32": Recorded((67, 214), (63, 269), (1, 2), (20, 100)),
    "pwc_coarse float16": Recorded((75, 220), (77, 444), (1, 1), (20, 100)),
    "flownetc float32": Recorded((2428, 6706), (2037, 7351), (54, 162), (170, 540)),
    "flownetc float16": Recorded((3177, 8243), (1047, 6819), (16, 40), (70, 200)),
    "hd float32": Recorded((4856, 9945), (2914, 5923), (72, 189), (120, 390)),
    "hd float16": Recorded((5314, 11046), (4078, 7036), (36, 94), (67, 200)),
    "patch3 float32": Recorded((2208, 2934), (261, 536), (7, 18), (37, 130)),
    "patch3 float16": Recorded((2070, 2818), (389, 701), (3, 9), (29, 130)),
}

AWKWARD = {  # shape, patch size, patch dilation, channels-last
    "hd": ((2, 64, 270, 480), (9, 9), 1, False),
    "channels-last": ((2, 64, 270, 480), (9, 9), 1, True),
    "width 479": ((2, 64, 270, 479), (9, 9), 1, False),
    "width 478": ((2, 64, 270, 478), (9, 9), 1, False),
    "width 13": ((72, 64, 270, 13), (9, 9), 1, False),
    "196 channels": ((2, 196, 270, 480), (9, 9), 1, False),
    "3 channels": ((2, 3, 270, 480), (9, 9), 1, False),
    "patch 1x81": ((2, 64, 270, 480), (1, 81), 1, False),
    "dilation_patch 2": ((2, 64, 270, 480), (9, 9), 2, False),
    "dilation_patch 3": ((2, 64, 270, 480), (9, 9), 3, False),
}


def plain_correlation(input1: Tensor, input2: Tensor, case: CorrelationCase) -> Tensor:
    height, width = input1.shape[2:]
    reach = case.max_displacement * case.dilation_patch
    padded, starts = F.pad(input2, [reach] * 4), range(0, 2 * reach + 1, case.dilation_patch)
    planes = [(input1 * padded[..., y : y + height, x : x + width]).sum(1) for y, x in product(starts, starts)]
    volume = torch.stack(planes, 1)
    if case.kernel_size > 1:
        volume = F.avg_pool2d(volume, case.kernel_size, 1, case.padding, divisor_override=1)
    return volume.unflatten(1, (len(starts), len(starts)))


def layer(case: CorrelationCase) -> Correlation:
    return Correlation(case.kernel_size, case.max_displacement, 1, case.padding, 1, case.dilation_patch)


def _inputs(bench: Bench, shape: Sequence[int], dtype: str = "float32") -> list[Tensor]:
    return [torch.randn(shape, device=bench.device, dtype=getattr(torch, dtype)) for _ in range(2)]


def _compare(bench: Bench, name: str, case: CorrelationCase, dtype: str, wanted: float | None = None) -> None:
    if bench.wants(name):
        plain, inputs = partial(plain_correlation, case=case), _inputs(bench, case.shape, dtype)
        bench.compare(name, layer(case), plain, inputs, None if wanted else RECORDED.get(name), wanted_speedup=wanted)


def targets(bench: Bench) -> None:
    """Correlation layers of flow networks, with TF32 off."""
    for (name, case), dtype in product(CORRELATION.items(), ("float32", "float16")):
        _compare(bench, f"{name} {dtype}", case, dtype)


def tf32(bench: Bench) -> None:
    """The same layers in float32, with TF32 allowed."""
    torch.set_float32_matmul_precision("high")
    for name, case in CORRELATION.items():
        _compare(bench, f"{name} tf32", case, "float32")
    torch.set_float32_matmul_precision("highest")


def shapes(bench: Bench) -> None:
    """Sizes and layouts that fit no tile, with their time per product as a multiple of hd's."""
    for dtype in ("float32", "float16"):
        names = [name for name in AWKWARD if bench.wants(f"{name} {dtype}")]
        usual: list[float] = []
        for name in dict.fromkeys(["hd", *names] if names else []):
            shape, patch, spacing, channels_last = AWKWARD[name]
            inputs = _inputs(bench, shape, dtype)
            if channels_last:
                inputs = [each.contiguous(memory_format=torch.channels_last) for each in inputs]
            op = SpatialCorrelationSampler(patch_size=patch, dilation_patch=spacing)
            times = measure(op, inputs, bench.device, BLOCK_SECONDS / 3).times
            per_product = [time / (inputs[0].numel() * patch[0] * patch[1]) for time in times]
            usual = usual or per_product
            ratios = tuple(mine / theirs for mine, theirs in zip(per_product, usual, strict=True))
            bench.rows.append({"case": f"{name} {dtype}", "ours": times, "per product": ratios})


def growth(bench: Bench) -> None:
    """Ten times the input should cost at most twelve times the time and memory."""

    def build(axis: int, size: int) -> tuple[Op, Sequence[Tensor]]:
        shape = [2, 32, 96, 112]
        shape[axis] = size
        return Correlation(max_displacement=4), _inputs(bench, shape)

    for axis, (name, size) in enumerate({"batch": 40, "channels": 640, "height": 1920, "width": 2240}.items()):
        bench.grow(name, partial(build, axis), size)


def cpu(bench: Bench) -> None:
    """The same layers in float32, on at most two images. The speed-up wanted is for forward+backward."""
    for name, case in CORRELATION.items():
        batch = 1 if name in ("flownetc", "hd") else 2
        _compare(bench, f"{name} x{batch}", case._replace(shape=(batch, *case.shape[1:])), "float32", wanted=8)


if __name__ == "__main__":
    main(__doc__, gpu=[targets, tf32, shapes, growth], cpu=[cpu, growth])
