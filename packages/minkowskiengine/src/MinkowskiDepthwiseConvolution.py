import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiDepthwiseConvolution in place of this module)
