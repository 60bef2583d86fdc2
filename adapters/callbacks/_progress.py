"""When the progress bar is drawn, and the line that each epoch or log leaves behind."""

import contextlib
import contextvars
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from adapters._core.devices import is_first_process
from adapters._core.errors import check_choice, printable, width
from adapters.callbacks._base import Logs, scalars

# Standard output: whole lines, and one unfinished line that is drawn over and over.
#
# A carriage return is the only control character used, since notebooks understand it too.


_speaker = contextvars.ContextVar("speaker", default="")
_drawn = 0
"""The width of the unfinished line."""


def is_live() -> bool:
    """Whether a line can be redrawn: in a terminal or a notebook, but not in a log file."""
    if _in_notebook(sys.stdout):
        return _is_watched()
    in_terminal = hasattr(sys.stdout, "isatty") and sys.stdout.isatty()
    return in_terminal and os.environ.get("TERM") != "dumb"


def encodable(text: str) -> str:
    """The text, with escapes for the characters that the output's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def columns() -> int:
    """How wide the unfinished line may be. One that wrapped could not be drawn over."""
    if _in_notebook(sys.stdout):
        return 110
    try:
        return (os.get_terminal_size(sys.stdout.fileno()).columns or 80) - 1
    except (AttributeError, OSError, ValueError):
        return 79


def fold(parts: list[str]) -> list[str]:
    """Join parts into lines that fit a terminal, which would itself break in mid-number."""
    whole = "  ".join(parts)
    if _in_notebook(sys.stdout) or width(whole) <= (room := columns()):
        return [whole]
    lines = parts[:1]
    for part in parts[1:]:
        if width(longer := f"{lines[-1]}  {part}") <= room:
            lines[-1] = longer
        else:
            lines.append(f"    {part}")
    return lines


def draw(line: str) -> None:
    """Replace the unfinished line."""
    global _drawn
    line, room = encodable(printable(line)), columns()
    line = line[:room]
    while width(line) > room:
        line = line[:-1]
    size = width(line)
    _write("\r" + line + " " * (min(_drawn, room) - size))
    _drawn = size


def erase() -> None:
    if _drawn:
        _write(_eraser())


def say(line: str) -> None:
    """Print a whole line, in place of the unfinished one."""
    if is_first_process():
        _write(_eraser() + encodable(printable(_speaker.get() + line)) + "\n")


@contextlib.contextmanager
def speaking_for(name: str) -> Iterator[None]:
    """In this block, each line starts with the name."""
    token = _speaker.set(f"{name}: ")
    try:
        yield
    finally:
        _speaker.reset(token)


def _eraser() -> str:
    global _drawn
    size, _drawn = _drawn, 0
    return "\r" + " " * min(size, columns()) + "\r" if size else ""


def _in_notebook(stream: object) -> bool:
    kernel = sys.modules.get("ipykernel.iostream")
    return kernel is not None and isinstance(stream, kernel.OutStream)


def _is_watched() -> bool:
    """Whether a person runs this cell. nbconvert and papermill would store every frame of a bar.

    They differ from a notebook's front end in telling the kernel that nobody can type.
    """
    shell = sys.modules["IPython"].get_ipython()
    request = shell.get_parent() if hasattr(shell, "get_parent") else {}
    return bool(request.get("content", {}).get("allow_stdin", True))


def _write(text: str) -> None:
    stream = sys.stdout
    if stream is None:
        return
    stream.write(text)
    if not _in_notebook(stream):  # A kernel flushes on a timer; doing it here waits on a thread.
        stream.flush()


_BAR_CELLS = 12
_NUMBER_CELLS = 7
_RATE_CELLS = len("9999 steps/s")
_TIME_CELLS = len("59m59s left")


def bar(
    title: str,
    done: int,
    steps: int | None,
    step_seconds: float | None,
    seconds_left: float | None,
    logs: Logs | None,
    by_member: bool,
) -> str:
    """A line that fits the terminal.

    Each part is padded to its widest text, so that no value decides what is shown, or where.
    """
    room = columns()
    line = f"{title}  {_count(done, steps, with_graphic=room >= 70)}"
    pace = _short_rate(step_seconds) if step_seconds else ""
    left = "" if seconds_left is None else f"{duration(seconds_left)} left"
    parts = {"rate": pace.rjust(_RATE_CELLS)} | ({"left": left.rjust(_TIME_CELLS)} if steps else {})
    paces = list(parts)  # The last matters most: the time left, if the length is known.
    for label, value in _labelled(logs, by_member):
        cells = 2 * _NUMBER_CELLS + len(" to ") if np.ndim(value) else _NUMBER_CELLS
        parts[label] = label + _text(label, value, _short_number).ljust(cells)
    labels = list(parts)[len(paces) :]
    by_importance = [*labels[:1], paces[-1], *labels[1:2], *paces[:-1], *labels[2:]]
    room -= width(line)
    for name in by_importance:
        if (cells := 2 + width(encodable(parts[name]))) <= room:
            room -= cells
        else:
            del parts[name]
    return "  ".join([line, *parts.values()]).rstrip()


def figures(logs: Logs | None, by_member: bool) -> list[str]:
    """Each figure that is one number, or one for each member, as "loss: 0.1234"."""
    return [label + _text(label, value, _number) for label, value in _labelled(logs, by_member)]


def rate(step_seconds: float) -> str:
    if step_seconds >= 1:
        return f"{step_seconds:.{int(step_seconds < 100)}f} s/step"
    per_second = 1 / max(step_seconds, 1e-9)
    return f"{per_second:.{int(per_second < 10)}f} steps/s"


def duration(seconds: float) -> str:
    if seconds < 0.00995:
        return f"{seconds * 1000:.1f}ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02}s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours < 100 else f"{hours // 24}d"


def _count(done: int, steps: int | None, with_graphic: bool) -> str:
    if not steps:
        return f"step {done:<6}"
    full, empty = "━─" if encodable("━─") == "━─" else "=."
    graphic = (full * min(_BAR_CELLS * done // steps, _BAR_CELLS)).ljust(_BAR_CELLS, empty)
    return f"{graphic} " * with_graphic + f"{done:>{len(str(steps))}}/{steps}"


def _labelled(logs: Logs | None, by_member: bool) -> Iterator[tuple[str, Any]]:
    values: Logs = scalars(logs)
    if by_member:
        values |= {key: own for key, own in (logs or {}).items() if np.ndim(own) == 1}
    return ((f"{printable(str(key))}: ", value) for key, value in values.items())


def _text(label: str, value: Any, number: Callable[[float], str]) -> str:
    """A number, or the lowest and the highest of the members that have one."""
    number = "{:.0f}".format if label == "skipped_steps: " else number
    if isinstance(value, float):
        return number(value)
    known = [own for own in value if not math.isnan(own)] or [math.nan]
    return " to ".join(dict.fromkeys(number(end(known)) for end in (min, max)))


def _number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.3e}"


def _short_number(value: float) -> str:
    """The value with as many decimals as fit its place in the bar."""
    kind = "e" if "e" in _number(value) else "f"
    texts = (re.sub("(e.)0", r"\1", f"{value:.{digits}{kind}}") for digits in (4, 3, 2, 1, 0))
    return next(text for text in texts if len(text) <= _NUMBER_CELLS)


def _short_rate(step_seconds: float) -> str:
    text = rate(step_seconds)
    is_fast = len(text) > _RATE_CELLS and step_seconds < 1
    return f"{1e-3 / step_seconds:.0f}k steps/s" if is_fast else text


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
            say(text)

    def close(self) -> None:
        """Remove a bar that an exception left unfinished."""
        self._next_draw = math.inf
        if self._drew:
            erase()

    def _before_log(self, step: int) -> list[str]:
        """The parts of a log's line that come before its figures."""
        return [f"Step {step}"]

    def _say(self, parts: list[str]) -> None:
        for line in fold(parts) if self._is_live() else ["  ".join(parts)]:
            say(line)

    def _is_live(self) -> bool:
        if self._live is None:
            self._live = is_live() and is_first_process()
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
        draw(line)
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
            erase()
