"""Saving named arrays as one file, or as a folder when they are split across devices."""

import contextlib
import errno
import hashlib
import json
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np

from adapters._core.compat import enable_x64
from adapters._core.devices import all_processes, is_host
from adapters._core.errors import listing, quoted, suggestion, warn
from adapters._core.trees import is_inexact
from adapters._saving import atomic, manifest, orbax_io, safetensors_io, schema
from adapters._saving.manifest import Entry, unpack
from adapters._saving.safetensors_io import SafetensorsFile, fits_jax, handed_over, raw_bytes
from adapters._saving.schema import OrNull, Predicate, Schema, damaged

Named = Mapping[str, Any]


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
        if not schema.SHALLOW.holds({"meta": self._meta}):
            raise ValueError(
                f"Cannot save inputs or a callback's state that nest deeper than "
                f"{schema.MAX_DEPTH} levels of JSON, since they could not be read back. "
                "Flatten them."
            )
        self._entries, self._data = {}, {}
        for name, array in arrays.items():
            self._entries[name], self._data[name] = manifest.describe(name, array)
        on_devices = {name: a for name, a in self._data.items() if isinstance(a, jax.Array)}
        split = [name for name, a in on_devices.items() if a.size and not a.is_fully_replicated]
        if split:
            orbax_io.orbax()
        # One at a time: on a CPU, many collectives in flight take every thread, and deadlock.
        self._surveys = {n: jax.block_until_ready(orbax_io.survey(self._data[n])) for n in split}
        self.is_folder = bool(split) or all_processes().count > 1

    def leave_devices(self) -> None:
        """Go on with one copy on the host, so that the arrays may be changed or donated."""

        def copied(array: Any) -> np.ndarray:
            is_view = not isinstance(array, jax.Array) or is_host(array.devices())
            return orbax_io.to_host(array).copy() if is_view else orbax_io.to_host(array)

        for name, array in self._data.items():
            self._data[name] = copied(array)

    def holds_nonfinite(self, name: str) -> bool:
        data = self._data[name]
        if not is_inexact(data):
            return False
        if name in self._surveys:
            return any(map(orbax_io.to_host, self._surveys[name][2:]))
        return not np.isfinite(orbax_io.to_host(data)).all()

    def write(self, target: Path, like: Path | None = None) -> None:
        """Build the save beside `target`, then put it in its place, as `files.commit` does."""
        with contextlib.ExitStack() as stack:

            def stage() -> str:
                new = stack.enter_context(atomic.staged(target, folder=self.is_folder))
                if self.is_folder:
                    new.mkdir()
                return str(new)

            def finish() -> None:
                with stack:
                    self._write_file(new / atomic.INDEX if self.is_folder else new, entries)
                    atomic.commit(new, target, like)

            new = Path(all_processes().on_first(stage))
            entries = self._entries | self._write_shards(new)
            all_processes().on_first(finish)

    def _write_shards(self, folder: Path) -> dict[str, manifest.Entry]:
        if not self._surveys:
            return {}

        def check_shared() -> None:
            if not folder.is_dir():
                raise OSError(errno.ENOENT, "not all processes see it. Use a shared file system")

        # Orbax confuses names that hold dots or slashes, so it gets numbers.
        aliases = {name: f"array{index}" for index, name in enumerate(sorted(self._surveys))}
        arrays = {alias: self._data[name] for name, alias in aliases.items()}
        all_processes().on_all(check_shared)
        orbax_io.write(folder / atomic.SHARDS, arrays)
        sums = {name: orbax_io.checksum(survey) for name, survey in self._surveys.items()}
        return {n: self._entries[n]._replace(orbax=aliases[n], checksum=sums[n]) for n in aliases}

    def _write_file(self, path: Path, entries: dict[str, manifest.Entry]) -> None:
        whole = {name: array for name, array in self._data.items() if name not in self._surveys}
        slots = safetensors_io.lay_out(whole)

        def header() -> bytes:
            return safetensors_io.header(slots, manifest.encode(entries.values(), self._meta))

        with atomic.doing("writing a file, its header last"), path.open("xb") as file:
            # Checksums have a fixed width, so the header can come last and each array pass once.
            file.seek(len(header()))
            for name in slots:
                data = safetensors_io.raw_bytes(orbax_io.to_host(self._data[name]))
                entries[name] = entries[name]._replace(checksum=manifest.crc(data))
                file.write(data.data)
                del data
            file.seek(0)
            file.write(header())


FOLDER = "adapters.frozen"
NAME = re.compile(r"[0-9a-f]{16}(\.safetensors)?")
FORM: Schema = {
    "file": OrNull(
        Predicate("a name", lambda name: type(name) is str and bool(NAME.fullmatch(name)))
    ),
    "arrays": {"*": manifest.ENTRY},
}


def describe(name: str, array: jax.Array) -> Entry:
    """An array's entry, with a checksum that is the same however it is split across devices."""
    entry, data = manifest.describe(name, array)
    return entry._replace(checksum=orbax_io.checksum(orbax_io.survey(data)))


