"""Flax's msgpack files, read one array at a time.

The library's own reader needs the whole file in memory, and copies each array twice. Here it reads
only the names and numbers that lie between the arrays.
"""

import math
import os
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from adapters._core.errors import import_extra
from adapters._core.paths import join
from adapters._core.text import quoted
from adapters._storage import buffers, forms
from adapters._storage.buffers import Claim
from adapters._storage.forms import Malformed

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
        with forms.blamed_on(path):
            self._arrays = _by_path(self._value(depth=0))
            if self._file.tell() != self._size:
                raise Malformed("something was appended to its msgpack")
        self.shapes = {name: Claim(a.shape, a.dtype) for name, a in self._arrays.items()}

    def read(self, name: str) -> np.ndarray:
        stored = self._arrays[name]
        if isinstance(stored, np.ndarray):
            return stored.copy()
        data, done = buffers.empty_bytes(sum(size for _, size in stored.runs)), 0
        for start, size in stored.runs:
            self._file.seek(start)
            if self._file.readinto(data[done : done + size].data) != size:
                raise forms.damaged(self._path, f"it was cut short within {quoted(name)}")
            done += size
        return np.ndarray(stored.shape, stored.dtype, data)

    def _value(self, depth: int) -> Any:
        """The next value, with dicts in the place of lists, and with its arrays unread."""
        if depth > forms.MAX_DEPTH:
            raise Malformed(f"it nests deeper than {forms.MAX_DEPTH} levels")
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
        forms.check(shape, forms.SHAPE, "the shape of an array")
        size = int.from_bytes(self._bytes(_BYTES.get(self._bytes(1)[0], 0)))
        is_known = forms.DTYPE.holds(name)
        dtype = jnp.dtype(name) if is_known else buffers.opaque(quoted(name))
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
    form: forms.Form = {"shape": dict, "chunks": {"0": _Stored, "*": _Stored}}
    forms.check(chunked, form, "a chunked array")
    shape, chunks = list(chunked["shape"].values()), chunked["chunks"].values()
    forms.check(shape, forms.SHAPE, "the shape of a chunked array")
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
