"""Reaching the layers inside a module: their calls, precision, outputs and sown values."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp

from adapters._core import trees
from adapters._core.compat import get_opaque_trace_state
from adapters._core.contract import WeightOrigin
from adapters._core.injection import Args, Kwargs, Request
from adapters._core.paths import above, by_path, join, names_of
from adapters._core.trees import Params, PyTree, Shapes, is_array, is_float, shapes_of

T = TypeVar("T")
Path = tuple[str, ...]
Layers = list[tuple[str, Any]]
"""The layers of a module, itself included, each with its path."""
Around = Callable[..., Any]
"""`around(layer, call, *args, **kwargs)` runs in place of `call(layer, *args, **kwargs)`."""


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
    cls: type = type(layer)
    object.__setattr__(layer, "__class__", _subclass(cls, around))


@functools.lru_cache(maxsize=256)
def _subclass(cls: type, around: Around) -> type:
    call = next(vars(base)["__call__"] for base in cls.__mro__ if "__call__" in vars(base))

    def original(layer: Any, /, *args: PyTree, **kwargs: PyTree) -> Any:
        return call.__get__(layer, cls)(*args, **kwargs)

    @functools.wraps(cls.__call__, updated=())
    def intercepted(layer: Any, /, *args: PyTree, **kwargs: PyTree) -> Any:
        return around(layer, original, *args, **kwargs)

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


def in_float32(call: Callable[..., Any], *args: PyTree, **kwargs: PyTree) -> Any:
    """Run a BatchNorm in float32, and give its output the dtype of its input.

    Left alone, it would round its statistics to 16 bits, or widen every layer after it.
    """
    x = args[0] if args else kwargs.get("x", kwargs.get("inputs"))
    args, kwargs = trees.widen((args, kwargs))
    out = call(*args, **kwargs)
    if not is_float(x):
        return out
    if isinstance(out, tuple):
        return trees.cast_floats(out[0], jnp.result_type(x)), *out[1:]
    return trees.cast_floats(out, jnp.result_type(x))


class Recorder:
    """Gathers the outputs of layers by path. Make and read it outside the module's call."""

    def __init__(self) -> None:
        self._trace = get_opaque_trace_state()
        self._outputs: dict[str, Any] = {}

    def record(self, path: str, output: PyTree) -> None:
        """Keep the arrays of one output; inside an inner transform, only their shapes."""
        arrays = jax.tree.map(lambda leaf: leaf if is_array(leaf) else None, output)
        inner = get_opaque_trace_state() != self._trace
        self._outputs[path] = shapes_of(arrays) if inner else arrays

    def watch(self, path: str, layer: Any, pick: Callable[[Any], Any] = lambda out: out) -> None:
        """Record `pick(output)` at each call of a layer that nobody else holds."""

        def around(layer: Any, call: Callable[..., Any], /, *args: PyTree, **kwargs: PyTree) -> Any:
            output = call(layer, *args, **kwargs)
            self.record(path, pick(output))
            return output

        if callable(layer):
            intercept(layer, around)

    def interceptor(self, path_of: Callable[[Any], str]) -> Callable[..., Any]:
        """What Haiku's and linen's `intercept_methods` take, to record each layer's call."""

        def record(method: Callable[..., PyTree], args: Args, kwargs: Kwargs, context: Any) -> Any:
            output = method(*args, **kwargs)
            if context.method_name == "__call__":
                self.record(path_of(context.module), output)
            return output

        return record

    def outputs(self) -> dict[str, Any]:
        """What was recorded, in order, with zeros where only the shape could be kept."""
        # Emptied, since the classes that `watch` made outlive the trace.
        recorded, self._outputs = self._outputs, {}
        return {path: trees.with_zeros(output) for path, output in recorded.items()}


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


def half_precision(params: Params, slots: Mapping[Path, Any], inputs: PyTree) -> str | None:
    """The 16-bit type that the params were cast to, if any; with no params, that of the inputs."""
    own = {join(*path): slot.dtype for path, slot in slots.items()}
    cast = [x for path, x in by_path(params).items() if jnp.result_type(x) != own.get(path)]
    for leaf in cast if slots else jax.tree.leaves(inputs):
        if (name := str(getattr(leaf, "dtype", ""))) in ("bfloat16", "float16"):
            return name
    return None


class Builds(Generic[T]):
    """The forms that a lazily built module has taken, one for each shape of a row.

    A form may hold local functions and half-made weights, so a pickle holds only the shapes of
    the `(args, kwargs)` that each was made for.
    """

    def __init__(self, pickled: Iterable[Shapes] = ()) -> None:
        self._made: dict[Hashable, T] = {}
        self.inputs: list[Shapes] = []
        self._pickled = list(pickled)

    def __reduce__(self) -> tuple[type, tuple[list[Shapes]]]:
        return Builds, (self._pickled + self.inputs,)

    def __len__(self) -> int:
        return len(self._made)

    def get(self, inputs: PyTree, build: Callable[[], T]) -> T:
        """The form for these inputs. What `build` gives is kept, so it must hold no tracer."""
        leaves, structure = jax.tree.flatten(inputs)
        key = structure, tuple(str(jnp.shape(leaf)[1:]) for leaf in leaves)
        if key not in self._made:
            self._made[key] = build()
            self.inputs.append(jax.tree.map(lambda x: shapes_of(x) if is_array(x) else x, inputs))
        return self._made[key]

    def map(self, change: Callable[[T], T]) -> "Builds[T]":
        """The same builds, with `change` applied to each form."""
        other = Builds[T](self._pickled)
        other._made = {key: change(form) for key, form in self._made.items()}
        other.inputs = list(self.inputs)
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
