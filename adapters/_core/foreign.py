"""Losses, metrics, optimizers and callbacks of other libraries, and their translators."""

import pkgutil
from abc import ABC, abstractmethod
from typing import Any, Literal, TypeAlias, get_args

from adapters._core.injection import without_partial
from adapters._core.trees import Params, PyTree

Kind: TypeAlias = Literal["loss", "metric", "optimizer", "callback"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_translators: dict[tuple[str, Kind], str] = {}


def register_translator(package: str, kind: Kind, function: str) -> None:
    """Register a function by its name, `module:function`, so that nothing is imported yet."""
    _translators[package, kind] = function


def translated(kind: Kind, given: Any) -> Any:
    """Our equivalent of an object from a registered package. Any other is returned as it is."""
    function = _translator(kind, given)
    return given if function is None else pkgutil.resolve_name(function)(given)


def is_foreign(given: Any) -> bool:
    return isinstance(given, ForeignOptimizer) or any(_translator(kind, given) for kind in KINDS)


def _translator(kind: Kind, given: Any) -> str | None:
    inner = without_partial(given)
    for owner in (inner, *type(inner).__mro__):
        package = str(getattr(owner, "__module__", "")).partition(".")[0]
        if (package, kind) in _translators:
            return _translators[package, kind]
    return None


class ForeignOptimizer(ABC):
    """Another library's optimizer, with Optax's `init` and `update` and a few more hooks.

    Attributes:
        scales_loss: Whether it counts on a loss scale, as a model in float16 does.
        finishes: Whether `finished` does anything.
    """

    scales_loss: bool
    finishes: bool

    @abstractmethod
    def init(self, params: Params) -> PyTree: ...

    @abstractmethod
    def update(self, grads: Params, state: PyTree, params: Params) -> tuple[Params, PyTree]: ...

    @abstractmethod
    def finished(self, state: PyTree, params: Params) -> Params:
        """The params that a `fit` ends with."""

    @abstractmethod
    def assigned_rate(self) -> float | None:
        """The learning rate that the user has set on the original since the last call, if any."""

    @abstractmethod
    def hand_to(self, module: Any, state: PyTree) -> None:
        """Attach this optimizer and its state to a module from `to_module`, if it can hold one."""

    @abstractmethod
    def of_model(self, model: Any) -> Any:
        """What `model.optimizer` gives: an object whose learning rate is the model's."""
