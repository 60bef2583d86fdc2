"""File locks that die with their process."""

import contextlib
import os
import sys
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    def _set(descriptor: int, locked: bool) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)

    def is_running(pid: int) -> bool:
        """Windows has no harmless signal to ask with. Its locks tell instead."""
        return False

else:
    import fcntl

    def _set(descriptor: int, locked: bool) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN)

    def is_running(pid: int) -> bool:
        """Whether this host has a process with this id."""
        try:
            os.kill(pid, 0)
        except OSError as error:
            return isinstance(error, PermissionError)
        return True


_descriptors: dict["Lock", int] = {}


class Lock:
    """Locks a file, or raises `BlockingIOError` if anyone has, in this process or another.

    `enforced` is False on a file system that has no locks.
    """

    def __init__(self, path: Path) -> None:
        self.enforced, self._path = False, path
        _descriptors[self] = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _set(_descriptors[self], locked=True)
        except (BlockingIOError, PermissionError) as error:
            self.release()
            raise BlockingIOError(error.errno, "Locked by a live process", str(path)) from None
        except OSError:
            return
        self.enforced = True

    def is_in_place(self) -> bool:
        """Whether the file that was locked is still at its path, where others would look for it."""
        try:
            return os.path.samestat(os.fstat(_descriptors[self]), self._path.stat())
        except (KeyError, OSError):
            return False

    def release(self) -> None:
        """Let go, if that has not happened yet."""
        if (descriptor := _descriptors.pop(self, None)) is not None:
            # A network mount calls the descriptor of a deleted file stale.
            with contextlib.suppress(OSError):
                if self.enforced:
                    _set(descriptor, locked=False)
            with contextlib.suppress(OSError):
                os.close(descriptor)


def _forget() -> None:
    """Close the descriptors in a forked child, which would hold the locks of a dead parent."""
    while _descriptors:
        os.close(_descriptors.popitem()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
