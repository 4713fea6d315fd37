import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiNonlinearity in place of this module)
