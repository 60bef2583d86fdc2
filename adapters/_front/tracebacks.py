"""Tracebacks that lead from the user's call straight to the mistake."""

import functools
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

import jax

from adapters._core.errors import PLUMBING, package_of

P = ParamSpec("P")
T = TypeVar("T")


def short_traceback(function: Callable[P, T]) -> Callable[P, T]:
    """Leave our own frames out of what `function` raises, under JAX's switch for the same."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)  # JAX_TRACEBACK_FILTERING=off shows hidden frames.
        except BaseException as error:
            if jax.config.jax_traceback_filtering != "off":  # type: ignore[attr-defined]
                _shorten(error, set())
            raise

    return call


def _shorten(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    error.with_traceback(_without_our_frames(error.__traceback__))
    _shorten(error.__cause__, seen)
    _shorten(error.__context__, seen)


def _without_our_frames(whole: TracebackType | None) -> TracebackType | None:
    """Keep the first and the last frame, and others' frames unless they only relay our call."""
    entries = []
    while whole is not None:
        entries.append(whole)
        whole = whole.tb_next
    kept, hiding = [], False
    for entry in entries:
        package = package_of(entry.tb_frame)
        hiding = package == "adapters" or (hiding and package in PLUMBING)
        if not hiding or entry in (entries[0], entries[-1]):
            kept.append(entry)
    short = None
    for entry in reversed(kept):
        short = TracebackType(short, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return short
