"""What ``python -m geomops.<op>`` prints."""

from __future__ import annotations

import argparse
import faulthandler
import importlib
import platform
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .watchers import takes_tf32

# As a share of the largest expected value. 16-bit types have kernels of their own, which differ from chip to chip.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
REINSTALL = "install it again with nvcc on the PATH: GEOMOPS_CUDA=1 pip install --force-reinstall --no-deps"


class Case(NamedTuple):
    """Two functions that must agree on `inputs`. Floating inputs are tried in each dtype, with their gradients."""

    name: str
    function: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: Sequence[Tensor]


def _converted(inputs: Iterable[Tensor], device: str, dtype: torch.dtype) -> list[Tensor]:
    return [
        each.detach().to(device, dtype).requires_grad_() if each.is_floating_point() else each.to(device)
        for each in inputs
    ]


def _evaluate(function: Callable[..., Any], inputs: list[Tensor]) -> dict[str, Tensor]:
    """The results, and the gradients of the first of them."""
    results = function(*inputs)
    results = [results] if isinstance(results, Tensor) else results
    values = {f"result {number}": each for number, each in enumerate(results)}
    leaves = {f"the gradient of input {number}": each for number, each in enumerate(inputs) if each.requires_grad}
    if leaves:
        grad = (torch.arange(results[0].numel()) % 7 - 3).view(results[0].shape).to(results[0])  # exact in any dtype
        values.update(zip(leaves, torch.autograd.grad(results[0], list(leaves.values()), grad), strict=True))
    return values


def _compare(case: Case, device: str, dtype: torch.dtype) -> None:
    inputs = _converted(case.inputs, device, dtype)
    # TF32, which NVIDIA's containers allow by default, keeps as many digits as float16.
    tolerance = TOLERANCES[torch.float16 if any(map(takes_tf32, inputs)) else dtype]
    actual, expected = (
        _evaluate(case.function, inputs),
        _evaluate(case.reference, _converted(inputs, "cpu", torch.double)),
    )
    for (name, value), wanted in zip(actual.items(), expected.values(), strict=True):
        if value.shape != wanted.shape:
            raise ArithmeticError(f"{name} has shape {list(value.shape)}, expected {list(wanted.shape)}")
        allowed = tolerance * wanted.abs().max().item() if wanted.is_floating_point() else 0
        error = (value.cpu() - wanted).abs().max().item()
        if not error <= allowed:
            raise ArithmeticError(f"{name} is off by {error:.3g}, expected at most {allowed:.3g}")


def check(case: Case, device: str) -> bool:
    """Prints a line that says whether the case agrees with its reference, run in float64 on the CPU."""
    print(f"  {case.name}: ", end="", flush=True)
    for dtype in TOLERANCES if any(each.is_floating_point() for each in case.inputs) else [torch.float32]:
        try:
            _compare(case, device, dtype)
        except Exception as error:
            print(f"FAILED in {dtype}: {type(error).__name__}: {error}")
            return False
    print("ok")
    return True


def _describe(package: str) -> list[str]:
    """Prints the build and the machine, and returns the devices that the build should work on."""
    native = importlib.import_module(f"geomops.{package}._native")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    print(f"geomops-{package} {sys.modules[f'geomops.{package}'].__version__}")
    print(f"Extension: {native.__file__}")
    print(f"CUDA: built for {native.cuda_architectures}" if native.cuda_architectures else "CUDA: not built")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda or 'none'}, {torch.get_num_threads()} CPU threads")
    for gpu in gpus:
        print("{}: {}, sm_{}{}".format(gpu, torch.cuda.get_device_name(gpu), *torch.cuda.get_device_capability(gpu)))
    if not gpus:
        print("torch sees no GPU")
    elif not native.cuda_architectures:
        print(f"This build cannot use a GPU. For one that can, {REINSTALL}")
    return ["cpu", *gpus] if native.cuda_architectures else ["cpu"]


def main(package: str, cases: Callable[[], Iterable[Case]]) -> int:
    """Prints the report, and returns the exit status."""
    purpose = "Describes this build and checks it against plain PyTorch on each device. Put the output in bug reports."
    argparse.ArgumentParser(f"python -m geomops.{package}", description=purpose).parse_args()
    faulthandler.enable()
    failures = 0
    for device in _describe(package):
        print(f"Self-check on {device}")
        torch.manual_seed(0)
        failures += sum(not check(case, device) for case in cases())
    print(f"Self-check FAILED in {failures} of its cases" if failures else "Self-check passed")
    return int(failures > 0)
