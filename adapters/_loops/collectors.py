"""What a pass keeps of the calls that it makes: totals, or outputs."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from adapters._core.errors import listing, warn
from adapters._core.keys import named_key
from adapters._core.trees import Preds
from adapters._data.source import Block, Position
from adapters._loops import joining
from adapters._loops.head_start import HeadStart
from adapters._loops.joining import Part
from adapters._loops.windows import Window
from adapters._runtime import data_checks
from adapters._runtime.engine import Engine
from adapters._runtime.live_state import Changes
from adapters._runtime.looping import Carry
from adapters._runtime.output_axes import Axes
from adapters._runtime.programs import PredictProgram, StackedOutputs, TestProgram
from adapters._runtime.training import TrainProgram, Undo
from adapters._step.report import FAULTS
from adapters._step.totals import Tally
from adapters.callbacks._base import Logs


class SavedTotals(NamedTuple):
    """The totals of an unfinished epoch, as a checkpoint holds them."""

    done: int
    keys: list[str]
    sums: list[np.ndarray]


class Totals:
    """The figures of a pass of the `kind` "train" or "test", after `done` batches.

    It adds each batch to the `windows` too, which outlast it.

    Attributes:
        failed_at: Where the data stood before a step that was not finite.
        resumable: Whether a run could go on from these totals and the state, even after an error.
    """

    def __init__(
        self,
        engine: Engine,
        kind: str,
        windows: Sequence[Window] = (),
        head_start: HeadStart | None = None,
    ) -> None:
        self._engine, self._windows, self._head_start = engine, windows, head_start
        self.kind, self.done = kind, 0
        self.program_type: type[Any] = TrainProgram if kind == "train" else TestProgram
        self._first: TrainProgram | TestProgram | None = None
        self._carry = Carry(None)
        self.failed_at: Position | None = None
        self.resumable, self._unmeasured = True, 0
        self._in_flight: collections.deque[tuple[Carry, Block, int, Undo | None]] = (
            collections.deque()
        )

    def run(self, program: Any, block: Block, part: range) -> None:
        """Start the calls for a part of a block."""
        if self._first is None:
            self._first, self._carry = program, program.start
        for tally in (self._first.tally, *(window.tally for window in self._windows)):
            _require_same_logs(tally, program.tally)
        state, carry = self._engine.state, self._carry
        if self._windows:
            recent = (w.sums if w.tally else program.start.totals for w in self._windows)
            carry = carry._replace(recent=tuple(recent))
        updates, is_training = state.updates, isinstance(program, TrainProgram)
        undo = program.undoing(state, carry, block, part, self.done) if is_training else None
        try:
            early = self._head_start and self._head_start.take(program, state, carry, block, part)
            self._keep(early or program.run(state, carry, block, part, self.done), program.tally)
            self._in_flight.append((self._carry, block, self.done - part.start, undo))
            self.done += len(part)
        except BaseException:
            self.resumable = state.updates == updates
            raise

    def _keep(self, carry: Carry, tally: Tally) -> None:
        self._carry = carry
        for window, sums in zip(self._windows, carry.recent, strict=True):
            window.tally, window.sums = tally, sums

    def settle(self, keep: int = 0) -> None:
        """Wait for all calls but the latest `keep`, and raise if a step was not finite."""
        while len(self._in_flight) > keep:
            (totals, failed, *_), block, block_start, undo = self._in_flight.popleft()
            if failed is None:
                totals[0].block_until_ready()
            elif (code := int(np.asarray(failed))) >= 0:
                if undo and self._first and FAULTS[code % len(FAULTS)] in ("gradient", "state"):
                    self._keep(undo(), self._first.tally)
                    code = self._carry.failed
                number, fault = divmod(code, len(FAULTS))
                self._in_flight.clear()
                self.done, self.failed_at = number, block.position_after(number - block_start)
                causes = data_checks.nonfinite_values(block, number - block_start)
                # Members that met the same bad rows earlier would stay lost in a resumed run.
                self.resumable = not self._engine.has_lost_members()
                raise data_checks.not_finite(self._engine.state, causes, number, FAULTS[fault])

    def logs(self) -> Logs:
        self.settle()
        steps = self.done - self._unmeasured
        return {} if self._first is None else self._first.tally.read(self._carry.totals, steps)

    batch_logs = logs

    @property
    def changed(self) -> Changes:
        return self._carry.changed or {}

    def saved(self) -> SavedTotals:
        self.settle()
        sums = [np.array(leaf) for leaf in jax.tree.leaves(self._carry.totals)]
        return SavedTotals(self.done, self._first.tally.keys if self._first else [], sums)

    def resume(self, program: TrainProgram, saved: SavedTotals, is_version_1: bool) -> None:
        """Go on from a checkpoint's totals.

        Those of format version 1 lack a Keras model's compiled metrics and its trackers. With other
        metrics than those, the figures cover only the batches from here on.
        """
        structure, tally = jax.tree.structure(program.start.totals), program.tally
        if is_version_1 and (sums := tally.extended(saved.keys, saved.sums)):
            warn(
                f"The checkpoint has no figures for {listing(tally.keys[len(saved.keys) :])}, so "
                "in this epoch those cover only the batches from here on."
            )
            saved = saved._replace(keys=tally.keys, sums=sums)
        if not program.tally.fits(saved.keys, saved.sums):
            self.done = self._unmeasured = saved.done
            return
        totals = jax.tree.unflatten(structure, self._engine.placement.replicate(saved.sums))
        self._first, self.done = program, saved.done
        self._carry = program.start._replace(totals=totals)


def _require_same_logs(first: Tally | None, other: Tally) -> None:
    if first is not None and first is not other and first.layout != other.layout:
        raise ValueError(
            f"One batch gives the logs {listing(first.keys)}, and another "
            f"{listing(other.keys)} or sums of other shapes. Every batch needs the same parts, "
            "no metric's sums may depend on the batch's shape, and the losses and metrics may "
            "change only after an epoch that ends with a log."
        )


class Outputs:
    """The predictions of a pass, with the methods of `Totals`. A `seed` gives it other noise."""

    kind, program_type = "predict", PredictProgram

    def __init__(self, engine: Engine, seed: int | None = None) -> None:
        self._engine, self._seed, self.done = engine, seed, 0
        self.changed: Changes = {}
        self._in_flight: collections.deque[tuple[list[StackedOutputs], Part]] = collections.deque()
        self._parts: list[Part] = []
        self._axes: dict[Hashable, list[Axes]] = {}

    def run(self, program: Any, block: Block, part: range) -> None:
        state = self._engine.state
        if self._seed is not None and not self.done:
            key = named_key(np.array(state.number("rng"), np.uint32), f"seed {self._seed}")
            rng = self._engine.placement.replicate(jax.random.key_data(key))
            self.changed = {state.paths["rng"]: rng}
        if program.row_shapes not in self._axes:
            self._axes[program.row_shapes] = program.axes(state, lambda: block.batch(0))
        axes = self._axes[program.row_shapes]
        if self.done + len(part) > 1 or block.own_rows:
            joining.require_one_axis(program.traced.shapes[1], axes)
        self.changed, outputs = program.run(state, self.changed, block, part, self.done)
        self._in_flight.append((outputs, Part(None, axes, block.rows, block.own_rows)))
        self.done += len(part)

    def settle(self, keep: int = 0) -> None:
        while len(self._in_flight) > keep:
            outputs, part = self._in_flight.popleft()
            self._parts += [part._replace(outputs=stacked.on_host()) for stacked in outputs]

    def logs(self) -> Logs:
        return {}

    def batch_logs(self) -> Logs:
        self.settle()
        return {"outputs": self._joined(self._parts[-1:])}

    def joined(self) -> Preds:
        """All the predictions, in order."""
        return self._joined(self._parts)

    def _joined(self, parts: list[Part]) -> Preds:
        """An ensemble's outputs arrive with the members last, and leave with them first."""
        joined = joining.joined(parts)
        if not self._engine.roster:
            return joined
        return jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0).copy(), joined)
