import fcntl
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


def build_probe(building, load, with_cuda):
    """The module of csrc/, built as a package's is. The lock is for parallel test workers."""
    folder = HERE / "build" / sys.implementation.cache_tag
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{with_cuda}.lock").open("w") as lock, pytest.MonkeyPatch.context() as patch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        patch.setenv("GEOMOPS_CUDA", str(int(with_cuda)))
        return load(f"probe_{with_cuda}._native", building.build(HERE / "csrc", folder))


@pytest.fixture(scope="session")
def probe(building, load_module):
    return build_probe(building, load_module, torch.cuda.is_available())


@pytest.fixture
def cpu_only_probe(cuda, building, load_module):
    return build_probe(building, load_module, False)
