"""`geomops.sparsetensor.spconv.functional` under the name that existing projects import."""

from geomops.sparsetensor.spconv.functional import *  # noqa: F403
from geomops.sparsetensor.spconv.functional import __all__ as __all__
