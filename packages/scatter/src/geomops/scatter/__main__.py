"""``python -m geomops.scatter`` describes this build and checks it."""

import sys
from collections.abc import Iterator
from functools import partial

import torch

from . import dynamic_scatter, reference, scatter, scatter_max, scatter_softmax
from ._runtime.selfcheck import Case, main


def cases() -> Iterator[Case]:
    feats, coors, index = torch.randn(3000, 16), torch.randint(-1, 9, (3000, 3)).int(), torch.randint(200, [3000])
    pool = partial(dynamic_scatter, reduce_type="mean", return_map=True)
    plain_pool = partial(reference.dynamic_scatter, reduce_type="mean", return_map=True)
    yield Case("dynamic_scatter", pool, plain_pool, [feats, coors])
    yield Case("scatter", partial(scatter, dim=0), partial(reference.scatter, dim=0), [feats, index])
    yield Case("scatter_max", partial(scatter_max, dim=0), partial(reference.scatter_max, dim=0), [feats, index])
    yield Case("scatter_softmax", scatter_softmax, reference.scatter_softmax, [feats[:, 0], index])


if __name__ == "__main__":
    sys.exit(main("scatter", cases))
