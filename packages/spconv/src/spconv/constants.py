"""`geomops.sparsetensor.spconv.constants` itself, so that the layers see what a program assigns here."""

import sys

from geomops.sparsetensor.spconv import constants
from geomops.sparsetensor.spconv.constants import *  # noqa: F403

sys.modules[__name__] = constants
