"""The compiled loop that trains, and how a call that fails leaves the state whole.

The state's arrays are donated even to a call that fails, as the first may for lack of memory, and
any may if the step calls Python. A small state is then simply given as a copy. A large one is never
held twice: the memory is tried first, and Python runs in a call to which nothing is donated.

On a CPU, to check each gradient would add a third to a tiny step. So a tiny state is not donated,
and is checked once for each call. If it is spoiled, the steps before the one at fault run again.
"""

import bisect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.batch import Batch
from adapters._core.jaxprs import is_callback
from adapters._core.lifetimes import split_after
from adapters._core.paths import by_path
from adapters._core.platforms import on_cpu, require_room
from adapters._core.trees import Array, PyTree, nbytes
from adapters._data.source import Block
from adapters._runtime.fixed import Fixed
from adapters._runtime.live_state import Leaves, LiveState
from adapters._runtime.looping import Carry, Span, spans, through
from adapters._runtime.traced import Inputs, Settings, Traced
from adapters._scoring.readings import Reading
from adapters._step import guard
from adapters._step.members import Stacked
from adapters._step.report import FAULTS, Report
from adapters._step.state import TrainState
from adapters._step.steps import Steps
from adapters._step.tallies import tally_of
from adapters._step.totals import Tally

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

    def run(self, state: LiveState, *arguments: PyTree, first: bool, may_fail: bool) -> PyTree:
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

    def __init__(self, steps: Steps, settings: Settings, inputs: Inputs) -> None:
        def step(state: TrainState, batch: Batch, number: Array) -> tuple[Leaves, Report]:
            token = guard.checked_later.set(rolls_back)
            try:
                state, report = steps.train(state, batch)
            finally:
                guard.checked_later.reset(token)
            return jax.tree.leaves(state), report

        recipe, paths = steps.recipe, inputs.fixed.partition(list(by_path(inputs.state)))[0]
        rolls_back = _rolls_back(steps, settings, inputs)
        watched = guard.Watched.of(recipe, inputs.state, paths) if rolls_back else None
        self.traced = traced = Traced(step, settings, inputs, trains=True)
        self.report = traced.shapes[1]
        self.tally = tally_of(self.report)
        self._fixed = inputs.fixed
        self.start: Carry = settings.placement.replicate(Carry(self.tally.empty, np.int32(-1)))
        self._before: Callable[..., Leaves] | None = None
        rest = traced.call
        if inputs.is_large and traced.calls_python:
            before, rest = _python_first(traced)
            self._before = settings.compile(before, None)
        # To undo a step that was sent off after a failed one, a CPU would copy the state.
        self._looks_first = inputs.is_large and (on_cpu() or traced.calls_python)
        skips = steps.recipe.skips
        watches = not (skips or self._looks_first)
        loop = _loop(traced, rest, inputs.fixed, self.tally, skips, watches, watched)
        self._loop, self._proven = (
            Donating(loop, settings, inputs, donates=not rolls_back),
            set[int | None](),
        )
        self._rolls_back = rolls_back
        self.pace = settings.pace(traced.plan.steps)
        self.can_try = traced.is_one_pure_call and not inputs.is_large

    def run(self, state: LiveState, carry: Carry, block: Block, part: range, done: int) -> Carry:
        """Train on a part of the block, whose first batch is number `done` of the pass."""
        for span in spans(self.traced.plan, part, done):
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
        self, state: LiveState, carry: Carry, block: Block, part: range, done: int
    ) -> Undo | None:
        """Before `run`: a function that goes back to the step before one that spoiled the state."""
        if not self._rolls_back:
            return None
        moving, still = state.call(self._fixed.partition)

        def run_to(stop: int) -> tuple[Leaves, Carry]:
            result = moving, carry
            for span in spans(self.traced.plan, range(part.start, stop), done):
                result = self._loop.program(result[0], still, result[1], [], *block.operands, span)
            return result

        def undo() -> Carry:
            count = bisect.bisect(part, False, key=lambda i: bool(run_to(i + 1)[1].failed >= 0))
            fault = int(run_to(part.start + count + 1)[1].failed) % len(FAULTS)
            sound = state.run(lambda *_: run_to(part.start + count))
            return sound._replace(failed=len(FAULTS) * (done + count) + fault)

        return undo

    def try_out(self, state: LiveState, block: Block) -> tuple[Leaves, Carry]:
        """Train on a pass's first block with a copy of the state. Call this only if `can_try`."""
        [span] = spans(self.traced.plan, range(block.steps), 0)
        arguments: tuple[PyTree, ...] = self.start, [], *block.operands, span
        if self._rolls_back:  # Nothing is donated.
            return self._loop.program(*state.call(self._fixed.partition), *arguments)
        return state.on_copies(self._loop.program, *arguments)

    def lowered(self) -> jax.stages.Lowered:
        """One step as `fit` would compile it, from shapes alone."""
        traced, fixed = self.traced, self._fixed

        def train(moving: Leaves, still: Leaves, batch: Batch) -> tuple[Leaves, list[Reading]]:
            leaves = fixed.combine(moving, still)
            leaves, report = traced.call(leaves, traced.arrived(batch), np.int32(0))
            return fixed.partition(traced.in_place(leaves))[0], report.readings

        batch = traced.split.travelling(traced.batch_shapes)
        return jax.jit(train, donate_argnums=0).lower(*fixed.partition(traced.leaves), batch)


def _rolls_back(steps: Steps, settings: Settings, inputs: Inputs) -> bool:
    """Whether to check the state after a call. An ensemble's members each need their own check."""
    checks_itself = steps.recipe.checks_gradients or isinstance(inputs.state, Stacked)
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
    fixed: Fixed,
    tally: Tally,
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
            moving, (totals, failed, _, recent) = loop
            batch = traced.batch(data, picks, i)
            leaves, report = step(fixed.combine(moving, still), batch, i, *known)
            totals, *recent = (tally.add(own, report, report.finite) for own in (totals, *recent))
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
