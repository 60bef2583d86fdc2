"""How one compiled call goes through several batches of a block."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.trees import Array, PyTree, select, static
from adapters._runtime.fusing import Plan

C = TypeVar("C")

# The compiler would take apart a loop of one trip, and its results might differ in the last bit.
_FEWEST_TRIPS = 2


class Carry(NamedTuple):
    """What goes from call to call.

    In training, `failed` is -1, or `len(FAULTS) * batch + fault` for the step that was not finite.
    `recent` holds the totals of each window of batches since a log. In testing, `changed` holds
    what the module has done to its states.
    """

    totals: PyTree
    failed: PyTree = None
    changed: PyTree = None
    recent: tuple[PyTree, ...] = ()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Span:
    """The batches of one call.

    Attributes:
        numbers: The first batch's place in the block, the place after the last, and what turns a
            place into the batch's number in the pass.
        trips: The length that is compiled into the loop, or None for a loop of any length.
    """

    numbers: Array
    trips: int | None = static()

    def __len__(self) -> int:
        return int(self.numbers[1] - self.numbers[0])

    def in_pass(self, place: Array) -> Array:
        return self.numbers[2] + place


def spans(plan: Plan, part: range, done: int) -> list[Span]:
    """The calls for a part of a block, whose first batch is number `done` of the pass."""
    found, start = [], part.start
    while start < part.stop:
        trips = plan.trips if plan.fused else 1
        if plan.fused and trips and part.stop - start < trips:
            trips = _FEWEST_TRIPS
        stop = min(start + (trips or len(part)), part.stop)
        found.append(Span(np.array([start, stop, done - part.start], np.int32), trips))
        start = stop
    return found


def through(
    span: Span,
    one: Callable[[Array, C], tuple[C, PyTree]],
    first: C,
    goes_on: Callable[[C], Array] | None = None,
    room: PyTree = None,
) -> tuple[C, PyTree]:
    """Inside a program, scan `one(place, carried)` over the batches, and stack its outputs.

    Once `goes_on` says no, nothing changes any more. A loop of any length stacks into `room`.
    """
    start, stop = span.numbers[0], span.numbers[1]

    def is_live(place: Array, carried: C) -> Array:
        return (place < stop) & (True if goes_on is None else goes_on(carried))

    def unknown_trip(loop: tuple[Array, C, PyTree]) -> tuple[Array, C, PyTree]:
        place, (carried, output) = loop[0], one(*loop[:2])
        stacked = jax.tree.map(functools.partial(_stored, place - start), loop[2], output)
        return place + 1, carried, stacked

    def known_trip(carried: C, place: Array) -> tuple[C, PyTree]:
        new, output = one(jnp.minimum(place, stop - 1), carried)
        return select(is_live(place, carried), new, carried), output

    if span.trips is None:
        loop = start, first, room
        return jax.lax.while_loop(lambda loop: is_live(*loop[:2]), unknown_trip, loop)[1:]
    if span.trips > 1:
        return jax.lax.scan(known_trip, first, start + jnp.arange(span.trips, dtype=start.dtype))
    last, output = one(start, first) if goes_on is None else known_trip(first, start)
    return last, jax.tree.map(lambda leaf: leaf[None], output)


def _stored(place: Array, room: jax.Array, output: jax.Array) -> jax.Array:
    """Unlike `at`, this spends nothing on checking the index."""
    return jax.lax.dynamic_update_index_in_dim(room, output, place, 0, allow_negative_indices=False)
