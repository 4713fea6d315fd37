"""Explains a missing extension. Each package ships a copy as ``_native.py``, which Python passes over for a build."""

import platform
import sys
from pathlib import Path

_folder = Path(__file__).parent
_others = sorted(file.name for file in _folder.glob("_native.*.so"))
raise ImportError(
    f"geomops-{_folder.name} in {_folder} has no compiled extension for Python {platform.python_version()} on "
    f"{platform.machine()}{', only ' + ' and '.join(_others) if _others else ''}. To build one, run "
    f"`{sys.executable} -m pip install ./packages/{_folder.name}` in a checkout, and keep its src folder off PYTHONPATH"
)
