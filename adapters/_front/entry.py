"""What surrounds each call of a user into a `Model` or an `Ensemble`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from adapters._core import meshes
from adapters._front.tracebacks import short_traceback

F = TypeVar("F", bound=Callable[..., Any])


def entry_point(method: F) -> F:
    """Set the user's `jax.set_mesh` aside while the method runs, and shorten its tracebacks.

    A module that trains in place is followed before, and brought up to date afterwards.
    """

    def linked(self: Any, engine: Any, args: Any, kwargs: Any) -> Any:
        if engine is None or engine.link is None:
            return method(self, *args, **kwargs)
        with engine.link.during_call(engine, method.__name__):
            return method(self, *args, **kwargs)

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        engine = vars(self).get("_engine")
        if not meshes.is_set():
            return linked(self, engine, args, kwargs)
        with meshes.set_aside():
            if engine is not None:
                engine.follow_mesh()
            return linked(self, engine, args, kwargs)

    return cast(F, short_traceback(call))


def up_to_date(getter: F) -> F:
    """For what only reads a model: first follow a module that trains in place."""
    follow = entry_point(lambda self: None)

    @functools.wraps(getter)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(vars(self).get("_engine"), "link", None):
            follow(self)
        return getter(self, *args, **kwargs)

    return cast(F, call)
