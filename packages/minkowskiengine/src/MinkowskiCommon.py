import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiCommon in place of this module)
