"""Signals, held back until the state is whole."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Self


def _named(*names: str) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]  # Windows has few.


_ENDING = _named("SIGINT", "SIGTERM", "SIGHUP")
# A handler of these may raise at any line, as PyTorch's does when a loader's worker dies.
_PASSING = _named("SIGCHLD", "SIGUSR1", "SIGUSR2")


class Interrupted(Exception):
    """Ends a run that has noted a signal, at a point where it can be saved."""


class Interrupts:
    """In this block a signal that ends a run is only noted. On leaving, it takes its usual effect.

    The handlers of other signals run at once, and it is their exceptions that wait.
    A second Ctrl-C takes effect at once, unless `busy()` says that the state is being replaced.
    Only the main thread receives signals, so on any other this does nothing.
    """

    def __init__(self, busy: Callable[[], bool]) -> None:
        self.received = 0  # The number of the signal that awaits its effect.
        self.insisted = False
        self._busy = busy
        self._process = os.getpid()
        self._earlier: dict[int, Any] = {}
        self._raised: BaseException | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _ENDING:
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._earlier[number] = signal.signal(number, self._note)
            for number in _PASSING:
                if callable(handler := signal.getsignal(number)):
                    self._earlier[number] = signal.signal(number, partial(self._pass_on, handler))
        return self

    def __exit__(self, *exception: object) -> None:
        self._deliver()

    def share(self, number: int) -> None:
        """Take a signal that another process received as this one's own."""
        self.received = self.received or (number if number in (0, *_ENDING) else signal.SIGTERM)

    def _note(self, number: int, frame: object) -> None:
        forked = os.getpid() != self._process  # A loader's worker inherits this handler.
        self.insisted = self.received == number == signal.SIGINT and not self._busy()
        self.received = number
        if forked or self.insisted:
            self._deliver()

    def _pass_on(self, handler: Callable[..., object], number: int, frame: object) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            if os.getpid() != self._process or not self._earlier:
                raise
            self._raised, self.received = self._raised or error, self.received or number

    def _deliver(self) -> None:
        while self._earlier:
            signal.signal(*self._earlier.popitem())
        number, self.received = self.received, 0
        if number in _ENDING:
            for stream in (sys.stdout, sys.stderr):  # SIGTERM would not flush them.
                if stream is not None and not stream.closed:
                    stream.flush()
            signal.raise_signal(number)
        raised, self._raised = self._raised, None
        if raised is not None:
            raise raised
