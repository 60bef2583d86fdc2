"""The progress bar, and the line that each epoch or log leaves behind."""

import contextlib
import contextvars
import functools
import math
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from adapters._core.compat import cached_property
from adapters._core.devices import is_first_process
from adapters._core.errors import check_choice, printable, width
from adapters.callbacks._base import Logs, scalars

_REDRAW_SECONDS = 0.1
_QUIET_PREDICT_SECONDS = 1.0
# A first epoch that is shorter may be mostly compilation, and says little about the rest.
_TYPICAL_FIRST_EPOCH_SECONDS = 30.0
_TITLES = {"train": "Train", "test": "Evaluate", "predict": "Predict", "validate": "Validate"}
_METER = "{desc}  {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}"
_METER_CELLS = len("  100%|#####| /, ")

_prefix = contextvars.ContextVar("prefix", default="")
_held: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("held", default=None)
_visible: Any = None
"""The bar on the last line. Bars take turns there, since a notebook cannot move the cursor up."""


class Progress:
    """Shows one call, whose `kind` is a key of `_TITLES`, with `verbose` as in `Model`."""

    def __init__(
        self, verbose: Any, kind: str, epochs: int | None = None, by_member: bool = False
    ) -> None:
        check_choice("verbose", verbose, ("auto", 0, 1, 2))
        self._verbose, self._kind, self._epochs, self._by_member = verbose, kind, epochs, by_member
        self._only_if_slow = verbose == "auto" and kind == "predict"
        self._bar: Any = None
        self._next_draw = math.inf
        self._ended: float | None = None  # When the last pass did.
        self._epoch_seconds = 0.0
        self._logged: Logs = {}  # Once there are logs by step, the bar shows the latest.

    def start(self, epoch: int | None, steps: int | None, done: int = 0) -> None:
        """Begin a pass of `steps` batches, of which a resumed run has already `done` some."""
        self._title, self._epochs_left = _TITLES[self._kind], 0
        if epoch is not None:
            self._title = f"Epoch {_count(epoch + 1, self._epochs)}"
            self._epochs_left = max((self._epochs or 0) - epoch - 1, 0)
        self._steps, self._skipped, self._started = steps, done, time.perf_counter()
        wait = _QUIET_PREDICT_SECONDS if self._only_if_slow else _REDRAW_SECONDS
        self._next_draw = self._started + wait
        # The first pass is timed from its first update on, which leaves compilation out.
        self._timed_from = None if self._ended is None else (self._started, done)
        if self._ended is None and not self._only_if_slow and self._has_bar:
            self._draw(done, [])  # Something to see while the step compiles.

    def due(self) -> bool:
        """Whether it is time to `update` the bar."""
        return time.perf_counter() >= self._next_draw and self._has_bar

    def update(self, done: int, logs: Logs | None) -> None:
        now = time.perf_counter()
        self._next_draw = now + _REDRAW_SECONDS
        since, before = self._timed_from = self._timed_from or (now, done)
        parts = self._metrics({k: self._logged.get(k, value) for k, value in (logs or {}).items()})
        if done > before:
            step_seconds = (now - since) / (done - before)
            parts.append(_rate(step_seconds))
            if self._steps:
                later = self._epochs_left * (self._epoch_seconds or self._steps * step_seconds)
                left = max(self._steps - done, 0) * step_seconds + later
                parts.insert(0, f"{_duration(left)} left")
        self._draw(done, parts)

    def finish(self, done: int, logs: Logs) -> contextlib.AbstractContextManager[None]:
        """End the pass, with a line that stays. A validation's metrics join those of training.

        The line is printed after a block, in which hooks may add to the logs.
        """
        now, was_quick = time.perf_counter(), self._only_if_slow and self._bar is None
        seconds = now - self._started
        self.close()
        if self._ended is not None:  # From end to end, so callbacks and checkpoints count.
            last = now - self._ended
            self._epoch_seconds = 0.7 * (self._epoch_seconds or last) + 0.3 * last
        elif seconds >= _TYPICAL_FIRST_EPOCH_SECONDS and not self._skipped:
            self._epoch_seconds = seconds
        self._ended = now
        if not self._verbose or was_quick or self._kind == "validate":
            return contextlib.nullcontext()
        parts = [self._title, f"{done} step{'s' * (done != 1)}", _duration(seconds)]
        if done > self._skipped:
            parts.append(_rate(seconds / (done - self._skipped)))
        left = self._epochs_left * self._epoch_seconds
        return self._line(parts, logs, [f"({_duration(left)} left)"] * (left >= 1))

    def log(self, step: int, logs: Logs) -> contextlib.AbstractContextManager[None]:
        """Likewise, leave a line for a log by step."""
        self._logged |= logs
        return (
            self._line(self._before_log(step), logs) if self._verbose else contextlib.nullcontext()
        )

    def added(self, step: int, logs: Logs) -> None:
        """Show what hooks have added to an epoch's logs, unless its own line has."""

    def for_validation(self) -> "Progress":
        return Progress(self._verbose, "validate", by_member=self._by_member)

    def note(self, text: str) -> None:
        """Print a line between the epochs' lines."""
        if self._verbose:
            say(text)

    def close(self) -> None:
        """Remove the bar."""
        bar, self._bar, self._next_draw = self._bar, None, math.inf
        if bar is not None:
            bar.total = None  # A notebook would keep, in red, a bar that is short of its total.
            bar.close()

    @cached_property
    def _has_bar(self) -> bool:
        """Found out late, since asking the terminal would slow a prediction of one row."""
        return self._verbose in ("auto", 1) and _can_redraw() and is_first_process()

    def _draw(self, done: int, parts: list[str]) -> None:
        global _visible
        if _visible is not None and _visible is not self._bar:
            _visible.clear()
        if self._bar is None:
            self._bar = _open_bar(self._title, self._steps, done)
        _visible, parts = self._bar, list(map(_escaped, parts))
        taken = len(self._title) + _METER_CELLS + 2 * len(str(self._steps or done))
        while parts and taken + width(", ".join(parts)) > _columns():
            parts.pop()  # tqdm would cut in mid-number.
        self._bar.n, self._bar.ncols = done, _columns()
        self._bar.set_postfix_str(", ".join(parts))

    def _before_log(self, step: int) -> list[str]:
        return [f"Step {step}"]

    @contextlib.contextmanager
    def _line(self, before: list[str], logs: Logs, after: Sequence[str] = ()) -> Iterator[None]:
        """Print the logs as this block leaves them, and then what callbacks said in it."""
        token = _held.set(said := list[str]())
        try:
            yield
        finally:
            _held.reset(token)
            self._say([*before, *self._metrics(logs), *after])
            for line in said:
                say(line)

    def _metrics(self, logs: Logs | None) -> list[str]:
        """Each log that is one number, or one for each member, as "loss: 0.1234"."""
        values: Logs = scalars(logs)
        if self._by_member:
            values |= {key: own for key, own in (logs or {}).items() if np.ndim(own) == 1}
        return [f"{printable(str(key))}: {_value(key, value)}" for key, value in values.items()]

    def _say(self, parts: list[str]) -> None:
        """Print a line, folded between its parts if a terminal would break it in mid-number."""
        room = _columns() if self._has_bar and not _in_notebook() else math.inf
        line = parts[0]
        for part in parts[1:]:
            if width(f"{line}  {part}") > room:
                say(line)
                line = "  "
            line += f"  {part}"
        say(line)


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

    def finish(self, done: int, logs: Logs) -> contextlib.AbstractContextManager[None]:
        if self._verbose and not self._has_logs:
            return self._line(self._before_log(self._step()), logs)
        return contextlib.nullcontext()

    def added(self, step: int, logs: Logs) -> None:
        if self._verbose and self._has_logs and (metrics := self._metrics(logs)):
            self._say([f"Step {_count(step, self._max_steps)}", *metrics])

    def _before_log(self, step: int) -> list[str]:
        now, (since, before) = time.perf_counter(), self._last_line or (self._started, step)
        self._last_line = now, step
        pace = [_rate((now - since) / (step - before))] if step > before else []
        return [f"Step {_count(step, self._max_steps)}", _duration(now - self._started), *pace]


