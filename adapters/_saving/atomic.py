"""Replacing a file or folder so that a kill at any moment leaves the old one or the new one."""

import contextlib
import errno
import hashlib
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from adapters._core.errors import listing

PathLike = str | os.PathLike[str]

INDEX, SHARDS = "adapters.safetensors", "adapters.orbax"  # All that a saved folder holds.
_STAGE = re.compile(r"\.adapters-[0-9a-f-]{16,}\.tmp")
_MARKER = "in-use"
_DAY = 24 * 60 * 60  # Far longer than a save pauses, or than the clocks of two hosts differ.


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
    """Give a path beside `target` to build its successor at, and clear it afterwards."""
    _check_replaceable(target, folder)
    make_folder(target.parent)
    clear_stages(target.parent, older_than=_DAY)
    stage = target.with_name(f".adapters-{secrets.token_hex(8)}.tmp")
    try:
        stage.mkdir(0o700)  # What it holds gets its permissions only at the end.
        (stage / _MARKER).touch()
        if folder:
            (stage / "new").mkdir()
        yield stage / "new"
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def clear_stages(parent: Path, older_than: float) -> None:
    """Delete the staging folders of killed saves: those that no write has changed for so long."""
    for stage in (parent / name for name in os.listdir(parent) if _STAGE.fullmatch(name)):
        with contextlib.suppress(OSError):
            # Object stores keep no times for folders.
            files = [path for path in stage.rglob("*") if path.is_file()] or [stage]
            if time.time() - max(path.stat().st_mtime for path in files) > older_than:
                (stage / _MARKER).unlink(missing_ok=True)  # First, so that it is never committed.
                shutil.rmtree(stage)


def commit(new: Path, target: Path, like: Path | None = None) -> None:
    """Flush `new`, a path that `staged` gave, and put it in the place of `target`.

    It gets the permissions of what it replaces, or those of `like`.
    """
    with doing("flushing a file (fsync)"):
        for path in (*new.rglob("*"), new):
            _sync(path)
    if not (new.parent / _MARKER).exists():  # Orbax would have made it again, half empty.
        raise OSError(errno.ENOENT, "its folder was deleted while it was being written")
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
