"""The `Store` of S3, Cloud Storage and Azure, through obstore.

A bucket cannot rename, but it shows an object only once that is whole. So a file is uploaded in
place, and a folder gets new shards beside the old ones, and then the index that names them. Where a
file and a folder have one name, as they do midway through a change of form, the file counts.
"""

import contextlib
import dataclasses
import errno
import functools
import io
import math
import os
import re
import secrets
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from adapters._core.compat import cached_property
from adapters._core.errors import import_extra
from adapters._saving.stores import base
from adapters._saving.stores.base import INDEX, ORBAX, SHARDS, UNFINISHED, Content

T = TypeVar("T")

LEASE_SECONDS = 30.0  # A holder renews its lease six times in this span.
PART_BYTES = 2**23
_MOST_PARTS = 10_000  # S3's limit for one upload.
_THREADS = 12
_ENDPOINTS = ("_ENDPOINT_URL", "_ENDPOINT_URL_S3", "_ENDPOINT", "_BASE_URL")
_OF_A_RUN = re.compile(r"checkpoint-[0-9]+|[0-9a-f]{16}")
# The library's default gives up after 2 seconds, which would end a run at any outage.
_RETRIES = {"max_retries": 30, "backoff": {"init_backoff": timedelta(seconds=0.5), "base": 3}}
_VARIABLES = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}


@dataclasses.dataclass(frozen=True, order=True)
class BucketPath:
    """An object or a prefix, with the methods of `Path` that read.

    Attributes:
        bucket: Such as "s3://name".
        listed_as_file: What the listing that gave this path said, which saves asking again.
    """

    bucket: str
    key: str
    listed_as_file: bool | None = dataclasses.field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str) -> "BucketPath":
        parts = (part for part in f"{self.key}/{name}".split("/") if part not in ("", "."))
        return BucketPath(self.bucket, "/".join(parts))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.bucket, self.key.rpartition("/")[0])

    def is_symlink(self) -> bool:
        return False

    def is_file(self) -> bool:
        if self.listed_as_file is not None or not self.key:
            return bool(self.listed_as_file)
        with contextlib.suppress(FileNotFoundError):
            return bool(self.stat())
        return False

    def is_dir(self) -> bool:
        return not self.is_file() and self._is_prefix()

    def exists(self) -> bool:
        return self.is_file() or self._is_prefix()

    def stat(self) -> os.stat_result:
        meta = self.request(lambda store: store.head(self.key))
        return os.stat_result((*[0] * 6, meta["size"], 0, meta["last_modified"].timestamp(), 0))

    def iterdir(self) -> Iterator["BucketPath"]:
        found = self.request(lambda store: store.list_with_delimiter(self.key or None))
        kinds = dict.fromkeys(found["common_prefixes"], False)
        kinds |= {one["path"]: True for one in found["objects"]}
        kinds.pop(self.key, None)  # A provider's console makes an object for an empty folder.
        return (BucketPath(self.bucket, key, is_file) for key, is_file in kinds.items())

    def open(self, mode: str) -> io.BufferedReader:
        assert mode == "rb"
        return io.BufferedReader(_Reader(self), 2**18)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read(self.stat().st_size)

    def objects(self) -> dict["BucketPath", float]:
        """All objects under this prefix, each with the server's time of its upload."""
        found = self.request(lambda store: store.list(self.key or None).collect())
        return {BucketPath(self.bucket, o["path"]): o["last_modified"].timestamp() for o in found}

    @cached_property
    def downloaded(self) -> Path:
        """A temporary copy of this file or folder."""
        scratch = tempfile.mkdtemp(prefix="adapters-")
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        files = [self] if self.is_file() else list(self.objects())
        folders = {file.parent for file in files}

        def download(file: BucketPath) -> None:
            (copy := Path(scratch, file.key)).parent.mkdir(parents=True, exist_ok=True)
            with file.open("rb") as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target, 4 * PART_BYTES)

        _in_parallel(download, (file for file in files if file not in folders))
        return Path(scratch, self.key)

    def request(self, call: Callable[[Any], T]) -> T:
        """`call(store)`, with obstore's store for this bucket."""
        settings = hash((os.getpid(), *_variables().items()))  # A forked process needs its own.
        store = _translated(self, lambda: _connect(self.bucket, settings))
        return _translated(self, lambda: call(store))

    def _is_prefix(self) -> bool:
        if self.listed_as_file is not None or not self.key:
            return not self.listed_as_file
        return bool(self.request(lambda store: next(store.list(self.key, chunk_size=1), None)))


def _variables() -> dict[str, str]:
    return {n: os.environ[n] for n in os.environ if n.startswith(("AWS_", "AZURE_", "GOOGLE_"))}


