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


def build_probe(extension, with_cuda):
    """The module of csrc/, built as a package's is. The lock is for parallel test workers."""
    folder = HERE / "build" / sys.implementation.cache_tag
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{with_cuda}.lock").open("w") as lock, pytest.MonkeyPatch.context() as patch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        patch.setenv("GEOMOPS_CUDA", str(int(with_cuda)))
        return load(f"probe_{with_cuda}._native", extension.build(HERE / "csrc", folder))


@pytest.fixture(scope="session")
def probe(extension):
    return build_probe(extension, torch.cuda.is_available())


@pytest.fixture
def cpu_only_probe(cuda, extension):
    return build_probe(extension, False)
