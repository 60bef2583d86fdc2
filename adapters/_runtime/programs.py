"""The compiled loop that trains, and how a call that fails leaves the state whole.

The state's arrays are donated even to a call that fails, as the first may for lack of memory, and
any may if the step calls Python. A small state is then simply given as a copy. A large one is never
held twice: the memory is tried first, and Python runs in a call to which nothing is donated.

On a CPU, to check each gradient would add a third to a tiny step. So a tiny state is not donated,
and is checked once for each call. If it is spoiled, the steps before the one at fault run again.
"""

import bisect
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.batch import Batch
from adapters._core.devices import on_cpu, require_room
from adapters._core.paths import by_path
from adapters._core.trees import Array, Preds, PyTree, Shapes, fold, nbytes, stream_number
from adapters._data.source import Block, capacity
from adapters._jaxpr.analysis import is_callback
from adapters._jaxpr.memory import split_after
from adapters._runtime import output_axes
from adapters._runtime.output_axes import Axes
from adapters._runtime.state_store import (
    Changes,
    FrozenLeaves,
    Leaves,
    StateStore,
    changes,
    overlaid,
)
from adapters._runtime.traced_step import (
    Carry,
    Inputs,
    Settings,
    Span,
    Traced,
    spans,
    stacking,
    through,
)
from adapters._scoring.weighting import BatchSums
from adapters._sharding.batches import Rows
from adapters._step import guard
from adapters._step.report import FAULTS, Accumulator, Report
from adapters._step.state import TrainState
from adapters._step.steps import Steps

Undo = Callable[[], Carry]

_CHEAP_TO_COPY = 4 * 2**20  # Above so many bytes, a step checks its gradients for less.


class Donating:
    """`f(moving, fixed, *arguments)`, compiled to give new moving leaves and one more result."""

    def __init__(
        self, f: Callable[..., PyTree], settings: Settings, inputs: Inputs, donates: bool = True
    ) -> None:
        of_state: list[Any] = settings.placement.of_state(inputs.state)
        shardings = inputs.fixed.partition(of_state)[0], settings.placement.replicated
        self.program: Any = settings.compile(f, shardings, donate=(0,) * donates)
        self._is_large, self._is_compiled = inputs.is_large, not settings.eager

    def run(self, state: StateStore, *arguments: PyTree, first: bool, may_fail: bool) -> PyTree:
        """Update the state. If it is small, a `first` call or one that `may_fail` gets a copy."""
        if self._is_compiled and self._is_large:
            return state.run(self._after_trying_memory if first else self.program, *arguments)
        return state.run(self.program, *arguments, spare=self._is_compiled and (first or may_fail))

    def _after_trying_memory(self, moving: Leaves, *rest: PyTree) -> PyTree:
        # The call finds this compiled program in JAX's cache.
        if needs := self.program.lower(moving, *rest).compile().memory_analysis():
            require_room(needs.temp_size_in_bytes, moving[0].sharding.addressable_devices)
        return self.program(moving, *rest)


