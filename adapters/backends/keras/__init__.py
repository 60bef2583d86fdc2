"""Keras 3, on its JAX backend."""

from adapters.backends.keras._adapter import KerasAdapter

__all__ = ["KerasAdapter"]
