"""One call of a whole model: the weights, keys and names that its modules share."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.call_config import Modes
from adapters._core.compat import get_opaque_trace_state, set_current_trace, take_current_trace
from adapters._core.errors import listing, suggestion
from adapters._core.injection import Request
from adapters._core.paths import join, names_of
from adapters._core.trees import Params, PyTree, States, cast_like, named_key, strong

Path = tuple[str, ...]
Record = Callable[[str, PyTree], None]
"""Is given the path and the output of each call of a module."""

# scan, remat and jit cache the trace of a submodule, and with it the weights of that run.
# This is part of their cache key, and moves on whenever one of them has seen a run's values.
_generation = jax.make_user_context(0)
current: ContextVar["Run | None"] = ContextVar("run", default=None)


class Run:
    """Holds all that changes during a call, so that the modules themselves never do."""

    generation = 0

    def __init__(
        self,
        params: Params,
        states: States,
        request: Request,
        modes: Modes,
        record: Record | None = None,
    ) -> None:
        self.params, self.states, self.request = _flat(params), _flat(states), request
        self.modes, self.initializing = modes, request.initializing
        # Each module's path, by id. The module is kept too, so that its id is not reused.
        self.places: dict[int, tuple[object, Path]] = {}
        self.held: dict[Path, set[str]] = {}  # The submodules that each holds as attributes.
        self.calls: list[tuple[Path, set[str]]] = []  # Open calls, and the names taken in each.
        self.origins: dict[Path, str] = {}  # Where in the source each weight's owner was made.
        self.record: Record = record or (lambda path, output: None)
        self._draws: collections.Counter[str] = collections.Counter()
        self._making: str | None = None  # The key stream of the weight that is being made.
        with take_current_trace() as trace:
            self._trace = trace
        self._trace_state = get_opaque_trace_state()

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Make this the run that modules see."""
        token = current.set(self)
        try:
            with _generation(Run.generation):
                yield
        finally:
            current.reset(token)

    def is_training(self, path: Path) -> bool:
        return self.modes.of(join(*path)) is not False

    def in_transform(self) -> bool:
        """Whether a module has opened a JAX transform of its own."""
        return get_opaque_trace_state() != self._trace_state

    def next_key(self, path: Path) -> jax.Array:
        """A key from this module's stream, or from that of the weight being made."""
        self._expire_traces()
        stream = self._making or join(*path)
        self._draws[stream] += 1
        return jax.random.fold_in(named_key(self.request.rng, stream), self._draws[stream])

    def read(self, label: str, path: Path, make: Callable[[], Any], trainable: bool) -> jax.Array:
        """The weight at `path`, made first if this run initializes."""
        self._expire_traces()
        what, store = ("params", self.params) if trainable else ("states", self.states)
        if path not in store and self.initializing:
            self._check_unused(label, path)
            # Made outside any scan or remat that is open, the weight outlives it.
            with set_current_trace(self._trace):
                store[path] = self._make(path, make)
            return store[path]
        if path not in store:
            known = [join(*other) for other in store]
            raise ValueError(
                f"{label} asks for {join(*path)!r}, which is not among the {what}."
                f"{suggestion(join(*path), known)} They hold: {listing(known)}. Pass the {what} "
                "that init gave, and make every parameter while the model initializes."
            )
        needed = jax.eval_shape(lambda: self._make(path, make)).shape
        if np.shape(store[path]) != needed:
            raise ValueError(
                f"{label} needs {join(*path)!r} with shape {needed}, but it has shape "
                f"{np.shape(store[path])}. Pass inputs of the size that the model was built "
                f"with and {what} that fit it, or use a separate module for each input size."
            )
        return jnp.asarray(store[path])

    def write(self, label: str, path: Path, value: Any) -> None:
        """Replace the state at `path`, unless this run initializes."""
        call = f"{label} calls update_parameter({path[-1]!r}, ...)"
        if path not in self.states:
            fault = "is trainable" if path in self.params else "does not exist"
            raise ValueError(
                f"{call}, but that parameter {fault}. "
                f"Make it with add_parameter({path[-1]!r}, ..., trainable=False)."
            )
        if jnp.shape(value) != jnp.shape(self.states[path]):
            raise ValueError(
                f"{call} with shape {jnp.shape(value)}, but {join(*path)!r} has shape "
                f"{jnp.shape(self.states[path])}. Pass a value of that shape."
            )
        if self.in_transform():
            raise RuntimeError(
                f"{call} inside a JAX transform (jit, vmap, scan, cond, remat or grad), from "
                "where the value would leak a tracer. Call the module outside the transform."
            )
        if not self.initializing:
            self.states[path] = cast_like(value, self.states[path])

    def _expire_traces(self) -> None:
        if self._making is None and self.in_transform():
            Run.generation += 1

    def _make(self, path: Path, make: Callable[[], Any]) -> jax.Array:
        before, self._making = self._making, f"{join(*path)}="
        try:
            return strong(make())
        finally:
            self._making = before

    def _check_unused(self, label: str, path: Path) -> None:
        for other in (*self.params, *self.states):
            shared = min(path, other, key=len)
            if path[: len(shared)] == other[: len(shared)]:
                raise ValueError(
                    f"{label} makes {join(*path)!r}, but {join(*shared)!r} would then name two "
                    "things. Give each parameter and submodule a name of its own."
                )


def _flat(tree: PyTree) -> dict[Path, Any]:
    return {names_of(keys): leaf for keys, leaf in jax.tree.flatten_with_path(tree)[0]}
