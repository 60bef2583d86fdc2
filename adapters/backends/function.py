"""Plain functions, and `(init, apply)` pairs."""

import copy
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import jax

from adapters._core import trees
from adapters._core.batch import input_names, label_input
from adapters._core.call_config import MODULE_NAMES, Modes
from adapters._core.contract import Adapter, ModuleInfo, OutputStates, Weights
from adapters._core.injection import Injector, Request, name_of, without_partial
from adapters._core.paths import by_path, map_by_path, parts_of, replace_by_path
from adapters._core.registry import factory_for, loaded_type, unknown_module
from adapters._core.trees import Params, PyTree, States, as_key, is_weight, shallow_copy, strong
from adapters.backends._base import Backend
from adapters.backends._layers import Layers, layers_in, origins_in, pass_modes, set_flags

_LIKE_PARAMS = re.compile(
    r"(?i)(^|_)(p|ws?|theta|weights?|params?|parameters|variables|net|model)$"
)


class PytreeAdapter(Backend):
    """`params` is the object with only its floating-point arrays; `states` has the rest by path.

    The object is called on whole batches, and is taken to be pure.
    """

    def __init__(self, module: Any) -> None:
        super().__init__(f"module {name_of(module)!r}")
        self._module = shallow_copy(module)
        arrays = {path: leaf for path, leaf in by_path(module).items() if is_weight(leaf)}
        params = {path: leaf for path, leaf in arrays.items() if trees.is_inexact(leaf)}
        states = {path: leaf for path, leaf in arrays.items() if path not in params}
        self._weights = trees.as_weights(map_by_path(lambda p, _: params.get(p), module), states)
        self._weight_origins = origins_in(layers_in(module, _is_node), params)

    def to_module(self, params: Params, states: States) -> Any:
        return self._build(params, states, Modes(self._calling, False))

    def _forward(self) -> Callable[..., Any]:
        return self._method_of(self._module)

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        modes = self._modes(request.training, params, request.held)
        module = self._build(params, states, modes)
        pass_modes(_layers(module), modes)
        args, kwargs = request.bind(self._injector)
        return OutputStates(self._method_of(module)(*args, **kwargs), params, states)

    def _build(self, params: Params, states: States, modes: Modes) -> Any:
        module = replace_by_path(self._module, by_path(params) | by_path(states))
        set_flags(_layers(module), modes)
        return module


def _is_node(value: Any) -> bool:
    return not jax.tree_util.all_leaves([value])


def _layers(module: Any) -> Layers:
    """The nodes that have attributes, as lists and dicts do not."""
    return [(path, node) for path, node in layers_in(module, _is_node) if hasattr(node, "__dict__")]


class _Plain(Backend):
    """A function, which has no layers."""

    _offered = (*MODULE_NAMES, "params", "states")
    _holds_weights = False
    _has_methods = False

    def _held_layers(self, params: Params, states: States) -> frozenset[str]:
        return frozenset()

    def input_signature(self) -> inspect.Signature:
        if (name := self._calling.method) is not None and not self._has_methods:
            raise TypeError(
                f"method={name!r} was given, but {self._label} has no methods. Leave method out."
            )
        return super().input_signature()

    def _outcome(self, out: PyTree, params: Params, states: States) -> OutputStates:
        """What the function returned, as `OutputStates` whose states keep their structure."""
        if not isinstance(out, OutputStates):
            return OutputStates(out, params, states)
        before: Any = jax.tree.structure(states)
        if before != (after := jax.tree.structure(out.states)):
            raise ValueError(
                f"{self._label} was given states of structure {before} but returned {after}. "
                "States must keep the structure that they have when the function initializes."
            )
        return OutputStates(out.preds, params, trees.cast_like(out.states, states))


class FunctionAdapter(_Plain):
    """`f(x)`, `f(params, x)`, or a function that returns `OutputStates`."""

    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(f"function {name_of(f)!r}")
        self._f, self._has_methods = f, not inspect.isroutine(without_partial(f))
        self._params: Params = None
        self._states: States = None

    def initial_weights(self) -> Weights | None:
        makes_states = self._states is None and self._injector.asks("states")
        return None if self._params is None or makes_states else (self._params, self._states)

    def _info(self) -> ModuleInfo:
        return super()._info().replace(known_weights=lambda: (self._params, self._states))

    def _forward(self) -> Callable[..., Any]:
        return self._method_of(self._f)

    def _init(self, request: Request) -> OutputStates:
        params, states = trees.with_zeros((self._params, self._states))
        try:
            out = self._call(params, states, request)
        except (TypeError, AttributeError, ValueError) as error:
            if self._params is None and self._injector.requires("params") and "None" in str(error):
                raise ValueError(
                    f"{self._label} asks for params, but none were given. Pass Model(..., "
                    "params=...), or make them when params is None and return OutputStates."
                ) from error
            raise
        if not isinstance(out, OutputStates):
            return OutputStates(out, params, states)
        params = out.params if params is None else params
        states = out.states if states is None else states
        return OutputStates(out.preds, *jax.tree.map(strong, (params, states)))

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        return self._outcome(self._call(params, states, request), params, states)

    def _starting_from(self, params: Params, states: States) -> Adapter:
        other = copy.copy(self)
        _, required = input_names(self.input_signature())
        if params is not None and not self._injector.asks("params"):
            likely = list(filter(_LIKE_PARAMS.search, required))
            if len(likely) == 1 and (len(required) > 1 or len(likely[0]) > 2):
                other = self._with_calling(inject={**self._calling.inject, likely[0]: "params"})
        for name, given in (("params", params), ("states", states)):
            if given is not None and not other._injector.asks(name):
                raise TypeError(
                    f"{name} were given, but {self._label} has no argument called {name!r} to "
                    f"receive them. Write it as f({name}, x), or name the argument that does, as "
                    f"in Model(..., inject={{{[*required, 'w'][0]!r}: {name!r}}})."
                )
        other._params = self._params if params is None else jax.tree.map(strong, params)
        other._states = self._states if states is None else jax.tree.map(strong, states)
        return other

    def _call(self, params: Params, states: States, request: Request) -> Any:
        weights = {"params": shallow_copy(params), "states": shallow_copy(states)}
        args, kwargs = request.bind(self._injector, rng=as_key(request.rng), **weights)
        try:
            return self._forward()(*args, **kwargs)
        except ValueError as error:
            if "hk.transform" not in str(error):
                raise
            raise TypeError(
                f"{self._label} uses Haiku but is not transformed. Pass "
                "hk.transform_with_state(f), hk.transform(f) or adapters.HaikuAdapter(f)."
            ) from error


