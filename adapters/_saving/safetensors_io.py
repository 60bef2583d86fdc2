"""The safetensors layout, streamed one array at a time.

The library's own writer needs every array on the host at once, and its NumPy reader has no
8-bit floats.
"""

import io
import json
import math
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.compat import cached_property
from adapters._core.errors import quoted
from adapters._saving import manifest
from adapters._saving.manifest import COUNT, MAX_JSON, SHAPE, OrNull, Predicate, Schema, damaged
from adapters._saving.stores.base import Location

_ALIGNMENT = 64  # XLA copies a buffer that starts anywhere else, and keeps one that starts here.


class Claim(NamedTuple):
    """What a file says of an array that has not been read."""

    shape: tuple[int, ...]
    dtype: np.dtype


def opaque(name: str) -> np.dtype:
    """The dtype of raw bytes, which stands in for one that NumPy lacks and keeps its name."""
    return np.dtype("V1", metadata={"opaque": name})


def _empty_bytes(size: int) -> np.ndarray:
    spacious = np.empty(size + _ALIGNMENT, np.uint8)
    start = -spacious.ctypes.data % _ALIGNMENT
    return spacious[start : start + size]


def copied(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy in C order, with this dtype, that a device can keep."""
    copy: np.ndarray = np.ndarray(array.shape, dtype, _empty_bytes(array.size * dtype.itemsize))
    np.copyto(copy, array, casting="unsafe")
    return copy


def fits_jax(dtype: np.dtype) -> bool:
    """Whether JAX would keep this dtype, and not round it to 32 bits."""
    return jax.dtypes.canonicalize_dtype(dtype) == dtype


def to_devices(data: np.ndarray, sharding: jax.sharding.Sharding | None) -> Any:
    """Put `data`, which each process passes whole, on these devices or the default one.

    They may keep its buffer. An array that JAX would round to 32 bits stays on the host.
    """
    if not fits_jax(data.dtype):
        return data
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(data, sharding)
    return jax.make_array_from_callback(data.shape, sharding, data.__getitem__, data.dtype)


_METADATA = "__metadata__"
_CODES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"},
    **{"C64": "complex64", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz"},
    **{"F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
}
_DTYPES = {code: jnp.dtype(name) for code, name in _CODES.items()}
# These pack several values into a byte, as no dtype of NumPy does.
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_BITS = {code: 8 * dtype.itemsize for code, dtype in _DTYPES.items()} | _PACKED_BITS
_READ_AS = _DTYPES | {code: opaque(code) for code in _PACKED_BITS}
_SLOT: Schema = {
    "dtype": Predicate("a known dtype", lambda code: type(code) is str and code in _BITS),
    "shape": SHAPE,
    "data_offsets": [COUNT],
}


class Slot(NamedTuple):
    """One array's entry in the header."""

    dtype: str
    shape: list[int]
    data_offsets: list[int]


def stored_as(shape: tuple[int, ...], dtype: np.dtype) -> tuple[str, list[int]]:
    """The header's dtype and shape. A dtype that safetensors lacks becomes an axis of bytes."""
    for code, native in _DTYPES.items():
        if native == dtype:
            return code, list(shape)
    return "U8", [*shape, dtype.itemsize]


def raw_bytes(array: np.ndarray) -> np.ndarray:
    """An array's bytes in C order, without a copy if it is laid out that way."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def lay_out(arrays: Mapping[str, Any]) -> dict[str, Slot]:
    """Give each array its place, the widest dtypes first so that all are aligned."""
    slots, start = {}, 0
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize):
        stop = start + array.size * array.dtype.itemsize
        slots[name] = Slot(*stored_as(array.shape, array.dtype), [start, stop])
        start = stop
    return slots


def header(slots: Mapping[str, Slot], metadata: Mapping[str, str]) -> bytes:
    """All that comes before the arrays' bytes."""
    table = {_METADATA: metadata} | {name: slot._asdict() for name, slot in slots.items()}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_JSON:
        raise ValueError(
            f"The manifest takes {len(text):,} bytes, and a safetensors file allows "
            f"{MAX_JSON:,}. Keep bulky state in arrays instead of lists."
        )
    return len(text).to_bytes(8, "little") + text


class SafetensorsFile:
    """A safetensors file with a checked header. It stays open, so a later save cannot swap it.

    If its `content` is given, the path only names it.
    """

    def __init__(self, path: Location, content: bytes | None = None) -> None:
        self.path, self._file = path, path.open("rb") if content is None else io.BytesIO(content)
        weakref.finalize(self, self._file.close)
        size = self._file.seek(0, io.SEEK_END)
        self._file.seek(0)
        length = int.from_bytes(self._file.read(8), "little")
        self._start = 8 + length
        self._held = size - self._start
        if self._held < 0 or length > MAX_JSON:
            sizes = f"its header claims {self._start:,} bytes and the file has {size:,}"
            raise damaged(path, f"{sizes}, so it was cut short or is not a safetensors file")
        with manifest.blamed_on(path):
            self._table = manifest.parse_json(self._file.read(length), "its header")
            manifest.check(self._table, {f"{_METADATA}?": OrNull(dict)}, "its header")
        self.metadata: dict[str, Any] = self._table.pop(_METADATA, None) or {}

    @property
    def shapes(self) -> dict[str, Claim]:
        return {name: Claim(tuple(s.shape), _READ_AS[s.dtype]) for name, s in self.slots.items()}

    @cached_property
    def slots(self) -> dict[str, Slot]:
        """The arrays' entries, checked to cover exactly the bytes that the file holds."""
        with manifest.blamed_on(self.path):
            manifest.check(self._table, {"*": _SLOT}, "its header")
        slots = {name: Slot(*map(entry.get, Slot._fields)) for name, entry in self._table.items()}
        end = 0
        for name, slot in sorted(slots.items(), key=lambda item: item[1].data_offsets):
            size, spare_bits = divmod(math.prod(slot.shape) * _BITS[slot.dtype], 8)
            start, end = end, end + size
            if spare_bits or slot.data_offsets != [start, end]:
                claim = f"{quoted(name)} claims the shape {slot.shape}"
                raise damaged(self.path, f"{claim}, which does not fit its bytes")
        if end != self._held:
            cause = "it was cut short" if end > self._held else "something was appended"
            sizes = f"its header claims {end:,} bytes of arrays and it holds {self._held:,}"
            raise damaged(self.path, f"{sizes}, so {cause}")
        return slots

    def read(self, name: str) -> np.ndarray:
        """A new array, with the header's dtype and shape, or else a row of packed bytes."""
        code, shape, (start, stop) = self.slots[name]
        data = _empty_bytes(stop - start)
        self._file.seek(self._start + start)
        if self._file.readinto(data.data) != data.size:
            raise damaged(self.path, f"it was cut short within {quoted(name)}")
        return data.view(_READ_AS[code]).reshape(-1 if code in _PACKED_BITS else shape)
