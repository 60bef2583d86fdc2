"""What a pass keeps of the calls that it makes: totals, or outputs."""

import collections
from typing import Any, NamedTuple

import jax
import numpy as np

from adapters._core.errors import listing
from adapters._core.paths import by_path
from adapters._core.trees import Preds
from adapters._data.source import Block
from adapters._runtime import data_checks
from adapters._runtime.engine import Engine
from adapters._runtime.programs import Carry, PredictProgram, Stacked, TestProgram, TrainProgram
from adapters.callbacks._base import Logs


class SavedTotals(NamedTuple):
    """The totals of an unfinished epoch, as a checkpoint holds them."""

    done: int
    keys: list[str]
    sums: list[np.ndarray]


class Totals:
    """The figures of a pass of the `kind` "train" or "test", after `done` batches."""

    def __init__(self, engine: Engine, kind: str) -> None:
        self._engine, self.kind, self.done = engine, kind, 0
        self.program_type: type[Any] = TrainProgram if kind == "train" else TestProgram
        self._first: TrainProgram | TestProgram | None = None
        self._carry = Carry(None)
        self._flying: collections.deque[tuple[Carry, Block, int]] = collections.deque()

    def run(self, program: Any, block: Block, part: range) -> None:
        """Start the calls for a part of a block."""
        if self._first is None:
            self._first, self._carry = program, program.start
        elif program is not self._first and program.tally.layout != self._first.tally.layout:
            raise ValueError(
                f"One batch gives the logs {listing(self._first.tally.keys)}, and another "
                f"{listing(program.tally.keys)} or sums of other shapes. Every batch needs the "
                "same parts, and no metric's sums may depend on the batch's shape."
            )
        self._carry = program.run(self._engine.state, self._carry, block, part, self.done)
        self._flying.append((self._carry, block, self.done - part.start))
        self.done += len(part)

    def settle(self, keep: int = 0) -> None:
        """Wait for all calls but the latest `keep`, and raise if a loss was not finite."""
        while len(self._flying) > keep:
            (totals, failed), block, block_start = self._flying.popleft()
            if failed is None:
                totals[0].block_until_ready()
            elif (number := int(np.asarray(failed))) >= 0:
                self._flying.clear()
                state = self._engine.state
                raise data_checks.not_finite(state, block, number - block_start, number)

    def logs(self) -> Logs:
        self.settle()
        return {} if self._first is None else self._first.tally.read(self._carry.totals, self.done)

    batch_logs = logs

    def saved(self) -> SavedTotals:
        self.settle()
        sums = [np.array(leaf) for leaf in jax.tree.leaves(self._carry.totals)]
        return SavedTotals(self.done, self._first.tally.keys if self._first else [], sums)

    def resume(self, program: TrainProgram, saved: SavedTotals) -> None:
        leaves, structure = jax.tree.flatten(program.start.totals)
        same_shapes = [a.shape for a in leaves] == [a.shape for a in saved.sums]
        if saved.keys != program.tally.keys or not same_shapes:
            raise ValueError(
                f"The checkpoint stands midway through an epoch that logs {listing(saved.keys)}, "
                f"but this run logs {listing(program.tally.keys)}. "
                "Resume with the same losses and metrics."
            )
        totals = jax.tree.unflatten(structure, self._engine.placement.replicate(saved.sums))
        self._first, self.done = program, saved.done
        self._carry = program.start._replace(totals=totals)


class Outputs:
    """The predictions of a pass, with the methods of `Totals`."""

    kind, program_type = "predict", PredictProgram

    def __init__(self, engine: Engine) -> None:
        self._engine, self.done = engine, 0
        self._flying: collections.deque[tuple[list[Stacked], slice]] = collections.deque()
        self._parts: list[Preds] = []

    def run(self, program: Any, block: Block, part: range) -> None:
        outputs = program.run(self._engine.state, block, part, self.done)
        self._flying.append((outputs, block.own_rows or slice(None)))
        self.done += len(part)

    def settle(self, keep: int = 0) -> None:
        while len(self._flying) > keep:
            outputs, own_rows = self._flying.popleft()
            self._parts += [_rows(stacked, count, own_rows) for count, stacked in outputs]

    def logs(self) -> Logs:
        return {}

    def batch_logs(self) -> Logs:
        self.settle()
        return {"outputs": self._parts[-1]}

    def joined(self) -> Preds:
        """All the predictions, in order."""
        for path, leaf in by_path(self._parts[0], "output").items():
            shapes = {by_path(part, "output")[path].shape[1:] for part in self._parts}
            if len(shapes) > 1:
                raise ValueError(
                    f"The module's {path} has rows of shape {leaf.shape[1:]} in one batch and "
                    f"{max(shapes - {leaf.shape[1:]})} in another, so they cannot be joined. "
                    "Pad the batches to one shape, or call predict_on_batch on each."
                )
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self._parts)


def _rows(stacked: Preds, count: int, own: slice) -> Preds:
    """This process's rows of the first `count` batches, on the host."""

    def one(leaf: jax.Array) -> np.ndarray:
        part = np.asarray(leaf)[:count, own]
        part = part.reshape(count * part.shape[1], *part.shape[2:])
        # A view of a mostly empty buffer would keep all of it alive.
        return part.copy() if 2 * count < len(leaf) else part

    return jax.tree.map(one, stacked)
