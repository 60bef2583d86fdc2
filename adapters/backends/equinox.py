"""Equinox."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import equinox as eqx
import jax

from adapters._core.added import collect, pass_on
from adapters._core.contract import Adapter, Call, LayerOutputs, OutputStates, Weights
from adapters._core.injection import MODULE_NAMES, Args, Injector, Kwargs, Request
from adapters._core.keys import as_key
from adapters._core.paths import by_path, join, replace_by_path
from adapters._core.trees import Params, PyTree, States, cast_like, is_float, or_none, strong
from adapters.backends._layers import Recorder, intercept, is_mixed, norm_in_float32, set_mode

__all__ = ["EquinoxAdapter"]

_BATCH = "batch"
_Out = tuple[PyTree, dict[str, PyTree]]


class EquinoxAdapter(Adapter):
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
        if not (
            isinstance(module, eqx.Module)
            and callable(module)
            and isinstance(state, eqx.nn.State) == self._is_pair
        ):
            got = f"({type(module).__name__}, {type(state).__name__})"
            raise TypeError(
                "EquinoxAdapter needs an eqx.Module that has __call__, or the (module, state) of "
                f"eqx.nn.make_with_state, got {got if self._is_pair else type(module).__name__}."
            )
        self._label = f"module {type(module).__name__!r}"
        self._batched = batched
        self._injector = Injector(module, self._label)

        self._indices: dict[str, eqx.nn.StateIndex] = {}
        for path, layer in _layers(module):
            if _is_index(layer) and all(layer.marker != i.marker for i in self._indices.values()):
                self._indices[path] = layer
        if self._indices and not self._injector.asks("states"):
            raise TypeError(
                f"{self._label} has stateful layers, but no argument called 'state'. "
                "Write __call__(self, x, state) and return (output, state)."
            )
        self._takes_state = bool(self._indices) or self._is_pair
        values = self._starting_state(module, state)
        if self._indices:
            module = eqx.nn.delete_init_state(module)
        params, self._rest = eqx.partition(module, eqx.is_inexact_array)
        buffers = by_path(eqx.filter(self._rest, eqx.is_array))
        self._weights = jax.tree.map(strong, (or_none(params), or_none(values | buffers)))

    def init(self, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            params, states = self.initial_weights()
            preds, _ = self._run(params, states, Request(args, kwargs, False, rng, True))
            return OutputStates(preds, params, states)

        return call

    def apply(self, params: Params, states: States, training: bool, rng: jax.Array) -> Call:
        def call(*args: PyTree, **kwargs: PyTree) -> OutputStates:
            preds, changed = self._run(params, states, Request(args, kwargs, training, rng))
            new = None if states is None else cast_like({**states, **changed}, dict(states))
            return OutputStates(preds, params, new)

        return call

    def to_module(self, params: Params, states: States) -> Any:
        module = self._build(params, states, False)
        state = self._state(eqx.nn.State, states)
        if self._is_pair:
            return module, state
        for _, layer in _layers(module):
            if _is_index(layer):  # Where eqx.nn.State(module) looks for it.
                object.__setattr__(layer, "init", state.get(layer))
        return module

    def initial_weights(self) -> Weights:
        return jax.tree.map(lambda leaf: leaf, self._weights)

    def input_signature(self) -> inspect.Signature:
        return self._injector.inputs((*MODULE_NAMES, *["states"] * self._takes_state))

    def layer_outputs(self, params: Params, states: States) -> Callable[..., LayerOutputs]:
        def call(*args: PyTree, **kwargs: PyTree) -> LayerOutputs:
            request = Request(args, kwargs, False, jax.random.key(0))
            return dict(self._run(params, states, request, record=True)[0])

        return call

    def _starting_state(self, module: eqx.Module, state: Any) -> dict[str, Any]:
        try:
            state = eqx.nn.State(module) if state is None else state
            return {path: state.get(index) for path, index in self._indices.items()}
        except (ValueError, KeyError) as error:
            problem = "a state that is used up or another module's" if self._is_pair else "no state"
            raise ValueError(
                f"{self._label} has stateful layers, and came with {problem}. Pass both results "
                f"of eqx.nn.make_with_state({type(module).__name__})(...): Model((module, state))."
            ) from error

    def _state(self, cls: Any, states: States) -> eqx.nn.State:
        """A new `State`, since each can be used only once."""
        markers = tuple(index.marker for index in self._indices.values())
        return cls.tree_unflatten(markers, [states[path] for path in self._indices])

    def _build(self, params: Params, states: States, training: bool) -> eqx.Module:
        """A new module that shares no layer with any other."""
        module = replace_by_path(self._rest, states or {})
        module = module if params is None else eqx.combine(params, module)
        for _, layer in _layers(module):
            set_mode(layer, training)
        return module

    def _run(self, params: Params, states: States, request: Request, record: bool = False) -> _Out:
        """The output, or with `record` each layer's, and the new value of each `StateIndex`."""
        module = self._build(params, states, request.training)
        layers = list(_layers(module))
        if is_mixed(params, states):
            for _, layer in layers:
                if isinstance(layer, eqx.nn.BatchNorm):
                    intercept(layer, norm_in_float32)

        def call(key: jax.Array, args: Args, kwargs: Kwargs) -> Any:
            recorder, own = Recorder(), request._replace(args=args, kwargs=kwargs, rng=key)
            for path, layer in layers if record else ():
                recorder.watch(path, layer, lambda out: _without_state(out)[0])
            out, changed = self._call(module, states, own)
            return OrderedDict(recorder.outputs()) if record else out, changed

        if self._batched:
            return call(as_key(request.rng), request.args, request.kwargs)
        axis = _bind_axis_names([layer for _, layer in layers])
        return self._per_row(call, axis, as_key(request.rng), (request.args, request.kwargs))

    def _per_row(self, call: Any, axis: Hashable, key: jax.Array, inputs: PyTree) -> Any:
        rows, shared = eqx.partition(inputs, lambda leaf: eqx.is_array(leaf) and leaf.ndim > 0)
        if not jax.tree.leaves(rows):
            raise ValueError(
                f"{self._label} is called once for each row, but no input has rows. Pass a batch, "
                "or call it on the inputs whole with adapters.EquinoxAdapter(module, batched=True)."
            )

        def one(key: jax.Array, row: Any) -> Any:
            with collect() as added:
                out, changed = call(key, *eqx.combine(row, shared))
            return out, added, changed

        keys = jax.random.split(key, (jax.tree.leaves(rows)[0].shape[0],))
        try:
            out, added, changed = jax.vmap(one, out_axes=(0, 0, None), axis_name=axis)(keys, rows)
        except (ValueError, TypeError, IndexError) as error:
            if "out_axes" in str(error):
                error.add_note(
                    f"If the state of {self._label} differs from row to row, average it with "
                    f"jax.lax.pmean(value, {axis!r}), or write the module for a whole batch and "
                    "pass adapters.EquinoxAdapter(module, batched=True)."
                )
            else:
                error.add_note(
                    f"{self._label} is called on one row at a time. If it takes a whole batch, "
                    "pass adapters.EquinoxAdapter(module, batched=True)."
                )
            raise
        pass_on(added)
        return out, changed

    def _call(self, module: Any, states: States, request: Request) -> _Out:
        state = self._state(_CastingState, states)
        offer = {"states": state} if self._takes_state else {}
        args, bound = request.bind(self._injector, rng=request.rng, **offer)
        if isinstance(module, eqx.nn.Dropout | eqx.nn.MultiheadAttention):
            bound.pop("deterministic", None)  # Their deprecated spelling of `inference`.
        out, returned = _without_state(module(*args, **bound))
        state = state if returned is None else returned
        try:
            return out, {path: state.get(index) for path, index in self._indices.items()}
        except ValueError as error:
            raise ValueError(
                f"{self._label} changed its state but did not return the newest one. "
                "End __call__ with: return output, state"
            ) from error


