"""What a saved file says about itself."""

import base64
import functools
import json
import re
import sys
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.errors import listing, quoted
from adapters._core.paths import join, unused_name
from adapters._core.trees import is_key
from adapters._saving import schema
from adapters._saving.safetensors_io import METADATA, SafetensorsFile, stored_as
from adapters._saving.schema import DTYPE, SHAPE, Malformed, Predicate, Schema

VERSION = 3
_MANIFEST, _CHECKSUM = "adapters.manifest", "adapters.checksum"
_OPENING = f'{{"{METADATA}":{{"{_MANIFEST}"'.encode()
_VERSION = Predicate("a version", lambda value: schema.COUNT.holds(value) and value > 0)
ENTRY: Schema = {
    "path": str,
    "shape": SHAPE,
    "dtype": str,
    "checksum": str,
    "key_impl?": str,
    "orbax?": Predicate(
        "a name", lambda name: type(name) is str and bool(re.fullmatch(r"array\d+", name))
    ),
}


class Entry(NamedTuple):
    """One array in the manifest."""

    path: str
    shape: list[int]
    dtype: str
    checksum: str
    key_impl: str | None = None
    orbax: str | None = None
    """Its name in the Orbax checkpoint, if it is there and not in the file."""

    def struct(self) -> jax.ShapeDtypeStruct:
        """The array as it was given."""
        dtype = _one_key(self.key_impl)[0].dtype if self.key_impl else jnp.dtype(self.dtype)
        return jax.ShapeDtypeStruct(tuple(self.shape), dtype)

    def data_struct(self) -> jax.ShapeDtypeStruct:
        """The numbers that stand for it on disk, which differ for typed keys."""
        if not self.key_impl:
            return self.struct()
        data = _one_key(self.key_impl)[1]
        return jax.ShapeDtypeStruct((*self.shape, *data.shape), data.dtype)


@functools.cache
def _one_key(impl: str) -> tuple[Any, Any]:
    key = jax.eval_shape(lambda: jax.random.key(0, impl=impl))
    return key, jax.eval_shape(jax.random.key_data, key)


def is_numeric(dtype: Any) -> bool:
    """Whether this is a dtype of numbers or booleans that its name brings back."""
    return dtype.kind == "b" or (dtype.kind not in "mM" and jnp.issubdtype(dtype, jnp.number))


def describe(name: str, array: Any) -> tuple[Entry, Any]:
    """An array's entry, with a blank checksum of the final width, and the numbers to write."""
    if not isinstance(name, str) or name == METADATA:
        raise ValueError(f"An array's name must be a string other than {METADATA!r}, got {name!r}.")
    impl = jax.random.key_impl(array) if is_key(array) else None
    if not isinstance(array, jax.Array):
        array = np.asarray(array)
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
    if not (is_numeric(array.dtype) if impl is None else isinstance(impl, str)):
        raise TypeError(
            f"Cannot save {name!r}, which has dtype {array.dtype}. "
            "Only numbers, booleans and JAX's built-in kinds of key can be saved."
        )
    entry = Entry(name, list(array.shape), str(array.dtype), crc(b""), str(impl) if impl else None)
    return entry, jax.random.key_data(array) if impl else array


def crc(data: Any) -> str:
    return f"crc32:{zlib.crc32(data):08x}"


def fields_of(entry: Entry) -> dict[str, Any]:
    return {key: value for key, value in entry._asdict().items() if value is not None}


def encode(entries: Iterable[Entry], meta: Any) -> dict[str, str]:
    """The metadata of a safetensors file."""
    arrays = list(map(fields_of, entries))
    text = json.dumps({"version": VERSION, "arrays": arrays, "meta": meta}, separators=(",", ":"))
    return {_MANIFEST: text, _CHECKSUM: crc(text.encode())}


def has_manifest(file: SafetensorsFile) -> bool:
    """Whether this package wrote the file. One damaged key still leaves the other."""
    return _MANIFEST in file.metadata or _CHECKSUM in file.metadata


def opens_like_ours(path: Path) -> bool:
    """Whether this package wrote a file that may be too damaged to parse."""
    with path.open("rb") as file:
        return file.read(8 + len(_OPENING))[8:] == _OPENING


def decode(file: SafetensorsFile) -> tuple[int, dict[str, Entry], dict[str, Any]]:
    """The version, the entries and `meta`, checked against their checksum and the header."""
    if not has_manifest(file):
        raise ValueError(
            f"'{file.path}' is a safetensors file that Model.save did not write, with the arrays "
            f"{listing(file.slots, 3)}. To take weights from it, use model.load_weights(path)."
        )
    with schema.blamed_on(file.path):
        manifest = _parse(file)
        schema.check_schema(manifest, {"arrays": [ENTRY], "meta": dict}, "its manifest")
        entries = {fields["path"]: entry_of(fields) for fields in manifest["arrays"]}
        structs = {name: entry.data_struct() for name, entry in entries.items() if not entry.orbax}
        claimed = {name: stored_as(s.shape, s.dtype) for name, s in structs.items()}
        held = {name: (slot.dtype, slot.shape) for name, slot in file.slots.items()}
        for name in claimed | held:
            said, found = claimed.get(name, "nothing"), held.get(name, "nothing")
            if said != found:
                raise Malformed(
                    f"its manifest claims {said} for {quoted(name)}, but it holds {found}"
                )
    return manifest["version"], entries, manifest["meta"]


