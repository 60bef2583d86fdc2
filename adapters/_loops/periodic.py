"""What `fit` does between its steps: validate, log, save and stop."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Iterator
from typing import Any, Protocol

from adapters._core.errors import NonFiniteError
from adapters._loops.collectors import Totals, Window
from adapters._loops.data_pass import NO_LIMIT
from adapters._loops.fit_data import FitData
from adapters._loops.resume_diff import Options, RunSetup
from adapters._loops.run_state import Checkpoints, PendingCheckpoint, RunState
from adapters._loops.schedule import Schedule
from adapters._loops.signals import Interrupted, Interrupts
from adapters._runtime.engine import Engine
from adapters.callbacks._base import Logs
from adapters.callbacks._list import CallbackList
from adapters.callbacks._progress import Progress


class Periodic(Protocol):
    """A task stays due until it has fired, so a run that resumes at that batch still does it."""

    def batches_until_due(self, run: RunState) -> int: ...

    def fire(self, run: RunState) -> None: ...


def _until(every: int | None, last: int, run: RunState) -> int:
    """The batches until the run reaches the next multiple of `every` after its batch `last`."""
    if every is None:
        return NO_LIMIT
    return -run.batches % every or (0 if run.batches > last else every)


class Stop:
    """Says when a run is to end within an epoch. `max_time` counts from when this is made.

    Attributes:
        is_late: Whether time was up at the last look.
    """

    def __init__(self, engine: Engine, model: Any, schedule: Schedule) -> None:
        self._engine, self._model, self._max_steps = engine, model, schedule.max_steps
        seconds = math.inf if schedule.max_time is None else schedule.max_time
        self._deadline, self.is_late = time.monotonic() + seconds, False
        self.signals = Interrupts(lambda: engine.state.donating)
        self._first: tuple[int, int] | None = None  # The batches and the step at the first check.
        self._next_check = 0

    def is_requested(self, run: RunState) -> bool:
        """Whether a callback or the clock ends the run. After a signal, raise `Interrupted`.

        They are acted on only here, where all processes can agree on them.
        """
        # Compiling may take all the time, so the clock never stops a run before its first batch.
        has_trained = self._first is not None and run.batches > self._first[0]
        late = has_trained and time.monotonic() >= self._deadline
        signal, stop = self.signals.received, bool(self._model.stop_training)
        if self._engine.processes.count > 1:
            signal, stop, late = map(max, *self._engine.processes.gather([signal, stop, late]))
            self._model.stop_training = bool(stop)
            self.signals.share(signal)
        if signal:
            raise Interrupted
        self.is_late = bool(late)
        return bool(stop or late)

    def batches_left(self) -> int:
        """The most batches that `max_steps` still needs; an epoch's end may add an update."""
        if self._max_steps is None:
            return NO_LIMIT
        updates = self._max_steps - self._engine.state.number("step")
        return max(updates * self._engine.step_config.accumulate_steps - self._engine.waiting(), 0)

    def batches_until_due(self, run: RunState) -> int:
        """0 at `max_steps`. Each check waits for the device, so they are few."""
        if run.batches >= self._next_check:
            step, left = self._engine.state.number("step"), self.batches_left()
            batches, first_step = self._first = self._first or (run.batches, step)
            if left < NO_LIMIT and run.batches == batches:
                left = min(left, 1)  # One batch shows how many updates a custom step counts.
            elif left < NO_LIMIT:
                left = math.ceil(left / max((step - first_step) // (run.batches - batches), 1))
            self._next_check = run.batches + left
        return self._next_check - run.batches


class Validate:
    """Validates every `validate_every` batches, and whenever else it is fired."""

    def __init__(self, data: FitData, callbacks: CallbackList, bar: Progress, stop: Stop) -> None:
        self._data, self._every = data, data.schedule.validate_every
        self._callbacks, self._bar, self._stop = callbacks, bar, stop
        self._logs: Logs = {}
        self._is_new = False

    def batches_until_due(self, run: RunState) -> int:
        return _until(self._every, run.validated, run)

    def fire(self, run: RunState) -> None:
        if self._data.validation is None:
            return
        with contextlib.closing(self._bar):
            poll = functools.partial(self._stop.is_requested, run)
            self._logs = self._data.validate(self._callbacks, self._bar, poll)
        run.validated, run.validations, self._is_new = run.batches, run.validations + 1, True
        run.validation_position = self._data.validation.position()

    def logs(self, run: RunState) -> Logs:
        """The logs of any validation of the present weights."""
        return self._logs if run.validated == run.batches else {}

    def take_new_logs(self) -> Logs:
        """The logs of the latest validation, the first time that they are asked for."""
        is_new, self._is_new = self._is_new, False
        return self._logs if is_new else {}


class Log:
    """Reports the metrics of the batches since the last log, with any new validation.

    Attributes:
        windows: One for `log_every`, and one for each other period that a callback wants.
    """

    def __init__(
        self,
        engine: Engine,
        every: int | None,
        callbacks: CallbackList,
        progress: Progress,
        validate: Validate,
    ) -> None:
        self._engine, self._every, self._validate = engine, every, validate
        self._callbacks, self._progress = callbacks, progress
        self.windows = [Window(n) for n in sorted({every or 0, *callbacks.periods()} - {0})]

    def batches_until_due(self, run: RunState) -> int:
        windows = (_until(window.every, window.since, run) for window in self.windows)
        return min([self._validate.batches_until_due(run), *windows])

    def fire(self, run: RunState, is_last: bool = False) -> None:
        """The run's last log also takes in the batches since the one before."""
        if not self.windows:
            return
        step, logs = self._engine.state.number("step"), {}
        for window in self.windows:
            is_rest = is_last and window.every == self._every and run.batches > window.since
            if is_rest or _until(window.every, window.since, run) == 0:
                own = window.close(run.batches)
                self._callbacks.call_period(window.every, step, own)
                if window.every == self._every:
                    logs = own | self._engine.learning_rates()
        if self._every and (logs := logs | self._validate.take_new_logs()):
            with self._progress.log(step, logs):
                self._callbacks.call("on_log", step, logs)

    def end_epoch(self, run: RunState, logs: Logs) -> None:
        """Call `on_epoch_end`, and report what it adds to the logs as well."""
        known = set(logs)
        with self._progress.finish(run.done, logs):
            self._callbacks.call("on_epoch_end", run.epoch, logs)
        if self._every and (added := {k: v for k, v in logs.items() if k not in known}):
            self._progress.added(step := self._engine.state.number("step"), added)
            self._callbacks.call("_on_added", step, added)


class Save:
    """Writes checkpoints every `checkpoint_every` batches, after epochs, and after an error.

    Without `checkpoints`, it does nothing.

    Attributes:
        options: Those of the newest checkpoint, or None before there is one.
    """

    def __init__(
        self,
        checkpoints: Checkpoints | None,
        schedule: Schedule,
        setup: RunSetup,
        totals: Totals,
        callbacks: CallbackList,
        model: Any,
    ) -> None:
        self._checkpoints, self._schedule, self._setup = checkpoints, schedule, setup
        self._totals, self._callbacks, self._model = totals, callbacks, model
        self._before_hooks: tuple[PendingCheckpoint, Options] | None = None
        self.options: Options | None = None
        self._saved = schedule.initial_epoch, 0  # The epoch and batches of the newest checkpoint.

    def batches_until_due(self, run: RunState) -> int:
        return _until(self._schedule.checkpoint_every, self._saved[1], run)

    def fire(self, run: RunState, prunes: bool = True) -> None:
        if self._checkpoints is not None:
            pending, options = self._before_hooks or self._prepare(self._checkpoints, run)
            self._checkpoints.write(pending, prunes)
            self.options = options
            self.count_as_saved(run)

    def count_as_saved(self, run: RunState) -> None:
        self._saved = run.epoch, run.batches

    def is_behind(self, run: RunState) -> bool:
        return self._checkpoints is not None and self._saved != (run.epoch, run.batches)

    def after_epoch(self, run: RunState) -> None:
        # By steps, a pass over the data may be far shorter than the time between saves.
        every = self._schedule.max_steps and self._schedule.checkpoint_every
        if self.is_behind(run) and (not every or run.batches // every > self._saved[1] // every):
            self.fire(run)

    def after_error(self, run: RunState, error: BaseException) -> None:
        """Save what was learned since the last checkpoint, and add the outcome to the error."""
        if self._checkpoints is None:
            return
        try:
            with contextlib.suppress(NonFiniteError):  # A call in flight may have failed too.
                self._totals.settle()
            run.count(self._totals.done)
            if not (self.is_behind(run) and (self._before_hooks or self._totals.is_resumable())):
                return
            # Weights on their way to diverging must not push out the earlier ones.
            self.fire(run, prunes=not isinstance(error, NonFiniteError))
            self._checkpoints.folder.wait()
        except Exception as failure:  # The first error is the one to raise.
            error.add_note(f"The run could not be saved after this: {failure}")
        else:
            how = "Run it again to go on."
            if isinstance(error, NonFiniteError):
                how = 'To go on with mended data or settings, pass Model(..., allow="changed_run").'
            error.add_note(f"The run is saved in '{self._checkpoints.folder.directory}'. {how}")

    @contextlib.contextmanager
    def as_before(self, run: RunState) -> Iterator[None]:
        """After an error in this block, save the run as it was before.

        The user's hooks may stop halfway, having changed themselves or the model.
        """
        if self._checkpoints and len(self._callbacks.callbacks) > 1 and self.is_behind(run):
            self._before_hooks = self._prepare(self._checkpoints, run)
        yield
        self._before_hooks = None

    def _prepare(
        self, checkpoints: Checkpoints, run: RunState
    ) -> tuple[PendingCheckpoint, Options]:
        keys, totals = self._totals.saved()
        whole = dataclasses.replace(
            run,
            position=self._totals.position,
            keys=keys,
            totals=totals,
            windows=[window.saved() for window in self._totals.windows],
            callbacks=self._callbacks.get_state(live=True),
            stopped_within=self._schedule.length if self._model.stop_training else None,
        )
        return checkpoints.prepare(whole, self._setup.to_save()), self._setup.options()
