"""The contract between a model framework and the trainer."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax

from adapters._core.calling import Calling
from adapters._core.declared import Declared
from adapters._core.ties import Origin
from adapters._core.trees import Params, Preds, PyTree, States


class OutputStates(NamedTuple):
    """What one call of a module gives.

    Args:
        preds: The module's output, in any structure.
        params: What the optimizer trains, or None if there is none.
        states: All else that a call carries forward, or None if there is none.
    """

    preds: Preds
    params: Params
    states: States


Call: TypeAlias = Callable[..., OutputStates]
"""A module with its weights, mode and key, as a function of its inputs."""
Weights: TypeAlias = tuple[Params, States]
LayerOutputs: TypeAlias = dict[str, PyTree]


class Adapter(ABC):
    """A module from any framework, seen as two pure functions.

    `init` and `apply` are required. The other methods have defaults, and add detail.
    """

    @abstractmethod
    def init(self, rng: jax.Array) -> Call:
        """Return a function of the module's inputs that gives its starting params and states.

        Args:
            rng: A JAX key, typed or raw. A module that already has weights keeps them.
        """

    @abstractmethod
    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        """Return a function of the module's inputs that calls it once.

        Args:
            params: Trainable weights, in the structure that `init` gave.
            states: States; the result has new ones of the same structure and dtypes.
            training: Whether dropout, BatchNorm and the like are in training mode.
            rng: A JAX key, typed or raw.
        """

    def to_module(self, params: Params, states: States) -> Any:
        """Return the framework's own object with these weights; by default, a callable.

        Args:
            params: Trainable weights.
            states: States.
        """
        return BoundModule(self, params, states)

    def initial_weights(self) -> Weights | None:
        """Return `(params, states)` if the module has them without seeing data, else None."""
        return None

    def input_signature(self) -> inspect.Signature | None:
        """Return the module's data arguments, so that a dict of inputs can be bound by name."""
        return None

    def layer_path(self, state_path: str) -> str:
        """Return a state's path as if it stood among the params of its layer, for `freeze`.

        Args:
            state_path: The path of a leaf of `states`.
        """
        return state_path

    def layer_outputs(self, params: Params, states: States) -> Callable[..., LayerOutputs]:
        """Return a function of the inputs that gives each layer's output by path, for `summary`.

        Args:
            params: Trainable weights.
            states: States.
        """
        return lambda *args, **kwargs: {}

    def with_method(self, name: str) -> "Adapter":
        """Return an adapter that calls another method of the module, with the same weights.

        Args:
            name: The name given as `method=`.
        """
        raise TypeError(
            f"method={name!r} was given, but {type(self).__name__} has only one way to call its "
            "module. Leave method out, or give that adapter a with_method(name)."
        )

    def __repr__(self) -> str:
        return type(self).__name__

    # Our own adapters override these. The functions below and in `wrapping.py` call them.

    def _starting_from(self, params: Params, states: States) -> "Adapter | None":
        return None

    def _get_calling(self) -> Calling:
        return Calling()

    def _with_calling(self, **changes: Any) -> "Adapter | None":
        return None

    def _origins(self, params: Params) -> dict[str, Origin]:
        return {}

    def _completed(self, params: Params, rng: jax.Array, run: Callable[[Params], Any]) -> Params:
        return params

    def _known_weights(self) -> Weights:
        return self.initial_weights() or (None, None)

    def _frozen(self, params: Params) -> set[str]:
        return set()

    def _once_unsaved(self) -> list[str]:
        return []

    def _lends_itself(self) -> bool:
        return False

    def _declared(self) -> Declared:
        return Declared()

    def _refrozen(self, params: Params, states: States) -> "Refrozen":
        return self, params, states


Refrozen: TypeAlias = tuple[Adapter, Params, States]


def calling_of(adapter: Adapter) -> Calling:
    return adapter._get_calling()  # noqa: SLF001


def origins_of(adapter: Adapter, params: Params) -> dict[str, Origin]:
    """The `Origin` of each param that has one, by path. A shared weight has several paths."""
    return adapter._origins(params)  # noqa: SLF001


def completed(
    adapter: Adapter, params: Params, rng: jax.Array, run: Callable[[Params], Any]
) -> Params:
    """Add to the params of `initial_weights` those that need a key or a run: LoRA's factors."""
    return adapter._completed(params, rng, run)  # noqa: SLF001


def known_weights(adapter: Adapter) -> Weights:
    """The part of its params and states that a module has without data, as arrays or shapes."""
    return adapter._known_weights()  # noqa: SLF001


def frozen_by(adapter: Adapter, params: Params) -> set[str]:
    """The paths of the params and states that the module itself has frozen."""
    return adapter._frozen(params)  # noqa: SLF001


def once_unsaved(adapter: Adapter) -> list[str]:
    """The paths of the weights that the first release did not see, and so left out of its saves."""
    return adapter._once_unsaved()  # noqa: SLF001


def lends_itself(adapter: Adapter) -> bool:
    """Whether the adapter hands its framework's own object to the `borrower` of its `Calling`."""
    return adapter._lends_itself()  # noqa: SLF001


def declared_by(adapter: Adapter) -> Declared:
    return adapter._declared()  # noqa: SLF001


def refrozen(adapter: Adapter, params: Params, states: States) -> Refrozen:
    """An adapter that follows what the user has since frozen or unfrozen on the module itself.

    The weights come back sorted into its params and states. With no change, it is the same adapter.
    """
    return adapter._refrozen(params, states)  # noqa: SLF001


class BoundModule:
    """An adapter with its weights: call it on inputs, or wrap it in a new `Model`."""

    def __init__(self, adapter: Adapter, params: Params, states: States) -> None:
        self.adapter, self.params, self.states = adapter, params, states

    def __call__(
        self, *args: PyTree, training: bool = False, rng: jax.Array | None = None, **kwargs: PyTree
    ) -> Any:
        if rng is None and training:
            raise TypeError("training=True needs a key too: pass rng=jax.random.key(...).")
        rng = jax.random.key(0) if rng is None else rng
        return self.adapter.apply(self.params, self.states, training, rng)(*args, **kwargs).preds
