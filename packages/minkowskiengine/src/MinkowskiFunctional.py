import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiFunctional in place of this module)
