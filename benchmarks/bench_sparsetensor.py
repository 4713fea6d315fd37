"""Times geomops.sparsetensor beside plain PyTorch, whose convolution is a gather, mm and index_add_ for each tap.

A layer's map is cached and the baseline is handed its pairs, except in "cold" and "unet" rows, where ours starts from
raw coordinates. The recorded "best other" of a layer is the best released peer, mostly FlexGEMM 1.0.0. For the
network, the best other is spconv 2.3.8. The original is MinkowskiEngine 0.5.4. Each ran in the row's float type.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from minkunet import MinkUNet34C
from timer import BLOCK_SECONDS, Bench, Op, Recorded, main, peak_megabytes, time_call
from torch import Tensor, nn
from workloads import SCENES, voxel_scene

import geomops.sparsetensor as ME
from geomops.sparsetensor.modules.resnet_block import BasicBlock

RECORDED = {  # original, best other, floor, target
    "room 32": Recorded((), (106, 456), (2, 4), (33, 150)),
    "room 64": Recorded((), (106, 442), (3, 8), (31, 150)),
    "room 128": Recorded((), (107, 444), (9, 26), (41, 160)),
    "room 256": Recorded((), (199, 585), (35, 106), (120, 360)),
    "room cold": Recorded((), (294, 691), (), (180, 340)),
    "lidar 32": Recorded((), (189, 705), (26, 62), (78, 290)),
    "lidar 64": Recorded((), (290, 905), (47, 116), (140, 470)),
    "lidar 128": Recorded((), (569, 1657), (134, 402), (370, 1100)),
    "lidar 256": Recorded((), (1977, 5456), (536, 1608), (1250, 3600)),
    "lidar cold": Recorded((), (578, 1279), (), (360, 620)),
    "surface 32": Recorded((), (272, 1079), (36, 85), (120, 430)),
    "surface 64": Recorded((), (427, 1451), (78, 233), (220, 750)),
    "surface 128": Recorded((), (827, 2676), (310, 931), (570, 1850)),
    "surface 256": Recorded((), (3114, 9278), (1241, 3723), (2000, 6300)),
    "surface cold": Recorded((), (762, 1898), (), (390, 730)),
    "lidar 32 float32": Recorded((), (), (), (270, 830)),
    "lidar 64 float32": Recorded((3817, 12641), (), (), (560, 1700)),
    "lidar 128 float32": Recorded((8342, 26169), (), (), (1600, 4800)),
    "lidar 256 float32": Recorded((), (), (), (5200, 15000)),
    "surface 128 float32": Recorded((), (), (), (2600, 8200)),
    "lidar 128 tf32": Recorded((), (), (), (720, 2700)),
    "lidar 256 tf32": Recorded((), (), (), (2400, 8800)),
    "unet room float16": Recorded((), (18200, 53200), (), (6100, 19000)),
    "unet lidar float16": Recorded((), (26900, 115000), (), (9900, 29500)),
    "unet room float32": Recorded((38300, 99600), (), (), (7300, 20000)),
    "unet lidar float32": Recorded((140200, 437000), (), (), (32000, 90000)),
    "unet lidar tf32": Recorded((114200, 361400), (44700, 163300), (), (20000, 62000)),
    "unet room float16 fused": Recorded((), (), (), (3800, 15000)),
    "unet lidar float16 fused": Recorded((), (), (), (7400, 27000)),
    "unet room float32 fused": Recorded(),
    "unet lidar float32 fused": Recorded(),
}
BRIEF = BLOCK_SECONDS / 5


@cache
def _scene(data: Path | None, name: str, device: torch.device) -> Tensor:
    return torch.from_numpy(voxel_scene(data, name)).to(device)


def _sites(bench: Bench, scene: str, stride: int = 1) -> ME.SparseTensor:
    """A tensor on a scene's map at this stride, in a manager that has the finer maps too."""
    coordinates = _scene(bench.data, scene, bench.device)
    x = ME.SparseTensor(torch.ones(len(coordinates), 1, device=bench.device), coordinates)
    while x.tensor_stride[0] < stride:
        x = ME.MinkowskiSumPooling(2, 2, dimension=3)(x)
    return x


