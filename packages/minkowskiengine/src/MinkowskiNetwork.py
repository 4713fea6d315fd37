import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiNetwork in place of this module)
