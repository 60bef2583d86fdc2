"""When the progress bar is drawn, and the line that each epoch or log leaves behind."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

from adapters._core.errors import check_choice
from adapters._core.peers import is_first_process
from adapters.callbacks import _console as console
from adapters.callbacks._bar import bar, duration, figures, rate
from adapters.callbacks._base import Logs

_REDRAW_SECONDS = 0.1
_QUIET_PREDICT_SECONDS = 1.0
# A first epoch that is shorter may be mostly compilation, and says little about the rest.
_TELLING_FIRST_EPOCH_SECONDS = 30.0
_TITLES = {"train": "Train", "test": "Evaluate", "predict": "Predict", "validate": "Validate"}


class Progress:
    """Shows one call of the `kind` "train", "test" or "predict", with `verbose` as in `Model`."""

    def __init__(
        self, verbose: Any, kind: str, epochs: int | None = None, by_member: bool = False
    ) -> None:
        check_choice("verbose", verbose, ("auto", 0, 1, 2))
        self._verbose, self._kind, self._epochs = verbose, kind, epochs
        self._prints, self._by_member = verbose != 0, by_member
        self._only_if_slow = verbose == "auto" and kind == "predict"
        # None until it matters: asking the terminal would show in a prediction of one row.
        self._live: bool | None = None if verbose in ("auto", 1) else False
        self._drew = False
        self._next_draw = math.inf
        self._finished = 0
        self._ended: float | None = None
        self._epoch_seconds: float | None = None
        self._logged: Logs = {}  # Once there are logs by step, the bar shows the latest.

    def start(self, epoch: int | None, steps: int | None, done: int = 0) -> None:
        """Begin a pass of `steps` batches, of which a resumed run has already `done` some."""
        self._epoch, self._steps, self._skipped = epoch, steps, done
        self._started = perf_counter()
        self._first_update: tuple[float, int] | None = None
        if self._live is False:
            return
        self._next_draw = self._started + (
            _QUIET_PREDICT_SECONDS if self._only_if_slow else _REDRAW_SECONDS
        )
        if not (self._only_if_slow or self._finished) and self._is_live():
            self._draw(done)  # Something to see while the step compiles.

    def due(self) -> bool:
        return perf_counter() >= self._next_draw and self._is_live()

    def update(self, done: int, logs: Logs | None) -> None:
        if not self._is_live():
            return
        now = perf_counter()
        self._next_draw = now + _REDRAW_SECONDS
        # The pace is taken from the first update on, which leaves compilation out.
        since, before = self._first_update = self._first_update or (now, done)
        if self._finished:
            since, before = self._started, self._skipped
        step_seconds = (now - since) / (done - before) if done > before else None
        latest = {key: self._logged.get(key, value) for key, value in (logs or {}).items()}
        self._draw(done, step_seconds, latest)

    def finish(self, done: int, logs: Logs | None) -> None:
        """End the pass, with a line that stays."""
        self._next_draw = math.inf
        if not self._prints or (self._only_if_slow and not self._drew):
            return
        now = perf_counter()
        seconds = now - self._started
        parts = [self._title(), f"{done} step{'s' * (done != 1)}", duration(seconds)]
        if done > self._skipped:
            parts.append(rate(seconds / (done - self._skipped)))
        if self._ended is not None:  # From end to end, so callbacks and checkpoints count.
            last = now - self._ended
            self._epoch_seconds = 0.7 * (self._epoch_seconds or last) + 0.3 * last
        elif seconds >= _TELLING_FIRST_EPOCH_SECONDS and not self._skipped:
            self._epoch_seconds = seconds
        self._ended, self._finished = now, self._finished + 1
        parts += figures(logs, self._by_member)
        if (left := self._epochs_left() * (self._epoch_seconds or 0)) >= 1:
            parts.append(f"({duration(left)} left)")
        self._say(parts)

    def log(self, step: int, logs: Logs) -> None:
        """Leave a line for a log by step."""
        if self._prints:
            self._logged |= logs
            self._say([*self._before_log(step), *figures(logs, self._by_member)])

    def for_validation(self) -> "Progress":
        return _ValidationProgress(self._verbose, "validate", by_member=self._by_member)

    def note(self, text: str) -> None:
        """Print a line between the epochs' lines."""
        if self._prints:
            console.say(text)

    def close(self) -> None:
        """Remove a bar that an exception left unfinished."""
        self._next_draw = math.inf
        if self._drew:
            console.erase()

    def _before_log(self, step: int) -> list[str]:
        """The parts of a log's line that come before its figures."""
        return [f"Step {step}"]

    def _say(self, parts: list[str]) -> None:
        for line in console.fold(parts) if self._is_live() else ["  ".join(parts)]:
            console.say(line)

    def _is_live(self) -> bool:
        if self._live is None:
            self._live = console.is_live() and is_first_process()
        return self._live

    def _epochs_left(self) -> int:
        if self._epoch is None or self._epochs is None:
            return 0
        return max(self._epochs - self._epoch - 1, 0)

    def _title(self) -> str:
        if self._epoch is None:
            return _TITLES[self._kind]
        if self._epochs is None:
            return f"Epoch {self._epoch + 1}"
        return "Epoch " + f"{self._epoch + 1}/{self._epochs}".ljust(2 * len(str(self._epochs)) + 1)

    def _draw(self, done: int, step_seconds: float | None = None, logs: Logs | None = None) -> None:
        left = None
        if step_seconds and self._steps:
            later = self._epochs_left() * (self._epoch_seconds or self._steps * step_seconds)
            left = max(self._steps - done, 0) * step_seconds + later
        line = bar(self._title(), done, self._steps, step_seconds, left, logs, self._by_member)
        console.draw(line)
        self._drew = True


class StepProgress(Progress):
    """One bar for all the updates up to `max_steps`. Without logs, each epoch leaves a line."""

    def __init__(
        self, verbose: Any, max_steps: int, step: Callable[[], int], has_logs: bool, by_member: bool
    ) -> None:
        super().__init__(verbose, "train", by_member=by_member)
        self._max_steps, self._step, self._has_logs = max_steps, step, has_logs
        self._last_line: tuple[float, int] | None = None

    def start(self, epoch: int | None, steps: int | None, done: int = 0) -> None:
        if self._last_line is None:
            super().start(None, self._max_steps, self._step())
            self._last_line = self._started, self._skipped

    def update(self, done: int, logs: Logs | None) -> None:
        super().update(self._step(), logs)

    def finish(self, done: int, logs: Logs | None) -> None:
        if self._prints and not self._has_logs:
            self._say([*self._before_log(self._step()), *figures(logs, self._by_member)])

    def _before_log(self, step: int) -> list[str]:
        now, (since, before) = perf_counter(), self._last_line or (self._started, step)
        self._last_line = now, step
        title = "Step " + f"{step}/{self._max_steps}".ljust(2 * len(str(self._max_steps)) + 1)
        pace = [rate((now - since) / (step - before))] if step > before else []
        return [title, duration(now - self._started), *pace]


class _ValidationProgress(Progress):
    """A bar that leaves no line, since the figures join those of training."""

    def finish(self, done: int, logs: Logs | None) -> None:
        self._finished, self._drew, drew = self._finished + 1, False, self._drew
        if drew:
            console.erase()
