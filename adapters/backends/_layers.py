"""Reaching the layers inside a module: their calls, modes, precision, outputs and weights."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import MethodType
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp

from adapters._core import trees
from adapters._core.call_config import CallConfig, Flags, Modes, from_framework
from adapters._core.compat import get_opaque_trace_state
from adapters._core.contract import LayerOutputs, WeightOrigin
from adapters._core.injection import Args, Kwargs, Record, Request
from adapters._core.paths import above, by_path, join, names_of
from adapters._core.trees import Params, PyTree, Shapes, is_array, is_float, shapes_of

T = TypeVar("T")
Path = tuple[str, ...]
Layers = list[tuple[str, Any]]
"""The layers of a module, itself included, each with its path."""
Around = Callable[..., Any]
"""`around(call, *args, **kwargs)` runs in place of `call`, a bound method of a layer."""


def layers_in(tree: PyTree, is_layer: Callable[[Any], bool], path: str = "") -> Iterator[Any]:
    """A module that is a pytree, and each layer within it, with their paths."""
    yield path, tree
    for keys, child in jax.tree.leaves_with_path(tree, lambda n: n is not tree and is_layer(n)):
        if is_layer(child):
            yield from layers_in(child, is_layer, join(path, *names_of(keys)))


def origins_in(layers: Iterable[Any], weights: Mapping[str, Any]) -> dict[str, WeightOrigin]:
    """The `WeightOrigin` of each weight by path: the innermost of these layers that holds it."""
    by_place = dict(layers)
    places = {path: next(p for p in (*above(path), "") if p in by_place) for path in weights}
    held = collections.defaultdict(list)
    for path, place in places.items():
        held[place].append(weights[path])
    return {
        path: WeightOrigin(weights[path], by_place[place], path.removeprefix(place), held[place])
        for path, place in places.items()
    }


def intercept(layer: Any, around: Around) -> None:
    """Route the calls of a layer that nobody else holds through `around`."""
    object.__setattr__(layer, "__class__", _subclass(layer.__class__, around))


@functools.lru_cache(maxsize=256)
def _subclass(cls: type, around: Around) -> type:
    call = next(vars(base)["__call__"] for base in cls.__mro__ if "__call__" in vars(base))

    @functools.wraps(cls.__call__, updated=())
    def original(layer: Any, /, *args: PyTree, **kwargs: PyTree) -> Any:
        return call.__get__(layer, cls)(*args, **kwargs)

    @functools.wraps(cls.__call__, updated=())
    def intercepted(layer: Any, /, *args: PyTree, **kwargs: PyTree) -> Any:
        return around(MethodType(original, layer), *args, **kwargs)

    return type(cls)(cls.__name__, (cls,), {"__call__": intercepted})


def grew(before: Any, after: Any) -> bool:
    """Whether `sow` appended to a variable: carried as state, it would grow at every step."""
    return isinstance(before, tuple) and isinstance(after, tuple) and len(after) > len(before)


def is_mixed(params: PyTree, states: PyTree) -> bool:
    """Whether 16-bit params come with wider states."""
    param_sizes, state_sizes = (
        [leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if is_float(leaf)]
        for tree in (params, states)
    )
    return min(param_sizes, default=4) < 4 <= max(state_sizes, default=0)


def in_float32(call: Callable[..., Any], /, *args: PyTree, **kwargs: PyTree) -> Any:
    """Run a BatchNorm in float32, and give its output the dtype of its input.

    Left alone, it would round its statistics to 16 bits, or widen every layer after it.
    """
    x = args[0] if args else kwargs.get("x", kwargs.get("inputs"))
    args, kwargs = trees.widen((args, kwargs))

    def narrow(out: PyTree) -> PyTree:
        return jax.tree.map(lambda a: a.astype(jnp.result_type(x)) if is_float(a) else a, out)

    out = call(*args, **kwargs)
    if not is_float(x):
        return out
    return (narrow(out[0]), *out[1:]) if isinstance(out, tuple) else narrow(out)


def recording(run: Callable[[Request], object], request: Request) -> LayerOutputs:
    """The outputs that `run` records, in order. From within an inner transform, they are zeros."""
    trace, outputs = get_opaque_trace_state(), {}

    def record(path: str, output: PyTree) -> None:
        arrays = jax.tree.map(lambda leaf: leaf if is_array(leaf) else None, output)
        outputs[path] = arrays if get_opaque_trace_state() == trace else shapes_of(arrays)

    run(request._replace(record=record))
    # Emptied, since the classes that `watch` made outlive the trace.
    return {path: trees.with_zeros(outputs.pop(path)) for path in list(outputs)}


def recorded(record: Record, path: str, call: Any, /, *args: PyTree, **kwargs: PyTree) -> Any:
    record(path, output := call(*args, **kwargs))
    return output


def watch(layers: Layers, record: Record | None) -> None:
    """Record the outputs of layers that nobody else holds."""
    for path, layer in layers:
        if record and callable(layer):
            intercept(layer, functools.partial(recorded, record, path))


@dataclasses.dataclass(frozen=True)
class ModeArguments:
    """The mode flags among the arguments of one method, and the value that each is to have.

    They fill in what a caller leaves out. If `forced`, they also replace what a caller passes.
    """

    values: tuple[tuple[str, bool], ...]
    forced: bool

    def fill(self, method: Callable[..., Any], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        bound = inspect.signature(method).bind_partial(*args, **kwargs)
        for name, value in self.values:
            given = bound.arguments.get(name)
            is_left_out = given is None and bound.signature.parameters[name].default is not None
            if is_left_out or (self.forced and isinstance(given, bool)):
                bound.arguments[name] = value
        return bound.args, bound.kwargs

    def __call__(self, call: Callable[..., Any], /, *args: PyTree, **kwargs: PyTree) -> Any:
        args, kwargs = self.fill(call, args, kwargs)
        return call(*args, **kwargs)


def mode_arguments(modes: Modes, path: str, layer: Any, function: Any) -> ModeArguments | None:
    """The mode arguments that a method of the layer at `path` needs, or None.

    An argument whose default is None leaves the mode to the layer's own flags, and is not filled.
    """
    forced, mode, values = modes.forced(path), modes.of(path), []
    modes.calling.seen.note(layer, function)
    for name, default in flag_defaults(function).items():
        if (value := modes.calling.flag(name, mode is not False)) is None:
            if isinstance(default, bool) and not from_framework(type(layer)):
                modes.calling.seen.flags.setdefault(name, default)
            continue
        modes.trusted.add(path)
        # A frozen layer keeps its default, but a flag that has none must get something.
        is_open = default is inspect.Parameter.empty or None not in (default, mode)
        if modes.may_set(path, name, is_open):
            values.append((name, value))
    return ModeArguments(tuple(values), forced) if values else None


@functools.lru_cache(maxsize=1024)
def flag_defaults(function: Any) -> Mapping[str, Any]:
    """The default of each argument of a class's method that could be a flag."""
    parameters = inspect.signature(function).parameters.values() if callable(function) else ()
    could_be = bool | None | type
    return {p.name: p.default for p in parameters if isinstance(p.default, could_be)}


