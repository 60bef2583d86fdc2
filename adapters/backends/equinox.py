"""Equinox."""

import copy
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable
from typing import Any

import equinox as eqx
import jax

from adapters._core import trees
from adapters._core.added import pass_on, with_added
from adapters._core.call_config import CallConfig, Modes
from adapters._core.compat import JaxError
from adapters._core.contract import OutputStates
from adapters._core.errors import listing
from adapters._core.injection import Request
from adapters._core.paths import by_path, join, replace_by_path
from adapters._core.trees import Params, PyTree, States, cast_like, is_float
from adapters.backends import _layers as shared
from adapters.backends._base import Backend, is_bound
from adapters.backends._layers import Layers, intercept, is_mixed, pass_modes, recording, watch

__all__ = ["EquinoxAdapter"]

_BATCH = "batch"
_WHOLE = "adapters.EquinoxAdapter(module, batched=True)"


class EquinoxAdapter(Backend):
    """Adapts an Equinox module, which is called once for each row, under `vmap`.

    `params` is the module with only its floating-point arrays. `states` is a dict that holds, by
    path, the value of each `StateIndex` and each array that is not floating-point.

    Args:
        module: A module, or the `(module, state)` that `eqx.nn.make_with_state` gives.
        batched: Whether the module takes a whole batch, and so is called with no `vmap`.
    """

    def __init__(self, module: Any, batched: bool = False) -> None:
        self._is_pair = type(module) is tuple and len(module) == 2
        module, state = module if self._is_pair else (module, None)
        if not isinstance(module, eqx.Module) or isinstance(state, eqx.nn.State) != self._is_pair:
            got = f"({type(module).__name__}, {type(state).__name__})"
            raise TypeError(
                "EquinoxAdapter needs an eqx.Module, or the (module, state) of "
                f"eqx.nn.make_with_state, got {got if self._is_pair else type(module).__name__}."
            )
        super().__init__(f"module {type(_owner(module)).__name__!r}")
        self._bound_name = None if _owner(module) is module else module.__name__
        self._calling, self._batched = CallConfig(method=self._bound_name), batched
        self._indices: dict[str, eqx.nn.StateIndex] = {}
        for path, layer in (layers := _layers(module)):
            if _is_index(layer) and all(layer.marker != i.marker for i in self._indices.values()):
                self._indices[path] = layer
        self._offered += ("states",) if self._indices or self._is_pair else ()
        try:
            values = self._values(eqx.nn.State(module) if state is None else state)
        except (ValueError, KeyError) as error:
            problem = "a state that is used up or another module's" if self._is_pair else "no state"
            raise ValueError(
                f"{self._label} has stateful layers, and came with {problem}. Pass both results "
                f"of eqx.nn.make_with_state({type(module).__name__})(...): Model((module, state))."
            ) from error
        module = eqx.nn.delete_init_state(module) if self._indices else module
        params, self._rest = eqx.partition(module, lambda a: _is_weight(a) and trees.is_inexact(a))
        buffers = by_path(eqx.filter(self._rest, _is_weight))
        self._weights = trees.as_weights(params, values | buffers)
        origins = self._weight_origins = shared.origins_in(layers, by_path(params))
        for path, layer in layers:
            is_shared = isinstance(layer, eqx.nn.Shared)
            for alias, own in eqx.filter_eval_shape(_shared_names, layer) if is_shared else ():
                if origin := origins.get(join(path, "pytree", own)):
                    origins[join(path, "pytree", alias)] = origin

    def to_module(self, params: Params, states: States) -> Any:
        module = self._build(params, states, Modes(self._calling, False))
        state = self._state(eqx.nn.State, states)
        if self._is_pair:
            return module, state
        for _, layer in _layers(module):
            if _is_index(layer):  # Where eqx.nn.State(module) looks for it.
                object.__setattr__(layer, "init", state.get(layer))
        return module

    def input_signature(self) -> inspect.Signature:
        called = not (self._calling.method or self._calling.for_losses)
        if self._indices and called and not self._injector.asks("states"):
            raise TypeError(
                f"{self._label} has stateful layers, but no argument called 'state'. "
                "Write __call__(self, x, state) and return (output, state)."
            )
        return super().input_signature()

    def _forward(self) -> Callable[..., Any]:
        return self._method_of(self._rest)

    def _method_of(self, module: Any) -> Callable[..., Any]:
        is_bound = self._bound_name is not None and self._calling.method == self._bound_name
        if is_bound and self._calling.loss_fn is None:
            return module
        return super()._method_of(_owner(module))

    def _takes_whole_batch(self) -> bool:
        """A loss that calls the module brings its own `vmap`."""
        return self._batched or self._calling.loss_fn is not None

    def _apply(self, params: Params, states: States, request: Request) -> OutputStates:
        modes, record = self._modes(request.training, params, request.held), request.record

        def run(module: eqx.Module) -> tuple[PyTree, dict[str, PyTree]]:
            layers = _layers(module)
            pass_modes(layers, modes, eqx.nn.BatchNorm if is_mixed(params, states) else ())

            def call(request: Request) -> tuple[PyTree, dict[str, PyTree]]:
                if note := request.record:
                    watch(layers, lambda path, out: note(path, _without_state(out)[0]))
                return self._call(module, states, request)

            # To leave the `vmap`, the layers' outputs take the place of the predictions.
            one = (lambda request: (OrderedDict(recording(call, request)), {})) if record else call
            if self._takes_whole_batch():
                return one(request._replace(rng=trees.as_key(request.rng)))
            return _per_row(self._label, one, _row_axis(layers, self._axis_names), request)

        module = self._build(params, states, modes)
        try:
            preds, changed = run(module)
        except (TypeError, AttributeError):
            # Some modules unwrap their own paramax wrappers. The others leave that to the loop.
            paramax = sys.modules.get("paramax")
            if paramax is None or not paramax.contains_unwrappables(module):
                raise
            preds, changed = run(paramax.unwrap(self._build(params, states, modes)))
        if record:
            for path, output in preds.items():
                record(path, output)
        new = None if states is None else cast_like({**states, **changed}, dict(states))
        return OutputStates(preds, params, new)

    def _call(self, module: Any, states: States, request: Request) -> tuple[PyTree, PyTree]:
        """The output, and the new value of each `StateIndex`."""
        state = self._state(_CastingState, states)
        offer = {"states": state} if "states" in self._offered else {}
        args, bound = request.bind(self._injector, rng=request.rng, **offer)
        if isinstance(module, eqx.nn.Dropout | eqx.nn.MultiheadAttention):
            bound.pop("deterministic", None)  # Their deprecated spelling of `inference`.
        out, returned = _without_state(self._method_of(module)(*args, **bound))
        try:
            return out, self._values(state if returned is None else returned)
        except ValueError as error:
            raise ValueError(
                f"{self._label} changed its state but did not return the newest one. "
                "End __call__ with: return output, state"
            ) from error

    def _values(self, state: eqx.nn.State) -> dict[str, PyTree]:
        return {path: state.get(index) for path, index in self._indices.items()}

    def _state(self, cls: Any, states: States) -> eqx.nn.State:
        """A new `State`, since each can be used only once."""
        markers = tuple(index.marker for index in self._indices.values())
        return cls.tree_unflatten(markers, [states[path] for path in self._indices])

    def _build(self, params: Params, states: States, modes: Modes) -> eqx.Module:
        """A new module that shares no layer with any other."""
        module = replace_by_path(self._rest, states or {})
        module = module if params is None else eqx.combine(params, module)
        shared.set_flags(_layers(module), modes)
        return module


