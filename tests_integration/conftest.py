"""Fixtures that walk the public interface of all the packages."""

import contextlib
import functools
import importlib
import inspect
import re
import resource
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch


@functools.cache
def _calls():
    return runpy.run_path(str(Path(__file__).with_name("public_calls.py")))["CALLS"]


def pytest_generate_tests(metafunc):
    """A test that takes `public_call` runs once for each entry of public_calls.py."""
    if "public_call" in metafunc.fixturenames:
        metafunc.parametrize("public_call", _calls().values(), ids=list(_calls()))


@pytest.fixture(scope="session")
def public_calls():
    return _calls()


@pytest.fixture(scope="session")
def public_names():
    """Everything in a package's `__all__`, and in that of its public submodules, by dotted name."""

    def walk(module, prefix):
        for name in sorted(module.__all__):
            value = getattr(module, name)
            if inspect.ismodule(value):
                yield from walk(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    return lambda package: dict(walk(importlib.import_module(f"geomops.{package}"), ""))


@pytest.fixture(scope="session")
def tensors_in():
    """The tensors that a result holds, in order."""

    def flatten(result):
        if isinstance(result, list | tuple):
            return [tensor for part in result for tensor in flatten(part)]
        if hasattr(result, "coordinate_manager"):
            return [result.F, result.C]
        if hasattr(result, "point_hierarchies"):
            return flatten([result.octrees, result.pyramids, result.exsum, result.point_hierarchies, result.features])
        if isinstance(result, np.ndarray):
            return [torch.from_numpy(result.astype(np.int64) if result.dtype == np.uint64 else result)]
        return [] if result is None else [torch.as_tensor(result)]

    return flatten


@pytest.fixture(scope="session")
def bounded_memory():
    """A context in which the process gets at most 2 GiB more. Some systems grant any request, and kill it later."""

    @contextlib.contextmanager
    def bounded():
        before = resource.getrlimit(resource.RLIMIT_DATA)
        used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        limits = [used + (2 << 30), *(each for each in before if each != resource.RLIM_INFINITY)]
        resource.setrlimit(resource.RLIMIT_DATA, (min(limits), before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)

    return bounded
