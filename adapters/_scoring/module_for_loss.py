"""Handing a loss the module itself, with the weights that are being differentiated."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from adapters._core.added import collect
from adapters._core.compat import get_opaque_trace_state
from adapters._core.contract import Adapter, OutputStates
from adapters._core.errors import listing
from adapters._core.paths import by_path, replace_by_path
from adapters._core.trees import (
    Params,
    Preds,
    PyTree,
    States,
    cast_like,
    is_array,
    is_inexact,
    shapes_of,
)
from adapters._core.wrapper import with_calling
from adapters._jaxpr.analysis import state_use

T = TypeVar("T")
LossFn = Callable[[dict[str, Any]], T]
"""Takes a dict with the "module", and any "rngs" or "states" that a call of it needs."""


@dataclasses.dataclass
class ModuleForLoss:
    """Gives a module, in one mode, to losses. If `keeps` is set, their calls update `states`."""

    adapter: Adapter
    params: Params
    states: States
    training: bool
    rng: jax.Array
    keeps: bool = True

    def pass_to(self, loss_fn: LossFn[T]) -> T:
        if self.adapter._info().losses_get_module:
            # As the module's forward pass, the loss gets its mode, keys, precision and remat.
            adapter = with_calling(self.adapter, loss_fn=loss_fn, args=(), keywords={})
            result, _, states = adapter.apply(self.params, self.states, self.training, self.rng)()
        else:
            result, states = self._with_stand_in(loss_fn)
        if self.keeps:
            self.states = cast_like(states, self.states)
        return result

    def on_trial(self, **changes: Any) -> "ModuleForLoss":
        """A copy whose `states` the losses do not update."""
        return dataclasses.replace(self, keeps=False, **changes)

    def _with_stand_in(self, loss_fn: LossFn[T]) -> tuple[T, States]:
        """For a module that is a pure function. Each call gets the last one's states."""
        latest, counter, trace = self.states, itertools.count(1), get_opaque_trace_state()

        def make(adapter: Adapter, /, *args: PyTree, **kwargs: PyTree) -> Preds:
            nonlocal latest
            rng = self.rng if (count := next(counter)) == 1 else jax.random.fold_in(self.rng, count)
            mode = kwargs.pop("training", self.training), kwargs.pop("rng", rng)

            def call(states: States) -> OutputStates:
                return adapter.apply(self.params, states, *mode)(*args, **kwargs)

            out = call(latest)
            if get_opaque_trace_state() == trace:
                latest = out.states
            elif self.keeps and latest is not None:  # From within a transform, they would leak.
                _, written = state_use(call, latest)
                adapter._get_calling().seen.lost.update((path, self.training) for path in written)
            return out.preds

        return loss_fn({"module": StandIn(self.adapter, make)}), latest


@dataclasses.dataclass
class Reference:
    """The module in inference mode, without the params that a wrapper such as `lora` has added.

    It shares the other weights, so none of those may change. `moving` gives the paths of the params
    that train, and of the states that are not frozen.
    """

    params: Params
    states: States
    rng: jax.Array
    moving: Callable[[], tuple[set[str], set[str]]]

    def make(self, adapter: Adapter, /, *args: PyTree, **kwargs: PyTree) -> Preds:
        weights, info = by_path(self.params), adapter._info()
        if not info.added_names:
            raise ValueError(
                "reference is the module without its LoRA factors, and this model has none. Pass "
                "Model(adapters.lora(module, paths), ...), or let the loss call a copy of its own."
            )
        added = {p: jnp.zeros_like(a) for p, a in weights.items() if info.is_added(p, weights)}
        params, (trained, free) = replace_by_path(self.params, added), self.moving()
        training, rng = kwargs.pop("training", False), kwargs.pop("rng", self.rng)

        def call(training: bool, states: States) -> OutputStates:
            return adapter.apply(params, states, training, rng)(*args, **kwargs)

        if free := {p for p, a in by_path(self.states).items() if p in free and is_inexact(a)}:
            free &= state_use(functools.partial(call, True), self.states)[1]
        if moving := sorted((trained - added.keys()) | free):
            raise ValueError(
                f"reference shares the module's own weights, so it would drift as training changes "
                f"{listing(moving, 3)}. Freeze that, or let the loss call a copy of its own."
            )
        with collect():
            return call(training, self.states).preds


class StandIn:
    """Stands for a module and its methods. A call of it is `make(adapter, *args, **kwargs)`."""

    def __init__(self, adapter: Adapter, make: Callable[..., Preds]) -> None:
        self._adapter, self._make = adapter, make

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> Preds:
        return self._make(self._adapter, *args, **kwargs)

    def __getattr__(self, name: str) -> "StandIn":
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            return StandIn(with_calling(self._adapter, method=name, is_side_call=True), self._make)
        except (TypeError, ValueError) as error:
            raise AttributeError(str(error)) from None


class Called(BaseException):
    """Ends a loss at its first call of the module. No `except Exception` of the loss's stops it."""

    def __init__(self, adapter: Adapter, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        self.adapter, self.inputs, self.named = adapter, inputs, named


class FirstCall:
    """For a module that has no weights yet: it raises `Called` with the first inputs."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._trace = adapter, get_opaque_trace_state()

    def pass_to(self, loss_fn: LossFn[T]) -> T:
        return loss_fn({"module": StandIn(self._adapter, self.make)})

    def make(self, adapter: Adapter, /, *args: PyTree, **kwargs: PyTree) -> Preds:
        inputs = args, {name: v for name, v in kwargs.items() if name not in ("training", "rng")}
        if get_opaque_trace_state() != self._trace:
            inputs = jax.tree.map(lambda a: shapes_of(a) if is_array(a) else a, inputs)
        raise Called(adapter, *inputs)
