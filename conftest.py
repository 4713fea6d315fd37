"""Fixtures for every test in the repository."""

import importlib.util
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-5, torch.float64: 1e-12}

# NVIDIA's containers allow TF32 by this variable. The tests expect float32 unless they ask for less, in any process.
if os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None):
    torch.set_float32_matmul_precision("highest")


def pytest_itemcollected(item):
    """``-k cuda`` selects every test that uses the GPU, whichever fixture gives it."""
    if "cuda" in getattr(item, "fixturenames", ()):
        item.extra_keyword_matches.add("cuda")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _skips_where_torchscript_is_gone(monkeypatch):
    """torch 2.16 has removed these, and a test that reaches one has nothing left to check."""
    for name in {"trace", "script", "save"} - vars(torch.jit).keys():
        monkeypatch.setattr(torch.jit, name, lambda *_, **__: pytest.skip("needs TorchScript"), raising=False)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda")


@pytest.fixture(params=TOLERANCES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def float_dtype(request):
    return request.param


@pytest.fixture
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.fixture(scope="session")
def run_python():
    """Runs code in a new process, as a test must if it ends in a device assertion."""

    def run(code):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)

    return run


@pytest.fixture(scope="session")
def assert_matches():
    """Integers match exactly. Floats match to a tolerance relative to the largest finite expected value."""

    def check(actual, expected, tolerance=None):
        expected = torch.as_tensor(expected).detach().cpu()
        actual = actual.detach().cpu()
        if not actual.is_floating_point():
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)
            return
        finite = expected[expected.isfinite()].double().abs()
        scale = max(1.0, finite.max().item()) if finite.numel() else 1.0
        tolerance = TOLERANCES[actual.dtype] if tolerance is None else tolerance
        torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * scale, equal_nan=True)

    return check


@pytest.fixture(scope="session")
def load_vectors():
    """Reads one case of a file of recorded vectors: the call's arguments, and its tensors by name."""

    def load(path, case, device):
        with np.load(path) as file:
            fields = {key.split("/", 1)[1]: file[key] for key in file.files if key.startswith(f"{case}/")}
        args = json.loads(str(fields.pop("args")))
        return args, {name: torch.from_numpy(value).to(device) for name, value in fields.items()}

    return load


@pytest.fixture(scope="session")
def with_gradient():
    """The result of ``call(input, *others)``, and the gradient of ``input`` under an uneven loss."""

    def run(call, input, *others):
        input = input.detach().requires_grad_()
        result = call(input, *others)
        return result.detach(), torch.autograd.grad(result, input, result.detach().cos())[0]

    return run


@pytest.fixture(scope="session")
def load_module():
    """Imports a file, or a package's ``__init__.py``, under a name."""

    def load(name, path):
        spec = importlib.util.spec_from_file_location(name, path)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture(scope="session")
def building(load_module):
    """The build helper."""
    for tool in ("ninja", "pybind11", "setuptools"):
        pytest.importorskip(tool)
    return load_module("building", Path(__file__).parent / "shared_python" / "building" / "__init__.py")