def set_flags(layers: Layers, modes: Modes) -> None:
    """Give the mode to the attributes of layers that nobody else holds."""
    identities = {id(layer) for _, layer in layers}
    for path, layer in layers:
        if (mode := modes.of(path)) is not None:
            Flags(modes.calling, mode, identities).set(layer)


def pass_modes(layers: Layers, modes: Modes, keep_float32: type | tuple[()] = ()) -> None:
    """Give the mode to the calls of inner layers, which nobody else holds, as an argument.

    Layers of the class `keep_float32` are also routed through `in_float32`.
    """
    for path, layer in layers:
        is_inner = callable(layer) and (path or modes.calling.loss_fn)  # A loss is a caller too.
        if is_inner and (around := mode_arguments(modes, path, layer, type(layer).__call__)):
            intercept(layer, around)
        if isinstance(layer, keep_float32):
            intercept(layer, in_float32)


def nested(flat: Mapping[Path, Any]) -> dict[str, Any] | None:
    """Weights as dicts within dicts, or None if there are none."""
    tree: dict[str, Any] = {}
    for path, leaf in flat.items():
        node = tree
        for name in path[:-1]:
            node = node.setdefault(name, {})
        node[path[-1]] = leaf
    return tree or None


def matched(what: str, tree: PyTree, slots: Mapping[Path, Any]) -> dict[Path, Any]:
    """The leaf of `tree` for each slot, checked against the slot's shape."""
    given = by_path(tree)
    trees.require_fit(what, given, {join(*path): slot for path, slot in slots.items()})
    return {path: given[join(*path)] for path in slots}


