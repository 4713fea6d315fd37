import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiPooling in place of this module)