class PairAdapter(_Plain):
    """`init(rng, x)`, or stax's `init(rng, input_shape)`, with `apply(params, x)`."""

    def __init__(self, init: Callable[..., Any], apply: Callable[..., Any]) -> None:
        super().__init__("the apply function")
        self._make, self._f = init, apply

    def _forward(self) -> Callable[..., Any]:
        # In a pair, the key and the params come first by convention, whatever their names.
        return functools.partial(self._f, None)

    @property
    def _init_injector(self) -> Injector:
        side = dataclasses.replace(self._calling, is_side_call=True)
        return Injector(functools.partial(self._make, None), "the init function", side)

    @property
    def _is_stax(self) -> bool:
        names, _ = input_names(self._init_injector.inputs())
        return bool(names) and "shape" in names[0]

    def _init(self, request: Request) -> OutputStates:
        args, kwargs, injector = request.args, request.kwargs, self._init_injector
        if self._is_stax:
            shapes = [jax.tree.map(jax.numpy.shape, x) for x in (*args, *kwargs.values())]
            _, made = self._make(as_key(request.rng), shapes[0] if len(shapes) == 1 else shapes)
        else:
            labels = label_input(self.input_signature())  # Perhaps only `apply` takes them.
            kwargs = {n: v for n, v in kwargs.items() if n != labels or n in injector.named}
            data = (args, kwargs) if injector.inputs().parameters else ((), {})
            init_args, init_kwargs = injector.bind(*data, {"training": False, "initializing": True})
            made = self._make(as_key(request.rng), *init_args, **init_kwargs)
        weights = made[1:] if isinstance(made, OutputStates) else (made, None)
        params, states = jax.tree.map(strong, weights)
        preds = self._apply(params, states, request._replace(initializing=False)).preds
        return OutputStates(preds, params, trees.or_none(states))

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        key = trees.named_key(request.rng, "apply")
        args, kwargs = request.bind(self._injector, rng=key, states=shallow_copy(states))
        if self._injector.takes_kwargs and not self._injector.asks("rng") and self._is_stax:
            kwargs["rng"] = key  # Where stax looks for it.
        return self._outcome(self._f(shallow_copy(params), *args, **kwargs), params, states)


def _holds_arrays(obj: Any, seen: set[int]) -> bool:
    if trees.is_array(obj):
        return True
    if id(obj) in seen or isinstance(obj, type) or inspect.isroutine(obj) or inspect.ismodule(obj):
        return False
    seen.add(id(obj))
    is_tensor = hasattr(obj, "__array__") and hasattr(obj, "shape")  # Of another library.
    return is_tensor or any(_holds_arrays(part, seen) for _, part in parts_of(obj))


def _is_pytree_of_weights(obj: Any) -> bool:
    """Whether an object of a class of its own has arrays, and shows them all to JAX."""
    if type(obj) in (dict, list, tuple) or not _is_node(obj):
        return False
    leaves = jax.tree.leaves(obj)
    others = [leaf for leaf in leaves if not is_weight(leaf)]
    hidden = any(_holds_arrays(leaf, set()) for leaf in others)
    is_handed_them = callable(obj) and any(map(Injector(obj, "").asks, ("params", "states")))
    return len(others) < len(leaves) and not (hidden or is_handed_them)


def adapt_function(obj: Any) -> Adapter:
    """Adapt what no other adapter claims: a pytree, or a function that hides no weights."""
    if _is_pytree_of_weights(obj):
        return PytreeAdapter(obj)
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
    if _is_pytree_of_weights(pair):
        return PytreeAdapter(pair)
    if len(pair) != 2 or not all(map(callable, pair)):
        raise unknown_module(pair, " other than a pair of functions")
    if any(factory_for(inspect.unwrap(part)) is not adapt_function for part in pair):
        raise TypeError(
            f"Got a tuple of {name_of(pair[0])} and {name_of(pair[1])}, but a pair must be the "
            "functions (init, apply). To run one after the other, write "
            "adapters.chain(first=..., second=...)."
        )
    return PairAdapter(*pair)
