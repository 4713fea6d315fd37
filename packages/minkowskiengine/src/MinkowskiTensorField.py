import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiTensorField in place of this module)
