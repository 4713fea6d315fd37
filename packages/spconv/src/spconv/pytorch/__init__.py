"""`geomops.sparsetensor.spconv` under the name that existing projects import. Each class and function is the same
object under both."""

from geomops.sparsetensor.spconv import __all__ as __all__
from geomops.sparsetensor.spconv import constants, tensorview  # noqa: F401

from . import conv, core, functional, modules, ops, pool, tables, utils  # noqa: F401
from .conv import *  # noqa: F403
from .core import *  # noqa: F403
from .modules import *  # noqa: F403
from .pool import *  # noqa: F403
from .tables import *  # noqa: F403