class OnMap(nn.Module):
    """A layer on a fixed map, as a module so that the timer differentiates its parameters too."""

    def __init__(self, layer: nn.Module, sites: ME.SparseTensor) -> None:
        super().__init__()
        self.layer, self.key, self.manager = layer, sites.coordinate_map_key, sites.coordinate_manager

    def forward(self, features: Tensor) -> Tensor:
        return self.layer(ME.SparseTensor(features, coordinate_map_key=self.key, coordinate_manager=self.manager)).F


class FromCoordinates(nn.Module):
    def __init__(self, layer: nn.Module, coordinates: Tensor) -> None:
        super().__init__()
        self.layer, self.coordinates = layer, coordinates

    def forward(self, features: Tensor) -> Tensor:
        return self.layer(ME.SparseTensor(features, self.coordinates)).F


class PlainConvolution(nn.Module):
    """What a convolution, or a channel-wise one, computes on a map. The first call lists the pairs."""

    def __init__(self, layer: Any, sites: ME.SparseTensor) -> None:
        super().__init__()
        self.layer, self.sites = layer, sites
        self.pairs: dict[int, Tensor] = {}

    def _list_pairs(self, features: Tensor) -> None:
        key, manager = self.sites.coordinate_map_key, self.sites.coordinate_manager
        out = self.layer(ME.SparseTensor(features.detach(), coordinate_map_key=key, coordinate_manager=manager))
        shape, transposed = self.layer.kernel_generator, isinstance(self.layer, ME.MinkowskiConvolutionTranspose)
        pairs = manager.kernel_map(
            key, out.coordinate_map_key, shape.kernel_stride, shape.kernel_size, is_transpose=transposed
        )
        self.pairs, self.shape = {tap: rows.long() for tap, rows in pairs.items()}, out.shape

    def forward(self, features: Tensor) -> Tensor:
        if not self.pairs:
            self._list_pairs(features)
        kernels, out = self.layer.kernel.unbind(), features.new_zeros(self.shape)
        times = torch.mm if kernels[0].dim() == 2 else torch.mul
        for tap, (inputs, outputs) in self.pairs.items():
            out.index_add_(0, outputs, times(features.index_select(0, inputs), kernels[tap]))
        return out


def _compare(
    bench: Bench, case: str, layer: Any, sites: ME.SparseTensor, dtype: torch.dtype = torch.float16, **options: Any
) -> None:
    if bench.wants(case):
        layer = layer.to(bench.device, dtype)
        features = torch.randn(len(sites), layer.in_channels, device=bench.device, dtype=dtype)
        bench.compare(case, OnMap(layer, sites), PlainConvolution(layer, sites), [features], **options)


