"""One pass over data: blocks go to the device, and Python looks in between calls."""

import collections
import contextlib
import functools
import time
from collections.abc import Generator, Iterator
from typing import Any

import jax
import numpy as np

from adapters._core.errors import NonFiniteError, listing
from adapters._core.paths import by_path
from adapters._data.prefetch import prefetch
from adapters._data.source import Block, Source
from adapters._reports.inspection import out_of_memory
from adapters._runtime import data_checks as checks
from adapters._runtime import global_batches as together
from adapters._runtime.engine import Engine
from adapters._runtime.programs import TrainStep
from adapters._runtime.traced import PredictStep, Step, TestStep
from adapters.callbacks._list import CallbackList
from adapters.callbacks._progress import Progress

_NO_LIMIT = 2**62


class Epoch:
    """Runs a pass. Iterating over `calls` drives it, and may stop after any of them."""

    kind: str
    step_type: type[Step]

    def __init__(
        self, engine: Engine, source: Source, callbacks: CallbackList, progress: Progress
    ) -> None:
        self.done = 0
        self.room = _NO_LIMIT
        """The most steps that the next call may take; the caller may set it between calls."""
        self.hurried = False
        """Set after a signal, when a stream that is stuck must not be waited for."""
        self._engine, self._source = engine, source
        self._callbacks, self._progress = callbacks, progress
        self._hooked = callbacks.wants_batches(self.kind)
        if engine.several_processes:  # A hook in one process cuts the calls of all.
            self._hooked = bool(together.gather(self._hooked).any())
        self._last: tuple[Block, int] | None = None
        self._start_position = source.position()
        self._step: Any = None

    def calls(
        self, limit: int | None, first_step: int = 0, most_per_block: int = 64
    ) -> Generator[None, None, None]:
        """Yield after each compiled call, and now and then while waiting for data."""
        settings, source = self._engine.settings, self._source
        automatic = settings.steps_per_execution == "auto"
        per_hook = 1 if automatic else int(settings.steps_per_execution)
        source.most_per_block = per_hook if self._hooked else max(per_hook, most_per_block)
        resumed_at = self.done
        blocks: Any = source.blocks(limit, first_step)
        if source.prefetched and not settings.eager:
            blocks = prefetch(blocks, lambda: self.hurried)
        try:
            with contextlib.closing(blocks):
                for block in self._joined(blocks):
                    if block is None:
                        yield
                    else:
                        yield from self._run_block(block, per_hook if self._hooked else _NO_LIMIT)
            source.anticipate(first_step + self.done - resumed_at)  # While the device works.
            self.settle()
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error) or self._step is None:
                raise
            raise type(error)(out_of_memory(error, self._step.jaxpr)) from error

    def position(self) -> Any:
        """Where the data stands after the steps that are done."""
        return (
            self._start_position
            if self._last is None
            else self._last[0].position_after(self._last[1])
        )

    def logs(self) -> dict[str, Any]:
        """The figures so far."""
        return {}

    def settle(self, keep: int = 0) -> None:
        """Wait for all calls but the latest `keep`."""
        raise NotImplementedError

    def _run(self, block: Block, start: int, stop: int) -> None:
        raise NotImplementedError

    def _joined(self, blocks: Iterator[Block | None]) -> Iterator[Block | None]:
        placement = self._engine.settings.placement
        if placement is None or not self._engine.several_processes:
            return blocks
        return together.global_blocks(blocks, placement, self._source.sample, self._start_position)

    def _run_block(self, block: Block, most: int) -> Iterator[None]:
        engine, several = self._engine, self._engine.several_processes
        leading = 2 if block.picks is None else 1
        step = self._step = engine.step(self.step_type, block.data, leading, block.rows)
        if step.shapes is None:
            step.rehearse(engine.holder, block.batch(0))
        if block.unchecked is not None:
            checks.check_labels(step.shapes.scored, block.unchecked)
        # Processes must cut their calls alike, so they cannot each watch a clock.
        paced = engine.settings.steps_per_execution == "auto" and not several
        most = min(most, getattr(step, "most_steps", most))
        pace = step.pace if paced else step.plan.steps
        block = self._placed(block, one_call=step.plan.fused and block.steps <= min(most, pace))
        start = 0
        while start < block.steps:
            count = min(block.steps - start, most, self.room, step.pace if paced else pace)
            if self._hooked:
                self._callbacks.call(f"on_{self.kind}_batch_begin", self.done, {})
            began = time.perf_counter()
            self._run(block, start, start + count)
            start, self.done = start + count, self.done + count
            self._last = block, start
            # One call stays in flight, so that the device works while Python prepares the next.
            finding_pace = paced and count == step.pace < step.plan.steps and step.pace_is_new
            self.settle(keep=not (several or finding_pace))
            if paced:
                step.adjust_pace(count, time.perf_counter() - began)
            if self._hooked:
                self._callbacks.call(f"on_{self.kind}_batch_end", self.done - 1, self.logs())
            if self._progress.due():
                self._progress.update(self.done, self.logs())
            yield

    def _placed(self, block: Block, one_call: bool) -> Block:
        placement = self._engine.settings.placement
        if placement is not None:
            return block._replace(data=jax.device_put(block.data, placement.of_rows(block.rows, 1)))
        if one_call:  # Which moves the arrays itself, and faster.
            return block
        if block.picks is None:
            return block._replace(data=jax.device_put(block.data))
        return block._replace(picks=jax.device_put(block.picks))


