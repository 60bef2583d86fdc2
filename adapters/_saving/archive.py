"""Saving named arrays as one file, or as a folder when they are split across devices."""

import contextlib
import errno
import hashlib
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from adapters._core.compat import enable_x64, has_x64
from adapters._core.devices import all_processes, is_host
from adapters._core.errors import listing, quoted, suggestion, warn
from adapters._core.trees import is_inexact, is_key
from adapters._saving import atomic, manifest, orbax_io, safetensors_io
from adapters._saving.manifest import Entry, Schema, damaged
from adapters._saving.safetensors_io import SafetensorsFile, fits_jax, raw_bytes, to_devices

Named = Mapping[str, Any]
Wanted = Mapping[str, jax.ShapeDtypeStruct]

FROZEN_FOLDER = "adapters.frozen"


def save(path: atomic.PathLike, arrays: Named, meta: dict[str, Any]) -> None:
    """Write arrays so that a kill at any moment leaves the old save or the new one.

    `path` becomes a folder if an array is split or there are several processes, which must then
    all call this. The first one's `meta` is kept, and its copy of each array that is not split.
    """
    snapshot, target = Snapshot(arrays, meta), atomic.resolve(path)
    with atomic.explained(target):
        snapshot.write(target)


class Snapshot:
    """A save that is ready to be written from any thread.

    All computing on devices starts here, on the caller's thread: collectives that two threads
    launch can reach the devices in different orders, and deadlock.
    """

    def __init__(self, arrays: Named, meta: dict[str, Any]) -> None:
        self._meta = json.loads(json.dumps(meta))
        if not manifest.SHALLOW.holds({"meta": self._meta}):
            raise ValueError(
                f"Cannot save inputs or a callback's state that nest deeper than "
                f"{manifest.MAX_DEPTH} levels of JSON, since they could not be read back. "
                "Flatten them."
            )
        self._entries = {name: Entry.of(name, array) for name, array in arrays.items()}
        self._data = {name: _numbers(array) for name, array in arrays.items()}
        on_devices = {name: a for name, a in self._data.items() if isinstance(a, jax.Array)}
        split = [name for name, a in on_devices.items() if a.size and not a.is_fully_replicated]
        if split:
            orbax_io.orbax()
        # One at a time: on a CPU, many collectives in flight take every thread, and deadlock.
        self._surveys = {n: jax.block_until_ready(orbax_io.survey(self._data[n])) for n in split}
        self.is_folder = bool(split) or all_processes().count > 1

    def leave_devices(self) -> None:
        """Go on with one copy on the host, so that the arrays may be changed or donated."""
        for name, array in self._data.items():
            is_view = not isinstance(array, jax.Array) or is_host(array.devices())
            self._data[name] = np.array(orbax_io.to_host(array), copy=is_view or None)

    def holds_nonfinite(self, name: str) -> bool:
        data = self._data[name]
        if not is_inexact(data):
            return False
        if name in self._surveys:
            return any(map(orbax_io.to_host, self._surveys[name][2:]))
        return not np.isfinite(orbax_io.to_host(data)).all()

    def write(self, target: Path, like: Path | None = None) -> None:
        """Build the save beside `target`, then put it in its place, as `atomic.commit` does."""
        stack, stage = contextlib.ExitStack(), atomic.staged(target, folder=self.is_folder)

        def finish() -> None:
            with stack:
                path = new / atomic.INDEX if self.is_folder else new
                with atomic.doing("writing a file, its header last"), path.open("xb") as file:
                    self._write_file(file, entries)
                atomic.commit(new, target, like)

        with stack:
            new = Path(all_processes().on_first(lambda: str(stack.enter_context(stage))))
            entries = self._entries | (self._write_shards(new) if self._surveys else {})
            all_processes().on_first(finish)

    def to_bytes(self) -> bytes:
        """The file of a save that has no split arrays."""
        self._write_file(file := io.BytesIO(), self._entries)
        return file.getvalue()

    def _write_shards(self, folder: Path) -> dict[str, Entry]:
        def check_shared() -> None:
            if not folder.is_dir():
                raise OSError(errno.ENOENT, "not all processes see it. Use a shared file system")

        # Orbax confuses names that hold dots or slashes, so it gets numbers.
        aliases = {name: f"array{index}" for index, name in enumerate(sorted(self._surveys))}
        all_processes().on_all(check_shared)
        orbax_io.write(folder / atomic.SHARDS, {aliases[n]: self._data[n] for n in aliases})
        sums = {name: orbax_io.checksum(survey) for name, survey in self._surveys.items()}
        return {n: self._entries[n]._replace(orbax=aliases[n], checksum=sums[n]) for n in aliases}

    def _write_file(self, file: BinaryIO, entries: dict[str, Entry]) -> None:
        whole = {name: array for name, array in self._data.items() if name not in self._surveys}
        slots = safetensors_io.lay_out(whole)

        def header() -> bytes:
            return safetensors_io.header(slots, manifest.encode(entries.values(), self._meta))

        # Checksums have a fixed width, so the header can come last and each array pass once.
        file.seek(len(header()))
        for name in slots:
            data = raw_bytes(orbax_io.to_host(self._data[name]))
            entries[name] = entries[name]._replace(checksum=manifest.crc(data))
            file.write(data.data)
            del data
        file.seek(0)
        file.write(header())


