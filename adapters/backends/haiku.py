"""Haiku."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from adapters._core.added import collect
from adapters._core.calling import Modes
from adapters._core.contract import LayerOutputs, OutputStates
from adapters._core.flags import Flags, parts
from adapters._core.injection import Args, Injector, Kwargs, Request, name_of
from adapters._core.keys import as_key
from adapters._core.trees import Params, States, cast_like, or_none, strong
from adapters.backends._base import Backend
from adapters.backends._haiku_forms import MULTI, Form, form_of, template_of
from adapters.backends._layers import Recorder, in_float32, is_mixed
from adapters.backends._modes import mode_arguments

__all__ = ["HaikuAdapter"]


class HaikuAdapter(Backend):
    """Adapts a Haiku function. `params` and `states` are Haiku's own two dicts.

    Args:
        f: A function that uses Haiku modules, or what `hk.transform`, `hk.multi_transform`, their
            forms with state or `hk.without_apply_rng` made of one.
    """

    _holds_weights = False

    def __init__(self, f: Any) -> None:
        transformed = isinstance(f, (hk.Transformed, hk.TransformedWithState, *MULTI))
        if not transformed and (not callable(f) or isinstance(f, type)):
            raise TypeError(
                f"HaikuAdapter needs a function or a transformed function, got {f!r}. "
                "Write adapters.HaikuAdapter(lambda x: MyModule(...)(x))."
            )
        self._f = f
        super().__init__(f"Haiku function {name_of((self._template or self._form_of(None))[0])!r}")

    @functools.cached_property
    def _form_of(self) -> Callable[[str | None], Form]:
        return functools.cache(functools.partial(form_of, self._f))

    @functools.cached_property
    def _template(self) -> Form | None:
        return template_of(self._f) if isinstance(self._f, MULTI) else None

    @property
    def _form(self) -> Form:
        return self._form_of(self._calling.method)

    def _forward(self) -> Callable[..., Any]:
        return self._form.original

    def _init(self, request: Request) -> OutputStates:
        # In training mode throughout, because only then does BatchNorm make its statistics.
        request, form, injector = request._replace(training=True), self._form, self._injector
        modes = self._modes(True).without_exceptions()
        if self._template is not None:
            side = dataclasses.replace(self._calling, is_side_call=True)
            form, injector = self._template, Injector(self._template.original, self._label, side)
        # The call below reports the same losses and metrics.
        with collect(), hk.intercept_methods(functools.partial(_in_mode, modes)):
            made = form.pure.init(as_key(request.rng), *request.bind(injector))
        params, states = jax.tree.map(strong, made)
        params, states = or_none(params), or_none(_starting_states(states))
        preds = self._apply(params, states, request._replace(initializing=False)).preds
        return OutputStates(preds, params, states)

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        def keep_precision(method: Any, args: Args, kwargs: Kwargs, context: Any) -> Any:
            is_norm = isinstance(context.module, hk.BatchNorm) and context.method_name == "__call__"
            if is_norm and is_mixed(params, states):
                return in_float32(method, *args, **kwargs)
            return method(*args, **kwargs)

        arguments, rng = request.bind(self._injector), as_key(request.rng)
        in_mode = functools.partial(_in_mode, self._modes(request.training, params, request.held))
        with hk.intercept_methods(keep_precision), hk.intercept_methods(in_mode):
            preds, new = self._form.pure.apply(params or {}, states or {}, rng, *arguments)
        if states is None:
            return OutputStates(preds, params, None)
        new = {layer: {name: new[layer][name] for name in states[layer]} for layer in states}
        return OutputStates(preds, params, cast_like(new, states))

    def _layer_outputs(self, params: Params, states: States, request: Request) -> LayerOutputs:
        recorder = Recorder()
        with hk.intercept_methods(recorder.interceptor(lambda layer: layer.module_name)):
            self._apply(params, states, request)
        return recorder.outputs()


def _in_mode(modes: Modes, method: Any, args: Args, kwargs: Kwargs, context: Any) -> Any:
    """An interceptor that brings the mode to each module, which every call makes anew."""
    layer = context.module
    if context.method_name != "__init__" and hasattr(layer, "module_name"):
        path = layer.module_name
        if (mode := modes.of(path)) is not None:
            own = {
                n: v
                for n, v in parts(layer).items()
                if modes.sets_open_flag(path, n) or modes.forced(path)
            }
            Flags(modes.calling, mode).set(layer, own)
        function = getattr(context.orig_method, "func", None)
        if mode_args := mode_arguments(modes, path, layer, function):
            args, kwargs = mode_args.fill(context.orig_method, args, kwargs)
    return method(*args, **kwargs)


def _starting_states(states: dict[str, Any]) -> dict[str, Any]:
    """Reset each moving average, in which Haiku's init leaves the first batch's statistics."""
    for layer, state in states.items():
        if state.keys() == {"average", "counter", "hidden"}:
            state["average"] = jnp.full_like(state["average"], int(layer.endswith("/var_ema")))
    return states