def _per_row(label: str, call: Callable[[Request], Any], axis: Hashable, request: Request) -> Any:
    """The outputs of `call` for all rows, and the one state that they give."""
    inputs = request.args, request.kwargs
    rows, common = eqx.partition(inputs, lambda leaf: eqx.is_array(leaf) and leaf.ndim > 0)
    if not (lengths := [leaf.shape[0] for leaf in jax.tree.leaves(rows)]):
        raise ValueError(
            f"{label} is called once for each row, but no input has rows. Pass a batch, "
            f"or call it on the inputs whole with {_WHOLE}."
        )
    if len(set(lengths)) > 1:
        raise ValueError(
            f"{label} is called once for each row, but its inputs have the lengths "
            f"{listing(lengths)}. For a graph or another whole batch, pass {_WHOLE}. Bind an "
            "array that all rows share with functools.partial."
        )

    def one(key: jax.Array, row: PyTree) -> PyTree:
        args, kwargs = eqx.combine(row, common)
        return call(request._replace(args=args, kwargs=kwargs, rng=key))

    mapped = jax.vmap(with_added(one), out_axes=((0, None), 0), axis_name=axis)
    keys = jax.random.split(trees.as_key(request.rng), (lengths[0],))
    try:
        result, added = mapped(keys, rows)
    except (ValueError, TypeError, IndexError) as error:
        note = f"{label} is called on one row at a time. If it takes a whole batch, pass {_WHOLE}."
        if JaxError.BATCHED_OUTPUT.found_in(error):
            note = (
                f"If the state of {label} differs from row to row, average it with jax.lax.pmean("
                f"value, {axis!r}), or write the module for a whole batch and pass {_WHOLE}."
            )
        error.add_note(note)
        raise
    pass_on(added)
    return result