class TrainProgram:
    """Learns from batches, and stops at the first that is not finite."""

    name = "train"

    def __init__(self, steps: Steps, settings: Settings, inputs: Inputs) -> None:
        def step(state: TrainState, batch: Batch, number: Array) -> tuple[Leaves, Report]:
            token = guard.checked_later.set(rolls_back)
            try:
                state, report = steps.train(state, batch)
            finally:
                guard.checked_later.reset(token)
            return jax.tree.leaves(state), report

        config, paths = steps.step_config, inputs.fixed.partition(list(by_path(inputs.state)))[0]
        rolls_back = _rolls_back(steps, settings, inputs)
        watched = guard.Watched.of(config, inputs.state, paths) if rolls_back else None
        self.traced = traced = Traced(step, settings, inputs, trains=True)
        self.report = traced.shapes[1]
        self.accumulator = self.report.accumulator()
        self._fixed = inputs.fixed
        self.start: Carry = settings.placement.replicate(
            Carry(self.accumulator.empty, np.int32(-1))
        )
        self._before: Callable[..., Leaves] | None = None
        rest = traced.call
        if inputs.is_large and traced.calls_python:
            before, rest = _python_first(traced)
            self._before = settings.compile(before, None)
        # To undo a step that was sent off after a failed one, a CPU would copy the state.
        self._looks_first = inputs.is_large and (on_cpu() or traced.calls_python)
        skips = steps.step_config.skips
        watches = not (skips or self._looks_first)
        loop = _loop(traced, rest, inputs.fixed, self.accumulator, skips, watches, watched)
        self._loop, self._proven = (
            Donating(loop, settings, inputs, donates=not rolls_back),
            set[int | None](),
        )
        self._rolls_back = rolls_back
        self.pace = settings.pace(traced.plan, traced.plan.steps)

    def run(self, state: StateStore, carry: Carry, block: Block, part: range, done: int) -> Carry:
        """Train on a part of the block, whose first batch is number `done` of the pass."""
        for span in spans(self.pace, part, done):
            if self._looks_first and np.asarray(carry.failed) >= 0:
                break
            arguments = *block.operands, span
            known = []
            if self._before is not None:
                known = jax.block_until_ready(state.call(self._before, *arguments))
            risks = {"first": span.trips not in self._proven, "may_fail": self.traced.calls_python}
            carry = self._loop.run(state, carry, known, *arguments, **risks)
            self._proven.add(span.trips)
        return carry

    def undoing(
        self, state: StateStore, carry: Carry, block: Block, part: range, done: int
    ) -> Undo | None:
        """Before `run`: a function that goes back to the step before one that spoiled the state."""
        if not self._rolls_back:
            return None
        moving, still = state.call(self._fixed.partition)

        def run_to(stop: int) -> tuple[Leaves, Carry]:
            result = moving, carry
            for span in spans(self.pace, range(part.start, stop), done):
                result = self._loop.program(result[0], still, result[1], [], *block.operands, span)
            return result

        def undo() -> Carry:
            count = bisect.bisect(part, False, key=lambda i: bool(run_to(i + 1)[1].failed >= 0))
            fault = int(run_to(part.start + count + 1)[1].failed) % len(FAULTS)
            sound = state.run(lambda *_: run_to(part.start + count))
            return sound._replace(failed=len(FAULTS) * (done + count) + fault)

        return undo

    def lowered(self) -> jax.stages.Lowered:
        """One step as `fit` would compile it, from shapes alone."""
        traced, fixed = self.traced, self._fixed

        def train(moving: Leaves, still: Leaves, batch: Batch) -> tuple[Leaves, list[BatchSums]]:
            leaves = fixed.combine(moving, still)
            leaves, report = traced.call(leaves, traced.arrived(batch), np.int32(0))
            return fixed.partition(traced.in_place(leaves))[0], report.sums

        batch = traced.split.travelling(traced.batch_shapes)
        return jax.jit(train, donate_argnums=0).lower(*fixed.partition(traced.leaves), batch)


def _rolls_back(steps: Steps, settings: Settings, inputs: Inputs) -> bool:
    """Whether to check the state after a call. An ensemble's members each need their own check."""
    checks_itself = steps.step_config.checks_gradients or inputs.has_members
    is_cheap = nbytes(inputs.fixed.partition(jax.tree.leaves(inputs.state))[0]) <= _CHEAP_TO_COPY
    return on_cpu() and is_cheap and not (settings.eager or inputs.is_large or checks_itself)


def flush_program(steps: Steps, settings: Settings, inputs: Inputs) -> Donating:
    """`steps.flush`, for states like this one."""
    structure, fixed = jax.tree.structure(inputs.state), inputs.fixed

    def flush(moving: Leaves, still: Leaves) -> tuple[Leaves, None]:
        state = steps.flush(jax.tree.unflatten(structure, fixed.combine(moving, still)))
        return fixed.partition(jax.tree.leaves(state))[0], None

    return Donating(flush, settings, inputs)


