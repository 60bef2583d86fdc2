"""Logs and validations: when they are due, and who hears of them."""

from collections.abc import Callable

from adapters._loops.checkpointing import Bookmark
from adapters._loops.one_pass import NO_LIMIT
from adapters._loops.schedule import Schedule
from adapters._loops.validation import Validation
from adapters._loops.windows import Window
from adapters._runtime.engine import Engine
from adapters.callbacks._base import Logs
from adapters.callbacks._list import CallbackList
from adapters.callbacks._progress import Progress


class Reporting:
    """Something stays due until it is done, so a run that resumes at that batch still does it.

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

    def until(self, at: Bookmark) -> int:
        """How many batches may pass before something is next due."""
        return min([NO_LIMIT, *(every - at.batches % every for every in self._periods)])

    def is_due(self, at: Bookmark) -> bool:
        return self._validates(at) or any(window.is_due(at.batches) for window in self.windows)

    def report(self, at: Bookmark, *, validate: bool = False, last: bool = False) -> Logs:
        """Do what is due, and return the figures of any validation of the present weights.

        The `last` report of a run also takes in the batches since the one before.
        """
        by_batches = last and self._schedule.validate_every and at.validated != at.batches
        validated = self._validate(at) if validate or by_batches or self._validates(at) else {}
        if self._interrupted():
            return {}
        step = self._engine.state.number("step") if self.windows else 0
        figures: Logs = {}
        for window in self.windows:
            is_log = window.every == self._schedule.log_every
            if window.is_due(at.batches) or (last and is_log and at.batches > window.since):
                logs = window.close(at.batches)
                self._callbacks.call_period(window.every, step, logs)
                figures = logs | self._engine.learning_rates() if is_log else figures
        if self._schedule.log_every and (figures or validated):
            self._progress.log(step, figures := figures | validated)
            self._callbacks.call("on_log", step, figures)
        return self._latest[1] if self._latest[0] == at.batches else {}

    def close(self) -> None:
        self._bar.close()

    def _validates(self, at: Bookmark) -> bool:
        every = self._schedule.validate_every
        return every is not None and at.batches > at.validated and at.batches % every == 0

    def _validate(self, at: Bookmark) -> Logs:
        if self._validation is None:
            return {}
        if logs := self._validation.run(self._callbacks, self._bar, self._interrupted):
            at.validated, at.validations = at.batches, at.validations + 1
            at.validation_position = self._validation.position()
            self._latest = at.batches, logs
        return logs
