import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiOps in place of this module)