def _loop(
    traced: Traced[tuple[Leaves, Report]],
    step: Callable[..., PyTree],
    fixed: FrozenLeaves,
    accumulator: Accumulator,
    skips: bool,
    watches: bool,
    watched: guard.Watched | None,
) -> Callable[..., tuple[Leaves, Carry]]:
    """The function to compile. With `watches`, calls queued behind a failed step do nothing.

    What is `watched` is checked after the steps, and not by them.
    """

    def train(
        moving: Leaves,
        still: Leaves,
        carry: Carry,
        known: Leaves,
        data: Batch,
        picks: Array | None,
        span: Span,
    ) -> tuple[Leaves, Carry]:
        def one(i: Array, loop: PyTree) -> tuple[tuple[Leaves, Carry], None]:
            moving, (totals, failed, _, recent, _) = loop
            batch = traced.batch(data, picks, i)
            leaves, report = step(fixed.combine(moving, still), batch, i, *known)
            totals, *recent = (
                accumulator.add(own, report, report.finite) for own in (totals, *recent)
            )
            fault = FAULTS.index("step") if report.fault is None else report.fault
            if not skips:
                failed = jnp.where(report.finite, failed, len(FAULTS) * span.in_pass(i) + fault)
            moving = fixed.partition(traced.in_place(leaves))[0]
            return (moving, Carry(totals, failed, recent=tuple(recent))), None

        goes_on = (lambda loop: loop[1].failed < 0) if watches else None
        new, carry = through(span, one, (moving, carry), goes_on)[0]
        if watched is not None:  # Which step it was is left to `undoing`.
            fault = watched.fault(new, moving)
            carry = carry._replace(failed=jnp.where(fault < 0, carry.failed, fault))
        return new, carry

    return train


def _python_first(traced: Traced[PyTree]) -> tuple[Callable[..., Leaves], Callable[..., PyTree]]:
    """A step as far as it calls Python, and the rest of it, which also takes those results."""
    assert traced.jaxpr is not None
    first, second = split_after(traced.jaxpr, is_callback)
    consts, structure = traced.jaxpr.consts, jax.tree.structure(traced.shapes)

    def before(leaves: Leaves, data: Batch, picks: Array | None, span: Span) -> Leaves:
        i = span.numbers[0]
        arguments = jax.tree.leaves((leaves, traced.batch(data, picks, i), i))
        # A callback may give no result, and this call must still be one to wait for.
        return [*jax.core.eval_jaxpr(first, consts, *arguments), i + 1]

    def rest(*arguments: PyTree) -> PyTree:
        results = jax.core.eval_jaxpr(second, consts, *jax.tree.leaves(arguments)[:-1])
        return jax.tree.unflatten(structure, results)

    return before, rest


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

    name = "test"

    def __init__(self, steps: Steps, settings: Settings, inputs: Inputs) -> None:
        def step(state: TrainState, batch: Batch, number: Array) -> tuple[Changes, Report]:
            report = steps.test(with_own_key(state, number), batch)
            changed = changes(state, report.states, steps.step_config.allow)
            return changed, dataclasses.replace(report, states=None)

        self.traced = traced = Traced(step, settings, inputs)
        places, self.report = traced.shapes
        self.accumulator = accumulator = self.report.accumulator()
        like, most = self.report.gathered(), traced.plan.steps
        most = capacity(nbytes(like), _OUTPUT_BYTES, most) if like else most
        self.pace = settings.pace(traced.plan, most)
        self.start: Carry = settings.placement.replicate(Carry(accumulator.empty, changed={}))

        def test(leaves: Leaves, totals: PyTree, data: Batch, picks: Array, span: Span) -> PyTree:
            def one(i: Array, loop: tuple[Changes, PyTree]) -> tuple[PyTree, PyTree]:
                batch = traced.batch(data, picks, i)
                changed, report = traced.call(overlaid(leaves, loop[0]), batch, span.in_pass(i))
                return (changed, accumulator.add(loop[1], report)), report.gathered()

            unchanged: Changes = {place: leaves[place] for place in places}
            if not like:
                return through(span, one, (unchanged, totals), room={})
            length = min(most, len(jax.tree.leaves((picks, data))[0]))
            return stacking(span, one, (unchanged, totals), like, length)

        of_changes = {place: traced.leaves[place].sharding for place in places}
        whole = settings.placement.replicated  # So each process gathers the rows of all.
        self._loop = settings.compile(test, ((of_changes, whole), whole))

    def run(self, state: StateStore, carry: Carry, block: Block, part: range, done: int) -> Carry:
        """Score a part of the block, whose first batch is number `done` of the pass."""
        calls = []
        for span in spans(self.pace, part, done):
            arguments = carry.totals, *block.operands, span
            (changed, totals), gathered = state.call(self._loop, *arguments, changed=carry.changed)
            carry = Carry(totals, changed=carry.changed | changed)
            calls += [StackedOutputs(gathered, len(span), None, Rows())] if gathered else []
        return carry._replace(gathered=tuple(calls))


