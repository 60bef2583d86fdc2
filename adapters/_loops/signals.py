"""Ctrl-C and SIGTERM, held back until the state is whole."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, Self


class Interrupts:
    """In this block a signal is only noted. On leaving, it takes its usual effect.

    A second Ctrl-C takes effect at once, unless `busy()` says that the state is being replaced.
    Only the main thread receives signals, so on any other this does nothing.
    """

    def __init__(self, busy: Callable[[], bool]) -> None:
        self.received = 0  # The number of the signal that awaits its effect.
        self._busy = busy
        self._process = os.getpid()
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._earlier[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        self._deliver()

    def share(self, number: int) -> None:
        """Take a signal that another process received as this one's own."""
        self.received = self.received or number

    def _handle(self, number: int, frame: object) -> None:
        forked = os.getpid() != self._process  # A loader's worker inherits this handler.
        insisting = self.received == number == signal.SIGINT and not self._busy()
        self.received = number
        if forked or insisting:
            self._deliver()

    def _deliver(self) -> None:
        while self._earlier:
            signal.signal(*self._earlier.popitem())
        number, self.received = self.received, 0
        if number:
            for stream in (sys.stdout, sys.stderr):  # SIGTERM would not flush them.
                if stream is not None and not stream.closed:
                    stream.flush()
            signal.raise_signal(number)
