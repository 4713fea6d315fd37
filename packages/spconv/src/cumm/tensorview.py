"""`geomops.sparsetensor.spconv.tensorview` under the name that existing projects import."""

from geomops.sparsetensor.spconv.tensorview import *  # noqa: F403
from geomops.sparsetensor.spconv.tensorview import __all__ as __all__
