"""Copying a Keras model, on which Keras is then free to write; naming and building its weights."""

import collections
import copy
import enum
import functools
import itertools
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, MethodType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import keras

from adapters._core import added
from adapters._core.contract import WeightOrigin, Weights
from adapters._core.injection import Args, Kwargs, Request
from adapters._core.paths import join, unused_name
from adapters._core.trees import named_key, strong
from adapters.backends._layers import Path, nested
from adapters.backends.keras import private_api
from adapters.backends.keras.private_api import layers_of, outside_scope, value_of

Variables: TypeAlias = dict[str, keras.Variable]

_COMPILED_FUNCTIONS = {"train_function", "test_function", "predict_function"}


def require_jax() -> None:
    if keras.backend.backend() != "jax":
        raise RuntimeError(
            f"Keras is running on its {keras.backend.backend()!r} backend, but only 'jax' can "
            'be adapted. Set os.environ["KERAS_BACKEND"] = "jax" before the first import of '
            "keras, and restart Python."
        )


class Copy:
    """A Keras model, metric or optimizer (`root`), with its objects (`parts`) copied one by one.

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
        new_ids = {old: id(new) for old, new in self._copies.items()}
        for attributes in (part.__dict__ for part in self.parts):
            private_api.repair_copied(attributes, lambda old: new_ids.get(old, old))
            attributes.update(dict.fromkeys(attributes.keys() & _COMPILED_FUNCTIONS))

    def with_own_arrays(self) -> Any:
        """The root, sharing no array: Keras's `fit` deletes those of the model that it trains."""
        with jax.core.eval_context(), outside_scope():
            for part in self.parts:
                if isinstance(part, keras.Variable) and value_of(part) is not None:
                    part.assign(jnp.array(part.value))
        return self.root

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
        return self._pair(value, object.__new__(type(value))) if _is_keras(value) else value

    def _pair(self, old: Any, new: Any) -> Any:
        """Note a new object, which gets copies of the old one's attributes later."""
        self._copies[id(old)] = new
        self._pairs.append((old, new))
        return new

    def _container(self, old: Any) -> Any:
        # Keras's tracked containers would report each new item to the original's tracker.
        new = self._pair(old, type(old)()) if _is_keras(old) else copy.copy(old)
        self._copies[id(old)] = new
        new.clear()
        if isinstance(old, dict):
            new.update({self._copy(key): self._copy(item) for key, item in old.items()})
        else:
            (new.extend if isinstance(old, list) else new.update)([self._copy(x) for x in old])
        return new

    def _closure(self, old: Any) -> Any:
        """Copy a function with its cells: Keras wraps `build` in one that holds the layer."""
        cells = tuple(CellType() for _ in old.__closure__)
        new = FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, cells)
        self._pair(old, new).__kwdefaults__ = old.__kwdefaults__
        for cell, source in zip(cells, old.__closure__, strict=True):
            try:
                contents = source.cell_contents
            except ValueError:  # A name that was never bound.
                continue
            cell.cell_contents = self._copy(contents)
        return new


@functools.cache
def _from_keras(cls: type) -> bool:
    is_constant = issubclass(cls, enum.Enum)
    return not is_constant and any(base.__module__.startswith("keras.") for base in cls.__mro__)


def _is_keras(value: Any) -> bool:
    return _from_keras(type(value)) and hasattr(value, "__dict__")  # type: ignore[arg-type]


def layer_paths(model: keras.Layer) -> dict[Path, keras.Layer]:
    """Every layer by path, with the model itself at the empty one."""
    taken = {layer.name for layer in layers_of(model)[1:] if not _stem(layer)}
    layers: dict[Path, keras.Layer] = {}
    seen = set()

    def visit(layer: keras.Layer, path: Path) -> None:
        layers[path] = layer
        seen.add(id(layer))
        for child in private_api.children_of(layer):
            if id(child) not in seen:
                name = unused_name(stem, taken) if (stem := _stem(child)) else child.name
                if (*path, name) in layers:
                    name = unused_name(child.name, taken)
                taken.add(name)
                visit(child, (*path, name))

    visit(model, ())
    return layers


