"""Errors, warnings and the wording that they share."""

import contextlib
import difflib
import importlib
import inspect
import itertools
import math
import numbers
import os
import re
import reprlib
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, Literal, TypeAlias, get_args

_SHORT = 160
_OUTLINE = reprlib.Repr()
_OUTLINE.maxlevel, _OUTLINE.maxstring, _OUTLINE.maxother = 5, _SHORT, _SHORT


def printable(text: str, keep: str = "") -> str:
    """`text` with its control characters spelled out, apart from those in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def shortened(text: str, limit: int = _SHORT) -> str:
    """`text`, without its middle if it is longer than `limit`."""
    half = (limit - 3) // 2
    return text if len(text) <= limit else f"{text[:half]}...{text[-half:]}"


def quoted(value: object) -> str:
    """A short `repr` of a value of any size or depth, such as one from a file."""
    return shortened(printable(_OUTLINE.repr(value)))


def width(text: str) -> int:
    """The terminal cells that `text` takes: two for a wide character, none for an accent."""
    if text.isascii():
        return len(text)
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(1 + (unicodedata.east_asian_width(c) in ("W", "F")) for c in spacing)


PLUMBING = ("adapters", "concurrent", "contextlib", "functools", "jax")
"""The packages whose frames stand between a user's call and the user's own code."""
_LISTING_WIDTH = 700


class NonFiniteError(FloatingPointError):
    """Training met a NaN or an infinity.

    Args:
        message: What was not finite, and where it came from.
        step: The value of `model.step` at which it happened; kept as the attribute `step`.
        rows: The positions in the data of the examples that made the loss not finite; kept as the
            list `rows`. In a stream they count the rows of this pass.
    """

    def __init__(self, message: str, step: int | None = None, rows: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.step, self.rows = step, list(rows)


class NonFiniteValueError(NonFiniteError, ValueError):
    """A validation or a monitored log has no finite value, which is as a rule the data's fault."""


class DamagedFileError(ValueError):
    """A saved file was cut short or changed after it was written."""


def listing(names: Iterable[Any], limit: int = 25) -> str:
    """Join names for a message, cutting long names and a long list short."""
    names = list(names)
    first = [shortened(repr(name)) for name in names[:limit]]
    ends = itertools.accumulate(len(text) + 2 for text in first)
    shown = [text for text, end in zip(first, ends, strict=True) if end <= _LISTING_WIDTH]
    rest = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return ", ".join(shown) + rest if shown else "none"


def suggestion(name: Any, choices: Iterable[Any]) -> str:
    """Return " Did you mean ...?" when one choice is spelled nearly like `name`."""
    texts = [shortened(str(choice)) for choice in choices]
    close = difflib.get_close_matches(shortened(str(name)), texts, n=1)
    return f" Did you mean {listing(close)}?" if close else ""


def not_among(name: Any, choices: Collection[Any], kind: str, problem: str) -> ValueError:
    """The error for an unknown name. It suggests one of the `choices`, and lists all."""
    return ValueError(f"{problem}.{suggestion(name, choices)} {kind}: {listing(choices)}.")


def check_choice(argument: str, value: Any, choices: Iterable[Any]) -> None:
    if value not in (choices := list(choices)):
        problem = f"{argument}={value!r} is not a valid choice"
        raise not_among(value, choices, "Choose from", problem)


def check_count(argument: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or raise if it is not a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{argument} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)


def check_number(
    argument: str, value: Any, low: float = 0, high: float = math.inf, *, finite: bool = True
) -> float:
    """Return `value` as a float, or raise unless it is a number from `low` to `high`."""
    real = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not (real and low <= float(value) <= high and (math.isfinite(value) or not finite)):
        limits = f" from {low} to {high}" if high < math.inf else f" of at least {low}"
        limits = limits if low > -math.inf else ""
        raise ValueError(f"{argument} must be a {'finite ' * finite}number{limits}, got {value!r}.")
    return float(value)


def address_of(path: str | os.PathLike[str]) -> tuple[str, str] | None:
    """The bucket and the key in an address, or None for a path. No error repeats a credential."""
    text = os.fsdecode(path)
    # `pathlib` turns the two slashes into one, and that must not become a local folder "s3:".
    if not (found := re.fullmatch(r"(?i)(s3|gs|az):[/\\]+([^/]*)/*(.*)", text, re.S)):
        if "://" in text:
            raise ValueError(
                "Expected a path on a local or mounted file system, or an s3://, gs:// or az:// "
                f"address, got one that starts with {quoted(text.partition('://')[0] + '://')}."
            )
        return None
    scheme, bucket, key = found.groups()
    if not re.fullmatch(r"[\w.-]+", bucket) or re.search(r"\?[\w-]+=", key):
        raise ValueError(
            f"Write the address as {scheme}://bucket/folder/name, with no credentials or query in "
            "it. Those belong in the provider's environment variables."
        )
    if ".." in key.split("/") or not key.isprintable():
        raise ValueError(f"A bucket takes no '..' or control character, as in {quoted(key)}.")
    return f"{scheme.lower()}://{bucket}", key


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module}, which does not import ({error}). "
            f'Install it with: pip install "jax-adapters[{extra}]"'
        ) from error


@contextlib.contextmanager
def noted(note: str, *kinds: type[Exception], when: bool = True) -> Iterator[None]:
    """Add a note to an error of one of these kinds from the block."""
    try:
        yield
    except kinds as error:
        if when:
            error.add_note(note)
        raise


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def warn(message: str) -> None:
    """Warn from the first line of the call stack that is not ours, or a wrapper's around ours."""
    frame, level = inspect.currentframe(), 1
    while frame and package_of(frame) in PLUMBING:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


Name: TypeAlias = Literal[
    "batch_statistics",
    "changed_run",
    "dropout",
    "lost_state",
    "nonfinite_state",
    "other_preprocess",
    "padding",
    "skipped_override",
    "unweighted",
]
Allow: TypeAlias = str | Iterable[str] | None


def allowed(given: Allow) -> tuple[str, ...]:
    """The names that the user gave as `allow=`, checked."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    names = [] if given is None else list(given) if several else [given]
    for name in names:
        check_choice("allow", name, get_args(Name))
    return tuple(map(str, dict.fromkeys(names)))


def refuse(name: Name, allow: Collection[str], message: str) -> None:
    """Raise with this message, unless the user has allowed what it describes."""
    if name not in allow:
        raise ValueError(f"{message} If you mean it, pass Model(..., allow={name!r}).")
