"""The import name of `geomops.sparsetensor.spconv`. Its layers are in `spconv.pytorch`."""

from . import constants, core, utils
from .core import ConvAlgo

__version__ = "2.3.8"  # the release of spconv that this stands for, which projects check

__all__ = ["ConvAlgo", "constants", "core", "utils"]
