"""What all sources of weights have in common."""

import contextlib
import errno
import io
import math
import numbers
import os
import sys
import weakref
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib import format as npy

from adapters._core.errors import import_extra, listing, quoted
from adapters._core.paths import PyTree, join, names_of, require_shallow
from adapters._core.registry import loaded_type
from adapters._core.trees import Array, is_array
from adapters._saving import safetensors_io, schema
from adapters._saving.archive import Saved
from adapters._saving.safetensors_io import Claim
from adapters._saving.schema import Malformed

Described: TypeAlias = Claim | jax.ShapeDtypeStruct | Array
"""Anything with the shape and dtype of an array."""
Shardings: TypeAlias = Mapping[str, jax.sharding.Sharding | None]
"""Where to read each array to, by name. None is the host."""


@runtime_checkable
class Reader(Protocol):
    """Named arrays, which are read one at a time."""

    @property
    def label(self) -> str:
        """What a message calls the source."""

    @property
    def shapes(self) -> Mapping[str, Described]:
        """What each array is like, in the source's own order."""

    def read(self, name: str) -> Array:
        """An array that nobody else can change, so that a device may keep its buffer."""


@runtime_checkable
class SplitReader(Reader, Protocol):
    """A reader that can give each device its part of an array, with the whole on no host."""

    def read_onto(self, shardings: Shardings) -> dict[str, Array]:
        """Several arrays in one call, which can cost far less than a call for each."""


class InMemory:
    """The arrays of a pytree by path. Its other leaves, such as functions, are passed over."""

    def __init__(self, tree: PyTree) -> None:
        self.label = f"the given {type(tree).__name__}"
        require_shallow(weights=tree)
        self._arrays: dict[str, Any] = {}
        for path, array in _arrays_in(tree):
            if path in self._arrays:
                raise ValueError(
                    f"Two arrays in {self.label} have the path {quoted(path)}. "
                    "Give one of them another key."
                )
            self._arrays[path or "params"] = array
        if not self._arrays and not isinstance(tree, Mapping):
            raise TypeError(
                f"load_weights takes a path, or a dict or other pytree of arrays, and {self.label} "
                f"holds no arrays. {_how_to_get_arrays(tree)}".rstrip()
            )
        self.shapes = {path: _claim(array) for path, array in self._arrays.items()}

    def read(self, name: str) -> Array:
        """A JAX array as it is. Others are copied, since their owner may yet change them."""
        array = self._arrays[name]
        if isinstance(array, jax.Array):
            return array
        if _is_tensor(array):
            array = _from_torch(array, self.shapes[name].dtype)
        return array if array.dtype.hasobject else safetensors_io.copied(array)


