"""Copies of Keras's objects, on which Keras is free to write."""

import collections
import contextlib
import copy
import enum
import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import keras

from adapters._core import added
from adapters._core.call_config import Flags, Modes, from_framework, parts
from adapters._core.contract import WeightOrigin, Weights
from adapters._core.injection import Args, Kwargs, Request
from adapters._core.paths import join, unused_name
from adapters._core.trees import PyTree, named_key, strong
from adapters.backends._layers import Path, nested
from adapters.backends._modes import ModeArguments, mode_arguments
from adapters.backends.keras import private_api
from adapters.backends.keras.private_api import (
    accept_any_argument,
    has_value,
    layers_of,
    outside_scope,
    repair_copied,
)

_CACHES = ("train_function", "test_function", "predict_function")


class Copy:
    """A Keras model, metric or optimizer, with its objects copied one by one.

    Arrays and foreign objects are shared. Keras's own ways to copy go through configs, which most
    subclasses do not have.
    """

    def __init__(self, original: Any) -> None:
        self._copies: dict[int, Any] = {}
        self._pairs: list[tuple[Any, Any]] = []
        self.root = self._copy(original)
        # The list grows as it is read: recursion would overflow on a deep graph.
        for old, new in self._pairs:
            vars(new).update({name: self._copy(value) for name, value in vars(old).items()})
        self.parts = [new for _, new in self._pairs]
        for part in self.parts:
            self._repair(vars(part))

    def _copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, tuple):
            items = [self._copy(item) for item in value]
            if all(a is b for a, b in zip(items, value, strict=True)):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, list | dict | set):
            return self._container(value)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self._copy(value.__self__))
        if isinstance(value, FunctionType) and value.__closure__:
            return self._closure(value)
        if isinstance(value, functools.partial):
            keywords = {name: self._copy(item) for name, item in value.keywords.items()}
            return functools.partial(self._copy(value.func), *self._copy(value.args), **keywords)
        if _is_keras(value):
            new = self._copies[id(value)] = object.__new__(type(value))
            self._pairs.append((value, new))
            return new
        return value

    def _container(self, old: Any) -> Any:
        # Keras's tracked containers would report each new item to the original's tracker.
        tracked = _is_keras(old)
        new = self._copies[id(old)] = type(old)() if tracked else copy.copy(old)
        new.clear()
        if isinstance(old, dict):
            new.update({self._copy(key): self._copy(item) for key, item in old.items()})
        else:
            (new.extend if isinstance(old, list) else new.update)([self._copy(x) for x in old])
        if tracked:
            self._pairs.append((old, new))
        return new

    def _closure(self, old: Any) -> Any:
        """Copy a function with its cells: Keras wraps `build` in one that holds the layer."""
        cells = tuple(CellType() for _ in old.__closure__)
        new = FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, cells)
        new.__kwdefaults__ = old.__kwdefaults__
        self._copies[id(old)] = new
        self._pairs.append((old, new))
        for cell, source in zip(cells, old.__closure__, strict=True):
            try:
                contents = source.cell_contents
            except ValueError:  # A name that was never bound.
                continue
            cell.cell_contents = self._copy(contents)
        return new

    def _repair(self, attributes: dict[str, Any]) -> None:
        """Redo what Keras keys by `id`, and drop what it compiled for the original."""

        def new_id(old: int) -> int:
            return id(self._copies[old]) if old in self._copies else old

        repair_copied(attributes, new_id)
        attributes.update({name: None for name in _CACHES if name in attributes})


@functools.cache
def _from_keras(cls: type) -> bool:
    is_constant = issubclass(cls, enum.Enum)
    return not is_constant and any(base.__module__.startswith("keras.") for base in cls.__mro__)


def _is_keras(value: Any) -> bool:
    return _from_keras(type(value)) and hasattr(value, "__dict__")  # type: ignore[arg-type]


def with_own_arrays(copy: Copy) -> Any:
    """The copied object, sharing no array: Keras's `fit` deletes those of the model it trains."""
    with jax.core.eval_context(), outside_scope():
        for part in copy.parts:
            if isinstance(part, keras.Variable) and has_value(part):
                part.assign(jnp.array(part.value))
    return copy.root


def require_jax() -> None:
    if keras.backend.backend() != "jax":
        raise RuntimeError(
            f"Keras is running on its {keras.backend.backend()!r} backend, but only 'jax' can "
            'be adapted. Set os.environ["KERAS_BACKEND"] = "jax" before the first import of '
            "keras, and restart Python."
        )


Variables: TypeAlias = dict[Path, keras.Variable]


def layer_paths(model: keras.Layer) -> dict[Path, keras.Layer]:
    """Every layer by path, with the model itself at the empty one."""
    chosen = {layer.name for layer in layers_of(model)[1:] if not _stem(layer)}
    taken, seen = set(chosen), {id(model)}
    layers: dict[Path, Any] = {}

    def visit(layer: keras.Layer, path: Path) -> None:
        layers[path] = layer
        for child in layers_of(layer, recursive=False)[1:]:
            if id(child) not in seen:
                seen.add(id(child))
                name = _name(child, taken)
                while (*path, name) in layers:
                    name = unused_name(child.name, taken)
                    taken.add(name)
                taken.add(name)
                visit(child, (*path, name))

    visit(model, ())
    return layers


