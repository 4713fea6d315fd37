import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiUnion in place of this module)
