"""What surrounds each call of a user into a `Model` or an `Ensemble`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from adapters._core import meshes
from adapters._front.tracebacks import short_traceback

F = TypeVar("F", bound=Callable[..., Any])


def entry_point(method: F) -> F:
    """Set the user's `jax.set_mesh` aside while the method runs, and shorten its tracebacks."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not meshes.is_set():
            return method(self, *args, **kwargs)
        with meshes.set_aside():
            if "_engine" in vars(self):
                self._engine.follow_mesh()
            return method(self, *args, **kwargs)

    return cast(F, short_traceback(call))