def weight_paths(model: keras.Layer) -> Variables:
    """Every weight by path. One that layers share belongs to the deepest, then the first."""
    layers = layer_paths(model)
    weights: dict[Path, Any] = {}
    seen: set[int] = set()
    for path in sorted(layers, key=len, reverse=True):
        own = [w for w in (*layers[path].weights, *_carried(layers[path])) if id(w) not in seen]
        taken = {other[-1] for other in layers if other and other[:-1] == path} if own else set()
        for weight in own:
            name = unused_name(_stem(weight) or weight.name, taken)
            taken.add(name)
            seen.add(id(weight))
            weights[*path, name] = weight
    return weights


def split(model: keras.Layer) -> tuple[Variables, Variables]:
    """The weights that are trained, and the others."""
    trainable = {id(weight) for weight in model.trainable_weights}
    params: Variables = {}
    states: Variables = {}
    for path, weight in weight_paths(model).items():
        (params if id(weight) in trainable else states)[path] = weight
    return params, states


def is_written_out(name: str) -> bool:
    """Whether a name stands in the user's source, as in name="dense_1".

    Keras keeps no record of who named a layer, but Python interns such a name, and not one that
    Keras put together.
    """
    return sys.intern(name[:1] + name[1:]) is name


def _carried(layer: keras.Layer) -> list[Any]:
    """The state of a stateful RNN, which Keras does not count among its weights."""
    return list(getattr(layer, "states", None) or ()) if getattr(layer, "stateful", False) else []


def _name(layer: keras.Layer, taken: Collection[str]) -> str:
    stem = _stem(layer)
    return unused_name(stem, taken) if stem else layer.name


def _stem(obj: Any) -> str | None:
    """An automatic name without its number, or None for a name that the user chose."""
    name = obj.name
    if is_written_out(name):
        return None
    stem = re.sub(r"_\d+$", "", name)
    plain = re.sub(r"^(forward|backward)_", "", stem)  # Bidirectional adds these.
    spellings = {text.replace("_", "") for text in (stem, plain)}
    return stem if re.sub(r"[\W_]", "", type(obj).__name__).lower() in spellings else None


class MethodLayer(keras.Layer):
    """A method as a layer: only within a layer's call does Keras hand `training` to the others."""

    def __init__(self, method: Callable[..., Any]) -> None:
        super().__init__(name="method", autocast=False)
        self._method, self.built = method, True
        accept_any_argument(self)

    def call(self, *args: PyTree, training: bool = False, **kwargs: PyTree) -> Any:
        asks = "training" in inspect.signature(self._method).parameters
        return self._method(*args, **kwargs, **{"training": training} if asks else {})


def set_modes(model: keras.Layer, modes: Modes) -> None:
    """Keras passes `training` on by itself. This sets users' flags and obeys `inference=`."""
    for names, layer in layer_paths(model).items():
        path, is_users = join(*names), not from_framework(type(layer))
        if is_users and (mode := modes.of(path)) is not None:
            public = {name: value for name, value in parts(layer).items() if name[0] != "_"}
            Flags(modes.calling, mode).set(layer, public)
        modes.calling.seen.note(layer, type(layer).call)
        needs_mode = modes.forced(path) or is_users
        if needs_mode and (mode_args := mode_arguments(modes, path, layer, type(layer).call)):
            layer.call = functools.partial(_call_in_mode, mode_args, layer.call)


def _call_in_mode(
    mode_args: ModeArguments, call: Callable[..., Any], /, *args: PyTree, **kwargs: PyTree
) -> Any:
    args, kwargs = mode_args.fill(call, args, kwargs)
    return call(*args, **kwargs)


def seed_state(rng: jax.Array, name: str) -> jax.Array:
    """A state for a Keras seed generator, which is also a raw JAX key."""
    return jax.random.bits(named_key(rng, name), (2,), jnp.uint32)


