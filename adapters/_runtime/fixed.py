"""The arrays of a state that training never changes, which are neither donated nor copied."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp

from adapters._core.paths import by_path, join
from adapters._core.trees import Params, States, wide_dtype
from adapters._step.state import TrainState

T = TypeVar("T")

_equal = jax.jit(jnp.array_equal)


class Fixed(NamedTuple):
    """The places of the fixed arrays among the state's leaves."""

    places: frozenset[int] = frozenset()

    def partition(self, leaves: list[T]) -> tuple[list[T], list[T]]:
        """The leaves that training changes, and the fixed ones."""
        if not self.places:
            return leaves, []
        moving = [leaf for place, leaf in enumerate(leaves) if place not in self.places]
        return moving, [leaves[place] for place in sorted(self.places)]

    def combine(self, moving: list[T], fixed: list[T]) -> list[T]:
        """The inverse of `partition`."""
        if not self.places:
            return moving
        parts = iter(moving), iter(fixed)
        return [next(parts[place in self.places]) for place in range(len(moving) + len(fixed))]


class Frozen(Protocol):
    """What says which params are frozen, and which states are held with them."""

    def frozen(self, params: Params) -> set[str]: ...

    def held(self, params: Params, states: States) -> set[str]: ...


def frozen_paths(freeze: Frozen, state: TrainState) -> list[str]:
    """The frozen params, and the states of their layers, as paths of the whole state."""
    params, states = freeze.frozen(state.params), freeze.held(state.params, state.states)
    return sorted([*(join("params", p) for p in params), *(join("states", p) for p in states)])


def share_averages(leaves: list[Any], places: Mapping[str, int], frozen: Iterable[str]) -> Fixed:
    """Let each frozen weight be its own average where the two are equal, and widen the others.

    They differ only if the weight was frozen later. Then its average goes on moving towards it.
    """
    fixed = {places[path] for path in frozen if path in places}
    for average, weight in _averages(places):
        if weight in fixed and _is_same(leaves[average], leaves[weight]):
            leaves[average] = leaves[weight]
            fixed.add(average)
        elif leaves[average].dtype != (wide := wide_dtype(leaves[weight])):
            leaves[average] = leaves[average].astype(wide)
    return Fixed(frozenset(fixed))


def fixed_in_new_state(freeze: Frozen, state: TrainState) -> Fixed:
    """What is fixed in a new state of these shapes."""
    frozen = set(frozen_paths(freeze, state))
    paths = enumerate(by_path(state))
    return Fixed(frozenset(place for place, path in paths if path.removeprefix("ema_") in frozen))


def _averages(places: Mapping[str, int]) -> Sequence[tuple[int, int]]:
    names = (path for path in places if path.partition("/")[0] == "ema_params")
    return [(places[path], places[path.removeprefix("ema_")]) for path in names]


def _is_same(a: jax.Array, b: jax.Array) -> bool:
    return a is b or bool(_equal(a, b))
