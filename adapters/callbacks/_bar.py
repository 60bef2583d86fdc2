"""The text of the progress bar, and of the numbers in it and in the lines that it leaves."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from adapters._core.text import printable, width
from adapters.callbacks import _console as console
from adapters.callbacks._base import Logs, scalars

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
    room = console.columns()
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
        if (cells := 2 + width(console.encodable(parts[name]))) <= room:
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
    full, empty = "━─" if console.encodable("━─") == "━─" else "=."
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