@functools.lru_cache(8)
def _connect(bucket: str, settings: int) -> Any:
    """A store as the environment configures it. It lasts while the `settings` stay the same."""
    from_url = import_extra("obstore.store", "cloud", "A bucket").from_url
    endpoints = (url for name, url in _variables().items() if name.endswith(_ENDPOINTS))
    options = {"allow_http": True} if any(e.startswith("http://") for e in endpoints) else {}
    # Without our patience, so that a wrong setting shows in seconds. To list is a right of its own.
    with contextlib.suppress(PermissionError):
        first = from_url(bucket, client_options=options)
        _translated(BucketPath(bucket, ""), lambda: first.list_with_delimiter(base.LOCK))
    return from_url(bucket, client_options=options, retry_config=_RETRIES)


def _translated(path: BucketPath, call: Callable[[], T]) -> T:
    """`call()`, with obstore's errors as the system's.

    Theirs quote the request and the server's answer, and either can hold a credential. So only
    codes are passed on, and the original is not chained.
    """
    errors = import_extra("obstore", "cloud", "A bucket").exceptions
    try:
        return call()
    except (errors.BaseError, FileNotFoundError) as error:
        if getattr(error, "errno", None):  # It is already ours.
            raise
        ours = _system_error(path, type(error), str(error))
    raise ours


def _system_error(path: BucketPath, kind: type, text: str) -> OSError:
    status = "".join(re.findall(r"status code: (\d{3})\b", text)[:1])
    codes = [status, *re.findall(r"<Code>([A-Za-z]+)</Code>", text)[:1]]
    answer = f" (HTTP {' '.join(codes)})" if status else ""
    check = f"Check {_VARIABLES[path.bucket[:2]]}"
    if codes[-1] in ("NoSuchBucket", "ContainerNotFound"):
        code, reason = errno.ENXIO, f"The bucket '{path.bucket}' does not exist. Create it first"
    elif kind is FileNotFoundError:
        code, reason = errno.ENOENT, "No such object"
    elif kind.__name__ in ("PreconditionError", "AlreadyExistsError"):
        code, reason = errno.ESTALE, "Another save replaced it meanwhile. Try again"
    elif status in ("401", "403"):
        code, reason = errno.EACCES, f"The bucket denied access{answer}. {check}, and their rights"
    else:
        code, reason = errno.ECONNABORTED, f"The bucket cannot be reached{answer}. {check}"
    return OSError(code, reason, str(path))


