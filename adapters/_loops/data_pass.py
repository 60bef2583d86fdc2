"""One pass over data: blocks go to the device, and Python looks in between calls."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Self, TypeAlias

import jax
import numpy as np

from adapters._core.compat import JaxError
from adapters._core.devices import on_cpu
from adapters._core.errors import NonFiniteError
from adapters._data.source import Block, Source
from adapters._data.streams import prefetch
from adapters._jaxpr.memory import out_of_memory
from adapters._loops.collectors import Predictions, Totals
from adapters._loops.signals import Interrupted
from adapters._runtime.engine import Engine
from adapters._runtime.parts import PartsProgram
from adapters._runtime.programs import PredictProgram, Program
from adapters._sharding.batches import Rows, Split, global_blocks, send
from adapters.callbacks._list import CallbackList
from adapters.callbacks._progress import Progress

Blocks: TypeAlias = Generator[Block, None, None]

NO_LIMIT = 2**62
_READ_AHEAD = 64
_OF_DATA = "_adapters_of_data"


class Pass:
    """Feeds a collector, one `advance` at a time. Use it in a `with` block.

    Args:
        callbacks: Whose batch hooks to call, if any.
        limit: How many batches to read, or None for the rest of the data.
        first_step: The number by which a new round of the data is shuffled.
        read_ahead: Whether a stream may be read before its batches are needed.
        resident: Other sources that give up their place on the device if memory runs out.
    """

    def __init__(
        self,
        engine: Engine,
        source: Source,
        collector: Totals | Predictions,
        callbacks: CallbackList | None = None,
        progress: Progress | None = None,
        *,
        limit: int | None = None,
        first_step: int = 0,
        read_ahead: bool = True,
        resident: Sequence[Source] = (),
    ) -> None:
        self._engine, self._source, self._collector = engine, source, collector
        self._callbacks = callbacks = callbacks or CallbackList(None, None, {})
        self._progress, self._step_offset = progress, first_step - collector.done
        self._block: Block | None = None
        self._block_start, self._hurried = collector.done, threading.Event()
        self._program: Program | None = None
        self._version, self._resident = engine.version, [source, *resident]

        requested, self._rows = engine.settings.steps_per_execution, engine.rows
        per_call = 1 if requested == "auto" else int(requested)
        # A hook in one process cuts the calls of all.
        self._hooked = any(engine.processes.gather(callbacks.wants_batches(collector.kind)))
        self._most = per_call if self._hooked else NO_LIMIT
        ahead = min(self._most, max(per_call, _READ_AHEAD)) if read_ahead else 1
        start = source.position()
        blocks = source.blocks(limit, first_step, ahead)
        threaded = read_ahead and source.prefetched and not engine.settings.eager
        # A thread could read the inputs before a hook changes them, and the labels after.
        threaded &= not (source.is_live and callbacks.may_change_data(within=collector.kind))
        if threaded and engine.processes.count == 1 and not on_cpu():
            blocks = _sent(blocks, self._rows, jax.default_device.value)
        self._own_blocks = prefetch(blocks, self._hurried.is_set) if threaded else blocks
        self._waits: list[float] = []
        self._blocks: Iterator[Block | None] = _timed(self._own_blocks, self._waits)
        if source.padder:
            padded = functools.partial(source.padder.padded, may_split=not engine.member_labels)
            self._blocks = (padded(b) if b and b.padded else b for b in self._blocks)
        if isinstance(self._rows, Split) and engine.processes.count > 1 and source.has_data:
            fills = source.examples(np.arange(1)).fills if source.lengths() else {}
            how = engine.processes, self._rows, source.sample, start, fills
            self._blocks = global_blocks(self._blocks, *how)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Interrupted):
            self._hurried.set()  # Do not wait for a stream that is stuck.
        self._own_blocks.close()
        if error is None or isinstance(error, Interrupted):
            self.settle()
        elif isinstance(error, Exception) and not isinstance(error, jax.errors.JaxRuntimeError):
            with contextlib.suppress(NonFiniteError):  # A call in flight may have to be undone.
                self._collector.settle()
        if not isinstance(error, jax.errors.JaxRuntimeError) or self._program is None:
            return
        if JaxError.OUT_OF_MEMORY.found_in(error):
            explained = type(error)(out_of_memory(error, self._program.traced.used))
            explained.__notes__ = getattr(error, "__notes__", [])
            raise explained from error

    def advance(self, most: int = NO_LIMIT) -> bool:
        """Take up to `most` steps, or wait a moment for data. Return False at the data's end."""
        began = time.perf_counter()
        if not self.has_batch:
            try:
                block = next(self._blocks)
            except StopIteration:
                # The device is still at work on the last call.
                self._source.anticipate(self._step_offset + self._collector.done)
                self._spend(began)
                return False
            except Exception as error:
                vars(error)[_OF_DATA] = True
                raise
            if block is None:
                self._collector.settle()  # From here on, the device is sure to be idle.
            else:
                self._take(block)
        if most and self.has_batch:
            self._call(most, began)
        else:
            self._spend(began)
        return True

    def settle(self) -> None:
        """Wait for the calls that are in flight."""
        began = time.perf_counter()
        self._collector.settle()
        self._spend(began)

    @property
    def has_batch(self) -> bool:
        """Whether the pass is known to go on. `advance(0)` reads ahead to find out."""
        return self._block is not None and self._used < self._block.steps

    def run_through(self, after_each: Callable[[], object] = lambda: None) -> None:
        """Evaluate or predict to the data's end, unless a batch hook in any process ends that."""
        kind, gather = self._collector.kind, self._engine.processes.gather
        with self:
            while self.advance():
                if self._hooked and any(gather(self._callbacks.wants_to_stop(kind))):
                    break
                after_each()

    @staticmethod
    def is_of_data(error: BaseException) -> bool:
        """Whether the error came from reading data."""
        return _OF_DATA in vars(error)

    @property
    def _used(self) -> int:
        return self._collector.done - self._block_start

    def _spend(self, since: float, examples: float = 0, compiles: bool = False) -> None:
        """Add the time up to now to the collector's timings, with the waits in it."""
        seconds, waited = time.perf_counter() - since, sum(self._waits)
        self._waits.clear()
        for timing in self._collector.timings:
            timing.add(examples, seconds, waited, compiles)

    def _take(self, block: Block) -> None:
        """Find a block's program, check its labels, and move it to the devices."""
        program = self._program_for(block)
        if block.unchecked is not None:
            self._engine.check_indices(block.data.x, type(program))
            if not isinstance(program, PredictProgram):
                self._engine.label_checks(program).on_arrival(block)
        plan, most = program.traced.plan, min(self._most, program.pace.steps)
        is_one_call = plan.fused and plan.trips is None and block.steps <= most
        # A single call moves its arrays itself, and faster.
        is_to_send = isinstance(self._rows, Split) or not (is_one_call or block.parts)
        if block.sent is None and is_to_send:
            block = send(block, self._rows)
        self._block, self._block_start = block, self._collector.done

    def _program_for(self, block: Block) -> Program:
        self._program = self._engine.program(self._collector.program_type, block)
        self._version = self._engine.version
        return self._program

    def _call(self, most: int, since: float) -> None:
        collector = self._collector
        if self._hooked:
            self._callbacks.call(f"on_{collector.kind}_batch_begin", collector.done, {})
            self._engine.refresh()
        with self._engine.lock:  # The program and the state must stay those of one moment.
            began, version = time.perf_counter(), self._engine.state.version
            try:
                program, rows, count = self._start(most)
            except jax.errors.JaxRuntimeError as error:
                may_retry = self._engine.state.is_as_at(version)
                if not (JaxError.OUT_OF_MEMORY.found_in(error) and may_retry and self._evict()):
                    raise
                program, rows, count = self._start(most)
        # One call stays in flight, so that the device works while Python prepares the next.
        compiles, is_alone = not program.pace.has_run, self._engine.processes.count == 1
        collector.settle(keep=is_alone and not (compiles or program.pace.is_trial(count)))
        program.pace.adjust(count, time.perf_counter() - began)
        if self._hooked:
            logs = collector.batch_logs()
            self._callbacks.call(f"on_{collector.kind}_batch_end", collector.done - 1, logs)
        if self._progress and self._progress.due():
            self._progress.update(collector.done, collector.logs())
        self._spend(since, count * rows / self._source.lanes, compiles=compiles)

    def _start(self, most: int) -> tuple[Program, int, int]:
        """Start one call. Return its program, the rows of a batch, and the number of batches."""
        assert self._block is not None
        if rest := self._source.after_eviction(self._block, self._used):
            self._take(next(rest))
            self._blocks = itertools.chain(rest, self._blocks)
        block, program, collector = self._block, self._program, self._collector
        if program is None or self._version is not self._engine.version:
            program = self._program_for(block)  # A callback assigned an optimizer, say.
        program.pace.expect(min(block.capacity, self._most))
        count = min(block.steps - self._used, most, self._most, program.pace.steps)
        step = self._step_offset + collector.done
        with jax.profiler.StepTraceAnnotation(collector.kind, step_num=step, steps=count):
            if isinstance(program, PartsProgram):
                block = program.gathered(self._engine.state, block)
            collector.run(program, block, range(self._used, self._used + count))
        return program, block.rows, count

    def _evict(self) -> bool:
        """Send resident data back to the host, and say if there was any."""
        self._collector.settle()
        return sum(source.evict() for source in self._resident) > 0


def _timed(blocks: Iterator[Block | None], waits: list[float]) -> Iterator[Block | None]:
    """Note how long each block takes to come."""
    while True:
        began = time.perf_counter()
        try:
            with jax.profiler.TraceAnnotation("input_wait"):
                block = next(blocks)
        except StopIteration:
            return
        finally:
            waits.append(time.perf_counter() - began)
        yield block


def _sent(blocks: Blocks, rows: Rows, device: Any) -> Blocks:
    """Send each block to the device, from the thread that reads ahead while the device works."""
    with contextlib.closing(blocks):
        for block in blocks:
            with jax.default_device(device):
                block = block if block.padded else send(block, rows)
            yield block
