"""Losses and metrics that a module reports from inside its call."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from adapters._core.compat import get_opaque_trace_state
from adapters._core.paths import unused_name

T = TypeVar("T")


class Added(NamedTuple):
    """What one call added, by name, and the masks of its outputs, by path."""

    losses: dict[str, jax.Array]
    metrics: dict[str, jax.Array]
    masks: dict[str, jax.Array | None]

    @classmethod
    def nothing(cls) -> "Added":
        return cls({}, {}, {})


# What is being gathered, and the JAX trace in which that began.
_open: ContextVar[tuple[Added | None, object]] = ContextVar("added", default=(None, None))
_convert: ContextVar[Callable[[Any], Any]] = ContextVar("convert", default=jnp.asarray)
# Part of JAX's cache key. A jitted function that was traced outside a model, where add_loss
# does nothing, is traced again inside one, so that its loss cannot vanish unnoticed.
_collecting = jax.make_user_context(False)


@contextlib.contextmanager
def collect(convert: Callable[[Any], Any] = jnp.asarray) -> Iterator[Added]:
    """Gather what is added in this block. Open it inside any transform that wraps the module."""
    token = _open.set((added := Added.nothing(), get_opaque_trace_state()))
    converting = _convert.set(convert)
    try:
        with _collecting(True):
            yield added
    finally:
        _open.reset(token)
        _convert.reset(converting)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Ignore what is added in this block, as outside a model."""
    with collect():
        _open.set((None, None))
        yield


@contextlib.contextmanager
def unless_it_fails() -> Iterator[None]:
    """Keep what is added in this block only if it ends without an error."""
    with collect() as added:
        yield
    pass_on(added)


def with_added(f: Callable[..., T]) -> Callable[..., tuple[T, Added]]:
    """Make `f` also return what it adds, so that this can leave a transform."""

    def call(*args: Any) -> tuple[T, Added]:
        with collect() as added:
            return f(*args), added

    return call


def pass_on(added: Added) -> None:
    """Add again, outside a transform, what was collected inside it and returned from it."""
    for name, value in added.losses.items():
        add_loss(name, value)
    for name, value in added.metrics.items():
        add_metric(name, value)
    if added.masks:
        set_masks(added.masks)


def set_masks(masks: dict[str, jax.Array | None]) -> None:
    """Record which positions of each output count. A later module's masks replace these."""
    added, trace = _open.get()
    if added is not None and get_opaque_trace_state() == trace:
        added.masks.clear()
        added.masks.update(masks)


def add_loss(name: str, value: Any) -> None:
    """Add a term to the loss, from inside a module of any backend.

    Outside a model this does nothing, so the module still works on its own.

    Args:
        name: The term's key in the logs. A name used again becomes `name_1`, `name_2`, ...
        value: One value per row, which sample weights apply to, or a scalar: the batch's mean.
    """
    _add("add_loss", name, value)


def add_metric(name: str, value: Any) -> None:
    """Log a running average, from inside a module of any backend.

    Args:
        name: Its key in the logs. A name used again becomes `name_1`, `name_2`, ...
        value: One value per row, which sample weights apply to, or a scalar: the batch's mean.
    """
    _add("add_metric", name, value)


def _add(call: str, name: str, value: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{call} takes a name first, got {name!r}. Write {call}('name', value).")
    added, trace = _open.get()
    if added is None:
        return
    if get_opaque_trace_state() != trace:
        raise RuntimeError(
            f"{call}({name!r}, ...) was called inside a JAX transform (jit, vmap, scan, cond, "
            "remat or grad) within the module, from where its value would leak a tracer. "
            f"Return the value from the transformed function and call {call} outside it."
        )
    values = added.losses if call == "add_loss" else added.metrics
    values[unused_name(name, values)] = _convert.get()(value)
