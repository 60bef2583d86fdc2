"""Objects of other libraries: their translators, and what the core may ask of them."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import jax

from adapters._core.injection import without_partial
from adapters._core.trees import Params, PyTree, States

TRANSLATORS: dict[str, dict[str, str]] = {}
"""By package, the translator of each kind of object, as `module:function`. Backends add theirs."""


def translated(kind: Literal["loss", "metric", "optimizer", "callback"], given: Any) -> Any:
    """Our equivalent of an object from a registered package. Any other is returned as it is."""
    own = _translators(given)
    return pkgutil.resolve_name(own[kind])(given) if own else given


def is_foreign(given: Any) -> bool:
    return isinstance(given, ForeignOptimizer) or bool(_translators(given))


def _translators(given: Any) -> dict[str, str]:
    inner = without_partial(given)
    modules = (str(getattr(owner, "__module__", "")) for owner in (inner, *type(inner).__mro__))
    return next(filter(None, (TRANSLATORS.get(name.partition(".")[0]) for name in modules)), {})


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


class ForeignFiles(NamedTuple):
    """Saves a module from `to_module` in its framework's format, or loads it for its weights."""

    write: Callable[[Any, Path], None]
    read: Callable[[Any, Path], tuple[Params, States]]


class LinkedModule(Protocol):
    """The user's own `module`, which they expect to train in place. Paths are a `TrainState`'s."""

    module: Any

    @property
    def seed(self) -> int | None:
        """The framework's global seed, if one was set."""

    @property
    def is_eager(self) -> bool: ...

    def require_outside(self) -> None:
        """Raise if another module of the framework is running, which would not train this one."""

    def watch(
        self, paths: Collection[str], optimizer: ForeignOptimizer | None = None, build: bool = False
    ) -> dict[str, str]:
        """Pair its variables with a state's paths, and return the dtype of each that has one.

        Its optimizer is built for good, so that waits for `build`.
        """

    def write(self, values: Mapping[str, jax.Array]) -> None: ...

    def assigned(self) -> dict[str, jax.Array]:
        """The arrays that the user has put in its variables since we last looked or wrote."""

    def changed(self, with_trainable: bool) -> tuple[list[str], bool] | None:
        """The options compiled anew since `note`, and whether its optimizer has other settings.

        None if the user has changed nothing but the values of its weights.
        """

    def note(self) -> None:
        """Take the module as it now is for known."""

    def owns(self, optimizer: Any) -> bool:
        """Whether one of ours stands for the module's own optimizer."""

    def compiled(
        self, given: dict[str, Any], others: dict[str, Any]
    ) -> AbstractContextManager[list[str]]:
        """Compile it with its `others` and what it can take of `given`, whose names this gives.

        An error in the block undoes that.
        """
