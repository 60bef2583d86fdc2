"""Haiku."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from adapters._core.added import collect
from adapters._core.contract import Adapter, Call, LayerOutputs, OutputStates
from adapters._core.injection import Args, Injector, Kwargs, Request, name_of
from adapters._core.keys import as_key
from adapters._core.trees import Params, PyTree, States, cast_like, or_none, strong
from adapters.backends._layers import Recorder, in_float32, is_mixed

__all__ = ["HaikuAdapter"]


class HaikuAdapter(Adapter):
    """Adapts a Haiku function. `params` and `states` are Haiku's own two dicts.

    Args:
        f: A function that uses Haiku modules, or what `hk.transform`, `hk.transform_with_state`
            or `hk.without_apply_rng` made of one.
    """

    def __init__(self, f: Any) -> None:
        if isinstance(f, hk.Transformed | hk.TransformedWithState):
            self._pure = _from_transformed(f)
            # Only the original shows what functools.partial has bound.
            f = getattr(f.init, "_original_fn", functools.partial(f.init, None))
        elif callable(f) and not isinstance(f, type):
            self._pure = hk.transform_with_state(lambda args, kwargs: f(*args, **kwargs))
        else:
            raise TypeError(
                f"HaikuAdapter needs a function or a transformed function, got {f!r}. "
                "Write adapters.HaikuAdapter(lambda x: MyModule(...)(x))."
            )
        self._injector = Injector(f, f"Haiku function {name_of(f)!r}")

    def init(self, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            # In training mode, because only then does BatchNorm make its statistics.
            arguments = Request(args, kwargs, True, rng, initializing=True).bind(self._injector)
            with collect():  # The call below reports the same losses and metrics.
                params, states = jax.tree.map(strong, self._pure.init(as_key(rng), *arguments))
            params, states = or_none(params), or_none(_at_start(states))
            preds = self.apply(params, states, True, rng)(*args, **kwargs).preds
            return OutputStates(preds, params, states)

        return call

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def keep_precision(method: Any, args: Args, kwargs: Kwargs, context: Any) -> Any:
            is_norm = isinstance(context.module, hk.BatchNorm) and context.method_name == "__call__"
            if is_norm and is_mixed(params, states):
                return in_float32(method, *args, **kwargs)
            return method(*args, **kwargs)

        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            arguments = Request(args, kwargs, training, rng).bind(self._injector)
            with hk.intercept_methods(keep_precision):
                preds, new = self._pure.apply(params or {}, states or {}, as_key(rng), *arguments)
            if states is None:
                return OutputStates(preds, params, None)
            new = {layer: {name: new[layer][name] for name in states[layer]} for layer in states}
            return OutputStates(preds, params, cast_like(new, states))

        return call

    def input_signature(self) -> inspect.Signature:
        return self._injector.inputs()

    def layer_outputs(self, params: Params, states: States) -> Callable[..., LayerOutputs]:
        def call(*args: PyTree, **kwargs: PyTree) -> LayerOutputs:
            recorder = Recorder()
            with hk.intercept_methods(recorder.interceptor(lambda layer: layer.module_name)):
                self.apply(params, states, False, jax.random.key(0))(*args, **kwargs)
            return recorder.outputs()

        return call


def _at_start(states: dict[str, Any]) -> dict[str, Any]:
    """Reset each moving average, in which Haiku's init leaves the first batch's statistics."""
    for layer, state in states.items():
        if state.keys() == {"average", "counter", "hidden"}:
            state["average"] = jnp.full_like(state["average"], int(layer.endswith("/var_ema")))
    return states


def _from_transformed(f: Any) -> hk.TransformedWithState:
    """Any of Haiku's four forms as the fullest one, taking its inputs as `(args, kwargs)`."""
    has_state = isinstance(f, hk.TransformedWithState)
    has_rng = "rng" in inspect.signature(f.apply).parameters
    signature = inspect.signature(getattr(f.init, "_original_fn", f.init))

    def call(function: Any, own: list[Any], args: Args, kwargs: Kwargs) -> Any:
        if kwargs.keys() & {"params", "state", "rng"}:  # By name, Haiku would take these itself.
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        out = function(*own, *args, **kwargs)
        return out if has_state else (out, {})

    def apply(params: Params, state: States, rng: jax.Array, *inputs: PyTree) -> PyTree:
        return call(f.apply, [params] + [state] * has_state + [rng] * has_rng, *inputs)

    return hk.TransformedWithState(lambda rng, *inputs: call(f.init, [rng], *inputs), apply)
