"""``python -m geomops.correlation`` describes this build and checks it."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from . import reference, spatial_correlation_sample
from ._runtime.selfcheck import Case, main

SETTINGS: dict[str, dict[str, Any]] = {
    "a square patch": {"patch_size": 9},
    "a dilated patch": {"patch_size": 11, "dilation_patch": 2},
    "a flat patch": {"patch_size": (1, 21)},
    "a strided window": {"patch_size": 3, "kernel_size": 3, "stride": 2, "padding": 1},
}


def cases() -> Iterator[Case]:
    images = torch.randn(2, 1, 16, 12, 40).unbind()
    for name, settings in SETTINGS.items():
        plain = partial(reference.spatial_correlation_sample, **settings)
        yield Case(name, partial(spatial_correlation_sample, **settings), plain, images)


if __name__ == "__main__":
    sys.exit(main("correlation", cases))
