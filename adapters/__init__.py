"""Keras-like training for models from any JAX framework."""

import importlib
from typing import Any

from adapters import callbacks, losses, metrics, nn
from adapters._core.added import add_loss, add_metric
from adapters._core.batch import Batch
from adapters._core.contract import Adapter, OutputStates
from adapters._core.errors import DamagedFileError, NonFiniteError, import_extra
from adapters._core.injection import inject_dependencies
from adapters._core.registry import adapt, register_adapter
from adapters._ensemble.ensemble import Ensemble
from adapters._model.model import Model
from adapters._pretrained.load_weights import describe
from adapters._step.state import TrainState
from adapters._step.trainer import Trainer
from adapters._wrappers.chain import chain
from adapters._wrappers.lora.adapter import lora
from adapters.backends.treex.imports import enable_treex
from adapters.callbacks import History
from adapters.nn import Module, to_module

__all__ = [
    "Adapter",
    "Batch",
    "DamagedFileError",
    "Ensemble",
    "History",
    "Model",
    "Module",
    "NonFiniteError",
    "OutputStates",
    "TrainState",
    "Trainer",
    "adapt",
    "add_loss",
    "add_metric",
    "callbacks",
    "chain",
    "describe",
    "enable_treex",
    "inject_dependencies",
    "lora",
    "losses",
    "metrics",
    "nn",
    "register_adapter",
    "to_module",
]

# Short names for classes that their backends list; `import *` must not need the frameworks.
_ON_DEMAND = {"HaikuAdapter": "haiku", "EquinoxAdapter": "equinox"}


def __getattr__(name: str) -> Any:
    if name in ("sklearn", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    framework = _ON_DEMAND[name]
    import_extra(framework, framework, name)
    return getattr(importlib.import_module(f"{__name__}.backends.{framework}"), name)
