"""A run's checkpoint folder: a trial write before training, and a lock that survives deletion."""

import contextlib
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Self

import jax
import numpy as np

from adapters._core.peers import everyone
from adapters._storage import files, shards
from adapters._storage.locks import Lock
from adapters._storage.writing import Snapshot

_LOCK = ".adapters.lock"
_ATTEMPTS = 3
_NEEDS = (
    "A checkpoint folder must be writable, have room, and allow writing out of order, fsync and "
    "renaming, which some mounts of object stores do not. Pass a checkpoint_dir that does, such "
    "as one on a local disk."
)


def probe(directory: Path, is_split: bool) -> None:
    """Raise if checkpoints cannot be written here, by writing a tiny one and deleting it."""
    ones = np.ones(jax.device_count(), np.float32)
    array = (
        jax.make_array_from_callback(ones.shape, shards.spread(ones.shape), ones.__getitem__)
        if is_split
        else ones
    )
    snapshot, stage = Snapshot({"probe": array}, {}), files.staged(directory / ".adapters-probe")
    with files.explained(directory, _NEEDS), contextlib.ExitStack() as stack:
        snapshot.write(Path(everyone().on_first(lambda: str(stack.enter_context(stage)))))


class HeldFolder:
    """Inside a `with` block, the first process holds the folder's lock. All make the same calls.

    Where there are no locks, each write signs the lock's file. A run that finds another's signature
    there stops, before it can delete that run's checkpoints.

    Attributes:
        was_lost: Whether the lock has had to be taken again.
    """

    def __init__(self, directory: Path) -> None:
        self._directory, self.was_lost = directory, False
        self._lock: Lock | None = None
        self._signature: bytes | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.push(self)
            everyone().on_first(self._acquire)
            stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._release()

    def run(self, write: Callable[[], None]) -> None:
        """Call `write`. If the folder vanishes before or during that, make it and call again."""
        peers = everyone()
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                if not peers.on_first(self._is_held):
                    self.was_lost = True
                    peers.on_first(self._acquire)
                peers.on_first(self._sign)
                write()
            except (OSError, ValueError) as error:
                # A deletion that is under way may reach the save before it reaches the lock.
                is_missing = any(peers.gather(isinstance(error, FileNotFoundError)))
                if not attempts_left or (not is_missing and peers.on_first(self._is_held)):
                    raise
            else:
                if peers.on_first(self._is_held):
                    return

    def _acquire(self) -> None:
        """Make the folder and lock it."""
        self._release()
        with files.explained(self._directory):
            files.make_folder(self._directory)
            try:
                self._lock = Lock(self._directory / _LOCK)
            except BlockingIOError:
                raise self._in_use() from None
            if not self._lock.enforced:
                self._signature = (self._directory / _LOCK).read_bytes()

    def _sign(self) -> None:
        if self._signature is None:
            return
        with (self._directory / _LOCK).open("r+b") as file:
            if file.read() != self._signature:
                raise self._in_use()
            file.seek(0)
            file.write(signature := secrets.token_bytes(16))
            file.truncate()
        self._signature = signature

    def _in_use(self) -> RuntimeError:
        return RuntimeError(
            f"The checkpoint folder '{self._directory}' is in use by a live run. "
            "Stop that run, or pass another checkpoint_dir."
        )

    def _release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _is_held(self) -> bool:
        return self._lock is not None and self._lock.is_in_place()
