"""Logs and validations: when they are due, and who hears of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from adapters._loops.data_pass import NO_LIMIT
from adapters._loops.resume import RunState
from adapters._loops.schedule import Schedule
from adapters._loops.validation import Validation
from adapters._loops.windows import Window
from adapters._runtime.engine import Engine
from adapters.callbacks._base import Logs
from adapters.callbacks._list import CallbackList
from adapters.callbacks._progress import Progress


class _Log(NamedTuple):
    """A log whose figures may still be on the device.

    Attributes:
        batches: How many batches of the run were done.
        windows: Each window that closed then, with a copy of it from before it closed.
        numbers: The step, and then the learning rates.
    """

    batches: int
    windows: list[tuple[Window, Window]]
    numbers: list[Any]


class Reporting:
    """Makes the logs and validations of a `fit`.

    Each stays due until it is done, so a run that resumes at that batch still makes it.

    Attributes:
        windows: One for `log_every`, and one for each other period that a callback wants.
    """

    def __init__(
        self,
        engine: Engine,
        schedule: Schedule,
        validation: Validation | None,
        callbacks: CallbackList,
        progress: Progress,
        interrupted: Callable[[], bool],
    ) -> None:
        self._engine, self._schedule, self._validation = engine, schedule, validation
        self._callbacks, self._progress, self._interrupted = callbacks, progress, interrupted
        self._bar = progress.for_validation()
        periods = {schedule.log_every or 0, *callbacks.periods()} - {0}
        self.windows = [Window(every) for every in sorted(periods)]
        self._periods = [*periods, *filter(None, [schedule.validate_every])]
        self._latest: tuple[int, Logs] = -1, {}
        self._may_defer = engine.peers.count == 1 and callbacks.only_record_logs()
        self._deferred: _Log | None = None

    def until(self, at: RunState) -> int:
        """How many batches may pass before something is next due."""
        return min([NO_LIMIT, *(every - at.batches % every for every in self._periods)])

    def is_due(self, at: RunState) -> bool:
        return self._validates(at) or any(window.is_due(at.batches) for window in self.windows)

    def report(self, at: RunState, *, validate: bool = False, last: bool = False) -> Logs:
        """Do what is due, and return the figures of any validation of the present weights.

        The `last` report of a run also takes in the batches since the one before.
        """
        by_batches = last and self._schedule.validate_every and at.validated != at.batches
        validated = self._validate(at) if validate or by_batches or self._validates(at) else {}
        if self._interrupted():
            return {}
        if self.windows:
            self._deliver(self._close_windows(at, last, self._engine.state.numbers), validated)
        return self._latest[1] if self._latest[0] == at.batches else {}

    def defer(self, at: RunState) -> bool:
        """Leave the due log to be read while the next steps run. False if it is needed now."""
        if not self._may_defer or self._validates(at):
            return False
        self._deferred = self._close_windows(at, False, self._engine.state.copies)
        return True

    def deliver_deferred(self, at: RunState) -> None:
        """Deliver a deferred log. If training failed before it, reopen its windows."""
        log, self._deferred = self._deferred, None
        if log is not None and at.batches > log.batches:
            self._deliver(log, {})
        elif log is not None:
            for window, closed in log.windows:
                vars(window).update(vars(closed))

    def close(self) -> None:
        self._bar.close()

    def _close_windows(
        self, at: RunState, last: bool, read: Callable[[list[str]], list[Any]]
    ) -> _Log:
        def closes(window: Window) -> bool:
            is_rest = (
                last and window.every == self._schedule.log_every and at.batches > window.since
            )
            return is_rest or window.is_due(at.batches)

        closed = [(window, window.close(at.batches)) for window in self.windows if closes(window)]
        return _Log(at.batches, closed, read(["step", *self._engine.rate_paths.values()]))

    def _deliver(self, log: _Log, validated: Logs) -> None:
        step, *rates = (np.asarray(number).tolist() for number in log.numbers)
        figures: Logs = {}
        for _, window in log.windows:
            logs = window.logs(log.batches)
            self._callbacks.call_period(window.every, step, logs)
            if window.every == self._schedule.log_every:
                figures = logs | dict(zip(self._engine.rate_paths, rates, strict=True))
        if self._schedule.log_every and (figures := figures | validated):
            self._progress.log(step, figures)
            self._callbacks.call("on_log", step, figures)

    def _validates(self, at: RunState) -> bool:
        every = self._schedule.validate_every
        return every is not None and at.batches > at.validated and at.batches % every == 0

    def _validate(self, at: RunState) -> Logs:
        if self._validation is None:
            return {}
        if logs := self._validation.run(self._callbacks, self._bar, self._interrupted):
            at.validated, at.validations = at.batches, at.validations + 1
            at.validation_position = self._validation.position()
            self._latest = at.batches, logs
        return logs
