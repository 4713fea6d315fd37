import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiPruning in place of this module)
