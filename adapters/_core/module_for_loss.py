"""Handing a loss the module itself, with the weights that are being differentiated."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from adapters._core.compat import get_opaque_trace_state
from adapters._core.contract import Adapter, OutputStates
from adapters._core.trees import Params, Preds, PyTree, States, cast_like, is_array, shapes_of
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

    def lend(self, loss_fn: LossFn[T]) -> T:
        if self.adapter._info().losses_get_module:
            # As the module's forward pass, the loss gets its mode, keys, precision and remat.
            adapter = with_calling(self.adapter, loss_fn=loss_fn, args=(), keywords={})
            result, _, states = adapter.apply(self.params, self.states, self.training, self.rng)()
        else:
            calls = _Calls(self)
            result, states = loss_fn({"module": _Callable(self.adapter, calls)}), calls.states
        if self.keeps:
            self.states = cast_like(states, self.states)
        return result

    def on_trial(self, **changes: Any) -> "ModuleForLoss":
        """A copy whose `states` the losses do not update."""
        return dataclasses.replace(self, keeps=False, **changes)


class _Calls:
    """Calls of a module that is a pure function, each with the states that the last one left."""

    def __init__(self, module: ModuleForLoss) -> None:
        self._module, self.states, self._count = module, module.states, 0
        self._trace = get_opaque_trace_state()

    def make(self, adapter: Adapter, *args: PyTree, **kwargs: PyTree) -> Preds:
        module, self._count = self._module, self._count + 1
        rng = module.rng if self._count == 1 else jax.random.fold_in(module.rng, self._count)
        mode = kwargs.pop("training", module.training), kwargs.pop("rng", rng)

        def call(states: States) -> OutputStates:
            return adapter.apply(module.params, states, *mode)(*args, **kwargs)

        out = call(self.states)
        if get_opaque_trace_state() == self._trace:
            self.states = out.states
        elif module.keeps and self.states is not None:  # From within a transform, they would leak.
            _, written = state_use(call, self.states)
            adapter._get_calling().seen.lost.update((path, module.training) for path in written)
        return out.preds


class _Callable:
    """Stands in for a module and its methods, if its framework has no object with weights."""

    def __init__(self, adapter: Adapter, calls: "_Calls | FirstCall") -> None:
        self._adapter, self._calls = adapter, calls

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> Preds:
        return self._calls.make(self._adapter, *args, **kwargs)

    def __getattr__(self, name: str) -> "_Callable":
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            adapter = with_calling(self._adapter, method=name, is_side_call=True)
            return _Callable(adapter, self._calls)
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

    def lend(self, loss_fn: LossFn[T]) -> T:
        return loss_fn({"module": _Callable(self._adapter, self)})

    def make(self, adapter: Adapter, *args: PyTree, **kwargs: PyTree) -> Preds:
        inputs = args, {name: v for name, v in kwargs.items() if name not in ("training", "rng")}
        if get_opaque_trace_state() != self._trace:
            inputs = jax.tree.map(lambda a: shapes_of(a) if is_array(a) else a, inputs)
        raise Called(adapter, *inputs)
