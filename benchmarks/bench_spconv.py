"""Times three networks that were written for spconv, from features and indices on the device, so tables count.

Inference is in eval mode, and a training step is forward and all the parameters' gradients. "float16" is a .half()
model for inference and autocast for training, and "fused" is the same after geomops.sparsetensor.fuse. Peak memory is
that of a training step, with the weights, the input and the gradient of the result. The recorded original is spconv
2.3.8, on the real scans: --data also reads kitti_000008.bin, from the demo data of mmdetection3d.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from detectors import TASKS, Task
from timer import Bench, Recorded, main, peak_megabytes, time_call
from torch import Tensor, nn

import geomops.sparsetensor
from geomops.sparsetensor.spconv import SparseConvTensor

RECORDED = {
    "second float32": Recorded((7485, 17153), target=(2500, 7000)),
    "second float16": Recorded((7588, 17242), target=(2200, 6500)),
    "centerpoint float32": Recorded((29997, 110380), target=(11500, 34000)),
    "centerpoint float16": Recorded((13270, 42315), target=(6000, 17500)),
    "spunet float32": Recorded((21041, 60678), target=(8500, 24000)),
    "spunet float16": Recorded((21381, 70001), target=(8000, 23000)),
    "centerpoint fused": Recorded((13270, 42315), target=(4400, 15000)),
    "spunet fused": Recorded((21381, 70001), target=(4800, 18500)),
}
ORIGINAL_MB = {"second float32": 766, "centerpoint float32": 3374, "spunet float32": 609}


def _forward(task: Task, mode: str, device: torch.device, training: bool) -> tuple[nn.Module, Callable[[], Tensor]]:
    dtype = torch.float32 if training or mode == "float32" else torch.float16
    model = copy.deepcopy(task.model).to(device, dtype).train(training)
    if mode == "fused":
        model = geomops.sparsetensor.fuse(model)
    features = torch.randn(len(task.indices), task.channels, generator=torch.Generator().manual_seed(0))
    features, indices = features.to(device, dtype), torch.from_numpy(task.indices).to(device).contiguous()
    batch, casting = int(task.indices[-1, 0]) + 1, training and mode != "float32"

    def forward() -> Tensor:
        with torch.set_grad_enabled(training), torch.autocast(device.type, torch.float16, casting):
            return model(SparseConvTensor(features, indices, task.shape, batch))

    return model, forward


def inference(task: Task, mode: str, device: torch.device) -> Callable[[], Tensor]:
    return _forward(task, mode, device, False)[1]


def training_step(task: Task, mode: str, device: torch.device) -> Callable[[], tuple[Tensor, ...]]:
    model, forward = _forward(task, mode, device, True)
    parameters, gradient = list(model.parameters()), torch.randn_like(forward()) / 256

    def step() -> tuple[Tensor, ...]:
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(forward(), parameters, gradient)

    return step


def _measure(task: Task, mode: str, device: torch.device) -> dict[str, Any]:
    forward_time = time_call(inference(task, mode, device), device)
    before = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    step = training_step(task, mode, device)
    times, peak = (forward_time, time_call(step, device)), peak_megabytes(step, device)
    return {"ours": times, "peak MB": peak and peak + (torch.cuda.memory_allocated(device) - before) / 1e6}


def networks(bench: Bench) -> None:
    """SECOND, CenterPoint and SpUNet: inference / a training step. The CPU gets a crop of each scene."""
    for case, recorded in RECORDED.items():
        if bench.wants(case):
            name, mode = case.split()
            task = TASKS[name](bench.data, small=bench.device.type == "cpu")
            row = {"case": case, "voxels": len(task.indices), **_measure(task, mode, bench.device)}
            row |= {"original MB": ORIGINAL_MB.get(case), "target": recorded.target, "original": recorded.original}
            bench.rows.append(row)


if __name__ == "__main__":
    main(__doc__, gpu=[networks])
