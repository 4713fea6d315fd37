import fcntl
import importlib.util
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


def load(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def extension():
    for tool in ("ninja", "pybind11", "setuptools"):
        pytest.importorskip(tool)
    return load("shared_extension", HERE.parent / "extension.py")


@pytest.fixture(scope="session")
def runtime():
    return load("shared_runtime", HERE.parent / "runtime.py")


@pytest.fixture(scope="session")
def probe(extension):
    """The module of csrc/, built as a package's is. The lock is for parallel test workers."""
    folder = HERE / "build" / sys.implementation.cache_tag
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock, pytest.MonkeyPatch.context() as patch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        patch.setenv("GEOMOPS_CUDA", "1" if torch.cuda.is_available() else "0")
        return load("probe._native", extension.build(HERE / "csrc", folder))