def _axis_names(layer: Any) -> tuple[Hashable, ...]:
    names = vars(layer).get("axis_name")
    return () if names is None else tuple(names) if isinstance(names, tuple | list) else (names,)


def _row_axis(layers: Layers, unbound: Collection[str]) -> Hashable:
    """The name for the axis of rows. If the layers use several, they are all given one."""
    names = {name for _, layer in layers for name in _axis_names(layer)} | set(unbound)
    if len(names) == 1:
        return names.pop()
    for _, layer in layers:
        if _axis_names(layer) and callable(layer):
            intercept(layer, _over_rows)
    return _BATCH


def _over_rows(call: Any, /, *args: PyTree, **kwargs: PyTree) -> Any:
    """Call a layer with the rows standing for each axis that the module itself has not named."""
    layer = copy.copy(call.__self__)
    names = tuple(dict.fromkeys(n if is_bound(n) else _BATCH for n in _axis_names(layer)))
    object.__setattr__(layer, "axis_name", names[0] if len(names) == 1 else names)
    return call.__func__(layer, *args, **kwargs)


@jax.tree_util.register_pytree_node_class
class _CastingState(eqx.nn.State):
    """A `State` that casts what it is given, where Equinox's refuses 16-bit and weak values."""

    def set(self, item: eqx.nn.StateIndex, value: Any) -> eqx.nn.State:
        def cast(new: PyTree, old: PyTree) -> Any:
            return cast_like(new, old) if is_float(trees.strong(new)) == is_float(old) else new

        structure: Any = jax.tree.structure(old := self.get(item))
        if structure == jax.tree.structure(value):
            value = jax.tree.map(cast, value, old)
        return _converted(_CastingState, super().set(item, value))

    def update(self, substate: eqx.nn.State) -> eqx.nn.State:
        return _converted(_CastingState, super().update(_converted(eqx.nn.State, substate)))


def _converted(cls: Any, state: eqx.nn.State) -> eqx.nn.State:
    values, markers = state.tree_flatten()
    return cls.tree_unflatten(markers, values)


def _without_state(out: PyTree) -> tuple[Any, eqx.nn.State | None]:
    """Split `(output, state)`, or `(output, other, ..., state)`, into outputs and state."""
    parts = out if type(out) is tuple else ()
    if not (found := [part for part in parts if isinstance(part, eqx.nn.State)]):
        return out, None
    rest = tuple(part for part in parts if not isinstance(part, eqx.nn.State))
    return rest[0] if len(rest) == 1 else rest, found[-1]


def _shared_names(layer: eqx.nn.Shared) -> list[tuple[str, str]]:
    """Each place that a `Shared` fills in, with the path of the array that it puts there."""
    held = {id(a): path for path, a in by_path(layer.pytree).items() if eqx.is_array(a)}
    return [(path, held[id(a)]) for path, a in by_path(layer()).items() if id(a) in held]


def _is_weight(leaf: Any) -> bool:
    return eqx.is_array(leaf) or trees.is_abstract(leaf)


def _is_index(node: Any) -> bool:
    return isinstance(node, eqx.nn.StateIndex)


def _layers(module: eqx.Module) -> Layers:
    return list(shared.layers_in(module, lambda node: isinstance(node, eqx.Module)))


def _owner(module: eqx.Module) -> eqx.Module:
    """Equinox makes a bound method a module, which holds its owner at the path `__self__`."""
    return module.__self__ if type(module).__name__ == "BoundMethod" else module
