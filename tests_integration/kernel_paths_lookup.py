"""The cases of the correlation look-up, for kernel_paths.py."""

import contextlib
import itertools
from functools import partial
from unittest import mock

import torch

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def product_on_the_cpu(volume, left, right, beta, alpha):
    """For `Tensor.baddbmm_`. On sm_90, cuBLAS's 16-bit kernels crash a racecheck that leaves them out by name, and
    initcheck takes their results for unwritten."""
    return volume.copy_((alpha * left.cpu().double() @ right.cpu().double()).to(volume.dtype))


def lookup_cases(ops, tf32, deterministic):
    """`tf32` and `deterministic` are the settings of kernel_paths.py."""

    def positions(run, height, width, size2):
        """Smooth flow, flow with no order that also leaves the map, and positions that are no use to anyone."""
        rest = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))[None].float()
        scattered = (torch.rand(rest.shape) * 1.4 - 0.2) * torch.tensor(size2[::-1]).view(2, 1, 1)
        wild = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 2**31, -(2**29), 0, -5, 1.5])
        return [run.put(each) for each in (rest + 0.3, scattered, wild[torch.randint(10, rest.shape)].double())]

    def blocks(run, dtype, flat, rounds=False, repeats=False, channels=37, levels=3, radius=4):
        size, size2 = ((2, 70), (2, 211)) if flat else ((9, 18), (21, 43))
        fmap1, fmap2 = run.floats(dtype, 1, channels, *size), run.floats(dtype, 1, channels, *size2)
        calls = positions(run, *size, size2)
        with tf32(rounds), deterministic() if repeats else contextlib.nullcontext():
            for budget in (1 << 30, -1):
                with (
                    mock.patch.object(ops.blocks, "_MAX_VOLUME_BYTES", budget),
                    mock.patch.object(torch.Tensor, "baddbmm_", product_on_the_cpu),
                ):
                    block = (ops.CorrBlock1D if flat else ops.CorrBlock)(fmap1, fmap2, levels, radius)
                run.both_ways(torch.cat([block(each) for each in calls]), fmap1, fmap2)
                run.both_ways(block(calls[0].requires_grad_()), calls[0])

    def widened_volume(run, flat):
        """What bfloat16 gets before sm_80."""
        with mock.patch("torch.cuda.get_device_capability", return_value=(7, 5)):
            blocks(run, torch.bfloat16, flat)

    for dtype, flat in itertools.product(DTYPES, (False, True)):
        yield partial(blocks, dtype=dtype, flat=flat)
    for flat in (False, True):
        yield partial(blocks, dtype=torch.float32, flat=flat, rounds=True, channels=290, levels=2)
        yield partial(blocks, dtype=torch.float16, flat=flat, levels=5 if flat else 1, radius=5)
        yield partial(widened_volume, flat=flat)
    for dtype in (torch.float32, torch.float64):
        yield partial(blocks, dtype=dtype, flat=False, repeats=True, levels=2, radius=1)
