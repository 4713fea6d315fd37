import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiChannelwiseConvolution in place of this module)
