import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiTensor in place of this module)
