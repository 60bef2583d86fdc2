"""Saving named arrays as one file, or as a folder when they are split across devices."""

import contextlib
import errno
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from adapters._core.compat import enable_x64, has_x64
from adapters._core.devices import all_processes, is_host
from adapters._core.errors import listing, quoted, suggestion, warn
from adapters._core.trees import is_inexact, is_key
from adapters._saving import manifest, orbax_io, safetensors_io, shards, stores
from adapters._saving.manifest import Entry, Schema, damaged
from adapters._saving.safetensors_io import SafetensorsFile, fits_jax, raw_bytes, to_devices
from adapters._saving.shards import to_host
from adapters._saving.stores import disk
from adapters._saving.stores.base import (
    INDEX,
    SHARDS,
    Content,
    Location,
    explained,
    is_our_folder,
    is_unfinished,
)

Named = Mapping[str, Any]
Wanted = Mapping[str, jax.ShapeDtypeStruct]

FROZEN_FOLDER = "adapters.frozen"


def save(path: stores.PathLike, arrays: Named, meta: dict[str, Any]) -> None:
    """Write arrays so that a kill at any moment leaves the old save or the new one.

    `path` becomes a folder if an array is split or there are several processes, which must then
    all call this. The first one's `meta` is kept, and its copy of each array that is not split.
    """
    snapshot, target = Snapshot(arrays, meta), stores.resolve(path)
    with explained(target):
        snapshot.write(target)


class Snapshot:
    """A save that is ready to be written, from any thread: only making it computes on devices."""

    def __init__(self, arrays: Named, meta: dict[str, Any]) -> None:
        self._meta = json.loads(json.dumps(meta))
        if not manifest.SHALLOW.holds({"meta": self._meta}):
            raise ValueError(
                f"Cannot save inputs or a callback's state that nest deeper than "
                f"{manifest.MAX_DEPTH} levels of JSON, since they could not be read back. "
                "Flatten them."
            )
        self._entries = {name: Entry.of(name, array) for name, array in arrays.items()}
        data = {name: _numbers(array) for name, array in arrays.items()}
        split = {name: array for name, array in data.items() if shards.is_split(array)}
        self._data = {name: array for name, array in data.items() if name not in split}
        self._shards = {name: shards.own_shards(name, array) for name, array in split.items()}
        self._shard_shapes = {n: a.sharding.shard_shape(a.shape) for n, a in split.items()}
        self.is_folder = bool(split) or all_processes().count > 1

    def leave_devices(self) -> None:
        """Go on with one copy on the host, so that the arrays may be changed or donated."""
        for name, array in self._data.items():
            is_view = not isinstance(array, jax.Array) or is_host(array.devices())
            self._data[name] = np.array(to_host(array), copy=is_view or None)

    def holds_nonfinite(self, name: str) -> bool:
        """Whether the part that this process has is not finite."""
        parts = self._shards[name].values() if name in self._shards else [self._data[name]]
        return any(is_inexact(part) and not np.isfinite(to_host(part)).all() for part in parts)

    def write(
        self,
        target: Location,
        like: "Location | None" = None,
        before_commit: Callable[[], None] = lambda: None,
    ) -> None:
        """Replace `target`, as `Store.replacing` says. If `before_commit` raises, it stays."""
        store, processes = stores.store_of(target), all_processes()

        def begin() -> tuple[str, str]:
            token = stores.new_token()
            replacing = store.replacing(target, token, self.is_folder, like)
            return token, str(stack.enter_context(replacing))

        def finish() -> None:
            size, chunks = _content(self._data, self._entries, meta)

            def checked() -> Iterator[bytes | memoryview]:
                yield from chunks
                before_commit()

            store.write(new / INDEX if self.is_folder else new, Content(size, checked()))
            stack.close()

        with contextlib.ExitStack() as stack:
            token, path = processes.on_first(begin)
            new, meta = stores.resolve(path), self._meta
            if self._shards:
                own = processes.on_all(lambda: self._write_shards(new / SHARDS, token))
                files = [name for name in processes.gather(own) if name]
                meta = meta | {"shards": {"files": files, "shapes": self._shard_shapes}}
            processes.on_first(finish)

    def to_bytes(self) -> bytes:
        """The file of a save that has no split arrays."""
        return b"".join(_content(self._data, self._entries, self._meta).chunks)

    def _write_shards(self, folder: Location, token: str) -> str | None:
        """Write this process's shards as a save of their own, and return its name."""
        if not folder.is_dir():
            raise OSError(errno.ENOENT, "not all processes see it. Use a bucket or a shared disk")
        arrays = {name: shard for own in self._shards.values() for name, shard in own.items()}
        if not arrays:
            return None
        file = f"{token}-{jax.process_index()}.safetensors"
        entries = {name: Entry.of(name, shard) for name, shard in arrays.items()}
        stores.store_of(folder).write(folder / file, _content(arrays, entries, {}))
        return file


