"""Saving named arrays as one file, or as a folder when they are split across devices."""

import contextlib
import errno
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from adapters._core.peers import everyone
from adapters._core.platforms import is_host
from adapters._core.trees import is_inexact
from adapters._storage import files, forms, manifest, safetensors_file, shards

Named = Mapping[str, Any]


def save(path: files.PathLike, arrays: Named, meta: dict[str, Any]) -> None:
    """Write arrays so that a kill at any moment leaves the old save or the new one.

    `path` becomes a folder if an array is split or there are several processes, which must then
    all call this. The first one's `meta` is kept, and its copy of each array that is not split.
    """
    snapshot, target = Snapshot(arrays, meta), files.resolve(path)
    with files.explained(target):
        snapshot.write(target)


class Snapshot:
    """A save that is ready to be written from any thread.

    All computing on devices starts here, on the caller's thread: collectives that two threads
    launch can reach the devices in different orders, and deadlock.
    """

    def __init__(self, arrays: Named, meta: dict[str, Any]) -> None:
        self._meta = json.loads(json.dumps(meta))
        if not forms.SHALLOW.holds({"meta": self._meta}):
            raise ValueError(
                f"Cannot save inputs or a callback's state that nest deeper than {forms.MAX_DEPTH} "
                "levels of JSON, since they could not be read back. Flatten them."
            )
        self._entries, self._data = {}, {}
        for name, array in arrays.items():
            self._entries[name], self._data[name] = manifest.describe(name, array)
        on_devices = {name: a for name, a in self._data.items() if isinstance(a, jax.Array)}
        split = [name for name, a in on_devices.items() if a.size and not a.is_fully_replicated]
        if split:
            shards.orbax()
        # One at a time: on a CPU, many collectives in flight take every thread, and deadlock.
        self._surveys = {n: jax.block_until_ready(shards.survey(self._data[n])) for n in split}
        self.is_folder = bool(split) or everyone().count > 1

    def leave_devices(self) -> None:
        """Go on with one copy on the host, so that the arrays may be changed or donated."""

        def copied(array: Any) -> np.ndarray:
            is_view = not isinstance(array, jax.Array) or is_host(array.devices())
            return shards.to_host(array).copy() if is_view else shards.to_host(array)

        for name, array in self._data.items():
            self._data[name] = copied(array)

    def holds_nonfinite(self, name: str) -> bool:
        data = self._data[name]
        if not is_inexact(data):
            return False
        if name in self._surveys:
            return any(map(shards.to_host, self._surveys[name][2:]))
        return not np.isfinite(shards.to_host(data)).all()

    def write(self, target: Path, like: Path | None = None) -> None:
        """Build the save beside `target`, then put it in its place, as `files.commit` does."""
        with contextlib.ExitStack() as stack:

            def stage() -> str:
                new = stack.enter_context(files.staged(target, folder=self.is_folder))
                if self.is_folder:
                    new.mkdir()
                return str(new)

            def finish() -> None:
                with stack:
                    self._write_file(new / files.INDEX if self.is_folder else new, entries)
                    files.commit(new, target, like)

            new = Path(everyone().on_first(stage))
            entries = self._entries | self._write_shards(new)
            everyone().on_first(finish)

    def _write_shards(self, folder: Path) -> dict[str, manifest.Entry]:
        if not self._surveys:
            return {}

        def check_shared() -> None:
            if not folder.is_dir():
                raise OSError(errno.ENOENT, "not all processes see it. Use a shared file system")

        # Orbax confuses names that hold dots or slashes, so it gets numbers.
        aliases = {name: f"array{index}" for index, name in enumerate(sorted(self._surveys))}
        arrays = {alias: self._data[name] for name, alias in aliases.items()}
        everyone().on_all(check_shared)
        shards.write(folder / files.SHARDS, arrays)
        sums = {name: shards.checksum(survey) for name, survey in self._surveys.items()}
        return {n: self._entries[n]._replace(orbax=aliases[n], checksum=sums[n]) for n in aliases}

    def _write_file(self, path: Path, entries: dict[str, manifest.Entry]) -> None:
        whole = {name: array for name, array in self._data.items() if name not in self._surveys}
        slots = safetensors_file.lay_out(whole)

        def header() -> bytes:
            return safetensors_file.header(slots, manifest.encode(entries.values(), self._meta))

        with files.doing("writing a file, its header last"), path.open("xb") as file:
            # Checksums have a fixed width, so the header can come last and each array pass once.
            file.seek(len(header()))
            for name in slots:
                data = safetensors_file.raw_bytes(shards.to_host(self._data[name]))
                entries[name] = entries[name]._replace(checksum=manifest.crc(data))
                file.write(data.data)
                del data
            file.seek(0)
            file.write(header())
