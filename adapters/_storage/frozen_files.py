"""A run's frozen arrays, written once for all its checkpoints."""

import contextlib
from collections.abc import Collection, Mapping
from pathlib import Path

import jax

from adapters._core.peers import everyone
from adapters._storage import files, omitted
from adapters._storage.manifest import Entry
from adapters._storage.reading import Saved
from adapters._storage.writing import Snapshot


class FrozenFile:
    """The save of some arrays in a checkpoint folder, under a `name` that their values decide.

    Make it on the thread that may compute on the devices. With several processes, all must.
    """

    def __init__(self, directory: Path, arrays: Mapping[str, jax.Array]) -> None:
        self._arrays, self._snapshot = dict(arrays), Snapshot(arrays, {})
        self.entries: dict[str, Entry] = {n: omitted.describe(n, a) for n, a in arrays.items()}
        self.name = omitted.digest(self.entries) + ".safetensors" * (not self._snapshot.is_folder)
        self._path = directory / omitted.FOLDER / self.name
        self._is_sound = False
        with contextlib.suppress(ValueError, OSError):  # One that is damaged is written again.
            everyone().on_all(lambda: Saved(self._path)).verify()
            self._is_sound = True

    def holds(self, arrays: Mapping[str, jax.Array]) -> bool:
        """Whether these are the very same arrays."""
        own = self._arrays
        return arrays.keys() == own.keys() and all(a is own[name] for name, a in arrays.items())

    def write(self) -> None:
        """Write the file, unless a sound one is there."""
        if not (self._is_sound and everyone().on_first(self._path.exists)):
            with files.explained(self._path):
                self._snapshot.write(self._path)
            self._is_sound = True


def remove_others(directory: Path, needed: Collection[str | None]) -> None:
    """Delete the frozen files that are not needed, and nothing that someone else put there."""
    for path in (directory / omitted.FOLDER).glob("*"):
        if omitted.NAME.fullmatch(path.name) and path.name not in needed and not path.is_symlink():
            files.remove(path)
