"""``python -m geomops.<op>`` tells a working build from a broken one."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from geomops.graphconv import _native
from geomops.graphconv._runtime import selfcheck

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = sorted(file.parent.name for file in ROOT.glob("packages/*/csrc"))


@pytest.fixture
def report(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["geomops"])
    monkeypatch.setattr(selfcheck.faulthandler, "enable", lambda: None)  # it wants a real stderr
    return lambda package, cases: (selfcheck.main(package, cases), capsys.readouterr().out)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_working_build_passes_on_every_device(package, report):
    status, text = report(package, importlib.import_module(f"geomops.{package}.__main__").cases)
    chips = sys.modules[f"geomops.{package}._native"].cuda_architectures
    assert status == 0, text
    assert text.startswith(f"geomops-{package} {sys.modules[f'geomops.{package}'].__version__}\n")
    assert (f"CUDA: built for {chips}\n" if chips else "CUDA: not built\n") in text
    assert text.count("Self-check on") == 1 + (torch.cuda.device_count() if chips else 0)
    assert ": ok\n" in text


def no_kernel(x):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * 1.001, "result 0 is off by"),
        (lambda x: x * float("nan"), "result 0 is off by nan"),
        (lambda x: x[None], "result 0 has shape [1, 20], expected [20]"),
        (lambda x: 2 * x - x.detach(), "the gradient of input 0 is off by"),
        (lambda x: x + (x.dtype == torch.bfloat16), "FAILED in torch.bfloat16"),
        (no_kernel, "RuntimeError: no kernel image"),
    ],
)
def test_a_fault_is_named_and_the_other_cases_still_run(function, message, report):
    inputs = [torch.randn(20)]
    cases = [selfcheck.Case(name, each, torch.clone, inputs) for name, each in [("a", function), ("b", torch.clone)]]
    status, text = report("graphconv", lambda: cases)
    assert status == 1
    assert message in text
    assert "b: ok" in text
    assert "passed" not in text


def test_integers_must_match_exactly(report):
    case = selfcheck.Case("a", lambda x: x + 1, torch.clone, [torch.tensor([10**6])])
    assert report("graphconv", lambda: [case])[0] == 1


def test_a_gpu_that_the_build_cannot_use_is_pointed_out(report, monkeypatch):
    monkeypatch.setattr(_native, "cuda_architectures", "")
    answers = {"is_available": True, "device_count": 1, "get_device_name": "A GPU", "get_device_capability": (8, 6)}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    _, text = report("graphconv", list)
    assert "cuda:0: A GPU, sm_86\nThis build cannot use a GPU" in text
    assert "Self-check on cuda" not in text


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("_native.cpython-39-x86_64-linux-gnu.so", "has no compiled extension for Python"),
        (Path(_native.__file__).name, "file too short" if sys.platform == "linux" else "dlopen"),
    ],
    ids=["for another Python", "damaged"],
)
def test_an_extension_that_cannot_load_is_named(file, message, tmp_path):
    copy = tmp_path / "geomops" / "graphconv"
    shutil.copytree(Path(_native.__file__).parent, copy, ignore=shutil.ignore_patterns("*.so"))
    (copy / file).touch()
    command, variables = [sys.executable, "-m", "geomops.graphconv"], {**os.environ, "PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert file in result.stderr.splitlines()[-1]


def test_a_missing_openmp_library_is_named(run_python):
    result = run_python("""
        import importlib.machinery as machinery, torch

        def fail(*_):
            raise ImportError("libgomp.so.1: cannot open shared object file: No such file or directory")

        machinery.ExtensionFileLoader.create_module = fail
        import geomops.graphconv
    """)
    assert "apt-get install libgomp1" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("package", ["correlation", "sparsetensor", "spc"])
def test_a_working_build_passes_where_a_container_allows_tf32(package, cuda):
    variables = {**os.environ, "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
    command = [sys.executable, "-m", f"geomops.{package}"]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
