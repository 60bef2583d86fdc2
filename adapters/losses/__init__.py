"""Losses. Each is a weighted mean, and those for classes take logits unless told otherwise."""

from adapters.losses import _builtin
from adapters.losses._base import Loss
from adapters.losses._builtin import *  # noqa: F403

__all__ = ["Loss"]
__all__ += _builtin.__all__
