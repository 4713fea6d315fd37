"""Finds the CUDA compiler, and checks that it suits this code and this machine."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

OLDEST_CUDA = 12
FIRST_DRIVERS = {12: 525, 13: 580}  # of each major version of CUDA
CPU_ONLY = "GEOMOPS_CUDA=0 builds for the CPU"


def output_of(*command: str | Path) -> str:
    """What a program prints, or nothing if it is absent or fails."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return ""
    return result.stdout + result.stderr


class Toolkit(NamedTuple):
    nvcc: Path
    version: tuple[int, int]
    home: Path  # the folder with its headers and libraries
    chips: frozenset[int]  # those that it can compile for, such as 86


def find_toolkit() -> Toolkit | None:
    """The toolkit to use, or None for a CPU build."""
    nvcc = _find_nvcc()
    if nvcc is None:
        return None
    release = re.search(r"release (\d+)\.(\d+)", output_of(nvcc, "--version"))
    if not release:
        raise RuntimeError(f"{nvcc} does not say its version: set CUDA_HOME to a working toolkit. {CPU_ONLY}")
    version = int(release[1]), int(release[2])
    _check_version(nvcc, version)
    # Only nvcc knows its home: the file found may be a wrapper script.
    include = re.search(r'INCLUDES="-I([^"]+)"', output_of(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull))
    home = Path(include[1]).resolve().parent if include else nvcc.parent.parent
    chips = frozenset(map(int, re.findall(r"compute_(\d+)", output_of(nvcc, "--list-gpu-arch"))))
    return Toolkit(nvcc, version, home, chips)


def _find_nvcc() -> Path | None:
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


def _newest_cuda_of_driver() -> int | None:
    """The newest major version that this machine can run, or None without a driver."""
    # This line knows of the compatibility libraries that containers bring, and the driver's own number does not.
    if stated := re.search(r"CUDA (?:UMD )?Version\s*:\s*(\d+)", output_of("nvidia-smi")):
        return int(stated[1])
    driver = re.match(r"\d+", output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"))
    if not driver:
        return None
    return max((cuda for cuda, first in FIRST_DRIVERS.items() if int(driver[0]) >= first), default=OLDEST_CUDA - 1)


def _check_version(nvcc: Path, version: tuple[int, int]) -> None:
    """A driver runs the machine code of any toolkit whose major version it knows."""
    found = f"{nvcc} is CUDA {version[0]}.{version[1]}"
    if version[0] < OLDEST_CUDA:
        raise RuntimeError(
            f"{found}, expected {OLDEST_CUDA} or later: install a newer toolkit, such as conda-forge's cuda-nvcc, and "
            f"set CUDA_HOME to it. {CPU_ONLY}"
        )
    newest = None if os.environ.get("GEOMOPS_CHECK_DRIVER") == "0" else _newest_cuda_of_driver()
    if newest is not None and version[0] > newest:
        older = f", or set CUDA_HOME to a CUDA {newest} toolkit" if newest >= OLDEST_CUDA else ""
        raise RuntimeError(
            f"{found}, but the NVIDIA driver runs only CUDA {newest}: update the driver{older}. To build for another "
            f"machine, set GEOMOPS_CHECK_DRIVER=0. {CPU_ONLY}"
        )
