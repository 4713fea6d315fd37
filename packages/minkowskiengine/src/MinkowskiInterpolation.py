import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiInterpolation in place of this module)
