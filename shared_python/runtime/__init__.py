"""What every package needs at run time. Each wheel ships its own copy of this folder, as ``_runtime``."""

PACKAGE = __name__.rpartition(".")[0]  # such as geomops.scatter
DISTRIBUTION = PACKAGE.replace(".", "-")