def _content(arrays: Named, entries: Mapping[str, Entry], meta: dict[str, Any]) -> Content:
    """A safetensors file. Each array comes to the host twice, as its checksum goes before it."""

    def data(name: str) -> memoryview:
        return raw_bytes(to_host(arrays[name])).data

    def chunks() -> Iterator[bytes | memoryview]:
        yield header
        yield from map(data, slots)

    slots, sums = safetensors_io.lay_out(arrays), {n: manifest.crc(data(n)) for n in arrays}
    checked = (e._replace(checksum=sums.get(n, "")) for n, e in entries.items())
    header = safetensors_io.header(slots, manifest.encode(checked, meta))
    size = max((slot.data_offsets[1] for slot in slots.values()), default=0)
    return Content(len(header) + size, chunks())


def _numbers(array: Any) -> Any:
    return jax.random.key_data(array) if is_key(array) else array


def describe(name: str, array: jax.Array) -> Entry:
    """An array's entry, with a checksum that is the same however it is split across devices."""
    entry = Entry.of(name, array)
    return entry._replace(checksum=shards.checksum(_numbers(array)))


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


def locate(path: "stores.PathLike | Location") -> Location:
    """Where the save at `path` lies."""
    target = stores.resolve(path)
    if is_unfinished(target):
        raise FileNotFoundError(errno.ENOENT, "Its first save has not finished", str(target))
    if target.is_file() or target.is_dir():
        return target
    if target.exists():  # Opening a pipe would wait for ever.
        raise ValueError(f"'{target}' is a special file. Pass the path of a saved file or folder.")
    if isinstance(target, Path) and (old := disk.set_aside(target)).exists():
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

    def __init__(self, path: Location, schema: Schema = dict, content: bytes | None = None) -> None:
        self.path = path
        self._file = _open_index(path) if content is None else SafetensorsFile(path, content)
        with manifest.blamed_on(path):
            self.version, self._entries, self.meta = manifest.decode(self._file.metadata, path)
            own = self.meta.pop("shards", {"files": [], "shapes": {}})
            self._shard_files: list[str] = own["files"]
            self._shard_shapes: dict[str, list[int]] = own["shapes"]
            self._check_header()
            manifest.check(self.meta, schema, "its meta")
            omitted = self.meta.get("omitted", {"file": None, "arrays": {}})
            self.omitted = {name: Entry.from_json(e) for name, e in omitted["arrays"].items()}
        self._frozen_file = omitted["file"] and path.parent / FROZEN_FOLDER / omitted["file"]
        beside = self.omitted if self._frozen_file and self._frozen_file.exists() else {}
        self.shapes = {name: entry.struct() for name, entry in (beside | self._entries).items()}
        self._opened: dict[str, Saved] = {}
        if self._entries.keys() - self._file.slots.keys() and not path.is_dir():
            raise ValueError(f"'{path}' is one part of a saved folder. Pass the folder's path.")

    def read(self, wanted: Wanted, on_host: bool = False) -> dict[str, Any]:
        """Return verified JAX arrays, or NumPy ones for 64-bit dtypes that JAX would round.

        All processes must call this if a wanted sharding spans them, or Orbax wrote an array.
        """
        self._check_wanted(wanted)
        to = {name: struct.sharding for name, struct in wanted.items() if name in self._entries}

        def placed(name: str, data: Any) -> Any:
            if isinstance(data, np.ndarray) and (to[name] or not on_host):
                data = to_devices(data, to[name])
            impl = self._entries[name].key_impl
            return jax.random.wrap_key_data(data, impl=impl) if impl else data

        def read_files() -> dict[str, Any]:
            return {n: placed(n, self._from_files(n, to[n])) for n in to if n not in older}

        older = {name: to[name] for name in to if self._entries[name].orbax}
        is_collective = any(s is not None and not s.is_fully_addressable for s in to.values())
        arrays = all_processes().on_all(read_files) if is_collective else read_files()
        arrays |= {name: placed(name, data) for name, data in self._from_orbax(older).items()}
        if frozen := {name: self.omitted[name].path for name in wanted if name not in to}:
            file = Saved(self._frozen_file)
            found = file.read({path: wanted[name] for name, path in frozen.items()}, on_host)
            arrays |= {name: found[path] for name, path in frozen.items()}
        return {name: arrays[name] for name in wanted}

    def read_to_host(self, wanted: Wanted) -> dict[str, Any]:
        """Like `read`, but with NumPy arrays wherever no sharding is asked for."""
        return self.read(wanted, on_host=True)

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
        """Check every checksum. All processes must call this, and they share the files."""
        processes = all_processes()

        def check_files() -> None:
            own = self._shard_files[processes.index :: processes.count]
            for file in [*[self] * (processes.index == 0), *map(self._shard_file, own)]:
                for name in file._file.slots:  # noqa: SLF001
                    file._from_file(name)  # noqa: SLF001

        processes.on_all(check_files)
        older = (entry for entry in self._entries.values() if entry.orbax)
        self._from_orbax({entry.path: shards.spread(tuple(entry.shape)) for entry in older})

    def _check_header(self) -> None:
        structs = {n: entry.data_struct() for n, entry in self._entries.items() if not entry.orbax}
        for name, shape in self._shard_shapes.items():
            if name not in structs or not shards.tiles(shape, structs.pop(name).shape):
                raise damaged(self.path, f"the shards of {quoted(name)} do not fit its shape")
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

    def _from_files(self, name: str, sharding: jax.sharding.Sharding | None) -> Any:
        if name not in self._shard_shapes:
            return self._from_file(name)
        struct, shape = self._entries[name].data_struct(), self._shard_shapes[name]
        read = functools.partial(self._read_shard, name, struct.update(shape=tuple(shape)))
        return shards.joined(
            struct.shape, shape, read, sharding if fits_jax(struct.dtype) else None
        )

    def _read_shard(self, name: str, like: jax.ShapeDtypeStruct, start: tuple[int, ...]) -> Any:
        """Its own file comes first, so on an unchanged mesh a process seldom opens another."""
        shard, files, own = shards.shard_name(name, start), self._shard_files, jax.process_index()
        for file in map(self._shard_file, files[own:] + files[:own]):
            if file.shapes.get(shard) == like:
                return file._from_file(shard)  # noqa: SLF001
        raise damaged(self.path, f"it lacks the shard {quoted(shard)}")

    def _shard_file(self, name: str) -> "Saved":
        if name not in self._opened:
            if not (path := self.path / SHARDS / name).is_file():
                raise damaged(self.path, f"{SHARDS}/{name} is missing")
            if not manifest.is_in(SafetensorsFile(path).metadata):
                raise damaged(path, "it has no manifest")
            self._opened[name] = Saved(path)
        return self._opened[name]

    def _from_orbax(self, to: Mapping[str, Any]) -> dict[str, Any]:
        if not to:
            return {}
        aliases, wanted = {name: str(self._entries[name].orbax) for name in to}, {}
        for name, alias in aliases.items():
            struct = self._entries[name].data_struct()
            sharding = to[name] if fits_jax(struct.dtype) else None
            wanted[alias] = jax.ShapeDtypeStruct(struct.shape, struct.dtype, sharding=sharding)
        # Orbax numbers its operations, so a process that read alone would fall out of step.
        loaded = all_processes().on_all(lambda: orbax_io.read(self.path, wanted))
        for name, alias in aliases.items():
            if loaded[alias].shape != wanted[alias].shape:
                raise damaged(self.path, f"the array {quoted(name)} is not of the shape it claims")
            with enable_x64(has_x64() or not fits_jax(wanted[alias].dtype)):
                self._compare(name, shards.checksum(loaded[alias]))
        return {name: loaded[alias] for name, alias in aliases.items()}

    def _compare(self, name: str, checksum: str) -> None:
        if checksum != self._entries[name].checksum:
            raise damaged(self.path, f"the array {quoted(name)} does not match its checksum")


def _open_index(path: Location) -> SafetensorsFile:
    """The file that holds the manifest."""
    if (is_folder := path.is_dir()) and not (path / INDEX).is_file():
        if is_our_folder(path):
            raise damaged(path, f"{INDEX} is missing")
        raise ValueError(
            f"'{path}' is a folder that Model.save did not write. Pass the path of one save, "
            "or take another tool's weights with model.load_weights(path). "
            f"The folder holds: {listing(sorted(p.name for p in path.iterdir()))}."
        )
    file = SafetensorsFile(path / INDEX if is_folder else path)
    if not manifest.is_in(file.metadata):
        raise ValueError(
            f"'{file.path}' is a safetensors file that Model.save did not write, with the arrays "
            f"{listing(file.slots, 3)}. To take weights from it, use model.load_weights(path)."
        )
    return file
