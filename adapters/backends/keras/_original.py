"""The user's own model, on which they may freeze and unfreeze layers after it was wrapped."""

import collections
import sys
import weakref
from collections.abc import Iterator
from typing import Any, TypeAlias

import keras

from adapters._core.paths import join
from adapters._core.ties import Origin
from adapters.backends.keras._copy import Copy
from adapters.backends.keras._paths import layer_paths, weight_paths

Part: TypeAlias = keras.Layer | keras.Variable


class Original:
    """Holds only weak references, so that it keeps none of the user's arrays alive.

    Attributes:
        origins: Each weight's `Origin` by path. A variable's one weak reference stands for it.
    """

    def __init__(self, model: keras.Layer) -> None:
        self._weights = {join(*path): weakref.ref(w) for path, w in weight_paths(model).items()}
        self._parts = {key: weakref.ref(part) for key, part in _parts(model).items()}
        self.origins = {path: Origin(ref) for path, ref in self._weights.items()}

    def __getstate__(self) -> dict[str, str]:
        """A pickle leaves out the user's model, and keeps only which weights are tied."""
        return {path: str(id(origin.weight)) for path, origin in self.origins.items()}

    def __setstate__(self, state: dict[str, str]) -> None:
        self._weights, self._parts = {}, {}
        self.origins = {path: Origin(sys.intern(number)) for path, number in state.items()}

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
