"""From a user's path or address to a `Location`, and the `Store` that writes there."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from adapters._core.errors import address_of
from adapters._saving.stores import bucket, disk
from adapters._saving.stores.base import Content, Location, Store, explained
from adapters._saving.stores.bucket import BucketPath

PathLike: TypeAlias = str | os.PathLike[str]


def resolve(path: "PathLike | Location") -> Location:
    """An absolute path with no links, so that saving through a link keeps the link."""
    if isinstance(path, BucketPath):
        return path
    if address := address_of(path):
        return BucketPath(address[0], "") / address[1]
    if not os.fspath(path):
        raise ValueError("Expected a path, or the address of a bucket, got ''.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def store_of(path: Location) -> Store:
    return bucket if isinstance(path, BucketPath) else disk


def new_token() -> str:
    return secrets.token_hex(8)


def write_file(target: Location, data: bytes | bytearray) -> None:
    store = store_of(target)
    with explained(target), store.replacing(target, new_token(), False, None) as new:
        store.write(new, Content(len(data), [memoryview(data)]))


def require_writable(target: Location) -> None:
    """Raise now if a later write to a bucket's `target` would be refused."""
    if isinstance(target, BucketPath):
        with explained(target, advice=""):
            bucket.server_time(target.parent)


def on_disk(path: Location) -> Path:
    """For a library that reads only from a disk. A copy lasts as long as the `path` object."""
    return path.downloaded if isinstance(path, BucketPath) else path


@contextlib.contextmanager
def written_on_disk(target: Location, suffix: str) -> Iterator[Path]:
    """For a library that writes only to a disk: give it a file, which then replaces `target`."""
    with explained(target), store_of(target).replacing(target, new_token(), False, None) as new:
        if isinstance(new, Path):
            yield (file := new.with_name(f"new{suffix}"))
            disk.sync(file.rename(new))
            return
        with tempfile.TemporaryDirectory() as folder:
            yield (file := Path(folder, f"new{suffix}"))
            with file.open("rb") as opened:
                chunks = iter(lambda: opened.read(bucket.PART_BYTES), b"")
                bucket.write(new, Content(file.stat().st_size, chunks))
