"""What disks and buckets have in common: the `Store` interface, and the names in a saved folder."""

import contextlib
import errno
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from adapters._core.errors import listing

if TYPE_CHECKING:
    from adapters._saving.stores.bucket import BucketPath

Location: TypeAlias = "Path | BucketPath"
"""Either is read through the methods of `Path`, and written through its `Store`."""

# All that a saved folder holds. Before version 3 of the format, its shards were Orbax's.
PARTS = INDEX, SHARDS, ORBAX = "adapters.safetensors", "adapters.shards", "adapters.orbax"
LOCK, UNFINISHED = ".adapters.lock", ".unfinished"
DAY = 24 * 60 * 60  # Far longer than a save pauses, or than the clocks of two hosts differ.


class Content(NamedTuple):
    """The bytes of a file, which need never be in memory all at once."""

    size: int
    chunks: Iterable[bytes | memoryview]


class Lock(Protocol):
    """One run's hold on a checkpoint folder."""

    def acquire(self, note: Callable[[str], None]) -> None:
        """Take the folder, or raise if a live run has it. Any wait is announced through `note`."""

    def release(self) -> None: ...

    def is_in_place(self) -> bool:
        """Whether the lock has not been deleted."""

    def confirm(self) -> None:
        """Just before a write takes effect: raise if another run has taken the folder."""


class Store(Protocol):
    """Where saves are kept. The modules `disk` and `bucket` each are one, for their own paths."""

    def replacing(
        self, target: Any, token: str, folder: bool, like: Any
    ) -> contextlib.AbstractContextManager[Location]:
        """Give the path to `write` the successor of `target` at, or to write its `PARTS` in.

        A kill at any moment leaves the old save or the new one. For that, the names of the shards
        must start with the unique `token`, and the index must come last. The new save gets the
        permissions of the old one, or those of `like`.
        """

    def write(self, path: Any, content: Content) -> None: ...

    def remove(self, path: Any) -> None:
        """Delete a save, but nothing that someone else put in its folder."""

    def lock(self, directory: Any, subfolders: Iterable[str]) -> Lock:
        """A lock that, once acquired, deletes the unfinished writes in these subfolders."""


def is_our_folder(path: Location) -> bool:
    """Whether this is a saved folder, whole or not."""
    return path.is_dir() and any((path / part).exists() for part in PARTS)


def is_unfinished(path: Location) -> bool:
    """Whether the first save to this folder of a bucket is under way, or was killed."""
    if not path.is_dir() or (path / INDEX).is_file() or not (path / SHARDS).is_dir():
        return False
    return any(file.suffix == UNFINISHED for file in (path / SHARDS).iterdir())


def foreign_names(folder: Location) -> list[str]:
    """What a saved folder holds that no save put there."""
    return sorted({path.name for path in folder.iterdir()} - {*PARTS}) if folder.is_dir() else []


def check_replaceable(target: Location, folder: bool) -> None:
    if target.is_file() or not target.exists():
        return
    if not is_our_folder(target):
        code, kind = (errno.EISDIR, "folder") if target.is_dir() else (errno.EEXIST, "special file")
        raise OSError(
            code,
            f"it is a {kind} that Model.save did not write. "
            "Pass the path of a file, such as 'model.safetensors'",
        )
    if not folder and (foreign := foreign_names(target)):
        raise OSError(
            errno.EISDIR,
            f"a file would replace this folder, which also holds {listing(foreign)}. "
            "Move those away, or pass another path",
        )


def in_use(directory: Location) -> RuntimeError:
    return RuntimeError(
        f"The checkpoint folder '{directory}' is in use by a live run. "
        "Stop that run, or pass another checkpoint_dir."
    )


@contextlib.contextmanager
def explained(target: Location, advice: str = "Earlier saves are unchanged.") -> Iterator[None]:
    """Make the system's errors name the user's path, not a temporary one."""
    try:
        yield
    except OSError as error:
        message = f"Cannot write '{target}': {error.strerror or error}. {advice}".rstrip()
        raise OSError(*filter(None, (error.errno, message))) from error
