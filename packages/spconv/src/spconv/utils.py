"""`geomops.sparsetensor.spconv.utils` under the name that existing projects import."""

from geomops.sparsetensor.spconv.utils import *  # noqa: F403
from geomops.sparsetensor.spconv.utils import __all__ as __all__