@jax.tree_util.register_pytree_node_class
class _CastingState(eqx.nn.State):
    """A `State` that casts what it is given, where Equinox's refuses 16-bit and weak values."""

    def set(self, item: eqx.nn.StateIndex, value: Any) -> eqx.nn.State:
        def cast(new: PyTree, old: PyTree) -> Any:
            return cast_like(new, old) if is_float(strong(new)) == is_float(old) else new

        old = self.get(item)
        structure: Any = jax.tree.structure(old)
        if structure == jax.tree.structure(value):
            value = jax.tree.map(cast, value, old)
        return _as(_CastingState, super().set(item, value))

    def update(self, substate: eqx.nn.State) -> eqx.nn.State:
        return _as(_CastingState, super().update(_as(eqx.nn.State, substate)))


def _as(cls: Any, state: eqx.nn.State) -> eqx.nn.State:
    values, markers = state.tree_flatten()
    return cls.tree_unflatten(markers, values)


def _without_state(out: PyTree) -> tuple[Any, eqx.nn.State | None]:
    """Split `(output, state)`, or `(output, other, ..., state)`, into outputs and state."""
    parts = out if type(out) is tuple else ()
    found = [part for part in parts if isinstance(part, eqx.nn.State)]
    if not found:
        return out, None
    rest = tuple(part for part in parts if not isinstance(part, eqx.nn.State))
    return rest[0] if len(rest) == 1 else rest, found[-1]


def _is_index(node: Any) -> bool:
    return isinstance(node, eqx.nn.StateIndex)


def _layers(module: eqx.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """A module and every module within it, by path."""
    yield path, module
    children, _ = jax.tree.flatten_with_path(
        module, is_leaf=lambda node: node is not module and isinstance(node, eqx.Module)
    )
    for keys, child in children:
        if isinstance(child, eqx.Module):
            name = jax.tree_util.keystr(keys, simple=True, separator="/")
            yield from _layers(child, join(path, name))


def _axis_names(layer: Any) -> tuple[Hashable, ...]:
    names = vars(layer).get("axis_name")
    return () if names is None else tuple(names) if isinstance(names, tuple | list) else (names,)


def _bind_axis_names(layers: list[Any]) -> Hashable:
    """The name for the axis of rows. A `vmap` has only one, so layers that disagree are told it."""
    names = {name for layer in layers for name in _axis_names(layer)}
    if len(names) == 1:
        return names.pop()
    for layer in layers:
        if _axis_names(layer) and callable(layer):
            intercept(layer, _over_rows)
    return _BATCH


def _over_rows(layer: Any, call: Callable[..., Any], *args: PyTree, **kwargs: PyTree) -> Any:
    """Call a layer with the rows standing for each axis that the module itself has not named."""

    def resolve(name: Hashable) -> Hashable:
        try:
            jax.lax.axis_size(name)
        except NameError:
            return _BATCH
        return name

    names = tuple(dict.fromkeys(map(resolve, _axis_names(layer))))
    layer = copy.copy(layer)
    object.__setattr__(layer, "axis_name", names[0] if len(names) == 1 else names)
    return call(layer, *args, **kwargs)