def _weight_paths(model: keras.Layer) -> dict[Path, keras.Variable]:
    """Every weight by path. One that layers share belongs to the deepest, then the first."""
    layers, weights, seen = layer_paths(model), {}, set()
    for path in sorted(layers, key=len, reverse=True):
        layer = layers[path]
        # Keras does not count the state of a stateful RNN among its weights.
        carried = getattr(layer, "stateful", False) and getattr(layer, "states", None)
        own = [weight for weight in (*layer.weights, *(carried or ())) if id(weight) not in seen]
        taken = {other[-1] for other in layers if other and other[:-1] == path} if own else set()
        for weight in own:
            taken.add(name := unused_name(_stem(weight) or weight.name, taken))
            seen.add(id(weight))
            weights[*path, name] = weight
    return weights


def weights_of(model: keras.Layer, among: Iterable[keras.Variable] | None = None) -> Variables:
    """Every weight by path, or those `among` some variables, in that order. A stranger's is ""."""
    weights = {join(*path): weight for path, weight in _weight_paths(model).items()}
    paths = {id(weight): path for path, weight in weights.items()}
    return weights if among is None else {paths.get(id(one), ""): one for one in among}


def split(model: keras.Layer) -> list[dict[Path, keras.Variable]]:
    """The weights that are trained, and the others."""
    trained, weights = set(map(id, model.trainable_weights)), _weight_paths(model).items()
    return [{p: w for p, w in weights if (id(w) in trained) is kind} for kind in (True, False)]


def map_weights(f: Callable[[str, keras.Variable], Any], model: keras.Layer) -> Weights:
    """Params and states that hold `f(path, weight)`, wherever that is not None."""
    parts = ({p: f(join(*p), weight) for p, weight in part.items()} for part in split(model))
    params, states = (nested({p: v for p, v in part.items() if v is not None}) for part in parts)
    return params, states


def is_written_out(name: str) -> bool:
    """Whether a name stands in the user's source, as in name="dense_1".

    Keras keeps no record of who named a layer, but Python interns such a name, and not one that
    Keras put together.
    """
    return sys.intern(name[:1] + name[1:]) is name


def _stem(obj: Any) -> str | None:
    """An automatic name without its number, or None for a name that the user chose."""
    if is_written_out(obj.name):
        return None
    stem = re.sub(r"_\d+$", "", obj.name)
    plain = re.sub(r"^(forward|backward)_", "", stem)  # Bidirectional adds these.
    spellings = {text.replace("_", "") for text in (stem, plain)}
    return stem if re.sub(r"[\W_]", "", type(obj).__name__).lower() in spellings else None


def is_built(model: keras.Layer) -> bool:
    return all(layer.built for layer in layers_of(model))