def half_precision(params: Params, slots: Mapping[Path, Any], request: Request) -> str | None:
    """The 16-bit type that the params were cast to, if any; with no params, that of the inputs."""
    own = {join(*path): slot.dtype for path, slot in slots.items()}
    cast = [x for path, x in by_path(params).items() if jnp.result_type(x) != own.get(path)]
    for leaf in cast if slots else jax.tree.leaves((request.args, request.kwargs)):
        if (name := str(getattr(leaf, "dtype", ""))) in ("bfloat16", "float16"):
            return name
    return None


class Builds(Generic[T]):
    """The forms of a module: the `given` one if it came built, else one for each shape of a row.

    A form that we made may hold local functions and half-made weights, so a pickle holds only the
    shapes of the `(args, kwargs)` that each was made for.
    """

    def __init__(self, given: T | None, pickled: Iterable[Shapes] = ()) -> None:
        self.given, self._pickled = given, list(pickled)
        self._made: dict[Hashable, T] = {} if given is None else {None: given}
        self.inputs: list[Shapes] = []

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Builds, (self.given, self._pickled + self.inputs)

    def __len__(self) -> int:
        return len(self._made)

    def get(self, calling: CallConfig, request: Request, build: Callable[[], T]) -> T:
        """The form for a call. What `build` gives is kept, so it must hold no tracer."""
        if self.given is not None or calling.is_side_call or calling.loss_fn:
            return self.latest()
        leaves, structure = jax.tree.flatten(inputs := (request.args, request.kwargs))
        key = structure, tuple(str(jnp.shape(leaf)[1:]) for leaf in leaves)
        if key not in self._made:
            self._made[key] = build()
            self.inputs.append(jax.tree.map(lambda x: shapes_of(x) if is_array(x) else x, inputs))
        return self._made[key]

    def map(self, change: Callable[[T], T]) -> "Builds[T]":
        other = Builds[T](None, self._pickled)
        other._made = {key: change(form) for key, form in self._made.items()}
        other.given, other.inputs = other._made.get(None), list(self.inputs)
        return other

    def make_again(self, call: Callable[[Request], object]) -> None:
        """After unpickling: make each earlier call again, with a function that `get`s its form."""
        while self._pickled:
            args, kwargs = trees.with_zeros(self._pickled.pop(0))
            call(Request(args, kwargs, False, jax.random.key(0)))

    def latest(self) -> T:
        return self.fill(lambda form: form)

    def fill(self, fill: Callable[[T], Any]) -> Any:
        """`fill(form)`, for the latest form for which that raises no `ValueError`."""
        misfit = ValueError(
            "This module takes its shape from its inputs, and the adapter has seen none. "
            "Call model.init(x), or the adapter's init or apply, before to_module."
        )
        for form in reversed(self._made.values()):
            try:
                return fill(form)
            except ValueError as error:
                misfit = error
        raise misfit