def say(line: str) -> None:
    """Print a line, in place of any bar."""
    if (held := _held.get()) is not None:
        return held.append(_prefix.get() + line)
    if _visible is not None:
        _visible.clear()
    if is_first_process():  # A notebook's kernel flushes on a timer; doing it here would wait.
        print(_escaped(_prefix.get() + line), flush=not _in_notebook())


@contextlib.contextmanager
def speaking_for(name: str) -> Iterator[None]:
    """In this block, each line starts with the name."""
    token = _prefix.set(f"{name}: ")
    try:
        yield
    finally:
        _prefix.reset(token)


@functools.cache
def _tqdm() -> Any:
    """tqdm, without its thread, and without its process lock, which fixes the start method."""
    with warnings.catch_warnings(action="ignore"):  # In a notebook, it asks for ipywidgets.
        from tqdm.auto import tqdm

    own: Any = type("tqdm", (tqdm,), {"monitor_interval": 0})
    own.set_lock(threading.RLock())
    return own


def _open_bar(title: str, steps: int | None, done: int) -> Any:
    layout = _METER if steps else "{desc}  step {n_fmt}{postfix}"
    columns = None if _in_notebook() else _columns()  # A widget would read it as pixels.
    # Left to measure a terminal that reports no size, tqdm would hide the bar.
    place = {"file": sys.stdout, "position": 0, "nrows": 20, "ncols": columns, "leave": False}
    return _tqdm()(desc=title, total=steps, initial=done, bar_format=layout, **place)


