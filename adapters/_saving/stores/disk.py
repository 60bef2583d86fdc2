"""The `Store` of a file system: a save is built in a staging folder, and renamed into place."""

import contextlib
import errno
import hashlib
import math
import os
import re
import secrets
import shutil
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from adapters._saving.stores import base
from adapters._saving.stores.base import INDEX, ORBAX, SHARDS, Content, check_replaceable

if sys.platform == "win32":
    import msvcrt

    def _set_lock(descriptor: int, locked: bool) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _set_lock(descriptor: int, locked: bool) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN)

    def _close_in_child() -> None:
        """A forked data loader would hold the locks of a dead parent, as under filelock 3.20."""
        while _descriptors:
            os.close(_descriptors.popitem()[1])

    os.register_at_fork(after_in_child=_close_in_child)

_STAGE = re.compile(r"\.adapters-[0-9a-f-]{16,}\.tmp")
_MARKER = "in-use"

_descriptors: dict["FolderLock", int] = {}


def set_aside(target: Path) -> Path:
    """Where the old save waits while a folder is swapped, which takes two renames."""
    digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    return target.with_name(f".adapters-{digest}.old")


@contextlib.contextmanager
def doing(action: str) -> Iterator[None]:
    """Say which operation failed, since "Function not implemented" does not."""
    try:
        yield
    except OSError as error:
        message = f"{error.strerror or error}, on {action}"
        raise OSError(*filter(None, (error.errno, message))) from error


@contextlib.contextmanager
def replacing(target: Path, token: str, folder: bool, like: Path | None) -> Iterator[Path]:
    check_replaceable(target, folder)
    make_folder(target.parent)
    clear_stages(target.parent, older_than=base.DAY)
    stage = target.with_name(f".adapters-{token}.tmp")
    try:
        stage.mkdir(0o700)  # What it holds gets its permissions only at the end.
        (stage / _MARKER).touch()
        if folder:
            (stage / "new" / SHARDS).mkdir(parents=True)
        yield stage / "new"
        commit(stage / "new", target, like)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def write(path: Path, content: Content) -> None:
    with doing("writing a file"), path.open("xb") as file:
        file.writelines(content.chunks)
    sync(path)


def clear_stages(parent: Path, older_than: float) -> None:
    """Delete the staging folders of killed saves: those that no write has changed for so long."""
    for stage in (parent / name for name in os.listdir(parent) if _STAGE.fullmatch(name)):
        with contextlib.suppress(OSError):
            # Object stores keep no times for folders.
            files = [path for path in stage.rglob("*") if path.is_file()] or [stage]
            if time.time() - max(path.stat().st_mtime for path in files) > older_than:
                (stage / _MARKER).unlink(missing_ok=True)  # First, so that it is never committed.
                shutil.rmtree(stage)


def commit(new: Path, target: Path, like: Path | None) -> None:
    if new.is_dir():
        sync(new / SHARDS)
        with contextlib.suppress(OSError):  # It stays if it holds any.
            (new / SHARDS).rmdir()
        sync(new)
    if not (new.parent / _MARKER).exists():
        raise OSError(errno.ENOENT, "its folder was deleted while it was being written")
    old = set_aside(target)
    _finish_swap(old, target)
    check_replaceable(target, new.is_dir())
    for part in (INDEX, SHARDS, ""):
        # There may be no such part, and some mounts have no permissions.
        with contextlib.suppress(OSError):
            _copy_permissions((like or target) / part, new / part)
    try:
        with doing("renaming a folder" if new.is_dir() else "renaming a file"):
            if target.exists() and (target.is_dir() or new.is_dir()):
                os.rename(target, old)
            os.replace(new, target)
        sync(target.parent)
    finally:
        _finish_swap(old, target)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        raise OSError(errno.ENOTDIR, f"'{path}' is a file, not a folder") from None


def remove(path: Path) -> None:
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    for shards in (SHARDS, ORBAX):
        shutil.rmtree(path / shards, ignore_errors=True)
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


def _finish_swap(old: Path, target: Path) -> None:
    """Put the old save back if the new one did not arrive, and else delete it."""
    if not old.exists():
        return
    if not target.exists():
        os.rename(old, target)
        return
    for name in base.foreign_names(old):
        if target.is_dir() and not os.path.lexists(target / name):
            os.rename(old / name, target / name)
    remove(old)


def sync(path: Path) -> None:
    is_folder = path.is_dir()  # Some file systems cannot flush a folder.
    with contextlib.suppress(OSError) if is_folder else doing("flushing a file (fsync)"):
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class FolderLock:
    """The operating system's lock on a file in the folder, which ends with its process.

    Where there are no locks, each write signs that file. A run that finds another's signature
    there stops, before it can delete that run's checkpoints.
    """

    def __init__(self, directory: Path, subfolders: Iterable[str]) -> None:
        self._path, self._folders = directory / base.LOCK, [directory / name for name in subfolders]
        self._signature: bytes | None = None
        self._signing = threading.Lock()

    def acquire(self, note: Callable[[str], None]) -> None:
        self.release()
        make_folder(self._path.parent)
        _descriptors[self] = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _set_lock(_descriptors[self], locked=True)
        except (BlockingIOError, PermissionError):
            self.release()
            raise base.in_use(self._path.parent) from None
        except OSError:  # Without a real lock, the unfinished writes may be those of a live run.
            self._signature = self._path.read_bytes()
        else:
            for folder in filter(Path.is_dir, self._folders):
                clear_stages(folder, older_than=-math.inf)

    def release(self) -> None:
        if (descriptor := _descriptors.pop(self, None)) is not None:
            # A network mount calls the descriptor of a deleted file stale.
            with contextlib.suppress(OSError):
                _set_lock(descriptor, locked=False)
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(_descriptors[self]), self._path.stat())
        except (KeyError, OSError):
            return False

    def confirm(self) -> None:
        if self._signature is None:
            return
        with self._signing, self._path.open("r+b") as file:
            if file.read() != self._signature:
                raise base.in_use(self._path.parent)
            file.seek(0)
            file.write(signature := secrets.token_bytes(16))
            file.truncate()
            self._signature = signature


lock = FolderLock
