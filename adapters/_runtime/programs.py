"""The compiled loops that test and predict on a block of batches of one shape."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.batch import Batch
from adapters._core.keys import fold
from adapters._core.trees import Array, Preds, PyTree, Shapes, nbytes
from adapters._data.source import Block, capacity
from adapters._runtime import output_axes
from adapters._runtime.live_state import Changes, Leaves, LiveState, changes, overlaid
from adapters._runtime.looping import Carry, Span, spans, through
from adapters._runtime.output_axes import Axes
from adapters._runtime.rows import Rows
from adapters._runtime.traced import Inputs, Settings, Traced
from adapters._runtime.training import TrainProgram
from adapters._step.report import Report
from adapters._step.state import TrainState
from adapters._step.steps import Steps
from adapters._step.tallies import tally_of

_OUTPUT_BYTES = 2**24


class StackedOutputs(NamedTuple):
    """Room for the outputs of several batches, how many are `filled` in, and the shapes of one."""

    outputs: Preds
    filled: int
    shapes: Shapes
    split: Rows

    def on_host(self) -> Preds:
        def one(leaf: jax.Array) -> np.ndarray:
            part = np.asarray(leaf)[: self.filled]
            # A view of a mostly empty buffer would keep all of it alive.
            return part.copy() if 2 * self.filled < len(leaf) else part

        return self.split.returned(jax.tree.map(one, self.outputs), self.shapes, 1)


class TestProgram:
    """Adds batches to the totals of a pass."""

    def __init__(self, steps: Steps, settings: Settings, inputs: Inputs) -> None:
        def step(state: TrainState, batch: Batch, number: Array) -> tuple[Changes, Report]:
            report = steps.test(_with_own_key(state, number), batch)
            changed = changes(state, report.states, steps.recipe.allow)
            return changed, dataclasses.replace(report, states=None)

        self.traced = traced = Traced(step, settings, inputs)
        places, self.report = traced.shapes
        self.tally = tally = tally_of(self.report)
        self.pace = settings.pace(traced.plan.steps)
        self.start: Carry = settings.placement.replicate(Carry(tally.empty, changed={}))

        def test(leaves: Leaves, totals: PyTree, data: Batch, picks: Array, span: Span) -> PyTree:
            def one(i: Array, loop: tuple[Changes, PyTree]) -> tuple[tuple[Changes, PyTree], None]:
                batch = traced.batch(data, picks, i)
                changed, report = traced.call(overlaid(leaves, loop[0]), batch, span.in_pass(i))
                return (changed, tally.add(loop[1], report)), None

            unchanged: Changes = {place: leaves[place] for place in places}
            return through(span, one, (unchanged, totals))[0]

        of_changes = {place: traced.leaves[place].sharding for place in places}
        self._loop = settings.compile(test, (of_changes, settings.placement.replicated))

    def run(self, state: LiveState, carry: Carry, block: Block, part: range, done: int) -> Carry:
        """Score a part of the block, whose first batch is number `done` of the pass."""
        for span in spans(self.traced.plan, part, done):
            arguments = carry.totals, *block.operands, span
            changed, totals = state.call(self._loop, *arguments, changed=carry.changed)
            carry = Carry(totals, changed=carry.changed | changed)
        return carry


class PredictProgram:
    """Gives the module's outputs.

    Attributes:
        is_checked: Whether a batch has passed the engine's checks on its way to `direct`.
        is_as_given: Whether `axes` has shown that joining a lone batch changes no output.
        row_shapes: Equal for programs that differ only in their rows, and so share `axes`.
    """

    def __init__(self, steps: Steps, settings: Settings, inputs: Inputs) -> None:
        def step(state: TrainState, batch: Batch, number: Array) -> tuple[Changes, Preds]:
            preds, states = steps.predict(_with_own_key(state, number), Batch(batch.x))
            return changes(state, states, steps.recipe.allow), preds

        self.traced = traced = Traced(step, settings, inputs)
        places, self._shapes = traced.shapes
        shapes, split, rows, inputs_shapes = self._shapes, traced.split, traced.rows, inputs.batch.x
        most = capacity(nbytes(shapes), _OUTPUT_BYTES, traced.plan.steps)
        self.pace = settings.pace(most)
        self.is_checked = self.is_as_given = False
        self._settings = settings
        self._axes: list[Axes] | None = None
        ranks = (leaf.ndim for leaf in jax.tree.leaves(shapes))
        self.row_shapes = *(leaf.shape[1:] for leaf in jax.tree.leaves(inputs_shapes)), *ranks

        def direct(leaves: Leaves, x: PyTree) -> tuple[Changes, Preds]:
            batch = split.arrived(Batch(jax.tree.map(jnp.asarray, x)), Batch(inputs_shapes))
            changed, preds = traced.call(leaves, batch, np.int32(0))
            return changed, split.leaving(preds, rows)

        def predict(leaves: Leaves, data: Batch, span: Span) -> tuple[Changes, Preds]:
            def one(i: Array, changed: Changes) -> tuple[Changes, Preds]:
                batch = traced.batch(data, None, i)
                changed, preds = traced.call(overlaid(leaves, changed), batch, span.in_pass(i))
                return changed, split.leaving(preds, rows)

            first: Changes = {place: leaves[place] for place in places}
            length = min(most, len(jax.tree.leaves(data)[0]))
            if span.trips or length == 1:
                return through(dataclasses.replace(span, trips=span.trips or 1), one, first)
            padded = jax.eval_shape(lambda preds: split.leaving(preds, rows), shapes)
            room = jax.tree.map(lambda s: jnp.zeros((length, *s.shape), s.dtype), padded)
            return through(span, one, first, room=room)

        of_changes = {place: traced.leaves[place].sharding for place in places}
        self._direct = settings.compile(direct, (of_changes, split.of_outputs(shapes, rows)))
        self._loop = settings.compile(predict, (of_changes, split.of_outputs(shapes, rows, 1)))

    def axes(self, state: LiveState, example: Callable[[], Batch]) -> list[Axes]:
        """How each output follows the batch. An eager step shows that by running on `example()`."""
        if self._axes is None and self.traced.jaxpr is not None:
            self._axes = output_axes.from_traces(self.traced)
        elif self._axes is None:
            step = self._settings.uncompiled(self.traced.flat_step)
            run = functools.partial(state.call, step)
            self._axes = output_axes.from_runs(self.traced, run, jax.device_put(example()))
        self.is_as_given = all(own.is_as_given for own in self._axes)
        return self._axes

    def direct(self, state: LiveState, x: PyTree) -> tuple[Changes, Preds]:
        """The outputs of one batch, with no loop."""
        changed, outputs = state.call(self._direct, x)
        if isinstance(outputs, jax.Array) and outputs.shape == self._shapes.shape:
            return changed, np.array(outputs)
        return changed, self.traced.split.returned(jax.tree.map(np.array, outputs), self._shapes)

    def run(
        self, state: LiveState, changed: Changes, block: Block, part: range, done: int
    ) -> tuple[Changes, list[StackedOutputs]]:
        """The outputs for a part of the block, whose first batch is number `done` of the pass."""
        outputs = []
        for span in spans(self.traced.plan, part, done):
            new, stacked = state.call(self._loop, block.operands[0], span, changed=changed)
            changed = changed | new
            outputs.append(StackedOutputs(stacked, len(span), self._shapes, self.traced.split))
        return changed, outputs


Program: TypeAlias = TrainProgram | TestProgram | PredictProgram


def _with_own_key(state: TrainState, number: Array) -> TrainState:
    """Without training, the step never moves: its number gives each batch a key of its own."""
    return state.replace(rng=fold(state.rng, number))
