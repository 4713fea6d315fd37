import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiSparseTensor in place of this module)