def is_described(array: jax.Array, entry: Entry) -> bool:
    """Whether the array has the entry's shape, dtype and checksum."""
    return (array.shape, array.dtype) == (tuple(entry.shape), entry.struct().dtype) and (
        describe(entry.path, array).checksum == entry.checksum
    )


def digest(entries: Mapping[str, Entry]) -> str:
    """A name for these arrays that no others have."""
    return hashlib.sha256(repr(sorted(entries.items())).encode()).hexdigest()[:16]


def left_out(
    arrays: Mapping[str, Any], frozen: Mapping[str, Entry], file: str | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays to write, and the `meta` that stands for the frozen ones, under all their names.

    A frozen weight is also its own average, and its own copy in a callback's best weights.
    """
    by_identity = {id(arrays[name]): entry for name, entry in frozen.items()}
    entries = {n: by_identity[id(a)] for n, a in arrays.items() if id(a) in by_identity}
    entries.update(frozen)
    if not entries:
        return dict(arrays), {}
    fields = {name: manifest.fields_of(entry) for name, entry in entries.items()}
    rest = {name: array for name, array in arrays.items() if name not in entries}
    return rest, {"omitted": {"file": file, "arrays": fields}}


# No bytes in the file vouch for these shapes, so the limit is all that holds them.
_NODE_SHAPE = schema.shape_within(38)


class Meta(dict[str, Any]):
    """The `meta` of the file at `path`, which is at fault if a reader misses a key."""

    def __init__(self, fields: dict[str, Any], path: Path) -> None:
        super().__init__(fields)
        self._path = path

    def __missing__(self, key: str) -> NoReturn:
        raise schema.damaged(self._path, f"its meta lacks {key!r}")


def check_meta(meta: dict[str, Any], arrays: Collection[str]) -> None:
    """Raise `Malformed` if this is a model's save and its `meta` is unsound. Others are free."""
    schema.check_schema(meta, {"omitted?": FORM}, "its meta")
    if "rng" not in arrays and "has_optimizer" not in meta:
        return
    schema.check_schema(meta, _MODEL, "its meta")
    if "run" in meta or "identity" in meta:
        schema.check_schema(meta, _CHECKPOINT, "its meta")
        unpack(meta["run"], dict.fromkeys([*arrays, *meta.get("omitted", {}).get("arrays", ())], 0))


def _is_node(node: Any) -> bool:
    """Whether this describes a tree of arrays. The cases are those that rebuild it, in order."""
    match node:
        case None:
            return True
        case {"shape": shape, "dtype": dtype}:
            return _NODE_SHAPE.holds(shape) and type(dtype) is str
        case {"dict": items} | {"fields": items}:
            return _has_sound_class(node) and type(items) is list and all(map(_is_item, items))
        case {"tuple": items} | {"list": items}:
            return type(items) is list and all(map(_is_node, items))
        case {"other": str(), "static": _, "children": list(items)}:
            return _has_sound_class(node) and all(map(_is_node, items))
        case {"other": str()}:
            return node.keys().isdisjoint(("class", "static", "children"))
    return False


def _is_item(item: Any) -> bool:
    match item:
        case [str() | int(), node]:
            return _is_node(node)
    return False


def _has_sound_class(node: dict[str, Any]) -> bool:
    match node.get("class"):
        case None | [str(), str()]:
            return True
    return False


def _tuple_of(count: int, names: str) -> Predicate:
    def holds(node: Any) -> bool:
        match node:
            case {"tuple": list(items), **others} if not others:
                return len(items) == count and _is_node(node)
        return node == {"other": "unknown"} and count == 3

    return Predicate(f"{names} with arrays that each have {_NODE_SHAPE.wanted}", holds)


_MODEL: Schema = {
    "inputs": _tuple_of(3, "(x, y, sample_weight)"),
    "weights?": OrNull(_tuple_of(2, "(params, states)")),
    "columns": {"*": [str]},
    "use_ema": bool,
    "has_optimizer": bool,
    "frozen": [str],
    "accumulating": OrNull([str]),
    "preprocess?": OrNull([float]),
    "best?": {"monitor": str, "validation": [OrNull(int)], "value": float},
    "hyperparams?": {"initial": {"*": str}, "chosen": {"*": str}},
    "loss_inputs?": OrNull(_tuple_of(3, "(x, y, sample_weight)")),
    "lora?": {"*": {"rank": int, "alpha": float}},
}
_CHECKPOINT: Schema = {"identity": {"seed": int, "loss": list}, "run": {"dict": dict}}


_FIX = (
    "Build the model as it was when it was saved, "
    "or take what fits with model.load_weights(path, strict=False, rename=...)."
)


def open_saved(path: atomic.PathLike) -> "Saved":
    """Open what `save` wrote, reading only its manifest."""
    return Saved(locate(path))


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
    """An open save at `path`.

    Attributes:
        version: The version of its format.
        shapes: The shape and dtype of each array that can be read, by name.
        omitted: The frozen arrays that it leaves out. A checkpoint's can be read from its folder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.is_dir() and not atomic.is_our_folder(path):
            raise ValueError(
                f"'{path}' is a folder that Model.save did not write. Pass the path of one save, "
                "or take another tool's weights with model.load_weights(path). "
                f"The folder holds: {listing(sorted(p.name for p in path.iterdir()))}."
            )
        if path.is_dir() and not (path / atomic.INDEX).is_file():
            raise damaged(path, f"{atomic.INDEX} is missing")
        self._file = SafetensorsFile(path / atomic.INDEX if path.is_dir() else path)
        self.version, self._entries, meta = manifest.decode(self._file)
        with schema.blamed_on(path):
            check_meta(meta, self._entries)
            left_out = meta.get("omitted", {"file": None, "arrays": {}})
            self.omitted = {name: manifest.entry_of(e) for name, e in left_out["arrays"].items()}
        self.meta: dict[str, Any] = Meta(meta, path)
        self._frozen_file = left_out["file"] and path.parent / FOLDER / left_out["file"]
        beside = self.omitted if self._frozen_file and self._frozen_file.exists() else {}
        self.shapes = {name: entry.struct() for name, entry in (beside | self._entries).items()}
        if not path.is_dir() and any(entry.orbax for entry in self._entries.values()):
            raise ValueError(f"'{path}' is one part of a saved folder. Pass the folder's path.")

    def read(self, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
        """Return verified JAX arrays, or NumPy ones for 64-bit dtypes that JAX would round.

        All processes must call this if a wanted sharding spans them or an array was saved split.
        """
        return self._read(wanted, _place)

    def read_to_host(self, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
        """Like `read`, but with NumPy arrays wherever no sharding is asked for."""
        return self._read(wanted, lambda data, to: data if to is None else _place(data, to))

    def omitted_among(self, own: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """The omitted arrays that are among a model's `own`. Raises if another cannot be read."""
        entries = {entry.path: entry for entry in self.omitted.values()}
        same = {n for n, entry in entries.items() if n in own and is_described(own[n], entry)}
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

    def _read(
        self, wanted: Mapping[str, jax.ShapeDtypeStruct], place: Callable[[np.ndarray, Any], Any]
    ) -> dict[str, Any]:
        self._check(wanted)
        elsewhere = {name: self.omitted[name].path for name in wanted if name not in self._entries}
        arrays = self._read_own({n: s for n, s in wanted.items() if n not in elsewhere}, place)
        if elsewhere:
            file = Saved(self._frozen_file)
            frozen = file._read({path: wanted[n] for n, path in elsewhere.items()}, place)
            arrays |= {name: frozen[path] for name, path in elsewhere.items()}
        return {name: arrays[name] for name in wanted}

    def _read_own(
        self, wanted: Mapping[str, jax.ShapeDtypeStruct], place: Callable[[np.ndarray, Any], Any]
    ) -> dict[str, Any]:
        to = {name: getattr(struct, "sharding", None) for name, struct in wanted.items()}
        collective = any(s is not None and not s.is_fully_addressable for s in to.values())
        run = all_processes().on_all if collective else lambda step: step()
        split = {name: to[name] for name in wanted if self._entries[name].orbax}
        whole = [name for name in wanted if name not in split]
        arrays = run(lambda: {name: place(self._from_file(name), to[name]) for name in whole})
        for name, data in self._from_shards(split).items():
            arrays[name] = place(data, to[name]) if isinstance(data, np.ndarray) else data
        for name in wanted:
            if impl := self._entries[name].key_impl:
                arrays[name] = jax.random.wrap_key_data(arrays[name], impl=impl)
        return arrays

    def _check(self, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> None:
        if missing := [name for name in wanted if name not in self.shapes]:
            others = [name for name in self.shapes if name not in wanted]
            raise ValueError(
                f"'{self.path}' lacks {listing(missing)}.{suggestion(missing[0], others)} "
                f"Its other arrays are: {listing(others)}. {_FIX}"
            )
        for name, struct in wanted.items():
            held = self.shapes[name]
            if held.shape != tuple(struct.shape) or held.dtype != struct.dtype:
                raise ValueError(
                    f"'{self.path}' holds {quoted(name)} with shape {held.shape} and dtype "
                    f"{held.dtype}, but the model needs shape {tuple(struct.shape)} and dtype "
                    f"{struct.dtype}. {_FIX}"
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
            with enable_x64(jax.config.read("jax_enable_x64") or not fits_jax(wanted[alias].dtype)):
                self._compare(name, orbax_io.checksum(orbax_io.survey(loaded[alias])))
        return {name: loaded[alias] for name, alias in aliases.items()}

    def _compare(self, name: str, checksum: str) -> None:
        if checksum != self._entries[name].checksum:
            raise damaged(self.path, f"the array {quoted(name)} does not match its checksum")


def _place(data: np.ndarray, sharding: Any) -> Any:
    return handed_over(data, sharding) if fits_jax(data.dtype) else data
