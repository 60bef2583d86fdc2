"""Plain functions, and `(init, apply)` pairs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from adapters._core.batch import input_names
from adapters._core.contract import Adapter, Call, OutputStates, Weights
from adapters._core.injection import MODULE_NAMES, Injector, Request, name_of, without_partial
from adapters._core.keys import as_key, named_key
from adapters._core.paths import parts_of
from adapters._core.registry import factory_for, loaded_type, unknown_module
from adapters._core.trees import Params, PyTree, States, cast_like, is_array, or_none, strong

_NAMES = (*MODULE_NAMES, "params", "states")


class FunctionAdapter(Adapter):
    """`f(x)`, `f(params, x)`, or a function that returns `OutputStates`."""

    def __init__(self, f: Callable[..., Any], params: Params = None, states: States = None) -> None:
        self._f = f
        self._injector = Injector(f, f"function {name_of(f)!r}")
        self._params, self._states = jax.tree.map(strong, (params, states))

    def init(self, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            request = Request(args, kwargs, False, rng, initializing=True)
            lacks_params = self._params is None and self._injector.requires("params")
            hint = (
                f"{self._injector.label} asks for params, but none were given. Pass "
                "Model(..., params=...), or make them when params is None and return OutputStates."
            )
            try:
                out = self._call(self._params, self._states, request)
            except (TypeError, AttributeError, ValueError) as error:
                if lacks_params and "None" in str(error):
                    raise ValueError(hint) from error
                raise
            if not isinstance(out, OutputStates):
                return OutputStates(out, self._params, self._states)
            params = out.params if self._params is None else self._params
            states = out.states if self._states is None else self._states
            return OutputStates(out.preds, *jax.tree.map(strong, (params, states)))

        return call

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            out = self._call(params, states, Request(args, kwargs, training, rng))
            return _outcome(self._injector.label, out, params, states)

        return call

    def initial_weights(self) -> Weights | None:
        makes_states = self._states is None and self._injector.asks("states")
        return None if self._params is None or makes_states else (self._params, self._states)

    def input_signature(self) -> inspect.Signature:
        return self._injector.inputs(_NAMES)

    def _starting_from(self, params: Params, states: States) -> Adapter:
        for name, given in (("params", params), ("states", states)):
            if given is not None and not self._injector.asks(name):
                raise TypeError(
                    f"{name} were given, but {self._injector.label} has no argument called "
                    f"{name!r} to receive them. Write it as f({name}, x)."
                )
        params = self._params if params is None else params
        return FunctionAdapter(self._f, params, self._states if states is None else states)

    def _call(self, params: Params, states: States, request: Request) -> Any:
        weights = {"params": _copy(params), "states": _copy(states)}
        args, kwargs = request.bind(self._injector, rng=as_key(request.rng), **weights)
        try:
            return self._f(*args, **kwargs)
        except ValueError as error:
            if "hk.transform" not in str(error):
                raise
            raise TypeError(
                f"{self._injector.label} uses Haiku but is not transformed. Pass "
                "hk.transform_with_state(f), hk.transform(f) or adapters.HaikuAdapter(f)."
            ) from error


class PairAdapter(Adapter):
    """`init(rng, x)`, or stax's `init(rng, input_shape)`, with `apply(params, x)`."""

    def __init__(self, init: Callable[..., Any], apply: Callable[..., Any]) -> None:
        self._init, self._apply = init, apply
        # In a pair, the key and the params come first by convention, whatever their names.
        self._init_injector = Injector(functools.partial(init, None), "the init function")
        self._injector = Injector(functools.partial(apply, None), "the apply function")
        names, _ = input_names(self._init_injector.inputs())
        self._is_stax = bool(names) and "shape" in names[0]

    def init(self, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            if self._is_stax:
                shapes = [jax.tree.map(jax.numpy.shape, x) for x in (*args, *kwargs.values())]
                _, made = self._init(as_key(rng), shapes[0] if len(shapes) == 1 else shapes)
            else:
                data = (args, kwargs) if self._init_injector.inputs().parameters else ((), {})
                offer = {"training": False, "initializing": True}
                init_args, init_kwargs = self._init_injector.bind(*data, offer)
                made = self._init(as_key(rng), *init_args, **init_kwargs)
            weights = made[1:] if isinstance(made, OutputStates) else (made, None)
            params, states = jax.tree.map(strong, weights)
            preds = self.apply(params, states, False, rng)(*args, **kwargs).preds
            return OutputStates(preds, params, or_none(states))

        return call

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            key = named_key(rng, "apply")
            request = Request(args, kwargs, training, rng)
            args, kwargs = request.bind(self._injector, rng=key, states=_copy(states))
            if self._is_stax and self._injector.takes_kwargs and not self._injector.asks("rng"):
                kwargs["rng"] = key  # Where stax looks for it.
            out = self._apply(_copy(params), *args, **kwargs)
            return _outcome(self._injector.label, out, params, states)

        return call

    def input_signature(self) -> inspect.Signature:
        return self._injector.inputs(_NAMES)


def _copy(tree: PyTree) -> Any:
    """New containers, in case a function writes into its arguments."""
    return jax.tree.map(lambda leaf: leaf, tree)


def _outcome(label: str, out: PyTree, params: Params, states: States) -> OutputStates:
    if not isinstance(out, OutputStates):
        return OutputStates(out, params, states)
    before: Any = jax.tree.structure(states)
    after = jax.tree.structure(out.states)
    if before != after:
        raise ValueError(
            f"{label} was given states of structure {before} but returned {after}. "
            "States must keep the structure that they have when the function initializes."
        )
    return OutputStates(out.preds, params, cast_like(out.states, states))


def _holds_arrays(obj: Any, seen: set[int]) -> bool:
    if is_array(obj):
        return True
    if id(obj) in seen or isinstance(obj, type) or inspect.isroutine(obj) or inspect.ismodule(obj):
        return False
    seen.add(id(obj))
    is_tensor = hasattr(obj, "__array__") and hasattr(obj, "shape")  # Of another library.
    return is_tensor or any(_holds_arrays(part, seen) for _, part in parts_of(obj))


def adapt_function(obj: Any) -> Adapter:
    """Adapt what no other adapter claims, if it is a function and hides no weights."""
    if not callable(obj):
        raise unknown_module(obj)
    owner = inspect.unwrap(without_partial(obj))
    if inspect.ismethod(owner):
        owner = owner.__self__
    if not Injector(obj, "").asks("params") and _holds_arrays(owner, set()):
        raise unknown_module(owner, ", and it holds arrays that a plain function would not train")
    return FunctionAdapter(obj)


def adapt_pair(pair: tuple[Any, ...]) -> Adapter:
    """Adapt `(init, apply)`, or the `(module, state)` of Equinox's `make_with_state`."""
    equinox_state = loaded_type("equinox.nn.State")
    if len(pair) == 2 and equinox_state and isinstance(pair[1], equinox_state):
        return factory_for(pair[0])(pair)
    if len(pair) != 2 or not all(map(callable, pair)):
        raise unknown_module(pair, " other than a pair of functions")
    if any(factory_for(inspect.unwrap(part)) is not adapt_function for part in pair):
        raise TypeError(
            f"Got a tuple of {name_of(pair[0])} and {name_of(pair[1])}, but a pair must be the "
            "functions (init, apply). To run one after the other, write "
            "adapters.chain(first=..., second=...)."
        )
    return PairAdapter(*pair)
