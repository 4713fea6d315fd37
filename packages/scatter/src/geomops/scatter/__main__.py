"""``python -m geomops.scatter`` describes this build and checks it."""

import sys
from collections.abc import Iterator
from functools import partial

import torch

from . import dynamic_scatter, reference, scatter, scatter_max, scatter_softmax
from ._selfcheck import Case, main


def cases() -> Iterator[Case]:
    feats, coors, index = torch.randn(3000, 16), torch.randint(-1, 9, (3000, 3)).int(), torch.randint(200, [3000])
    mean = {"reduce_type": "mean", "return_map": True}
    yield Case(
        "dynamic_scatter", partial(dynamic_scatter, **mean), partial(reference.dynamic_scatter, **mean), [feats, coors]
    )
    for ours, plain in [
        (scatter, reference.scatter),
        (scatter_max, reference.scatter_max),
        (scatter_softmax, reference.scatter_softmax),
    ]:
        yield Case(ours.__name__, partial(ours, dim=0), partial(plain, dim=0), [feats, index])


if __name__ == "__main__":
    sys.exit(main("scatter", cases))
