"""A run's checkpoint folder: a trial write before training, and a lock that survives deletion."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Self

import jax
import numpy as np

from adapters._core.errors import warn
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

    Attributes:
        was_lost: Whether the lock has had to be taken again.
    """

    def __init__(self, directory: Path) -> None:
        self._directory, self.was_lost = directory, False
        self._lock: Lock | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.push(self)
            if not everyone().on_first(self._acquire):
                warn(f"'{self._directory}' cannot be locked. Make sure that no other run uses it.")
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
                write()
            except (OSError, ValueError) as error:
                # A deletion that is under way may reach the save before it reaches the lock.
                is_missing = any(peers.gather(isinstance(error, FileNotFoundError)))
                if not attempts_left or (not is_missing and peers.on_first(self._is_held)):
                    raise
            else:
                if peers.on_first(self._is_held):
                    return

    def _acquire(self) -> bool:
        """Make the folder and lock it. Return whether its file system has locks."""
        self._release()
        with files.explained(self._directory):
            files.make_folder(self._directory)
            try:
                self._lock = Lock(self._directory / _LOCK)
            except BlockingIOError:
                raise RuntimeError(
                    f"The checkpoint folder '{self._directory}' is in use by a live run. "
                    "Stop that run, or pass another checkpoint_dir."
                ) from None
        return self._lock.enforced

    def _release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _is_held(self) -> bool:
        return self._lock is not None and self._lock.is_in_place()
