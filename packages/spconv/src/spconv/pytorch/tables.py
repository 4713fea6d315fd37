"""`geomops.sparsetensor.spconv.tables` under the name that existing projects import."""

from geomops.sparsetensor.spconv.tables import *  # noqa: F403
from geomops.sparsetensor.spconv.tables import __all__ as __all__
