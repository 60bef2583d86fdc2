"""The scratch folders in which saves are built, and the clearing of those that kills left.

A lock cannot tell another host that a save is alive: on FUSE mounts each host has locks of its
own. So a stage's name says whose it is, and other hosts go by its age alone.
"""

import contextlib
import errno
import hashlib
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from adapters._storage.locks import Lock, is_running

_NAME = re.compile(r"\.adapters-(?:(?P<host>[0-9a-f]{12})-(?P<pid>\d{1,9})-)?[0-9a-f]{16}\.tmp")
_LOCK = "lock"
# Far longer than a save pauses, or than the clocks of two hosts differ.
_ABANDONED_SECONDS = 24 * 60 * 60

_in_use: set[str] = set()


@contextlib.contextmanager
def stage(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`, which is cleared afterwards."""
    for name in filter(None, map(_NAME.fullmatch, os.listdir(parent))):
        with contextlib.suppress(OSError):
            if _has_lost_its_process(name) or _is_abandoned(parent / name[0]):
                _clear(parent / name[0])
    folder = parent / f".adapters-{_host()}-{os.getpid()}-{secrets.token_hex(8)}.tmp"
    with contextlib.ExitStack() as stack:
        _in_use.add(folder.name)
        stack.callback(_in_use.discard, folder.name)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.callback(_make(folder).release)
        yield folder


def require_whole(folder: Path) -> None:
    """Raise if a stage was deleted while in use. Orbax would make it again, half empty."""
    if not (folder / _LOCK).exists():
        raise OSError(errno.ENOENT, "its folder was deleted while it was being written")


def _make(folder: Path) -> Lock:
    while True:
        folder.mkdir(0o700, exist_ok=True)  # What it holds gets its permissions only at the end.
        # Until it is locked, a save in another container may take it for dead and clear it.
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            lock = Lock(folder / _LOCK)
            if (folder / _LOCK).exists():
                return lock
            lock.release()


def _host() -> str:
    """A name for this kernel. Host names alone repeat among machines made from one image."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    identity = os.fsencode(socket.gethostname()) + (boot.read_bytes() if boot.exists() else b"")
    return hashlib.sha256(identity).hexdigest()[:12]


def _has_lost_its_process(name: re.Match[str]) -> bool:
    if name["host"] != _host():
        return False
    # A container that starts again has the process id that it had before.
    pid = int(name["pid"])
    return name[0] not in _in_use if pid == os.getpid() else not is_running(pid)


def _is_abandoned(folder: Path) -> bool:
    """Whether its files are all old. Object stores keep no times for folders."""
    paths = [path for path in folder.rglob("*") if path.is_file()] or [folder]
    return time.time() - max(path.stat().st_mtime for path in paths) > _ABANDONED_SECONDS


def _clear(folder: Path) -> None:
    """Delete a stage, unless it is locked: containers cannot see each other's processes."""
    lock = Lock(folder / _LOCK)
    try:
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        lock.release()
    folder.rmdir()  # NFS keeps a deleted file for as long as it is open.
