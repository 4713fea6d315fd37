"""Builds a package's ``_native`` module, with ninja and without torch. Each ``setup.py`` calls `setup_arguments`.

Environment:
    GEOMOPS_CUDA: 0 builds for the CPU only, 1 makes a missing nvcc an error. By default nvcc is used if found.
    GEOMOPS_CHECK_DRIVER: 0 allows an nvcc that is too new for this machine's driver, to build for another machine.
    TORCH_CUDA_ARCH_LIST: the chips to build for, such as ``"8.0 9.0+PTX"``. By default, those present.
    CUDA_HOME, CXX, CXXFLAGS, LDFLAGS, NVCCFLAGS, MAX_JOBS: as usual. The module is stripped unless CXXFLAGS has -g.
"""

from __future__ import annotations

import shutil
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from .compiling import build
from .links import restore_links

__all__ = ["build", "setup_arguments"]


class _BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        module = build(Path("csrc"), Path("build") / str(sys.implementation.cache_tag))
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a running process may have the old file mapped
        shutil.copy(module, target)


def setup_arguments(package: str) -> dict[str, Any]:
    """What ``setuptools.setup``, run in the package's folder, needs to build ``geomops.<package>._native``."""
    if sys.platform in ("win32", "cygwin"):
        raise SystemExit(
            "geomops does not build on native Windows. Install it inside WSL 2, where it is a Linux program and can "
            "use the GPU: run `wsl --install`, and see https://learn.microsoft.com/windows/wsl/install"
        )
    restore_links(Path.cwd(), package)
    return {
        "ext_modules": [Extension(f"geomops.{package}._native", sources=["csrc/module.cpp"])],
        "cmdclass": {"build_ext": _BuildWithNinja},
    }