def build(model: keras.Layer, inputs: tuple[Args, Kwargs], call_of: Callable[..., Any]) -> None:
    """Build a model, outside any JAX trace. Its new weights get no value.

    `call_of(model, request)` gives the layer to call, its args and its kwargs.
    """
    args, kwargs = jax.tree.map(_symbolic, inputs)
    request = Request(args, kwargs, True, keras.KerasTensor((2,), "uint32"), True)
    for layer in layers_of(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful:
            private_api.allow_state_in_scope(layer)
    scope = keras.StatelessScope(initialize_variables=False)
    with private_api.leaving_variables_empty(), jax.core.eval_context(), added.suspended(), scope:
        layer, args, kwargs = call_of(model, request)
        layer(*args, **kwargs)
        for training in (True, False):  # Each mode may use layers that the other does not.
            if not is_built(model):
                layer, args, kwargs = call_of(model, request._replace(training=training))
                # A bare operation traces the call, even where the layer can tell its shapes.
                traced = keras.Operation(name=layer.name)
                traced.call = layer.__call__
                traced.compute_output_spec(*args, **kwargs)
    with jax.core.eval_context(), outside_scope():
        for weight in model.weights:
            if (assigned := scope.get_current_value(weight)) is not None:
                weight.assign(assigned)


def _symbolic(array: Any) -> keras.KerasTensor:
    # An exported function's batch size is a symbol, which Keras spells None.
    shape = [size if isinstance(size, int) else None for size in jnp.shape(array)]
    return keras.KerasTensor(shape, jnp.result_type(array).name)


def starting_weights(template: keras.Layer, rng: jax.Array, own_seeds: bool) -> Weights:
    """The weights that a model has. The others follow from `rng`, or from Keras's `own_seeds`."""
    copy = Copy(template)
    with jax.core.eval_context():
        generator = keras.random.SeedGenerator(0, name="init")
    for part in copy.parts:
        if isinstance(part, keras.Initializer) and private_api.is_unseeded(part) and not own_seeds:
            part.seed = generator

    def value(path: str, weight: keras.Variable) -> jax.Array:
        seed = generator.state, seed_state(rng, path)
        with keras.StatelessScope([seed], initialize_variables=False):
            return strong(jnp.asarray(weight.value, weight.dtype))

    return map_weights(value, copy.root)


def seed_state(rng: jax.Array, name: str) -> jax.Array:
    """A state for a Keras seed generator, which is also a raw JAX key."""
    return jax.random.bits(named_key(rng, name), (2,), jnp.uint32)


def refresh_normalization(model: keras.Layer) -> None:
    """Renew the copy of its weights with which each Normalization layer computes."""
    for layer in layers_of(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


class Original:
    """The user's own model, by weak references, which keep none of its arrays alive.

    Attributes:
        origins: Each weight's origin, by path. A variable's one weak reference stands for it.
    """

    def __init__(self, model: keras.Layer) -> None:
        self._weights = {path: weakref.ref(weight) for path, weight in weights_of(model).items()}
        self._parts = {key: weakref.ref(part) for key, part in _parts(model).items()}
        self.origins = {path: WeightOrigin(ref) for path, ref in self._weights.items()}

    def __getstate__(self) -> dict[str, str]:
        """A pickle leaves out the user's model, and keeps only which weights are tied."""
        return {path: str(id(origin.weight)) for path, origin in self.origins.items()}

    def __setstate__(self, state: dict[str, str]) -> None:
        self._weights, self._parts = {}, {}
        self.origins = {path: WeightOrigin(sys.intern(number)) for path, number in state.items()}

    def weights(self) -> Variables:
        """The user's variables that are still alive, by path."""
        return {path: w for path, ref in self._weights.items() if (w := ref()) is not None}

    def trainable(self) -> list[bool | None]:
        """Which of the user's parts train: quick enough to ask at each batch."""
        return [getattr(ref(), "trainable", None) for ref in self._parts.values()]

    def frozen_alike(self, model: keras.Layer) -> keras.Layer:
        """Our model if the same parts of it are trainable, and else a copy in which they are."""
        flags = dict(zip(self._parts, self.trainable(), strict=True))
        if all(flags.get(key) in (None, part.trainable) for key, part in _parts(model).items()):
            return model
        for key, part in _parts(model := Copy(model).root).items():
            if flags.get(key) not in (None, part.trainable):
                part.trainable = flags[key]  # This also sets all the parts within.
        return model


def _parts(model: keras.Layer) -> dict[tuple[str, int], Any]:
    """Layers from the top down, then weights. Unlike paths, the keys last through a build."""
    named = [(layer.name, layer) for layer in layer_paths(model).values()]
    return numbered([*named, *((f"/{weight.path}", weight) for weight in model.weights)])


def numbered(named: Iterable[tuple[Any, Any]]) -> dict[tuple[Any, int], Any]:
    """Items by their name, and by which of those with that name they are."""
    counters: dict[Any, Any] = collections.defaultdict(itertools.count)
    return {(name, next(counters[name])): item for name, item in named}
