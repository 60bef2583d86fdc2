"""A step, traced once for one batch shape. Every program that runs it shares that trace."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from adapters._core.batch import Batch, count_rows
from adapters._core.compat import cached_property
from adapters._core.devices import is_large, on_cpu, platform
from adapters._core.trees import Array, PyTree, select, shapes_of, static
from adapters._jaxpr.analysis import calls_python, equations
from adapters._jaxpr.memory import peak_bytes
from adapters._jaxpr.rewrite import has_other_layout, with_channels_last
from adapters._runtime import steps_per_call
from adapters._runtime.state_store import FrozenLeaves, Leaves
from adapters._runtime.steps_per_call import CallPlan
from adapters._sharding.placement import Function, Placement, shapes_in_place
from adapters._step.report import Report
from adapters._step.state import TrainState

T = TypeVar("T")

_ESCAPED = (
    "A value escaped from a JAX transform (jit, vmap, scan, checkpoint or grad) in the module or "
    "the loss, as when a layer changes its state inside one. Use your framework's own form of that "
    "transform, or call the layer outside it. For jax.checkpoint, pass Model(..., remat=True)."
)
_TRUSTED_INDEX: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Settings(NamedTuple):
    """How steps are run, as opposed to what they compute."""

    placement: Placement
    steps_per_execution: int | str
    eager: bool

    def compile(self, f: Function[T], shardings: PyTree, donate: Sequence[int] = ()) -> Function[T]:
        """`f` as a program whose results have these shardings."""
        return self.uncompiled(f) if self.eager else self.placement.jit(f, shardings, donate)

    def uncompiled(self, f: Function[T]) -> Function[T]:
        def run(*arguments: PyTree) -> T:
            with self.placement.entered(), jax.disable_jit():
                return f(*arguments)

        return run

    def pace(self, plan: CallPlan, most: int) -> steps_per_call.Pace:
        # Processes must cut their calls alike, so they cannot each watch a clock.
        alone = self.placement.processes.count == 1
        return steps_per_call.Pace(plan, most, timed=alone and self.steps_per_execution == "auto")


class Inputs(NamedTuple):
    """The shapes of a state and a batch.

    An eager step cannot be traced. `rehearse(step)` runs it once on real arrays, without effect.
    """

    state: TrainState
    batch: Batch
    rehearse: Callable[[Callable[..., Any]], Any] | None = None
    fixed: FrozenLeaves = FrozenLeaves()
    has_members: bool = False

    @property
    def is_large(self) -> bool:
        """Whether a second copy of what training changes would matter."""
        return is_large(self.fixed.partition(jax.tree.leaves(self.state))[0])


class Unstacked(Batch):
    """The data of a block of one step, without an axis for the steps."""


class Traced(Generic[T]):
    """`step(state, batch, number)`, where `number` counts the batches of a pass.

    Attributes:
        flat_step: The step, as a function of the state's leaves.
        call: The same, for use in a program: it does not trace the step again.
        leaves: The shapes and shardings of the state's leaves.
        batch_shapes: The shapes of the batch, whose `rows` lie as `split` says.
        shapes: The shapes of what the step returns.
        used: Its `jaxpr`, less what only the predictions in a report need. No loop reads those.
    """

    def __init__(
        self,
        step: Callable[[TrainState, Batch, Array], T],
        settings: Settings,
        inputs: Inputs,
        trains: bool = False,
    ) -> None:
        self._placement = placement = settings.placement
        self.leaves, structure = jax.tree.flatten(shapes_in_place(inputs.state, placement))
        self.batch_shapes, self.rows = inputs.batch, count_rows(inputs.batch)
        self.split = placement.rows(inputs.state.params, inputs.state.states)

        def flat_step(leaves: Leaves, batch: Batch, number: Array) -> T:
            return step(jax.tree.unflatten(structure, leaves), batch, number)

        self.flat_step = flat_step
        self.call: Callable[..., PyTree]
        self.shapes: T
        self.jaxpr: ClosedJaxpr | None = None
        self.used: ClosedJaxpr | None = None
        if settings.eager and inputs.rehearse:
            self.call, self.plan, self.calls_python = flat_step, steps_per_call.EAGER, False
            self.shapes = shapes_of(inputs.rehearse(settings.uncompiled(flat_step)))
        else:
            results: list[Any] = []

            # JAX's caches keep the structure of a jitted function's result for good, and that of
            # a `Report` holds the user's losses and metrics, with all that they refer to.
            def result_leaves(leaves: Leaves, batch: Batch, number: Array) -> Leaves:
                flat, result = jax.tree.flatten(flat_step(leaves, batch, number))
                results[:] = [result]
                return flat

            call = jitted = jax.jit(result_leaves)
            arguments = self._arguments(inputs.batch)
            traced = jitted.trace(*arguments)
            if len(traced.jaxpr.in_avals) > len(jax.tree.leaves(arguments)):
                raise ValueError(_ESCAPED)
            self.jaxpr, self.shapes = traced.jaxpr, results[0].unflatten(traced.out_info)
            requested, large = settings.steps_per_execution, trains and inputs.is_large
            if on_cpu() and any(has_other_layout(e) for e, _ in equations(traced.jaxpr)):
                call = jax.jit(lambda *given: with_channels_last(lambda: jitted(*given)))
                traced = call.trace(*arguments)
            self.call = lambda *given: results[0].unflatten(call(*given))
            self.used = _without_preds(traced.jaxpr, self.shapes)
            self.plan = steps_per_call.choose(self.used, platform(), requested, large)
            self.calls_python = calls_python(traced.jaxpr)

    @cached_property
    def working_bytes(self) -> int:
        """Roughly the most memory that a step needs beside its arguments."""
        return 0 if self.used is None else peak_bytes(self.used)

    def again(self, batch: Batch) -> jax.stages.Traced:
        """A new trace, for a batch of these shapes. An eager step may not allow one."""
        return jax.jit(lambda *given: self.flat_step(*given)).trace(*self._arguments(batch))

    def _arguments(self, batch: Batch) -> tuple[PyTree, ...]:
        """What to trace the step with, for a batch of these shapes."""
        others, whole = (batch, jax.ShapeDtypeStruct((), jnp.int32)), self._placement.replicated
        return self.leaves, *jax.tree.map(lambda s: s.update(sharding=whole), others)

    def batch(self, data: Batch, picks: Array | None, i: Array) -> Batch:
        """Inside a program, batch `i` of a block that was sent."""
        if isinstance(data, Unstacked):
            return Batch(*data)
        if picks is None:
            return self.arrived(jax.tree.map(lambda leaf: jnp.asarray(leaf)[i], data))
        rows = jnp.asarray(picks)[i]
        return jax.tree.map(lambda leaf: leaf.at[rows].get(**_TRUSTED_INDEX), data)

    def arrived(self, batch: Batch) -> Batch:
        """Inside a program, one batch that was sent."""
        return self.split.arrived(batch, self.batch_shapes)

    def in_place(self, leaves: Leaves) -> Leaves:
        """Inside a program, new leaves that lie like the old ones."""
        return self._placement.constrain(leaves, [leaf.sharding for leaf in self.leaves])


def _without_preds(program: ClosedJaxpr, shapes: PyTree) -> ClosedJaxpr:
    unread = set(map(id, jax.tree.leaves(shapes[1].preds if isinstance(shapes[1], Report) else ())))
    is_used = [id(leaf) not in unread for leaf in jax.tree.leaves(shapes)]
    if program.effects:
        return program
    return ClosedJaxpr(dce_jaxpr(program.jaxpr, is_used, instantiate=True)[0], program.consts)


C = TypeVar("C")


class Carry(NamedTuple):
    """What goes from call to call.

    In training, `failed` is -1, or `len(FAULTS) * batch + fault` for the step that was not finite.
    `recent` holds the totals of each window of batches since a log. In testing, `changed` holds
    what the module has done to its states, and `gathered` what each call has left for the host.
    """

    totals: PyTree
    failed: PyTree = None
    changed: PyTree = None
    recent: tuple[PyTree, ...] = ()
    gathered: tuple[PyTree, ...] = ()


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


def spans(pace: steps_per_call.Pace, part: range, done: int) -> list[Span]:
    """The calls for a part of a block, whose first batch is number `done` of the pass."""
    found, start = [], part.start
    for trips in pace.loops(len(part)) if part else ():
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


def stacking(
    span: Span, one: Callable[[Array, C], tuple[C, PyTree]], first: C, like: PyTree, length: int
) -> tuple[C, PyTree]:
    """`through`, for up to `length` batches whose outputs have the shapes `like`."""
    if span.trips or length == 1:
        return through(dataclasses.replace(span, trips=span.trips or 1), one, first)
    room = jax.tree.map(lambda shape: jnp.zeros((length, *shape.shape), shape.dtype), like)
    return through(span, one, first, room=room)


def _stored(place: Array, room: jax.Array, output: jax.Array) -> jax.Array:
    """Unlike `at`, this spends nothing on checking the index."""
    return jax.lax.dynamic_update_index_in_dim(room, output, place, 0, allow_negative_indices=False)