def _parse(file: SafetensorsFile) -> dict[str, Any]:
    """The manifest, if it matches its checksum and has a version that this release reads."""
    schema.check_schema(file.metadata, {_MANIFEST: str}, "its metadata")
    text, checksum = file.metadata[_MANIFEST], file.metadata.get(_CHECKSUM)
    manifest = schema.parse(text, "its manifest")
    schema.check_schema(manifest, {"version": _VERSION}, "its manifest")
    is_sound = checksum == crc(text.encode(errors="replace"))
    # The checksum covers the version, unless a newer format has its own layout or kind of checksum.
    is_familiar = "arrays" in manifest and str(checksum).startswith("crc32:")
    if manifest["version"] > VERSION and (is_sound or not is_familiar):
        raise ValueError(
            f"'{file.path}' has format version {manifest['version']}, and this release reads up "
            f"to version {VERSION}. To open it, upgrade jax-adapters."
        )
    if not is_sound:
        raise Malformed("its manifest does not match its checksum")
    return manifest


def entry_of(fields: dict[str, Any]) -> Entry:
    """The entry, if it is that of an array that JAX can hold."""
    try:
        entry = Entry(**fields)
        if entry.key_impl or (DTYPE.holds(entry.dtype) and is_numeric(jnp.dtype(entry.dtype))):
            entry.data_struct()
            return entry
    except (ValueError, TypeError):
        pass
    raise Malformed(f"its manifest describes no known kind of array by {quoted(fields)}")


_INLINE_BYTES = 256
_TEXT_AND_TIME = "SUMm"  # Kinds of dtype that a safetensors file cannot hold.


def pack(tree: Any, prefix: str) -> tuple[Any, dict[str, Any]]:
    """Split a tree into a JSON value and the arrays that it names, starting with `prefix`."""
    arrays: dict[str, Any] = {}

    def refer(kind: str, array: Any, place: str) -> dict[str, str]:
        name = unused_name(place, arrays, "#")
        arrays[name] = array
        return {kind: name}

    def encode(node: Any, place: str) -> Any:
        # Types must match exactly: a subclass would come back without its behaviour.
        if node is None or type(node) in (bool, int, float, str):
            return node
        if type(node) is list and {*map(type, node)} <= {int, float}:  # Quick for a long history.
            return list(node)
        if type(node) in (list, tuple):
            items = [encode(item, join(place, index)) for index, item in enumerate(node)]
            return items if type(node) is list else {"tuple": items}
        if type(node) is dict:
            for key in node:
                if not isinstance(key, str):
                    raise TypeError(
                        f"Cannot save the dict at {place!r}: its key {key!r} is not a string."
                    )
            return {"dict": {key: encode(item, join(place, key)) for key, item in node.items()}}
        if isinstance(node, jax.Array):
            return refer("jax", node, place)
        if type(node) is np.ndarray or isinstance(node, np.generic):
            array = np.asarray(node, node.dtype.newbyteorder("="))
            numeric = is_numeric(array.dtype)
            if numeric and array.nbytes > _INLINE_BYTES:
                return refer("numpy", array.copy(), place)
            if numeric or array.dtype.kind in _TEXT_AND_TIME:
                data = base64.b64encode(array.tobytes()).decode()
                kind = "scalar" if isinstance(node, np.generic) else "inline"
                return {kind: [str(array.dtype), list(array.shape), data]}
        what = type(node).__name__ + (f" of {node.dtype}" if type(node) is np.ndarray else "")
        raise TypeError(
            f"Cannot save the {what} at {place!r}. Use plain dicts with string keys, lists, "
            "tuples, None, numbers, strings, and NumPy or JAX arrays."
        )

    packed = encode(tree, prefix), dict(arrays)
    arrays.clear()  # `encode` is in a reference cycle, which would keep the arrays alive.
    return packed


def unpack(value: Any, arrays: Mapping[str, Any]) -> Any:
    """Rebuild the tree that `pack` split. Anything that it cannot have made is `Malformed`."""
    unused = dict(arrays)

    def decode(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(decode, node))
        if not isinstance(node, dict):
            return node
        match list(node.items()):
            case [("dict", dict(items))]:
                return {key: decode(item) for key, item in items.items()}
            case [("tuple", list(items))]:
                return tuple(map(decode, items))
            case [("jax", str(name))] if name in unused:
                return unused.pop(name)
            case [("numpy", str(name))] if name in unused and not is_key(unused[name]):
                return np.array(unused.pop(name))
            case [("inline", [dtype, shape, str(data)])]:
                return _inline(dtype, shape, data)
            case [("scalar", [dtype, [], str(data)])]:
                return _inline(dtype, [], data)[()]
        raise schema.Malformed(f"{quoted(node)} is not a packed value, or its array is missing")

    schema.check_schema(value, schema.SHALLOW, "a packed value")
    return decode(value)


def _inline(dtype: Any, shape: Any, data: str) -> np.ndarray:
    schema.check_schema(dtype, schema.DTYPE, "the dtype of a packed array")
    schema.check_schema(shape, schema.SHAPE, "the shape of a packed array")
    try:
        array = np.frombuffer(base64.b64decode(data, validate=True), jnp.dtype(dtype))
        if array.dtype.kind == "U" and (array.view(np.uint32) > sys.maxunicode).any():
            raise ValueError("its text is not Unicode")
        return array.reshape(shape).copy()
    except ValueError as error:
        raise schema.Malformed(f"a packed array of {dtype} cannot be read ({error})") from None
