"""`geomops.sparsetensor.spconv.modules` under the name that existing projects import."""

from geomops.sparsetensor.spconv.modules import *  # noqa: F403
from geomops.sparsetensor.spconv.modules import __all__ as __all__
