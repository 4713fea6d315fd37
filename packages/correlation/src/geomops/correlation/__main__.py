"""``python -m geomops.correlation`` describes this build and checks it."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import CorrBlock, CorrBlock1D, correlation_lookup, reference, spatial_correlation_sample
from ._runtime.selfcheck import Case, main

SETTINGS: dict[str, dict[str, Any]] = {
    "a square patch": {"patch_size": 9},
    "a dilated patch": {"patch_size": 11, "dilation_patch": 2},
    "a flat patch": {"patch_size": (1, 21)},
    "a strided window": {"patch_size": 3, "kernel_size": 3, "stride": 2, "padding": 1},
}


def _on_levels(look_up: Callable[..., Tensor], fmap1: Tensor, fmap2: Tensor, coords: Tensor) -> Tensor:
    return look_up(fmap1, reference.pooled_levels(fmap2, 3, rows_only=coords.shape[1] == 1), coords)


def cases() -> Iterator[Case]:
    images = torch.randn(2, 1, 16, 12, 40).unbind()
    for name, settings in SETTINGS.items():
        plain = partial(reference.spatial_correlation_sample, **settings)
        yield Case(name, partial(spatial_correlation_sample, **settings), plain, images)
    coords = torch.randint(-16, 112, (1, 2, 12, 40)) / 8  # exact in every dtype
    flow, stereo = (*images, coords), (*images, coords[:, :1])
    plain = partial(_on_levels, reference.correlation_lookup)
    yield Case("a stored look-up", lambda first, second, at: CorrBlock(first, second, 3)(at), plain, flow)
    yield Case("a look-up along rows", lambda first, second, at: CorrBlock1D(first, second, 3)(at), plain, stereo)
    yield Case("a look-up on demand", partial(_on_levels, correlation_lookup), plain, flow)


if __name__ == "__main__":
    sys.exit(main("correlation", cases))
