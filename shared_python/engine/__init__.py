"""Convolution over a neighbour table. Each package that convolves ships its own copy of this folder.

It is private. Its name has no underscore only because pickles of `NeighbourTable` hold it.
"""
