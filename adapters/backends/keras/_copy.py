"""Copies of Keras's objects, on which Keras is free to write."""

import copy
import enum
import functools
from types import CellType, FunctionType, MethodType
from typing import Any

import jax
import jax.numpy as jnp
import keras

from adapters.backends.keras._private import has_value, outside_scope, repair_copied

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