def refresh_normalization(model: keras.Layer) -> None:
    """Renew the copy of its weights with which each Normalization layer computes."""
    for layer in layers_of(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


def compute_in(model: keras.Layer, dtype: str) -> None:
    """Give float32 layers a 16-bit policy, or they would cast their inputs back to float32."""
    for layer in layers_of(model):
        # A graph holds token ids as float32, which a container must not round.
        container = isinstance(layer, keras.Function | keras.Sequential)
        if layer.dtype_policy.name == "float32" and not container:
            layer.dtype_policy = f"mixed_{dtype}"


def build(
    model: keras.Layer,
    inputs: tuple[Args, Kwargs],
    call_of: Callable[[Request], tuple[keras.Layer, Args, Kwargs]],
) -> None:
    """Build a model that nobody else holds, by the calls that `call_of` describes."""
    args, kwargs = jax.tree.map(_symbolic, inputs)
    request = Request(args, kwargs, True, keras.KerasTensor((2,), "uint32"), True)
    for layer in layers_of(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            private_api.allow_state_in_scope(layer)
    with _building() as scope:
        layer, given, named = call_of(request)
        layer(*given, **named)
        for training in (True, False):  # Each mode may use layers that the other does not.
            if not is_built(model):
                layer, given, named = call_of(request._replace(training=training))
                keras.Operation.compute_output_spec(_Traced(layer), *given, **named)
    with jax.core.eval_context(), private_api.outside_scope():
        for weight in model.weights:
            if (assigned := scope.get_current_value(weight)) is not None:
                weight.assign(assigned)


def starting_weights(template: keras.Layer, rng: jax.Array, own_seeds: bool) -> Weights:
    """The weights that a model has, and for the others, values that follow from `rng`.

    With `own_seeds`, the others are those that Keras would draw.
    """
    copy = Copy(template)
    with jax.core.eval_context():
        generator = keras.random.SeedGenerator(0, name="init")
    for part in copy.parts:
        if isinstance(part, keras.Initializer) and private_api.is_unseeded(part) and not own_seeds:
            part.seed = generator

    def value(path: Path, weight: keras.Variable) -> jax.Array:
        seed = generator.state, seed_state(rng, join(*path))
        with keras.StatelessScope([seed], initialize_variables=False):
            return strong(jnp.asarray(weight.value, weight.dtype))

    params, states = ({p: value(p, w) for p, w in part.items()} for part in split(copy.root))
    return nested(params), nested(states)


def _symbolic(array: Any) -> keras.KerasTensor:
    # An exported function's batch size is a symbol, which Keras spells None.
    shape = [size if isinstance(size, int) else None for size in jnp.shape(array)]
    return keras.KerasTensor(shape, jnp.result_type(array).name)


class _Traced(keras.Operation):
    """Makes Keras trace a layer's call, even where it could work out the shapes without."""

    def __init__(self, layer: keras.Layer) -> None:
        super().__init__(name=layer.name)
        self.call = layer.__call__


@contextlib.contextmanager
def _building() -> Iterator[keras.StatelessScope]:
    """Outside any JAX trace, where new weights get no value and `add_loss` does nothing."""
    with (
        private_api.leaving_variables_empty(),
        jax.core.eval_context(),
        added.suspended(),
        keras.StatelessScope(initialize_variables=False) as scope,
    ):
        yield scope


def is_built(model: keras.Layer) -> bool:
    return all(layer.built for layer in layers_of(model))


Part: TypeAlias = keras.Layer | keras.Variable


class Original:
    """Holds only weak references, so that it keeps none of the user's arrays alive.

    Attributes:
        origins: Each weight's origin, by path. A variable's one weak reference stands for it.
    """

    def __init__(self, model: keras.Layer) -> None:
        self._weights = {join(*path): weakref.ref(w) for path, w in weight_paths(model).items()}
        self._parts = {key: weakref.ref(part) for key, part in _parts(model).items()}
        self.origins = {path: WeightOrigin(ref) for path, ref in self._weights.items()}

    def __getstate__(self) -> dict[str, str]:
        """A pickle leaves out the user's model, and keeps only which weights are tied."""
        return {path: str(id(origin.weight)) for path, origin in self.origins.items()}

    def __setstate__(self, state: dict[str, str]) -> None:
        self._weights, self._parts = {}, {}
        self.origins = {path: WeightOrigin(sys.intern(number)) for path, number in state.items()}

    def weights(self) -> dict[str, keras.Variable]:
        """The user's variables that are still alive, by path."""
        return {path: w for path, ref in self._weights.items() if (w := ref()) is not None}

    def trainable(self) -> list[bool | None]:
        """Which of the user's parts train: quick enough to ask at each batch."""
        return [getattr(ref(), "trainable", None) for ref in self._parts.values()]

    def differs_from(self, model: keras.Layer) -> bool:
        return any(ours.trainable != theirs.trainable for ours, theirs in self._pairs(model))

    def frozen_alike(self, model: keras.Layer) -> keras.Layer:
        """A copy of our model, in which the same parts are trainable."""
        model = Copy(model).root
        for ours, theirs in self._pairs(model):
            if ours.trainable != theirs.trainable:  # Assigning also sets all the parts within.
                ours.trainable = theirs.trainable
        return model

    def _pairs(self, model: keras.Layer) -> Iterator[tuple[Part, Part]]:
        for key, ours in _parts(model).items():
            if key in self._parts and (theirs := self._parts[key]()) is not None:
                yield ours, theirs


def _parts(model: keras.Layer) -> dict[tuple[str, int], Any]:
    """Layers from the top down, then weights. Unlike paths, the keys last through a build."""
    named = [(layer.name, layer) for layer in layer_paths(model).values()]
    named += [(f"/{weight.path}", weight) for weight in model.weights]
    seen: collections.Counter[str] = collections.Counter()
    found = {}
    for name, part in named:
        seen[name] += 1
        found[name, seen[name]] = part
    return found
