import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiCoordinateManager in place of this module)
