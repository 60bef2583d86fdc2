"""Moving weights between nested dicts and the objects of frameworks that hold their own."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp

from adapters._core.injection import Request
from adapters._core.paths import by_path, join
from adapters._core.trees import (
    Params,
    PyTree,
    Shapes,
    is_array,
    require_fit,
    shapes_of,
    with_zeros,
)

Path = tuple[str, ...]
T = TypeVar("T")


def nested(flat: Mapping[Path, Any]) -> dict[str, Any] | None:
    """Weights as dicts within dicts, or None if there are none."""
    tree: dict[str, Any] = {}
    for path, leaf in flat.items():
        node = tree
        for name in path[:-1]:
            node = node.setdefault(name, {})
        node[path[-1]] = leaf
    return tree or None


def shallow_copy(tree: PyTree) -> PyTree:
    """New containers around the same leaves, for a receiver who may write into them."""
    return jax.tree.map(lambda leaf: leaf, tree)


def matched(what: str, tree: PyTree, slots: Mapping[Path, Any]) -> dict[Path, Any]:
    """The leaf of `tree` for each slot, checked against the slot's shape."""
    given = by_path(tree)
    require_fit(what, given, {join(*path): slot for path, slot in slots.items()})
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
            args, kwargs = with_zeros(self._pickled.pop(0))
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
