"""`geomops.sparsetensor.spconv.ops` under the name that existing projects import."""

from geomops.sparsetensor.spconv.ops import __getattr__ as __getattr__
