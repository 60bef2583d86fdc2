"""Reading ahead on a thread."""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, ParamSpec, TypeVar

import jax

from adapters._core.compat import Block, enable_x64

P = ParamSpec("P")
T = TypeVar("T")

_POLL_SECONDS = 0.1
_DEPTH = 2
_JOIN_SECONDS = 10.0
_SETTINGS: dict[str, Callable[[Any], Block]] = {
    "jax_enable_x64": enable_x64,
    "jax_default_device": jax.default_device,
    "jax_default_matmul_precision": jax.default_matmul_precision,
    "jax_default_prng_impl": jax.default_prng_impl,
    "jax_threefry_partitionable": jax.threefry_partitionable,
    "jax_numpy_dtype_promotion": jax.numpy_dtype_promotion,
    "jax_numpy_rank_promotion": jax.numpy_rank_promotion,
}


def with_jax_settings(f: Callable[P, T]) -> Callable[P, T]:
    """`f` for another thread, under the settings that JAX's context managers give this one."""
    settings = [(context, getattr(jax.config, name)) for name, context in _SETTINGS.items()]

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.ExitStack() as stack:
            for context, value in settings:
                stack.enter_context(context(value))
            return f(*args, **kwargs)

    return call


def prefetch(items: Iterator[T], hurried: Callable[[], bool]) -> Generator[T | None, None, None]:
    """Yield the items, and None every so often while none is ready, so that Ctrl-C is noticed.

    An exception arrives in its turn, with its traceback. Closing the generator ends the thread,
    and waits for the item in the making unless `hurried()`.
    """
    ready: queue.Queue[tuple[bool, Any]] = queue.Queue(_DEPTH)
    closed = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put((True, item))
                if closed.is_set():
                    return
            ready.put((False, None))
        except BaseException as error:
            ready.put((False, error))

    # A daemon, since a generator that is stuck in a read cannot be made to return.
    thread = threading.Thread(
        target=with_jax_settings(produce), name="adapters-prefetch", daemon=True
    )
    thread.start()
    interrupted = False
    try:
        while True:
            try:
                is_item, value = ready.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                yield None
                continue
            if is_item:
                yield value
            elif value is None:
                return
            else:
                raise value
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        closed.set()
        while not ready.empty():
            ready.get_nowait()  # Make room for the thread's last item.
        thread.join(_POLL_SECONDS if interrupted or hurried() else _JOIN_SECONDS)
