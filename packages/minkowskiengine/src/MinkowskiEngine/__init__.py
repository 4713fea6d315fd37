"""`geomops.sparsetensor` under the name that existing projects import. Every name is the same object under both."""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING

from geomops import sparsetensor as _sparsetensor
from geomops.sparsetensor import *  # noqa: F403
from geomops.sparsetensor.minkowski.left_out import advice_on as _advice_on
from geomops.sparsetensor.minkowski.paths import PATHS as _PATHS

__version__ = "0.5.4"  # the release of MinkowskiEngine that this stands for, which projects check

__all__ = _sparsetensor.__all__

for _path in _PATHS:
    _module = _sys.modules[f"{__name__}.{_path}"] = _sys.modules[f"{_sparsetensor.__name__}.{_path}"]
    if "." not in _path:
        globals().setdefault(_path, _module)  # a class of that name stays
    if _path.startswith(("Minkowski", "sparse_matrix")):
        _sys.modules[_path] = _module  # MinkowskiEngine puts its folder on sys.path, so these import bare too


class _OtherModules:
    """An import finder that is asked last, and says what to import in place of a module that is left out."""

    @staticmethod
    def find_spec(fullname: str, path: object = None, target: object = None) -> None:
        if fullname.partition(".")[0] in (__name__, "MinkowskiEngineBackend"):
            advice = _advice_on(fullname.rpartition(".")[2]) or "use the names at the top level instead"
            raise ModuleNotFoundError(f"No module named {fullname!r}: {advice}", name=fullname)


_sys.meta_path.append(_OtherModules)

if not _TYPE_CHECKING:
    __getattr__ = _sparsetensor.__getattr__  # explains the names that are left out
