"""Haiku."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from adapters._core.added import collect
from adapters._core.call_config import Flags, Modes, parts
from adapters._core.compat import cached_property
from adapters._core.contract import OutputStates
from adapters._core.errors import listing, not_among
from adapters._core.injection import Args, Injector, Kwargs, Record, Request, name_of
from adapters._core.paths import by_path
from adapters._core.trees import Params, PyTree, States, as_key, as_weights, cast_like
from adapters.backends._base import Backend
from adapters.backends._layers import in_float32, is_mixed, mode_arguments, recorded

__all__ = ["HaikuAdapter"]

_SINGLE = (hk.Transformed, hk.TransformedWithState)
_MULTI = (hk.MultiTransformed, hk.MultiTransformedWithState)
_FORWARD_NAMES = ("", "forward", "apply", "__call__", "call")


class _Function(NamedTuple):
    """A function as the user wrote it, and transformed to take its inputs as `(args, kwargs)`."""

    original: Callable[..., Any]
    pure: hk.TransformedWithState


class HaikuAdapter(Backend):
    """Adapts a Haiku function. `params` and `states` are Haiku's own two dicts.

    Args:
        f: A function that uses Haiku modules, or what `hk.transform`, `hk.multi_transform`, their
            forms with state or `hk.without_apply_rng` made of one.
    """

    _holds_weights = False

    def __init__(self, f: Any) -> None:
        if not isinstance(f, _SINGLE + _MULTI) and (not callable(f) or isinstance(f, type)):
            raise TypeError(
                f"HaikuAdapter needs a function or a transformed function, got {f!r}. "
                "Write adapters.HaikuAdapter(lambda x: MyModule(...)(x))."
            )
        self._f = f
        super().__init__(f"Haiku function {name_of((self._template or self._function(None))[0])!r}")

    @cached_property
    def _function(self) -> Callable[[str | None], _Function]:
        return functools.cache(functools.partial(_function_of, self._f))

    @cached_property
    def _template(self) -> _Function | None:
        """The function of a `multi_transform` that makes all the weights."""
        return _in_multi(self._f, None) if isinstance(self._f, _MULTI) else None

    def _forward(self) -> Callable[..., Any]:
        return self._function(self._calling.method).original

    def _init(self, request: Request) -> OutputStates:
        # In training mode throughout, because only then does BatchNorm make its statistics.
        request, modes = request._replace(training=True), self._modes(True).without_exceptions()
        f, injector = self._template or self._function(self._calling.method), self._injector
        if self._template is not None:
            side = dataclasses.replace(self._calling, is_side_call=True)
            injector = Injector(f.original, self._label, side)
        # The call below reports the same losses and metrics.
        with collect(), _intercepted(modes):
            params, states = as_weights(*f.pure.init(as_key(request.rng), *request.bind(injector)))
        for layer, state in (states or {}).items():
            if state.keys() == {"average", "counter", "hidden"}:  # It has seen the first batch.
                state["average"] = jnp.full_like(state["average"], int(layer.endswith("/var_ema")))
        preds = self._apply(params, states, request._replace(initializing=False)).preds
        return OutputStates(preds, params, states)

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        pure, arguments = self._function(self._calling.method).pure, request.bind(self._injector)
        modes = self._modes(request.training, params, request.held)
        with _intercepted(modes, is_mixed(params, states), request.record):
            preds, new = pure.apply(params or {}, states or {}, as_key(request.rng), *arguments)
        new = states and {layer: {n: new[layer][n] for n in states[layer]} for layer in states}
        return OutputStates(preds, params, cast_like(new, states))


def _intercepted(modes: Modes, mixed: bool = False, record: Record | None = None) -> Any:
    """A block that brings the mode to each module, which every call makes anew."""

    def interceptor(call: Any, args: Args, kwargs: Kwargs, context: Any) -> Any:
        layer, name = context.module, context.method_name
        if name == "__init__" or (path := getattr(layer, "module_name", None)) is None:
            return call(*args, **kwargs)
        if (mode := modes.of(path)) is not None:
            own = {flag: v for flag, v in parts(layer).items() if modes.may_set(path, flag)}
            Flags(modes.calling, mode).set(layer, own)
        function = getattr(context.orig_method, "func", None)
        if mode_args := mode_arguments(modes, path, layer, function):
            args, kwargs = mode_args.fill(context.orig_method, args, kwargs)
        if name == "__call__" and mixed and isinstance(layer, hk.BatchNorm):
            call = functools.partial(in_float32, call)
        if name == "__call__" and record:
            call = functools.partial(recorded, record, path, call)
        return call(*args, **kwargs)

    return hk.intercept_methods(interceptor)


def _function_of(f: Any, method: str | None) -> _Function:
    """`f`, or the function of a `multi_transform` that `method` names."""
    if isinstance(f, _MULTI):
        return _in_multi(f, _choose(list(by_path(f.apply)), method))
    if method is not None:
        raise TypeError(
            f"method={method!r} was given, but a Haiku function has no methods. Pass the result "
            "of hk.multi_transform, whose functions are chosen by their keys."
        )
    if isinstance(f, _SINGLE):
        # Only the original shows what functools.partial has bound.
        original = getattr(f.init, "_original_fn", functools.partial(f.init, None))
        return _Function(original, _with_state_and_rng(f))
    return _Function(f, hk.transform_with_state(lambda args, kwargs: f(*args, **kwargs)))


def _choose(names: list[str], method: str | None) -> str:
    usual = names if len(names) == 1 else [name for name in names if name in _FORWARD_NAMES]
    if method is None and len(usual) != 1:
        raise TypeError(
            f"The hk.multi_transform has the functions {listing(names)}. "
            f"Choose the one to train with, as in Model(..., method={names[0]!r})."
        )
    if method not in (None, *names):
        problem = f"The hk.multi_transform has no function {method!r}"
        raise not_among(method, names, "Its functions are", problem)
    return usual[0] if method is None else method


def _in_multi(multi: Any, name: str | None) -> _Function:
    """A function by name, or else the template, from the user's factory: Haiku hides signatures."""
    init = multi.init
    while not hasattr(init, "_original_fn"):
        init = inspect.getclosurevars(init).nonlocals["f"].init
    factory, found = inspect.getclosurevars(init._original_fn).nonlocals["f"], []

    def pick() -> Callable[..., Any]:
        template, functions = factory()
        return template if name is None else by_path(functions)[name]

    jax.eval_shape(hk.transform_with_state(lambda: found.append(pick())).init, jax.random.key(0))
    return _Function(found[0], hk.transform_with_state(lambda args, kw: pick()(*args, **kw)))


def _with_state_and_rng(f: Any) -> hk.TransformedWithState:
    """Any transformed function as one with state and a key, whose inputs are `(args, kwargs)`."""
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
