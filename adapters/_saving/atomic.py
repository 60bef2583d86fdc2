"""Replacing a file or folder so that a kill at any moment leaves the old one or the new one."""

import contextlib
import errno
import hashlib
import os
import re
import secrets
import shutil
import socket
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from adapters._core.errors import listing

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


# The scratch folders in which saves are built, and the clearing of those that kills left.
#
# A lock cannot tell another host that a save is alive: on FUSE mounts each host has locks of its
# own. So a stage's name says whose it is, and other hosts go by its age alone.


_NAME = re.compile(r"\.adapters-(?:(?P<host>[0-9a-f]{12})-(?P<pid>\d{1,9})-)?[0-9a-f]{16}\.tmp")
_LOCK = "lock"
# Far longer than a save pauses, or than the clocks of two hosts differ.
_ABANDONED_SECONDS = 24 * 60 * 60

_in_use: set[str] = set()


@contextlib.contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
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


PathLike = str | os.PathLike[str]

# All that a saved folder holds.
INDEX, SHARDS = "adapters.safetensors", "adapters.orbax"


def resolve(path: PathLike) -> Path:
    """An absolute path with no links, so that saving through a link keeps the link."""
    text = os.fspath(path)
    if not text or "://" in text:
        raise ValueError(f"Expected a path on a local or mounted file system, got {text!r}.")
    return Path(os.path.realpath(os.path.expanduser(text)))


def is_our_folder(path: Path) -> bool:
    """Whether this is a saved folder, whole or not."""
    return (path / INDEX).is_file() or (path / SHARDS).is_dir()


def set_aside(target: Path) -> Path:
    """Where the old save waits while a folder is swapped, which takes two renames."""
    digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    return target.with_name(f".adapters-{digest}.old")


@contextlib.contextmanager
def explained(target: Path, advice: str = "Earlier saves are unchanged.") -> Iterator[None]:
    """Make the system's errors name the user's path, not a temporary one."""
    try:
        yield
    except OSError as error:
        message = f"Cannot write '{target}': {error.strerror or error}. {advice}"
        raise OSError(*filter(None, (error.errno, message))) from error


@contextlib.contextmanager
def doing(action: str) -> Iterator[None]:
    """Say which operation failed, since "Function not implemented" does not."""
    try:
        yield
    except OSError as error:
        message = f"{error.strerror or error}, on {action}"
        raise OSError(*filter(None, (error.errno, message))) from error


@contextlib.contextmanager
def staged(target: Path, *, folder: bool = False) -> Iterator[Path]:
    """Give a free path beside `target` to build its successor at, and clear it afterwards."""
    _check_replaceable(target, folder)
    make_folder(target.parent)
    with staging_folder(target.parent) as stage:
        yield stage / "new"


def commit(new: Path, target: Path, like: Path | None = None) -> None:
    """Flush `new`, a path that `staged` gave, and put it in the place of `target`.

    It gets the permissions of what it replaces, or those of `like`.
    """
    with doing("flushing a file (fsync)"):
        for path in (*new.rglob("*"), new):
            _sync(path)
    require_whole(new.parent)
    old = set_aside(target)
    _finish_swap(old, target)
    _check_replaceable(target, new.is_dir())
    for part in (INDEX, SHARDS, ""):
        # There may be no such part, and some mounts have no permissions.
        with contextlib.suppress(OSError):
            _copy_permissions((like or target) / part, new / part)
    try:
        with doing("renaming a folder" if new.is_dir() else "renaming a file"):
            if target.exists() and (target.is_dir() or new.is_dir()):
                os.rename(target, old)
            os.replace(new, target)
        _sync(target.parent)
    finally:
        _finish_swap(old, target)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise OSError(errno.ENOTDIR, f"'{path}' is a file, not a folder") from None


def remove(path: Path) -> None:
    """Delete a save, but nothing that someone else put in its folder."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    shutil.rmtree(path / SHARDS, ignore_errors=True)
    (path / INDEX).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        path.rmdir()


def _copy_permissions(old: Path, new: Path) -> None:
    before = old.stat()
    mode = stat.S_IMODE(before.st_mode)
    if new.is_dir() and not old.is_dir():
        mode |= (mode & 0o044) >> 2 | 0o700
    elif old.is_dir() and not new.is_dir():
        mode &= (old / INDEX).stat().st_mode & 0o666
    try:
        if new.stat().st_gid != before.st_gid:
            shutil.chown(new, group=before.st_gid)
    except OSError:
        mode &= ~0o070  # Those rights were another group's.
    new.chmod(mode)


def _foreign_names(folder: Path) -> list[str]:
    """What a saved folder holds that no save put there."""
    return sorted(set(os.listdir(folder)) - {INDEX, SHARDS}) if folder.is_dir() else []


def _check_replaceable(target: Path, folder: bool) -> None:
    if target.is_file() or not target.exists():
        return
    if not is_our_folder(target):
        code, kind = (errno.EISDIR, "folder") if target.is_dir() else (errno.EEXIST, "special file")
        raise OSError(
            code,
            f"it is a {kind} that Model.save did not write. "
            "Pass the path of a file, such as 'model.safetensors'",
        )
    if not folder and (foreign := _foreign_names(target)):
        raise OSError(
            errno.EISDIR,
            f"a file would replace this folder, which also holds {listing(foreign)}. "
            "Move those away, or pass another path",
        )


def _finish_swap(old: Path, target: Path) -> None:
    """Put the old save back if the new one did not arrive, and else delete it."""
    if not old.exists():
        return
    if not target.exists():
        os.rename(old, target)
        return
    for name in _foreign_names(old):
        if target.is_dir() and not os.path.lexists(target / name):
            os.rename(old / name, target / name)
    remove(old)


def _sync(path: Path) -> None:
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not is_folder:  # Some file systems cannot flush a folder.
            raise