def _in_parallel(f: Callable[[T], object], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(_THREADS, "adapters-bucket") as pool:
        list(pool.map(f, items))


class _Reader(io.RawIOBase):
    """One version of an object, read in ranges, several at a time."""

    def __init__(self, path: BucketPath) -> None:
        meta = path.request(lambda store: store.head(path.key))
        self._path, self._position, self._version, self._size = path, 0, meta["e_tag"], meta["size"]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        first, path = self._position, self._path
        view = memoryview(buffer)[: max(self._size - first, 0)]

        def read(start: int) -> None:
            part = view[start : start + PART_BYTES]
            span = first + start, first + start + len(part)
            options = {"range": span, "if_match": self._version}
            part[:] = path.request(lambda store: store.get(path.key, options=options).bytes())

        _in_parallel(read, range(0, len(view), PART_BYTES))
        self._position += len(view)
        return len(view)


@contextlib.contextmanager
def replacing(target: BucketPath, token: str, folder: bool, like: object) -> Iterator[BucketPath]:
    """A marker guards the shards of a save that is under way from the tidying of other saves."""
    base.check_replaceable(target, folder)
    marker = target / SHARDS / f"{token}{UNFINISHED}"
    if folder:
        write(marker, Content(0, []))
    parts = _parts_of(target)
    now = max(parts.values(), default=0)
    live = tuple(p.key.removesuffix(UNFINISHED) for p, at in parts.items() if _is_live(p, now - at))
    old = [path for path in parts if not path.key.startswith(live) and path.name != INDEX]
    # After an error nothing is deleted: the index may have arrived, and only the answer been lost.
    yield target
    _delete([target if folder else target / INDEX] if parts else [])
    _delete([*old, marker] if folder else old)


def _is_live(path: BucketPath, age: float) -> bool:
    return path.suffix == UNFINISHED and age < base.DAY


def _parts_of(folder: BucketPath) -> dict[BucketPath, float]:
    shards = f"{folder / SHARDS}/", f"{folder / ORBAX}/"
    objects = folder.objects().items()
    return {p: at for p, at in objects if p == folder / INDEX or str(p).startswith(shards)}


def write(path: BucketPath, content: Content) -> None:
    size = max(PART_BYTES, -(-content.size // _MOST_PARTS))
    # The library copies what it is given, and waits for the network only between two chunks.
    views = (memoryview(chunk) for chunk in content.chunks)
    parts = (view[start : start + size] for view in views for start in range(0, len(view), size))
    how = {"use_multipart": content.size > size, "chunk_size": size, "max_concurrency": _THREADS}
    path.request(lambda store: store.put(path.key, parts, **how))


def remove(path: BucketPath) -> None:
    parts = [path] if path.is_file() else _parts_of(path)
    _delete(part for part in parts if part.suffix != UNFINISHED)
    _delete(part for part in parts if part.suffix == UNFINISHED)


def _delete(paths: Iterable[BucketPath]) -> None:
    def delete(path: BucketPath) -> None:
        with contextlib.suppress(FileNotFoundError):
            path.request(lambda store: store.delete(path.key))

    _in_parallel(delete, paths)


def server_time(folder: BucketPath) -> float:
    """The time on the server's clock, which only a write shows."""
    probe = folder / f".adapters-{secrets.token_hex(8)}.tmp"
    write(probe, Content(0, []))
    now = probe.stat().st_mtime
    with contextlib.suppress(PermissionError):  # To delete is a right of its own.
        _delete([probe])
    return now


class _Holder(NamedTuple):
    """What a lease says: the `text` is empty once it is released, and changes at each renewal."""

    text: str
    renewed: float
    version: dict[str, str]


class Lease:
    """A lock that lapses unless a thread renews it, since a bucket cannot see a process end.

    Each write to it is conditional on the version that was just read, so of two runs only one wins.
    Its age is measured on the server's clock alone.
    """

    def __init__(self, directory: BucketPath, subfolders: Iterable[str]) -> None:
        self._path, self._owner = directory / base.LOCK, secrets.token_hex(16)
        self._folders = [directory / name for name in subfolders]
        self._writing, self._written = threading.Lock(), 0.0
        self._released: threading.Event | None = None

    def acquire(self, note: Callable[[str], None]) -> None:
        self.release()
        while not self._swap(self._wait_for_holder(note), self._new_text()):
            pass
        self._released = released = threading.Event()
        threading.Thread(
            None, self._keep_renewing, "adapters-lease", [released], daemon=True
        ).start()
        # The user's own saves may lie here too, and another program may be writing one.
        paths = (path for folder in self._folders for path in folder.iterdir())
        for path in filter(base.is_unfinished, (p for p in paths if _OF_A_RUN.fullmatch(p.name))):
            remove(path)

    def release(self) -> None:
        if self._released is not None:
            self._released.set()
            self._released = None
            # If this fails, the lease lapses, or is another's already.
            with contextlib.suppress(OSError, RuntimeError), self._writing:
                self._swap(self._own(), "")

    def is_in_place(self) -> bool:
        return self._path.is_file()

    def confirm(self) -> None:
        # On another thread, since this one may be inside an upload, where obstore takes no call.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self._renew, older_than=LEASE_SECONDS / 2).result()

    def _keep_renewing(self, released: threading.Event) -> None:
        while not released.wait(LEASE_SECONDS / 6):
            with contextlib.suppress(OSError, RuntimeError):  # The next checkpoint will raise it.
                self._renew(older_than=-math.inf)

    def _renew(self, older_than: float) -> None:
        """Raise unless the lease is ours. Cloud Storage takes about one write a second to it."""
        with self._writing:
            while (own := self._own()) and time.time() - self._written > older_than:
                if self._swap(own, self._new_text()):
                    return

    def _wait_for_holder(self, note: Callable[[str], None]) -> _Holder | None:
        """Return the lease once it is free or has lapsed. Raise if it is renewed meanwhile."""
        holder = self._read()
        if holder is None or not holder.text or holder.text.startswith(self._owner):
            return holder
        seconds = LEASE_SECONDS - (server_time(self._path.parent) - holder.renewed)
        if seconds > 0:
            note(
                f"Waiting {seconds:.0f} s to see if the last run in '{self._path.parent}' is alive."
            )
        lapses = time.monotonic() + seconds
        while time.monotonic() < lapses:
            time.sleep(LEASE_SECONDS / 30)
            if (now := self._read()) is None or not now.text:
                return now
            if now.text != holder.text:
                raise base.in_use(self._path.parent)
        return holder

    def _own(self) -> _Holder:
        if (holder := self._read()) is None:
            raise OSError(errno.ENOENT, "its lock was deleted")
        if not holder.text.startswith(self._owner):
            raise RuntimeError(
                f"Another run took over the checkpoint folder '{self._path.parent}' while this one "
                f"was paused or cut off for over {LEASE_SECONDS:.0f} seconds, so this one stops. "
                "To go on from that run's checkpoints, start a new one."
            )
        return holder

    def _new_text(self) -> str:
        return f"{self._owner} {secrets.token_hex(8)}"

    def _read(self) -> _Holder | None:
        def get(store: Any) -> _Holder:
            meta = (result := store.get(self._path.key)).meta
            version = {name: meta[name] for name in ("e_tag", "version") if meta[name]}
            text = bytes(result.bytes()).decode(errors="replace")
            return _Holder(text, meta["last_modified"].timestamp(), version)

        with contextlib.suppress(FileNotFoundError):
            return self._path.request(get)
        return None

    def _swap(self, old: _Holder | None, text: str) -> bool:
        """Write the lease unless it has changed since it was read, and say if that worked."""
        mode, began = old.version if old else "create", time.time()
        try:
            self._path.request(lambda store: store.put(self._path.key, text.encode(), mode=mode))
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            return False
        self._written = began
        return True


lock = Lease
