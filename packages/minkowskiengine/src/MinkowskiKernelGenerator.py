import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiKernelGenerator in place of this module)
