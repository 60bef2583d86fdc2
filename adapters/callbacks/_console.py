"""Standard output: whole lines, and one unfinished line that is drawn over and over.

A carriage return is the only control character used, since notebooks understand it too.
"""

import contextlib
import contextvars
import os
import sys
from collections.abc import Iterator

from adapters._core.peers import is_first_process
from adapters._core.text import printable, width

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
