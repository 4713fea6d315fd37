"""`geomops.sparsetensor.spconv.conv` under the name that existing projects import."""

from geomops.sparsetensor.spconv.conv import *  # noqa: F403
from geomops.sparsetensor.spconv.conv import __all__ as __all__
