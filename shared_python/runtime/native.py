"""Imports the package's compiled extension, or says why it cannot."""

import importlib.util
import platform
import sys
from pathlib import Path

from . import DISTRIBUTION, PACKAGE
from .watchers import cuda_allocators

__all__ = ["native"]

if importlib.util.find_spec(f"{PACKAGE}._native") is None:
    _folder = Path(__file__).parents[1]
    _others = sorted(file.name for file in _folder.glob("_native.*.so"))
    raise ImportError(
        f"{DISTRIBUTION} in {_folder} has no compiled extension for Python {platform.python_version()} on "
        f"{platform.machine()}{', only ' + ' and '.join(_others) if _others else ''}. To build one, run "
        f"`{sys.executable} -m pip install ./packages/{_folder.name}` in a checkout, and keep its src folder off "
        "PYTHONPATH"
    )

try:
    from .. import _native as native
except ImportError as error:
    if "libgomp" not in str(error):
        raise
    raise ImportError(
        f"{DISTRIBUTION} needs the OpenMP library, libgomp.so.1, which neither this torch nor this system has. "
        "Install it: `apt-get install libgomp1`, `dnf install libgomp` or `conda install libgomp`"
    ) from error

native.allocate_with(*cuda_allocators)