class PredictProgram:
    """Gives the module's outputs.

    Attributes:
        checked: Whether a batch has passed the engine's checks on its way to `direct`: False is in
            it for one without a seed, and True for one with.
        is_as_given: Whether `axes` has shown that joining a lone batch changes no output.
        row_shapes: Equal for programs that differ only in their rows, and so share `axes`.
    """

    name = "predict"

    def __init__(self, steps: Steps, settings: Settings, inputs: Inputs) -> None:
        def step(state: TrainState, batch: Batch, number: Array) -> tuple[Changes, Preds]:
            preds, states = steps.predict(with_own_key(state, number), Batch(batch.x))
            return changes(state, states, steps.step_config.allow), preds

        self.traced = traced = Traced(step, settings, inputs)
        places, self._shapes = traced.shapes
        shapes, split, rows, inputs_shapes = self._shapes, traced.split, traced.rows, inputs.batch.x
        most = capacity(nbytes(shapes), _OUTPUT_BYTES, traced.plan.steps)
        self.pace = settings.pace(traced.plan, most)
        self.checked, self.is_as_given = set[bool](), False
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
            padded = jax.eval_shape(lambda preds: split.leaving(preds, rows), shapes)
            return stacking(span, one, first, padded, min(most, len(jax.tree.leaves(data)[0])))

        of_changes = {place: traced.leaves[place].sharding for place in places}
        self._direct = settings.compile(direct, (of_changes, split.of_outputs(shapes, rows)))
        self._loop = settings.compile(predict, (of_changes, split.of_outputs(shapes, rows, 1)))

    def axes(self, state: StateStore, example: Callable[[], Batch]) -> list[Axes]:
        """How each output follows the batch. An eager step shows that by running on `example()`."""
        if self._axes is None and self.traced.jaxpr is not None:
            self._axes = output_axes.from_traces(self.traced)
        elif self._axes is None:
            step = self._settings.uncompiled(self.traced.flat_step)
            run = functools.partial(state.call, step)
            self._axes = output_axes.from_runs(self.traced, run, jax.device_put(example()))
        self.is_as_given = all(own.is_as_given for own in self._axes)
        return self._axes

    def direct(self, state: StateStore, x: PyTree, seed: int | None) -> tuple[Changes, Preds]:
        """Start on one batch, with no loop. `on_host` waits for the outputs."""
        return state.call(self._direct, x, changed=seeded(state, seed))

    def on_host(self, outputs: Preds) -> Preds:
        if isinstance(outputs, jax.Array) and outputs.shape == self._shapes.shape:
            return np.array(outputs)
        return self.traced.split.returned(jax.tree.map(np.array, outputs), self._shapes)

    def run(
        self, state: StateStore, changed: Changes, block: Block, part: range, done: int
    ) -> tuple[Changes, list[StackedOutputs]]:
        """The outputs for a part of the block, whose first batch is number `done` of the pass."""
        outputs = []
        for span in spans(self.pace, part, done):
            new, stacked = state.call(self._loop, block.operands[0], span, changed=changed)
            changed = changed | new
            outputs.append(StackedOutputs(stacked, len(span), self._shapes, self.traced.split))
        return changed, outputs


Program: TypeAlias = TrainProgram | TestProgram | PredictProgram


_fold_raw = jax.jit(lambda rng, number: jax.random.key_data(fold(rng, number)))


def seeded(state: StateStore, seed: int | None) -> Changes:
    """The change to a state that gives a prediction other noise."""
    if seed is None:
        return {}
    place, number = state.paths["rng"], stream_number(f"seed {seed}")
    return {place: state.call(lambda leaves: _fold_raw(leaves[place], number))}


def with_own_key(state: TrainState, number: Array) -> TrainState:
    """Gives a batch or a part a key of its own by its number, where the step does not move."""
    return state.replace(rng=fold(state.rng, number))
