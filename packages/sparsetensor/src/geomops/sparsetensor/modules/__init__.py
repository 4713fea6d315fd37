"""Building blocks for networks."""

from typing import TYPE_CHECKING

from ..minkowski.left_out import explain_missing
from . import resnet_block

__all__ = ["resnet_block"]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)