class TestEpoch(Epoch):
    """Evaluates."""

    kind = "test"
    step_type: type[TestStep] = TestStep

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.totals: Any = None
        self._first: Any = None
        self._flying: collections.deque[Any] = collections.deque()

    def resume(self, step: TestStep, done: int, keys: list[str], totals: list[Any]) -> None:
        """Start from the totals of a checkpoint."""
        leaves, structure = jax.tree.flatten(step.empty_totals)
        self._first, self.done = step, done
        if keys != self.keys() or [a.shape for a in leaves] != [a.shape for a in totals]:
            raise ValueError(
                f"The checkpoint stands midway through an epoch that logs {listing(keys)}, but "
                f"this run logs {listing(self.keys())}. Resume with the same losses and metrics."
            )
        self.totals = step._on_device(jax.tree.unflatten(structure, totals))

    def keys(self) -> list[str]:
        """The keys of the logs."""
        return [key for key, _, _ in self._first.shapes.contribution.keys]

    def logs(self) -> dict[str, Any]:
        self.settle()
        if self._first is None:
            return {}
        return self._first.reader(self.totals, self.done)

    def settle(self, keep: int = 0) -> None:
        while len(self._flying) > keep:
            self._flying.popleft().block_until_ready()

    def _run(self, block: Block, start: int, stop: int) -> None:
        self._begin()
        self.totals = self._step.run(
            self._engine.holder, self.totals, block, start, stop, self.done
        )
        self._flying.append(self.totals[0])

    def _begin(self) -> None:
        step = self._step
        if self._first is None:
            self._first, self.totals = step, step.empty_totals
        elif step is not self._first and step.layout != self._first.layout:
            keys = [key for key, _, _ in step.shapes.contribution.keys]
            raise ValueError(
                f"One batch gives the logs {listing(self.keys())}, and another {listing(keys)} or "
                "sums of other shapes. Every batch needs the same parts, and no metric's sums may "
                "depend on the batch's shape."
            )


class TrainEpoch(TestEpoch):
    """Trains."""

    kind = "train"
    step_type = TrainStep
    _failed: Any = None

    def settle(self, keep: int = 0) -> None:
        while len(self._flying) > keep:
            failed, block, block_start = self._flying.popleft()
            if (number := int(np.asarray(failed))) >= 0:
                self._flying.clear()
                raise self._not_finite(number, block, number - block_start)

    def _run(self, block: Block, start: int, stop: int) -> None:
        self._begin()
        carried = self.totals, self._step.running if self._failed is None else self._failed
        holder = self._engine.holder
        self.totals, self._failed = self._step.run(holder, carried, block, start, stop, self.done)
        self._flying.append((self._failed, block, self.done - start))

    def _not_finite(self, number: int, block: Block, place: int) -> NonFiniteError:
        step = self._engine.holder.number("step")
        if self._engine.several_processes:
            batch = jax.tree.map(functools.partial(_own_shards, place), block.data)
        else:
            batch = block.batch(place)
        rows = None if block.picks is None else np.asarray(block.picks)[place]
        if causes := checks.describe_nonfinite(batch, rows):
            cause = f"{'; '.join(causes)}. That step changed nothing. Mend the data"
        elif not self._engine.params_are_finite():
            cause = (
                "the weights were not finite before it, as happens when a gradient is not finite "
                "though its loss is (a square root or norm at 0). Mend that, reload the weights"
            )
        else:
            cause = (
                "its inputs are finite. That step changed nothing. Lower the learning rate, clip "
                "the gradients, look for a logarithm or division at 0"
            )
        return NonFiniteError(
            f"The loss is not finite at step {step} (batch {number} of the epoch, from 0): "
            f"{cause}, or pass on_nonfinite='skip' to leave such steps out.",
            step,
        )


def _own_shards(place: int, leaf: jax.Array) -> np.ndarray:
    return np.concatenate([np.asarray(shard.data)[place] for shard in leaf.addressable_shards])


class PredictEpoch(Epoch):
    """Predicts."""

    kind = "predict"
    step_type = PredictStep

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._flying: collections.deque[Any] = collections.deque()
        self._parts: list[Any] = []

    def logs(self) -> dict[str, Any]:
        if not self._hooked:
            return {}
        self.settle()
        return {"outputs": self._parts[-1]}

    def settle(self, keep: int = 0) -> None:
        while len(self._flying) > keep:
            outputs, own_rows = self._flying.popleft()
            for count, stacked in outputs:

                def rows(leaf: Any, count: int = count, own: slice = own_rows) -> np.ndarray:
                    part = np.asarray(leaf)[:count, own]
                    part = part.reshape(count * part.shape[1], *part.shape[2:])
                    # A view of a mostly empty buffer would keep all of it alive.
                    return part.copy() if 2 * count < len(leaf) else part

                self._parts.append(jax.tree.map(rows, stacked))

    def outputs(self) -> Any:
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

    def _run(self, block: Block, start: int, stop: int) -> None:
        self._step.require_rows()
        outputs = self._step.run(self._engine.holder, block, start, stop, self.done)
        self._flying.append((outputs, block.own_rows or slice(None)))
