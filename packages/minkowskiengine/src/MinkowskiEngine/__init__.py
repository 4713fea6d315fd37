"""`geomops.sparsetensor` under the name that existing projects import. Every name is the same object under both."""

import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING

from geomops import sparsetensor as _sparsetensor
from geomops.sparsetensor import *  # noqa: F403

__version__ = "0.5.4"  # the release of MinkowskiEngine that this stands for, which projects check

__all__ = _sparsetensor.__all__

_SUBMODULES = "MinkowskiFunctional", "MinkowskiOps", "MinkowskiPooling", "modules", "modules.resnet_block", "utils"

for _name in _SUBMODULES:
    _sys.modules[f"{__name__}.{_name}"] = _sys.modules[f"{_sparsetensor.__name__}.{_name}"]


class _OtherSubmodules:
    """An import finder that is asked last, and says what to import in place of a submodule that is left out."""

    @staticmethod
    def find_spec(fullname: str, path: object = None, target: object = None) -> None:
        if fullname.partition(".")[0] == __name__:
            raise ModuleNotFoundError(
                f"{fullname} is left out of geomops.sparsetensor: use the names at the top level of {__name__} "
                f"instead, or those of its submodules {', '.join(_SUBMODULES)}",
                name=fullname,
            )


_sys.meta_path.append(_OtherSubmodules)

if not _TYPE_CHECKING:
    __getattr__ = _sparsetensor.__getattr__  # explains the names that are left out
