"""`geomops.sparsetensor.spconv.pool` under the name that existing projects import."""

from geomops.sparsetensor.spconv.pool import *  # noqa: F403
from geomops.sparsetensor.spconv.pool import __all__ as __all__
