"""Reading ahead on a thread."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.1
_DEPTH = 2
_JOIN_SECONDS = 10.0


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
    thread = threading.Thread(target=produce, name="adapters-prefetch", daemon=True)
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
