"""Builds a package's ``_native`` module from its ``csrc`` folder, with ninja and without torch.

``module.cpp`` and ``*_cpu.cpp`` go to the host compiler, ``*.cu`` to nvcc, and every other ``*.cpp`` to both:
once for each backend.

Environment:
    GEOMOPS_CUDA: 0 builds for the CPU only, 1 makes a missing nvcc an error. By default nvcc is used if found.
    TORCH_CUDA_ARCH_LIST: the chips to build for, such as ``"8.0 9.0+PTX"``. By default, those present.
    CUDA_HOME, CXX, CXXFLAGS, LDFLAGS, NVCCFLAGS, MAX_JOBS: as usual. The module is stripped unless CXXFLAGS has -g.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ninja
import pybind11
from setuptools import Extension
from setuptools.command.build_ext import build_ext

INCLUDE = Path(__file__).resolve().parents[1] / "shared_cuda" / "include"
DEFAULT_CHIPS = "7.5 8.0+PTX 9.0"
CHIP_NAMES = {"turing": "7.5+PTX", "ampere": "8.0 8.6+PTX", "ada": "8.9+PTX", "hopper": "9.0+PTX"}

RULES = """\
rule compile
  command = $compiler $flags -MD -MF $out.d -c $in -o $out
  description = compile $out
  depfile = $out.d
  deps = gcc
rule link
  command = $compiler -shared $in $flags -o $out
  description = link $out
"""


def find_nvcc() -> Path | None:
    """The CUDA compiler to use, or None for a CPU build."""
    wanted = os.environ.get("GEOMOPS_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise RuntimeError(f"GEOMOPS_CUDA is {wanted!r}, expected 0 or 1")
    if wanted == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    for place in (f"{home}/bin/nvcc" if home else "nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"):
        if found := shutil.which(place):
            return Path(found).resolve()
    if wanted == "1":
        raise RuntimeError("GEOMOPS_CUDA is 1, but nvcc is neither under CUDA_HOME nor on the PATH")
    return None


def chips_present() -> str:
    """The compute capabilities of this machine's GPUs, such as "9.0"."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""
    return " ".join(re.findall(r"\d+\.\d", listing))


def architectures() -> list[str]:
    """nvcc's names for the code to generate: sm_90a for machine code, compute_80 for PTX."""
    chips = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or chips_present() or DEFAULT_CHIPS
    chips = re.sub(r"[A-Za-z]{3,}", lambda name: CHIP_NAMES.get(name[0].lower(), name[0]), chips)
    names = set()
    for chip in re.split(r"[;,\s]+", chips.strip("; ")):
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", chip)
        if not match:
            raise RuntimeError(f"TORCH_CUDA_ARCH_LIST has {chip!r}, expected entries such as 8.6 or 9.0+PTX")
        number = match[1] + match[2]
        if int(number) < 75:
            print(f"geomops: leaving out sm_{number}, since sm_75 is the oldest supported", file=sys.stderr)
            continue
        names.add(f"sm_{number}{'a' if number == '90' else match[3]}")
        if match[4]:
            names.add(f"compute_{number}")
    if not names:
        raise RuntimeError(f"the GPUs are {chips}, expected 7.5 or later; GEOMOPS_CUDA=0 builds for the CPU")
    return sorted(names)


def _flags(variable: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(variable) or default)


def _toolkit_of(nvcc: Path) -> Path:
    """The folder with CUDA's headers and libraries. Only nvcc knows it: the file found may be a wrapper script."""
    plan = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True, check=False)
    include = re.search(r'INCLUDES="-I([^"]+)"', plan.stderr)
    return Path(include[1]).resolve().parent if include else nvcc.parent.parent


def _openmp_flags(compiler: list[str], folder: Path) -> list[str]:
    trial = [*compiler, "-fopenmp", "-x", "c++", "-", "-o", str(folder / "openmp_trial")]
    program = b"#include <omp.h>\nint main() { return omp_get_thread_num(); }"
    try:
        works = subprocess.run(trial, input=program, capture_output=True, check=False).returncode == 0
    except FileNotFoundError:
        raise RuntimeError(f"the C++ compiler {compiler[0]!r} was not found: install one, or set CXX") from None
    if not works:
        print("geomops: the compiler has no OpenMP, so CPU code will use one thread", file=sys.stderr)
    return ["-fopenmp"] if works else []


