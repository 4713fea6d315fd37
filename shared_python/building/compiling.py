"""Compiles a ``csrc`` folder into a module.

``module.cpp`` and ``*_cpu.cpp`` go to the host compiler, ``*.cu`` to nvcc, and every other ``*.cpp`` to both:
once for each backend.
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

import ninja
import pybind11

from .chips import architectures
from .links import ROOT
from .toolkit import find_toolkit

INCLUDE = ROOT / "shared_cuda" / "include"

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


def _flags(variable: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(variable) or default)


def python_headers() -> Path:
    """Where torch looks for them. Debian's default scheme names a folder under /usr/local that has none."""
    folder = Path(sysconfig.get_path("include", scheme="posix_prefix"))
    if not (folder / "Python.h").exists():
        raise RuntimeError(f"Python's headers are missing from {folder}: on Debian or Ubuntu, install python3-dev")
    return folder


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
    toolkit = find_toolkit()
    chips = architectures(toolkit) if toolkit else []
    folder = folder.resolve() / ("-".join(chips) or "cpu")
    folder.mkdir(parents=True, exist_ok=True)
    cxx = _flags("CXX", "c++")
    openmp = _openmp_flags(cxx, folder)
    common = ["-std=c++17", "-O2", f"-I{INCLUDE}"]
    hidden = ["-fPIC", "-fvisibility=hidden"]
    host = [*common, *hidden, *openmp, "-ftree-vectorize", "-fno-math-errno", "-fno-trapping-math"]
    host += ["-Wall", "-Wno-unknown-pragmas"]
    host += _flags("CXXFLAGS")
    bindings = [*host, "-isystem", pybind11.get_include(), "-isystem", str(python_headers())]
    strip = [] if any(re.fullmatch(r"-g(gdb)?[1-3]?", flag) for flag in _flags("CXXFLAGS")) else ["-s"]
    link = [*openmp, *strip, *_flags("LDFLAGS")]
    link += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-Wl,--exclude-libs,ALL"]

    files = sorted(sources.resolve().glob("*.c*"))
    steps: dict[Path, str] = {}
    if toolkit:
        home = toolkit.home
        # Debian's home is /usr. The compiler passes over -I of its own folders, where -isystem would reorder them.
        bindings += [f"-I{home / 'include'}", f'-DGEOMOPS_CUDA_ARCHITECTURES="{" ".join(chips)}"']
        link += [f"-L{home / 'lib64'}", f"-L{home / 'lib'}", "-lcudart_static", "-ldl", "-lrt", "-lpthread"]
        device = [*common, "-x", "cu", "--expt-relaxed-constexpr", "-Xcompiler", ",".join(hidden)]
        device += [f"-gencode=arch=compute_{name.split('_')[1]},code={name}" for name in chips]
        device += (["-ccbin", cxx[-1]] if os.environ.get("CXX") else []) + _flags("NVCCFLAGS")
        for file in files:
            if file.suffix in (".cu", ".cpp") and not re.fullmatch(r"module|.*_cpu", file.stem):
                output = Path(f"{file.stem}.cuda.o")
                steps[output] = _step("compile", output, [file], [str(toolkit.nvcc)], device)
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
