import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiNormalization in place of this module)
