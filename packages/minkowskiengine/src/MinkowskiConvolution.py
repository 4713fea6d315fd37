import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiConvolution in place of this module)
