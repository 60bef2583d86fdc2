"""The compiled loops that train, test and predict on a block of batches of one shape."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.batch import Batch
from adapters._core.keys import as_key
from adapters._core.trees import Array, Preds, PyTree, nbytes, select
from adapters._data.source import Block, capacity
from adapters._runtime import fusing
from adapters._runtime.fixed import Fixed
from adapters._runtime.live_state import Changes, Leaves, LiveState, changes, overlaid
from adapters._runtime.placement import Placement
from adapters._runtime.traced import Inputs, Settings, Traced
from adapters._scoring.readings import Reading
from adapters._step.report import Report
from adapters._step.state import TrainState
from adapters._step.steps import Steps
from adapters._step.totals import Tally

Stacked = tuple[int, Preds]
"""How many batches are filled in, and room for the outputs of several."""

_OUTPUT_BYTES = 2**24


class Carry(NamedTuple):
    """What goes from call to call. In training, `failed` is -1 or the batch that was not finite.

    `recent` are further totals, each of the batches since some log. In testing, `changed` holds
    what the module has done to its states.
    """

    totals: PyTree
    failed: PyTree = None
    changed: PyTree = None
    recent: tuple[PyTree, ...] = ()


class TrainProgram:
    """Learns from batches, and stops at the first whose loss is not finite."""

    def __init__(self, steps: Steps, settings: Settings, inputs: Inputs) -> None:
        def step(state: TrainState, batch: Batch, number: Array) -> tuple[Leaves, Report]:
            state, report = steps.train(state, batch)
            return jax.tree.leaves(state), report

        self.traced = traced = Traced(step, settings, inputs)
        self.report = traced.shapes[1]
        self.tally = Tally(self.report)
        self.pace = _pace(settings, traced.plan.steps)
        self._placement = placement = settings.placement
        self._fixed = fixed = inputs.fixed
        self.start: Carry = placement.replicate(Carry(self.tally.empty, np.int32(-1)))
        loop = _train_loop(traced, fixed, self.tally, placement, steps.recipe.skips)
        shardings = fixed.apart(traced.shardings)[0], placement.replicated
        self._loop = settings.compile(loop, shardings, donate=(0,))
        self._calls_python = traced.jaxpr is not None and fusing.calls_python(traced.jaxpr)
        self._proven = settings.eager  # A first call may fail for lack of memory.

    def run(self, state: LiveState, carry: Carry, block: Block, part: range, done: int) -> Carry:
        """Train on a part of the block, whose first batch is number `done` of the pass."""
        for span in self.traced.spans(part, done):
            may_fail = self._calls_python or not self._proven
            carry = state.run(self._loop, carry, block.data, block.picks, span, may_fail=may_fail)
            self._proven = True
        return carry

    def lowered(self) -> jax.stages.Lowered:
        """One step as `fit` would compile it, from shapes alone."""

        def train(moving: Leaves, still: Leaves, *rest: PyTree) -> tuple[Leaves, list[Reading]]:
            leaves, report = self.traced.call(self._fixed.together(moving, still), *rest)
            leaves = self._placement.constrain(leaves, self.traced.shardings)
            return self._fixed.apart(leaves)[0], report.readings

        leaves, *rest = self.traced.arguments
        return jax.jit(train, donate_argnums=0).lower(*self._fixed.apart(leaves), *rest)


def _train_loop(
    traced: Traced[tuple[Leaves, Report]],
    fixed: Fixed,
    tally: Tally,
    placement: Placement,
    skips: bool,
) -> Callable[..., tuple[Leaves, Carry]]:
    def train(
        moving: Leaves, still: Leaves, carry: Carry, data: Batch, picks: Array, span: Array
    ) -> PyTree:
        def one(loop: PyTree) -> PyTree:
            i, moving, (totals, failed, _, recent) = loop
            batch = traced.batch(data, picks, i)
            leaves, report = traced.call(fixed.together(moving, still), batch, i)
            totals, *recent = (tally.add(own, report, report.finite) for own in (totals, *recent))
            failed = failed if skips else jnp.where(report.finite, failed, span[2] + i)
            carry = Carry(totals, failed, recent=tuple(recent))
            return i + 1, fixed.apart(placement.constrain(leaves, traced.shardings))[0], carry

        def goes_on(loop: PyTree) -> jax.Array:
            return (loop[0] < span[1]) & (loop[2].failed < 0)

        first = span[0], moving, carry
        if traced.plan.fused:
            return jax.lax.while_loop(goes_on, one, first)[1:]
        # Calls that were already sent off when a step failed must change nothing.
        return (one(first) if skips else select(goes_on(first), one(first), first))[1:]

    return train


class TestProgram:
    """Adds batches to the totals of a pass."""

    def __init__(self, steps: Steps, settings: Settings, inputs: Inputs) -> None:
        def step(state: TrainState, batch: Batch, number: Array) -> tuple[Changes, Report]:
            report = steps.test(_with_own_key(state, number), batch)
            return changes(state, report.states), dataclasses.replace(report, states=None)

        self.traced = traced = Traced(step, settings, inputs)
        places, self.report = traced.shapes
        self.tally = tally = Tally(self.report)
        self.pace = _pace(settings, traced.plan.steps)
        self.start: Carry = settings.placement.replicate(Carry(tally.empty, changed={}))

        def test(leaves: Leaves, totals: PyTree, data: Batch, picks: Array, span: Array) -> PyTree:
            def one(i: Array, loop: tuple[Changes, PyTree]) -> tuple[Changes, PyTree]:
                batch = traced.batch(data, picks, i)
                changed, report = traced.call(overlaid(leaves, loop[0]), batch, span[2] + i)
                return changed, tally.add(loop[1], report)

            first: PyTree = {place: leaves[place] for place in places}, totals
            if not traced.plan.fused:
                return one(span[0], first)
            return jax.lax.fori_loop(span[0], span[1], one, first)

        self._loop = settings.compile(test, settings.placement.replicated)

    def run(self, state: LiveState, carry: Carry, block: Block, part: range, done: int) -> Carry:
        """Score a part of the block, whose first batch is number `done` of the pass."""
        for span in self.traced.spans(part, done):
            arguments = carry.totals, block.data, block.picks, span
            changed, totals = state.call(self._loop, *arguments, changed=carry.changed)
            carry = Carry(totals, changed=carry.changed | changed)
        return carry


class PredictProgram:
    """Gives the module's outputs. `direct(leaves, x)` gives those of one batch, with no loop."""

    def __init__(self, steps: Steps, settings: Settings, inputs: Inputs) -> None:
        def step(state: TrainState, batch: Batch, number: Array) -> tuple[Changes, Preds]:
            preds, states = steps.predict(_with_own_key(state, number), Batch(batch.x))
            return changes(state, states), preds

        self.traced = traced = Traced(step, settings, inputs)
        places, shapes = traced.shapes
        most = capacity(nbytes(shapes), _OUTPUT_BYTES, traced.plan.steps)
        self.pace = _pace(settings, most)
        self.has_rows = all(a.shape[:1] == (traced.rows,) for a in jax.tree.leaves(shapes))

        def direct(leaves: Leaves, x: PyTree) -> Preds:
            return traced.call(leaves, Batch(jax.tree.map(jnp.asarray, x)), np.int32(0))[1]

        def predict(leaves: Leaves, data: Batch, span: Array) -> tuple[Changes, Preds]:
            def one(i: Array, changed: Changes) -> tuple[Changes, Preds]:
                batch = traced.batch(data, None, i)
                return traced.call(overlaid(leaves, changed), batch, span[2] + i)

            def fill(i: Array, loop: tuple[Changes, Preds]) -> tuple[Changes, Preds]:
                changed, new = one(i, loop[0])
                return changed, jax.tree.map(lambda a, b: a.at[i - span[0]].set(b), loop[1], new)

            length = min(most, len(jax.tree.leaves(data)[0]))
            if not traced.plan.fused or length == 1:
                changed, preds = one(span[0], {})
                return changed, jax.tree.map(lambda leaf: leaf[None], preds)
            empty = jax.tree.map(lambda s: jnp.zeros((length, *s.shape), s.dtype), shapes)
            first = {place: leaves[place] for place in places}, empty
            return jax.lax.fori_loop(span[0], span[1], fill, first)

        self.direct = settings.compile(direct, settings.placement.replicated)
        self._loop = settings.compile(predict, settings.placement.replicated)

    def run(
        self, state: LiveState, changed: Changes, block: Block, part: range, done: int
    ) -> tuple[Changes, list[Stacked]]:
        """The outputs for a part of the block, whose first batch is number `done` of the pass."""
        outputs = []
        for span in self.traced.spans(part, done):
            new, stacked = state.call(self._loop, block.data, span, changed=changed)
            changed = changed | new
            outputs.append((span[1] - span[0], stacked))
        return changed, outputs


Program: TypeAlias = TrainProgram | TestProgram | PredictProgram


def flush_program(
    steps: Steps, settings: Settings, like: TrainState, fixed: Fixed
) -> Callable[[TrainState], TrainState]:
    """`steps.flush`, compiled for states like this one. It leaves the fixed arrays uncopied."""
    shardings: list[Any] = settings.placement.of_state(like)
    moved = settings.compile(
        lambda state: fixed.apart(jax.tree.leaves(steps.flush(state)))[0], fixed.apart(shardings)[0]
    )

    def flush(state: TrainState) -> TrainState:
        leaves, structure = jax.tree.flatten(state)
        return jax.tree.unflatten(structure, fixed.together(moved(state), fixed.apart(leaves)[1]))

    return flush


def _with_own_key(state: TrainState, number: Array) -> TrainState:
    """Without training, the step never moves: its number gives each batch a key of its own."""
    return state.replace(rng=jax.random.fold_in(as_key(state.rng), number))


def _pace(settings: Settings, most: int) -> fusing.Pace:
    # Processes must cut their calls alike, so they cannot each watch a clock.
    alone = settings.placement.peers.count == 1
    return fusing.Pace(most, timed=alone and settings.steps_per_execution == "auto")
