"""Objects of other libraries: their translators, and what the core may ask of them."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, get_args

import jax

from adapters._core.injection import without_partial
from adapters._core.trees import Params, PyTree, States

Kind: TypeAlias = Literal["loss", "metric", "optimizer", "callback"]
KINDS: tuple[Kind, ...] = get_args(Kind)

TRANSLATORS: dict[tuple[str, Kind], str] = {}
"""For a package's objects, their translator as `module:function`. The backends fill this in."""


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
        if (package, kind) in TRANSLATORS:
            return TRANSLATORS[package, kind]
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


class ForeignFiles(Protocol):
    """The files in which a framework keeps a module from `to_module`."""

    def write(self, module: Any, path: Path) -> None: ...

    def read(self, module: Any, path: Path) -> tuple[Params, States]:
        """Load the file into the module, and return its weights."""


class Changed(NamedTuple):
    """The user has changed a module, beyond the values of its weights.

    Attributes:
        compiled: The options that were compiled anew.
        is_tuned: Whether its optimizer has other settings.
    """

    compiled: list[str]
    is_tuned: bool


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

    def changed(self, with_trainable: bool) -> Changed | None:
        """What has changed since `note`."""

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
