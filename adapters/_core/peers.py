"""The processes of a run, and what they do together so that none waits for one that has failed."""

import builtins
import json
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from adapters._core.errors import DamagedFileError

T = TypeVar("T")

_SHORT_MESSAGE = 256


class Alone:
    """One process, with the methods of `Cluster`."""

    count, index = 1, 0

    def gather(self, value: T) -> list[T]:
        return [value]

    def on_all(self, f: Callable[[], T]) -> T:
        return f()

    on_first = on_all


class Cluster:
    """Several processes, which must all make the same calls."""

    def __init__(self) -> None:
        self.count, self.index = jax.process_count(), jax.process_index()

    def gather(self, value: T) -> list[T]:
        """Every process's value, which must be JSON."""
        text = json.dumps(value).encode()
        message = len(text).to_bytes(8, "little") + text
        rows = _exchange(message, _SHORT_MESSAGE)
        longest = 8 + max(int.from_bytes(row[:8], "little") for row in rows)
        if longest > _SHORT_MESSAGE:  # Few distinct sizes mean few compilations.
            rows = _exchange(message, 1 << longest.bit_length())
        return [json.loads(row[8:]) for row in rows]

    def on_all(self, f: Callable[[], T]) -> T:
        """Call `f` in every process. If it fails in one, it raises in all."""
        try:
            result = f()
        except Exception as error:
            self.gather(_describe(error))
            raise
        outcomes: list[tuple[str, list[Any]] | None] = self.gather(None)
        for index, outcome in enumerate(outcomes):
            if outcome is not None:
                # Of the classes that `_describe` names, only ours is not built in.
                failure = getattr(builtins, outcome[0], DamagedFileError)(*outcome[1])
                failure.add_note(f"This happened in process {index}.")
                raise failure
        return result

    def on_first(self, f: Callable[[], T]) -> T:
        """Call `f` in the first process. All get its result, which must be JSON, or its error."""
        results: list[Any] = self.gather(self.on_all(f if self.index == 0 else lambda: None))
        return results[0]


Peers: TypeAlias = Alone | Cluster


def everyone() -> Peers:
    """All the processes of this run."""
    return Cluster() if jax.process_count() > 1 else Alone()


def is_first_process() -> bool:
    """Whether this is the one process that prints, and writes logs and exports."""
    return jax.process_index() == 0


def _exchange(message: bytes, size: int) -> list[bytes]:
    own = np.frombuffer(message[:size].ljust(size), np.uint8)
    return [row.tobytes() for row in multihost_utils.process_allgather(own)]


def _describe(error: Exception) -> tuple[str, list[Any]]:
    if isinstance(error, OSError) and error.errno:
        return "OSError", [error.errno, error.strerror, error.filename and str(error.filename)]
    kinds = (DamagedFileError, ValueError, TypeError, ImportError, OSError)
    kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
    return kind.__name__, [str(error)]
