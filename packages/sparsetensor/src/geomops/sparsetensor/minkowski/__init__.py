"""MinkowskiEngine's API, over the core. The package's top level has its public names.

Pickles name each class and function by its module here, so those never move.
"""