def _numbers(array: Any) -> Any:
    return jax.random.key_data(array) if is_key(array) else array


def describe(name: str, array: jax.Array) -> Entry:
    """An array's entry, with a checksum that is the same however it is split across devices."""
    entry = Entry.of(name, array)
    return entry._replace(checksum=orbax_io.checksum(orbax_io.survey(_numbers(array))))


def digest(entries: Mapping[str, Entry]) -> str:
    """A name for these arrays that no others have."""
    return hashlib.sha256(repr(sorted(entries.items())).encode()).hexdigest()[:16]


def omit(
    arrays: Named, frozen: Mapping[str, Entry], file: str | None = None
) -> tuple[Named, Named]:
    """The arrays to write, and the `meta` that stands for the frozen ones, under all their names.

    A frozen weight is also its own average, and its own copy in a callback's best weights.
    """
    by_identity = {id(arrays[name]): entry for name, entry in frozen.items()}
    entries = {n: by_identity[id(a)] for n, a in arrays.items() if id(a) in by_identity}
    fields = {name: entry.to_json() for name, entry in {**entries, **frozen}.items()}
    rest = {name: array for name, array in arrays.items() if name not in fields}
    return rest, {"omitted": {"file": file, "arrays": fields}} if fields else {}


def locate(path: atomic.PathLike) -> Path:
    """Where the save at `path` lies."""
    target = atomic.resolve(path)
    if target.is_file() or target.is_dir():
        return target
    if target.exists():  # Opening a pipe would wait for ever.
        raise ValueError(f"'{target}' is a special file. Pass the path of a saved file or folder.")
    if (old := atomic.set_aside(target)).exists():
        warn(f"A save to '{target}' did not finish. Reading the one before it, from '{old}'.")
        return old
    raise FileNotFoundError(errno.ENOENT, "No such file or folder", str(target))