def _cube(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return ME.MinkowskiConvolution(inputs, outputs, size, stride, dimension=3)


def targets(bench: Bench) -> None:
    """A 3x3x3 convolution in float16, with as many channels out as in. "cold" has 32."""
    for scene in SCENES:
        cases, cold = {f"{scene} {width}": width for width in (32, 64, 128, 256)}, f"{scene} cold"
        if not bench.wants(*cases, cold):
            continue
        sites = _sites(bench, scene)
        for case, width in cases.items():
            _compare(bench, case, _cube(width, width), sites, recorded=RECORDED[case])
        layer, features = _cube(32, 32).to(bench.device).half(), torch.randn(len(sites), 32, device=bench.device).half()
        ours = FromCoordinates(layer, _scene(bench.data, scene, bench.device))
        bench.compare(cold, ours, PlainConvolution(layer, sites), [features], RECORDED[cold])


def network_calls(model: nn.Module, coordinates: Tensor, dtype: torch.dtype) -> tuple[Op, Op]:
    """Inference, and a training step without an optimizer. The caller sets the model's mode."""
    device = coordinates.device
    features = torch.randn(len(coordinates), 3, device=device)
    labels, parameters = torch.randint(20, (len(coordinates),), device=device), list(model.parameters())
    precision = partial(torch.autocast, device.type, dtype, enabled=dtype != torch.float32)

    def infer() -> Tensor:
        with torch.no_grad(), precision():
            return model(ME.SparseTensor(features, coordinates)).F

    def train() -> Sequence[Tensor]:
        with precision():
            loss = nn.functional.cross_entropy(model(ME.SparseTensor(features, coordinates)).F, labels)
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(loss, parameters)

    return infer, train


def network(bench: Bench) -> None:
    """MinkUNet34C from raw coordinates: inference / a training step. float16 is by autocast."""
    for case in (name for name in RECORDED if name.startswith("unet") and bench.wants(name)):
        _, scene, arithmetic, *is_fused = case.split()
        _time_network(bench, case, _scene(bench.data, scene, bench.device), arithmetic, bool(is_fused))


def _time_network(bench: Bench, case: str, coordinates: Tensor, arithmetic: str, is_fused: bool) -> None:
    model, recorded = MinkUNet34C().to(bench.device), RECORDED[case]
    weights_mb = sum(each.nbytes for each in model.parameters()) / 1e6
    dtype = torch.float16 if arithmetic == "float16" else torch.float32
    infer, train = network_calls(ME.fuse(model) if is_fused else model, coordinates, dtype)
    with _tf32(arithmetic == "tf32"):
        model.eval()
        inference = time_call(infer, bench.device)
        model.train()
        row: dict[str, Any] = {"case": case, "ours": (inference, time_call(train, bench.device))}
        peak = peak_megabytes(train, bench.device)
    row |= {"target": recorded.target, "original": recorded.original, "best other": recorded.best_other}
    bench.rows.append(row | {"peak MB, with weights": peak and peak + weights_mb})


def float32(bench: Bench) -> None:
    """The 3x3x3 convolution in float32, and with TF32 allowed."""
    for case in (name for name in RECORDED if re.fullmatch(r"\w+ \d+ \w+32", name) and bench.wants(name)):
        scene, width, arithmetic = case.split()
        with _tf32(arithmetic == "tf32"):
            layer = _cube(int(width), int(width))
            _compare(bench, case, layer, _sites(bench, scene), torch.float32, recorded=RECORDED[case])


def layers(bench: Bench) -> None:
    """The awkward layers of real networks, in float16."""
    for scene in ("room", "lidar"):
        fine, half, coarse = (_sites(bench, scene, stride) for stride in (1, 2, 16))
        up = ME.MinkowskiConvolutionTranspose(96, 96, 2, 2, dimension=3)
        for name, layer, sites in [
            ("size-5 stem 3 to 32", _cube(3, 32, 5), fine),
            ("size-2 strided 32", _cube(32, 32, 2, 2), fine),
            ("size-2 transposed 96", up, half),
            ("96", _cube(96, 96), fine),
            ("131", _cube(131, 131), half),
            ("192 to 128", _cube(192, 128), half),
            ("384 to 256", _cube(384, 256), half),
            (f"256 on {len(coarse)} rows", _cube(256, 256), coarse),
        ]:
            _compare(bench, f"{scene} {name}", layer, sites, block_seconds=BRIEF)


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def types(bench: Bench) -> None:
    """A 3x3x3 convolution in the other types."""
    for scene in ("room", "lidar"):
        sites = _sites(bench, scene)
        for name, width in product(("bfloat16", "TF32", "float32"), (32, 128)):
            dtype = torch.bfloat16 if name == "bfloat16" else torch.float32
            with _tf32(name == "TF32"):
                _compare(bench, f"{scene} {width} {name}", _cube(width, width), sites, dtype, block_seconds=BRIEF)


def channelwise(bench: Bench) -> None:
    """A 3x3x3 channel-wise convolution in float16, beside a bare gather of the rows that it reads."""
    for scene, width in product(SCENES, (32, 128)):
        case = f"{scene} channel-wise {width}"
        if not bench.wants(case):
            continue
        sites = _sites(bench, scene)
        _compare(bench, case, ME.MinkowskiChannelwiseConvolution(width, 3, dimension=3), sites, block_seconds=BRIEF)
        pairs = sites.coordinate_manager.kernel_map(sites.coordinate_map_key, sites.coordinate_map_key)
        rows = torch.cat([inputs for inputs, _ in pairs.values()])
        features = torch.randn(len(sites), width, device=bench.device).half()
        bench.rows[-1]["gather"] = time_call(partial(features.index_select, 0, rows), bench.device, BRIEF)


class PlainBlock(BasicBlock):
    """Our convolutions, with torch's batch norm, add and ReLU between them."""

    def forward(self, x: ME.SparseTensor) -> ME.SparseTensor:
        def on_map(features: Tensor) -> ME.SparseTensor:
            return ME.SparseTensor(
                features, coordinate_map_key=x.coordinate_key, coordinate_manager=x.coordinate_manager
            )

        hidden = self.norm1.bn(self.conv1(x).F).relu_()
        return on_map(self.norm2.bn(self.conv2(on_map(hidden)).F).add_(x.F).relu_())


def norms(bench: Bench) -> None:
    """Batch norm in training mode, alone and in a basic block, beside torch's. In float16."""
    for scene, stride, width in [("room", 1, 96), ("room", 8, 256), ("lidar", 1, 32), ("lidar", 1, 96)]:
        sites = _sites(bench, scene, stride)
        features, case = torch.randn(len(sites), width, device=bench.device).half(), f"{len(sites)} x {width}"
        norm = ME.MinkowskiBatchNorm(width).to(bench.device)
        bench.compare(f"norm {case}", OnMap(norm, sites), norm.bn, [features], block_seconds=BRIEF)
        ours, plain = (kind(width, width, dimension=3).to(bench.device).half() for kind in (BasicBlock, PlainBlock))
        bench.compare(f"block {case}", OnMap(ours, sites), OnMap(plain, sites), [features], block_seconds=BRIEF)


def growth(bench: Bench) -> None:
    """Ten times the points, from raw coordinates, should cost at most twelve times the time and memory."""

    def build(shape: str, size: int) -> tuple[Op, Sequence[Tensor]]:
        at = torch.randperm(size, device=bench.device, dtype=torch.int32)
        axes = {
            "plane": (at % 300, at // 300, at * 0),
            "solid": (at % 40, at // 40 % 40, at // 1600),
            "dust": (at % 1000 * 1001, at // 1000 * 1001, at * 7),
            "one voxel": (at * 0, at * 0, at * 0),
        }[shape]
        layer = FromCoordinates(_cube(32, 32).to(bench.device), torch.stack([at * 0, *axes], 1))
        return layer, [torch.randn(size, 32, device=bench.device)]

    for shape in ("plane", "solid", "dust", "one voxel"):
        bench.grow(shape, partial(build, shape), 10**6 if bench.device.type == "cuda" else 10**5)


def cpu(bench: Bench) -> None:
    """Convolutions on the room in float32. The speed-up wanted is for forward+backward."""
    sites = _sites(bench, "room")
    cases = {f"room {width}": _cube(width, width) for width in (16, 32, 64, 128)}
    cases |= {"room size-5 stem 3 to 32": _cube(3, 32, 5), "room size-2 strided 32": _cube(32, 32, 2, 2)}
    for case, layer in cases.items():
        _compare(bench, case, layer, sites, torch.float32, wanted_speedup=1.5)


if __name__ == "__main__":
    main(__doc__, gpu=[targets, float32, network, layers, types, channelwise, norms, growth], cpu=[cpu, growth])