def _step(rule: str, output: Path, inputs: Iterable[Path], compiler: list[str], flags: list[str]) -> str:
    def path(each: Path) -> str:
        return re.sub(r"[$ :]", r"$\g<0>", str(each))

    def words(each: list[str]) -> str:
        return shlex.join(each).replace("$", "$$")

    head = f"build {path(output)}: {rule} {' '.join(map(path, inputs))}"
    return f"{head}\n  compiler = {words(compiler)}\n  flags = {words(flags)}\n"


def build(sources: Path, folder: Path) -> Path:
    """Compiles what changed in `sources`, keeping objects under `folder`, and returns the module's file."""
    nvcc = find_nvcc()
    chips = architectures() if nvcc else []
    folder = folder.resolve() / ("-".join(chips) or "cpu")
    folder.mkdir(parents=True, exist_ok=True)
    cxx = _flags("CXX", "c++")
    openmp = _openmp_flags(cxx, folder)
    common = ["-std=c++17", "-O2", f"-I{INCLUDE}"]
    hidden = ["-fPIC", "-fvisibility=hidden"]
    host = [*common, *hidden, *openmp, "-ftree-vectorize", "-fno-math-errno", "-fno-trapping-math"]
    host += ["-Wall", "-Wno-unknown-pragmas"]
    host += _flags("CXXFLAGS")
    bindings = [*host, "-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    strip = [] if any(re.fullmatch(r"-g(gdb)?[1-3]?", flag) for flag in _flags("CXXFLAGS")) else ["-s"]
    link = [*openmp, *strip, *_flags("LDFLAGS")]
    link += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-Wl,--exclude-libs,ALL"]

    files = sorted(sources.resolve().glob("*.c*"))
    steps: dict[Path, str] = {}
    if nvcc:
        home = _toolkit_of(nvcc)
        bindings += ["-isystem", str(home / "include"), f'-DGEOMOPS_CUDA_ARCHITECTURES="{" ".join(chips)}"']
        link += [f"-L{home / 'lib64'}", f"-L{home / 'lib'}", "-lcudart_static", "-ldl", "-lrt", "-lpthread"]
        device = [*common, "-x", "cu", "--expt-relaxed-constexpr", "-Xcompiler", ",".join(hidden)]
        device += [f"-gencode=arch=compute_{name.split('_')[1]},code={name}" for name in chips]
        device += (["-ccbin", cxx[-1]] if os.environ.get("CXX") else []) + _flags("NVCCFLAGS")
        for file in files:
            if file.suffix in (".cu", ".cpp") and not re.fullmatch(r"module|.*_cpu", file.stem):
                output = Path(f"{file.stem}.cuda.o")
                steps[output] = _step("compile", output, [file], [str(nvcc)], device)
    for file in files:
        if file.suffix == ".cpp":
            output = Path(f"{file.stem}.cpu.o")
            steps[output] = _step("compile", output, [file], cxx, bindings if file.stem == "module" else host)

    module = Path("_native" + sysconfig.get_config_var("EXT_SUFFIX"))
    (folder / "build.ninja").write_text(RULES + "".join(steps.values()) + _step("link", module, steps, cxx, link))
    print(f"geomops: building for {' '.join(['the CPU', *chips])}", flush=True)
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    subprocess.run([program, "-C", str(folder), *jobs], check=True)
    return folder / module


class _BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        module = build(Path("csrc"), Path("build") / str(sys.implementation.cache_tag))
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a running process may have the old file mapped
        shutil.copy(module, target)


def setup_arguments(package: str) -> dict[str, Any]:
    """What ``setuptools.setup`` needs to build ``geomops.<package>._native``."""
    return {
        "ext_modules": [Extension(f"geomops.{package}._native", sources=["csrc/module.cpp"])],
        "cmdclass": {"build_ext": _BuildWithNinja},
    }
