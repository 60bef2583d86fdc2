"""Code that runs at set points of `fit`, `evaluate` and `predict`."""

from adapters.callbacks._base import Callback
from adapters.callbacks._history import History

__all__ = ["Callback", "History"]