def _can_redraw() -> bool:
    """Whether a person watches the output, in a terminal or a notebook."""
    if not _in_notebook():
        return getattr(sys.stdout, "isatty", bool)() and os.environ.get("TERM") != "dumb"
    # nbconvert and papermill, which would store every frame, tell the kernel that nobody can type.
    shell = sys.modules["IPython"].get_ipython()
    request = shell.get_parent() if hasattr(shell, "get_parent") else {}
    return bool(request.get("content", {}).get("allow_stdin", True))


def _in_notebook() -> bool:
    kernel = sys.modules.get("ipykernel.iostream")
    return kernel is not None and isinstance(sys.stdout, kernel.OutStream)


def _columns() -> int:
    """How wide a line may be. A bar that wrapped could not be drawn over."""
    if _in_notebook():
        return 110
    try:
        return (os.get_terminal_size(sys.stdout.fileno()).columns or 80) - 1
    except (AttributeError, OSError, ValueError):
        return 79


def _escaped(text: str) -> str:
    """The text, with control characters and those that the output's encoding lacks spelled out."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _count(number: int, total: int | None) -> str:
    return str(number) if total is None else f"{number}/{total}".ljust(2 * len(str(total)) + 1)


def _value(key: str, value: Any) -> str:
    """A number, or the lowest and the highest of the members that have one."""
    if not isinstance(value, float):
        known = [float(own) for own in value if not math.isnan(own)] or [math.nan]
        return " to ".join(dict.fromkeys(_value(key, end(known)) for end in (min, max)))
    if key == "skipped_steps":
        return f"{value:.0f}"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.3e}"


def _rate(step_seconds: float) -> str:
    if step_seconds >= 1:
        return f"{step_seconds:.{int(step_seconds < 100)}f} s/step"
    per_second = 1 / max(step_seconds, 1e-9)
    return f"{per_second:.{int(per_second < 10)}f} steps/s"


def _duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.{int(seconds < 0.00995)}f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02}s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours < 100 else f"{hours // 24}d"
