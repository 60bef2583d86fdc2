"""Keras-like training for models from any JAX framework."""

from adapters import backends
from adapters._core.contract import Adapter, OutputStates
from adapters._core.errors import NonFiniteError
from adapters._core.extras import add_loss, add_metric
from adapters._core.injection import inject_dependencies
from adapters._core.inputs import Batch
from adapters._core.registry import adapt, register_adapter

__all__ = [
    "Adapter",
    "Batch",
    "NonFiniteError",
    "OutputStates",
    "adapt",
    "add_loss",
    "add_metric",
    "backends",
    "inject_dependencies",
    "register_adapter",
]