class Saved:
    """An open save, of which only the manifest has been read. Its `meta` fits the `schema`.

    Attributes:
        version: The version of its format.
        shapes: The shape and dtype of each array that can be read, by name.
        omitted: The frozen arrays that it leaves out. A checkpoint's can be read from its folder.
    """

    def __init__(self, path: Path, schema: Schema = dict, content: bytes | None = None) -> None:
        self.path = path
        self._file = _open_index(path) if content is None else SafetensorsFile(path, content)
        with manifest.blamed_on(path):
            self.version, self._entries, self.meta = manifest.decode(self._file.metadata, path)
            self._check_header()
            manifest.check(self.meta, schema, "its meta")
            omitted = self.meta.get("omitted", {"file": None, "arrays": {}})
            self.omitted = {name: Entry.from_json(e) for name, e in omitted["arrays"].items()}
        self._frozen_file = omitted["file"] and path.parent / FROZEN_FOLDER / omitted["file"]
        beside = self.omitted if self._frozen_file and self._frozen_file.exists() else {}
        self.shapes = {name: entry.struct() for name, entry in (beside | self._entries).items()}
        if not path.is_dir() and any(entry.orbax for entry in self._entries.values()):
            raise ValueError(f"'{path}' is one part of a saved folder. Pass the folder's path.")

    def read(self, wanted: Wanted, to_host: bool = False) -> dict[str, Any]:
        """Return verified JAX arrays, or NumPy ones for 64-bit dtypes that JAX would round.

        All processes must call this if a wanted sharding spans them or an array was saved split.
        """
        self._check_wanted(wanted)
        to = {name: struct.sharding for name, struct in wanted.items() if name in self._entries}

        def placed(name: str, data: Any) -> Any:
            if isinstance(data, np.ndarray) and (to[name] or not to_host):
                data = to_devices(data, to[name])
            impl = self._entries[name].key_impl
            return jax.random.wrap_key_data(data, impl=impl) if impl else data

        def read_file() -> dict[str, Any]:
            return {name: placed(name, self._from_file(name)) for name in to if name not in split}

        split = {name: to[name] for name in to if self._entries[name].orbax}
        is_collective = any(s is not None and not s.is_fully_addressable for s in to.values())
        arrays = all_processes().on_all(read_file) if is_collective else read_file()
        arrays |= {name: placed(name, data) for name, data in self._from_shards(split).items()}
        if frozen := {name: self.omitted[name].path for name in wanted if name not in to}:
            file = Saved(self._frozen_file)
            found = file.read({path: wanted[name] for name, path in frozen.items()}, to_host)
            arrays |= {name: found[path] for name, path in frozen.items()}
        return {name: arrays[name] for name in wanted}

    def read_to_host(self, wanted: Wanted) -> dict[str, Any]:
        """Like `read`, but with NumPy arrays wherever no sharding is asked for."""
        return self.read(wanted, to_host=True)

    def omitted_among(self, own: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """The omitted arrays that are among a model's `own`. Raises if another cannot be read."""
        entries = {entry.path: entry for entry in self.omitted.values()}
        same = {n for n, entry in entries.items() if n in own and describe(n, own[n]) == entry}
        lost = [n for n, e in self.omitted.items() if e.path not in same and n not in self.shapes]
        if lost:
            cause = "was saved with trainable_only=True"
            if self._frozen_file:
                cause = f"keeps its frozen weights in '{self._frozen_file}', which is missing"
            paths = dict.fromkeys(self.omitted[name].path.partition("/")[2] for name in lost)
            raise ValueError(
                f"'{self.path}' {cause}, and this model's frozen weights are not those that it was "
                f"trained on: their checksums differ at {listing(paths, 5)}. Give the model those "
                "first, with model.load_weights."
            )
        return {name: own[entry.path] for name, entry in self.omitted.items() if entry.path in same}

    def verify(self) -> None:
        """Check every checksum without gathering split arrays. All processes must call this."""
        split = {e.path: orbax_io.spread(tuple(e.shape)) for e in self._entries.values() if e.orbax}

        def check_file() -> None:
            for name in self._file.slots:
                self._from_file(name)

        all_processes().on_first(check_file)
        self._from_shards(split)

    def _check_header(self) -> None:
        structs = {n: entry.data_struct() for n, entry in self._entries.items() if not entry.orbax}
        claimed = {name: safetensors_io.stored_as(s.shape, s.dtype) for name, s in structs.items()}
        held = {name: (slot.dtype, slot.shape) for name, slot in self._file.slots.items()}
        for name in claimed | held:
            if (said := claimed.get(name, "nothing")) != (found := held.get(name, "nothing")):
                claim = f"its manifest claims {said} for {quoted(name)}"
                raise damaged(self.path, f"{claim}, but it holds {found}")

    def _check_wanted(self, wanted: Wanted) -> None:
        fix = (
            "Build the model as it was when it was saved, "
            "or take what fits with model.load_weights(path, strict=False, rename=...)."
        )
        if missing := [name for name in wanted if name not in self.shapes]:
            others = [name for name in self.shapes if name not in wanted]
            raise ValueError(
                f"'{self.path}' lacks {listing(missing)}.{suggestion(missing[0], others)} "
                f"Its other arrays are: {listing(others)}. {fix}"
            )
        for name, struct in wanted.items():
            held = self.shapes[name]
            if held.shape != tuple(struct.shape) or held.dtype != struct.dtype:
                raise ValueError(
                    f"'{self.path}' holds {quoted(name)} with shape {held.shape} and dtype "
                    f"{held.dtype}, but the model needs shape {tuple(struct.shape)} and dtype "
                    f"{struct.dtype}. {fix}"
                )

    def _from_file(self, name: str) -> np.ndarray:
        data, struct = raw_bytes(self._file.read(name)), self._entries[name].data_struct()
        self._compare(name, manifest.crc(data))
        return data.view(struct.dtype).reshape(struct.shape)

    def _from_shards(self, to: Mapping[str, Any]) -> dict[str, Any]:
        if not to:
            return {}
        aliases, wanted = {name: str(self._entries[name].orbax) for name in to}, {}
        for name, alias in aliases.items():
            struct = self._entries[name].data_struct()
            sharding = to[name] if fits_jax(struct.dtype) else None
            wanted[alias] = jax.ShapeDtypeStruct(struct.shape, struct.dtype, sharding=sharding)
        # Orbax numbers its operations, so a process that read alone would fall out of step.
        loaded = all_processes().on_all(lambda: orbax_io.read(self.path / atomic.SHARDS, wanted))
        for name, alias in aliases.items():
            if loaded[alias].shape != wanted[alias].shape:
                raise damaged(self.path, f"the array {quoted(name)} is not of the shape it claims")
            with enable_x64(has_x64() or not fits_jax(wanted[alias].dtype)):
                self._compare(name, orbax_io.checksum(orbax_io.survey(loaded[alias])))
        return {name: loaded[alias] for name, alias in aliases.items()}

    def _compare(self, name: str, checksum: str) -> None:
        if checksum != self._entries[name].checksum:
            raise damaged(self.path, f"the array {quoted(name)} does not match its checksum")


def _open_index(path: Path) -> SafetensorsFile:
    """The file that holds the manifest."""
    if path.is_dir() and not atomic.is_our_folder(path):
        raise ValueError(
            f"'{path}' is a folder that Model.save did not write. Pass the path of one save, "
            "or take another tool's weights with model.load_weights(path). "
            f"The folder holds: {listing(sorted(p.name for p in path.iterdir()))}."
        )
    if path.is_dir() and not (path / atomic.INDEX).is_file():
        raise damaged(path, f"{atomic.INDEX} is missing")
    file = SafetensorsFile(path / atomic.INDEX if path.is_dir() else path)
    if not manifest.is_in(file.metadata):
        raise ValueError(
            f"'{file.path}' is a safetensors file that Model.save did not write, with the arrays "
            f"{listing(file.slots, 3)}. To take weights from it, use model.load_weights(path)."
        )
    return file
