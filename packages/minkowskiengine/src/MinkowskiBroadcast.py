import MinkowskiEngine  # noqa: F401 (it puts MinkowskiEngine.MinkowskiBroadcast in place of this module)
