"""Names for a Keras model's layers and weights that do not depend on the process."""

import re
import sys
from collections.abc import Collection
from typing import Any, TypeAlias

import keras

from adapters._core.paths import unused_name
from adapters.backends._weights import Path
from adapters.backends.keras._private import layers_of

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