def _arrays_in(tree: PyTree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Mappings are walked here, since JAX would sort some and take others for leaves."""
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            # Only here is a number a weight: as a module's attribute, it is a setting.
            value = np.asarray(value) if isinstance(value, numbers.Number) else value
            yield from _arrays_in(value, join(prefix, key))
        return
    for keys, leaf in jax.tree.leaves_with_path(tree, lambda node: isinstance(node, Mapping)):
        path = join(prefix, *names_of(keys))
        if isinstance(leaf, Mapping):
            yield from _arrays_in(leaf, path)
        elif is_array(leaf) or _is_tensor(leaf):
            yield path, leaf
        elif hasattr(leaf, "__array__"):
            yield path, np.asarray(leaf)


def _how_to_get_arrays(source: object) -> str:
    if hasattr(source, "state_dict"):
        return "Pass its state_dict()."
    if isinstance(source, bytes):
        return "For Flax's bytes, pass flax.serialization.msgpack_restore(data)."
    return ""


def _is_tensor(value: object) -> bool:
    return isinstance(value, loaded_type("torch.Tensor") or ())


def _claim(array: Any) -> Claim:
    if not _is_tensor(array):
        return Claim(array.shape, array.dtype)
    name = str(array.dtype).removeprefix("torch.")
    dtype = jnp.dtype(name) if hasattr(jnp, name) else safetensors_io.opaque(str(array.dtype))
    return Claim(tuple(array.shape), dtype)


def _from_torch(tensor: Any, dtype: np.dtype) -> np.ndarray:
    """PyTorch gives NumPy no bfloat16 or 8-bit floats, so narrow dtypes cross as integers."""
    if tensor.is_quantized:
        tensor = tensor.int_repr()
    if tensor.itemsize <= 2:
        tensor = tensor.detach().view(getattr(sys.modules["torch"], f"int{8 * tensor.itemsize}"))
    return tensor.numpy(force=True).view(dtype)


# Flax's msgpack files, read one array at a time.
#
# The library's own reader needs the whole file in memory, and copies each array twice. Here it
# reads only the names and numbers that lie between the arrays.


# The first byte of a value says what it is, and for some, in how many bytes its size follows.
_MAPS, _LISTS = (*range(0x80, 0x90), 0xDE, 0xDF), (*range(0x90, 0xA0), 0xDC, 0xDD)
_BYTES, _EXTENSIONS = {0xC4: 1, 0xC5: 2, 0xC6: 4}, {0xC7: 1, 0xC8: 2, 0xC9: 4}
_FIXED_EXTENSIONS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}
_ARRAY_CODES = (b"\x01", b"\x03")  # Flax's extensions for an array and for a NumPy scalar.
_CHUNKED = "__msgpack_chunked_array__"
_MAX_ITEMS = 2**20


class _Stored(NamedTuple):
    """An array, and the start and size of each run of its bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype
    runs: list[tuple[int, int]]


class MsgpackFile:
    """What `flax.serialization.to_bytes` wrote, with the `shapes` of its arrays by path."""

    def __init__(self, path: Path) -> None:
        self._msgpack = import_extra("msgpack", "flax", "Reading Flax's msgpack files")
        self._path, self.label = path, f"'{path}'"
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._size = os.fstat(self._file.fileno()).st_size
        with schema.blamed_on(path):
            self._arrays = _by_path(self._value(depth=0))
            if self._file.tell() != self._size:
                raise Malformed("something was appended to its msgpack")
        self.shapes = {name: Claim(a.shape, a.dtype) for name, a in self._arrays.items()}

    def read(self, name: str) -> np.ndarray:
        stored = self._arrays[name]
        if isinstance(stored, np.ndarray):
            return stored.copy()
        data, done = safetensors_io.empty_bytes(sum(size for _, size in stored.runs)), 0
        for start, size in stored.runs:
            self._file.seek(start)
            if self._file.readinto(data[done : done + size].data) != size:
                raise schema.damaged(self._path, f"it was cut short within {quoted(name)}")
            done += size
        return np.ndarray(stored.shape, stored.dtype, data)

    def _value(self, depth: int) -> Any:
        """The next value, with dicts in the place of lists, and with its arrays unread."""
        if depth > schema.MAX_DEPTH:
            raise Malformed(f"it nests deeper than {schema.MAX_DEPTH} levels")
        marker = self._bytes(1)[0]
        if marker in _FIXED_EXTENSIONS:
            return self._extension(_FIXED_EXTENSIONS[marker])
        if marker in _EXTENSIONS:
            return self._extension(int.from_bytes(self._bytes(_EXTENSIONS[marker])))
        self._file.seek(-1, os.SEEK_CUR)
        if marker in _LISTS:
            return {str(i): self._value(depth + 1) for i in range(self._next("read_array_header"))}
        if marker in _MAPS:
            count = self._next("read_map_header")
            items = {str(self._next()): self._value(depth + 1) for _ in range(count)}
            return _joined(items) if _CHUNKED in items else items
        return self._next()

    def _extension(self, size: int) -> _Stored | None:
        code, end = self._bytes(1), self._file.tell() + size
        if end > self._size:
            raise Malformed("it was cut short within an array")
        stored = self._array(end) if code in _ARRAY_CODES else None
        self._file.seek(end)
        return stored

    def _array(self, end: int) -> _Stored:
        """Flax packs an array as a list of its shape, its dtype's name and its bytes."""
        self._next("read_array_header")
        shape, name = self._next(), self._next()
        schema.check_schema(shape, schema.SHAPE, "the shape of an array")
        size = int.from_bytes(self._bytes(_BYTES.get(self._bytes(1)[0], 0)))
        is_known = schema.DTYPE.holds(name)
        dtype = jnp.dtype(name) if is_known else safetensors_io.opaque(quoted(name))
        shape = shape if is_known else [size]
        if self._file.tell() + size != end or math.prod(shape) * dtype.itemsize != size:
            raise Malformed(f"an array claims the shape {shape}, which does not fit its bytes")
        return _Stored(tuple(shape), dtype, [(self._file.tell(), size)])

    def _bytes(self, count: int) -> bytes:
        if len(data := self._file.read(count)) < count:
            raise Malformed("it was cut short")
        return data

    def _next(self, method: str = "unpack") -> Any:
        """One small value or header. The library reads ahead, so the file is then set back."""
        start = self._file.tell()
        limits = {"max_array_len": _MAX_ITEMS, "max_map_len": _MAX_ITEMS}
        unpacker = self._msgpack.Unpacker(self._file, read_size=256, **limits)
        try:
            value = getattr(unpacker, method)()
        except (ValueError, self._msgpack.UnpackException) as error:
            raise Malformed(f"it cannot be read as msgpack ({error!r})") from None
        self._file.seek(start + unpacker.tell())
        return value


def _joined(chunked: dict[str, Any]) -> _Stored:
    """Flax cuts an array of over 1 GiB into flat chunks, since msgpack limits a value's size."""
    form: schema.Schema = {"shape": dict, "chunks": {"0": _Stored, "*": _Stored}}
    schema.check_schema(chunked, form, "a chunked array")
    shape, chunks = list(chunked["shape"].values()), chunked["chunks"].values()
    schema.check_schema(shape, schema.SHAPE, "the shape of a chunked array")
    dtype, runs = chunked["chunks"]["0"].dtype, [run for c in chunks for run in c.runs]
    if math.prod(shape) * dtype.itemsize != sum(size for _, size in runs):
        raise Malformed(f"an array claims the shape {shape}, which does not fit its chunks")
    return _Stored(tuple(shape), dtype, runs)


def _by_path(value: Any, path: str = "") -> dict[str, _Stored | np.ndarray]:
    """The arrays and numbers under `value`. Text and None are no weights."""
    if isinstance(value, dict):
        parts = (_by_path(item, join(path, key)) for key, item in value.items())
        return {name: array for part in parts for name, array in part.items()}
    if isinstance(value, int | float):
        return {path: np.asarray(value)}
    return {path: value} if isinstance(value, _Stored) else {}


_MAX_HEADER = 10_240  # NumPy reads no more.
_PIECE = 2**18  # zipfile makes a copy of whatever it is asked for at once.
# The most bytes that one byte of an archive can stand for. NumPy writes by no other method.
_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An entry's shape, whether it is in Fortran's order, and its dtype."""
    is_short = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(file)


class NpzFile:
    """An archive with the `shapes` of its arrays, checked against its size from their headers."""

    def __init__(self, path: Path) -> None:
        self.path, self.label, size = path, f"'{path}'", path.stat().st_size
        with self._reading():
            self._archive = zipfile.ZipFile(path)
            self._entries = {e.filename.removesuffix(".npy"): e for e in self._archive.infolist()}
            if sum(entry.compress_size for entry in self._entries.values()) > size:
                raise ValueError(f"its entries claim more than its {size:,} bytes")
            claims = {name: self._claim(entry) for name, entry in self._entries.items()}
        self.shapes = {name: claim for name, claim in claims.items() if claim}
        if len(self.shapes) < len(claims):
            raise ValueError(
                f"'{path}' holds pickled objects or other files, which are never loaded. "
                "Save one plain array per name: np.savez(path, **{'layer/kernel': array, ...})."
            )

    def read(self, name: str) -> np.ndarray:
        """A new array, verified by the archive's own checksum."""
        with self._reading(not_damage=MemoryError), self._archive.open(self._entries[name]) as file:
            shape, is_fortran, dtype = _header(file)
            data = safetensors_io.empty_bytes(math.prod(shape) * dtype.itemsize)
            for start in range(0, data.size, _PIECE):
                data[start : start + _PIECE].data[:] = file.read(_PIECE)
            return np.ndarray(shape, dtype, data, order="F" if is_fortran else "C")

    def _claim(self, entry: zipfile.ZipInfo) -> Claim | None:
        """What an entry's header says, or None if it is not a plain array."""
        name, size = repr(entry.filename), entry.file_size
        if entry.compress_type not in _RATIOS:
            raise ValueError(f"{name} is compressed by another method than deflate")
        if size > entry.compress_size * _RATIOS[entry.compress_type]:
            raise ValueError(f"{name} claims {size:,} bytes and takes {entry.compress_size:,}")
        with self._archive.open(entry) as file:
            start = io.BytesIO(file.read(_MAX_HEADER))
        if not start.getvalue().startswith(npy.MAGIC_PREFIX):
            return None
        shape, _, dtype = _header(start)
        if dtype.hasobject:
            return None
        schema.check_schema(list(shape), schema.SHAPE, f"the shape of {name}")
        if (claimed := start.tell() + math.prod(shape) * dtype.itemsize) != size:
            raise ValueError(f"{name} claims {claimed:,} bytes and holds {size:,}")
        return Claim(shape, dtype)

    @contextlib.contextmanager
    def _reading(self, not_damage: type[Exception] = PermissionError) -> Iterator[None]:
        try:
            yield
        except (PermissionError, not_damage):
            raise
        except Exception as error:  # zipfile, zlib and Python's parser have many types for damage.
            raise schema.damaged(
                self.path, f"it cannot be read as an .npz file ({error})"
            ) from None


# A pytree that Orbax saved, read one array at a time.
#
# Orbax keeps each array in TensorStore, which is asked directly. Orbax's own readers go through the
# whole tree for each call, and make all processes meet at barriers.


_METADATA = "_METADATA"
_LEAF: schema.Schema = {
    "key_metadata": [{"key": schema.Predicate("a key", lambda key: type(key) in (str, int))}],
    "value_metadata": {"value_type": str},
}


def is_orbax_tree(folder: Path) -> bool:
    return (folder / _METADATA).is_file()


class OrbaxFolder:
    """The folder of one pytree, as a `SplitReader`. It does not matter what devices wrote it."""

    def __init__(self, path: Path) -> None:
        self._ts = import_extra("tensorstore", "orbax", "Reading Orbax checkpoints")
        self._path, self.label = path.resolve(), f"'{path}'"
        with schema.blamed_on(path):
            meta = schema.read(path / _METADATA, f"its {_METADATA}")
            schema.check_schema(meta, {"tree_metadata": {"*": _LEAF}}, f"its {_METADATA}")
        context, self._stores = self._ts.Context(), {}
        for leaf in filter(_is_array, meta["tree_metadata"].values()):
            keys = [str(part["key"]) for part in leaf["key_metadata"]]
            with self._reading(name := join(*keys)):
                spec = self._spec(".".join(keys), meta)
                self._stores[name] = self._ts.open(spec, read=True, context=context).result()
        self.shapes = {n: Claim(s.shape, s.dtype.numpy_dtype) for n, s in self._stores.items()}

    def read(self, name: str) -> np.ndarray:
        return self._part(name, ...)

    def read_onto(self, shardings: Shardings) -> dict[str, Array]:
        return {n: self._split(n, to) if to else self.read(n) for n, to in shardings.items()}

    def _split(self, name: str, sharding: jax.sharding.Sharding) -> jax.Array:
        shape, dtype = self.shapes[name]
        return jax.make_array_from_callback(shape, sharding, lambda at: self._part(name, at), dtype)

    def _part(self, name: str, index: Any) -> np.ndarray:
        part = self._stores[name][index].translate_to[0]
        data = safetensors_io.empty(part.shape, part.dtype.numpy_dtype)
        with self._reading(name):
            self._ts.array(data, copy=False, write=True).write(part).result()
        return data

    def _spec(self, key: str, meta: dict[str, Any]) -> dict[str, Any]:
        place: dict[str, Any] = {"driver": "file", "path": f"{self._path}/"}
        if meta.get("use_ocdbt", (self._path / "manifest.ocdbt").exists()):
            place = {"driver": "ocdbt", "base": place}
        return {
            "driver": "zarr3" if meta.get("use_zarr3") else "zarr",
            "kvstore": place,
            "path": key,
            # Where the writer stored even chunks of zeros, a chunk that is absent was lost.
            "fill_missing_data_reads": not meta.get("store_array_data_equal_to_fill_value"),
        }

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """TensorStore reports all errors as a ValueError, and the system's as text."""
        try:
            yield
        except ValueError as error:
            if f"os_error_code='{errno.EACCES}'" in str(error):
                raise PermissionError(errno.EACCES, "Permission denied", str(self._path)) from error
            reason = f"the array {quoted(name)} cannot be read ({str(error)[:200]})"
            raise schema.damaged(self._path, reason) from error


def _is_array(leaf: dict[str, Any]) -> bool:
    """Orbax also lists text, None and empty containers."""
    value = leaf["value_metadata"]
    return value["value_type"] != "string" and not value.get("skip_deserialize")


_WEIGHTS = ("params", "states", "ema_params")


class OwnSave:
    """A save as a `SplitReader`. All processes must read the same arrays in the same order."""

    def __init__(self, saved: Saved, averaged: bool) -> None:
        self._saved, self.label = saved, f"'{saved.path}'"
        names = [name for name in saved.shapes if name.partition("/")[0] in _WEIGHTS]
        averages = [name for name in names if averaged and name.startswith("ema_")]
        self._stored = {name: name for name in names}
        self._stored |= {name.removeprefix("ema_"): name for name in averages}
        self.shapes = {name: saved.shapes[stored] for name, stored in self._stored.items()}

    def read(self, name: str) -> Array:
        return self.read_onto({name: None})[name]

    def read_onto(self, shardings: Shardings) -> dict[str, Array]:
        stored = self._stored
        wanted = {stored[n]: self.shapes[n].update(sharding=to) for n, to in shardings.items()}
        arrays = self._saved.read_to_host(wanted)
        return {name: arrays[stored[name]] for name in shardings}


def aliases_in(metadata: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, str]:
    """The stored name for each alias. Other metadata does not have an array's name as its value."""
    return {
        alias: name
        for alias, name in metadata.items()
        if isinstance(name, str) and name in stored and alias not in stored and alias != "format"
    }


class Aliased:
    """A reader's entries, and one more for each alias in `metadata`."""

    def __init__(self, reader: Reader, metadata: Mapping[str, Any]) -> None:
        self._reader, self.label, stored = reader, reader.label, reader.shapes
        self.aliases = aliases_in(metadata, stored)
        self.shapes = {**stored, **{alias: stored[name] for alias, name in self.aliases.items()}}

    def read(self, name: str) -> Array:
        return self._reader.read(self.aliases.get(name, name))


_FETCH = "huggingface_hub.snapshot_download(repo_id)"


class ShardIndex:
    """Hugging Face's `*.index.json`, with all its shards open and checked against it.

    `path` must not be resolved: in Hugging Face's cache, each file is a link into another folder.
    """

    def __init__(self, path: Path, open_shard: Callable[[Path], Reader]) -> None:
        self.label = f"'{path}'"
        places, self.metadata = _read_index(path)
        names = list(dict.fromkeys(places.values()))
        _require_shards(path, names)
        shards = {name: open_shard(path.parent / name) for name in names}
        self._shards = {n: shards[at] for n, at in places.items() if n in shards[at].shapes}
        self.shapes = {name: shard.shapes[name] for name, shard in self._shards.items()}
        for opened in shards.values():
            self.metadata |= getattr(opened, "metadata", {})
        aliases = aliases_in(self.metadata, self.shapes)
        for name, shard in places.items():
            if name not in self.shapes and name not in aliases:
                raise ValueError(
                    f"'{path}' says that {quoted(name)} is in {quoted(shard)}, which lacks it. "
                    f"Fetch the index and its shards from one revision, as {_FETCH} does."
                )

    def read(self, name: str) -> Array:
        return self._shards[name].read(name)


def _read_index(path: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """The shard of each array, and the metadata."""
    with schema.blamed_on(path):
        index = schema.read(path, "it")
        if not isinstance(index, dict) or "weight_map" not in index:
            raise ValueError(
                f"'{path}' is JSON without a 'weight_map', so it is no index of weights. "
                "Pass the weights' own file, such as 'model.safetensors'."
            )
        schema.check_schema(index["weight_map"], {"*": str}, "its weight_map")
        schema.check_schema(index, {"metadata?": schema.OrNull(dict)}, "it")
    return index["weight_map"], index.get("metadata") or {}


def _require_shards(index: Path, names: list[str]) -> None:
    if outside := [n for n in names if PurePath(n).anchor or ".." in PurePath(n).parts]:
        raise ValueError(
            f"'{index}' names shards outside its folder, which are never read: "
            f"{listing(outside)}. Put them beside it, and give their bare names in its weight_map."
        )
    if missing := [name for name in names if not os.path.isfile(index.parent / name)]:
        raise FileNotFoundError(
            f"'{index}' needs shards that are not in its folder: {listing(missing)}. "
            f"Put them beside it, or fetch the whole model with {_FETCH}."
        )
