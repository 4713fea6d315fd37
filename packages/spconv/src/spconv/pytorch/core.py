"""`geomops.sparsetensor.spconv.core` under the name that existing projects import."""

from geomops.sparsetensor.spconv.core import *  # noqa: F403
from geomops.sparsetensor.spconv.core import __all__ as __all__
