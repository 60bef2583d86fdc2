"""What a saved file says about itself, and the schemas that check it before anything is made."""

import base64
import contextlib
import functools
import json
import math
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from adapters._core.errors import DamagedFileError, printable, quoted, shortened
from adapters._core.paths import join, unused_name
from adapters._core.trees import is_key
from adapters._saving.stores.base import Location

VERSION = 3
MAX_DEPTH, MAX_AXES = 256, 64
MAX_JSON = 100_000_000  # In bytes. The safetensors library reads no longer header.


class Predicate(NamedTuple):
    """The schema of the values for which `holds` is true. `wanted` describes them for an error."""

    wanted: str
    holds: Callable[[Any], bool]


class OrNull(NamedTuple):
    schema: "Schema"


Schema: TypeAlias = "type | Predicate | OrNull | list[Any] | tuple[Any, ...] | dict[str, Schema]"
"""A type is matched exactly. `[schema]` is a list of any length, and a tuple is one of its length.
In a dict, "name" must be there, "name?" may be absent, and "*" is for all. Others are allowed.
"""


class Malformed(DamagedFileError):
    """What is wrong with a value, said by code that does not know its file."""


def damaged(path: Location, reason: str) -> DamagedFileError:
    reason = printable(shortened(reason, 500))
    return DamagedFileError(f"'{path}' is damaged: {reason}. Use another copy or an earlier save.")


@contextlib.contextmanager
def blamed_on(path: Location) -> Iterator[None]:
    """Name the file that a malformed value came from."""
    try:
        yield
    except Malformed as error:
        raise damaged(path, str(error)) from None


@contextlib.contextmanager
def as_damage(path: Location, reason: str) -> Iterator[None]:
    """Blame the file for the errors of a library that reads it, which can be of almost any type."""
    try:
        yield
    except (MemoryError, PermissionError, ConnectionError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:
        raise damaged(path, f"{reason} ({str(error)[:200]})") from error


def check(value: Any, schema: Schema, place: str) -> None:
    """Raise `Malformed` unless `value`, which is called `place`, fits the schema."""
    match schema:
        case type() if type(value) is not schema:
            raise Malformed(f"{place} is {quoted(value)}, not of the type {schema.__name__}")
        case Predicate(wanted, holds) if not holds(value):
            raise Malformed(f"{place} claims to be {quoted(value)}, which is not {wanted}")
        case OrNull(other) if value is not None:
            check(value, other, place)
        case list([each]):
            check(value, list, place)
            for index, item in enumerate(value):
                check(item, each, f"{place}[{index}]")
        case tuple() if type(schema) is tuple:
            check(value, list, place)
            if len(value) != len(schema):
                raise Malformed(f"{place} has {len(value)} items, not {len(schema)}")
            for index, part in enumerate(schema):
                check(value[index], part, f"{place}[{index}]")
        case dict():
            check(value, dict, place)
            for field, part in schema.items():
                for key in value if field == "*" else [field.removesuffix("?")]:
                    if key in value:
                        check(value[key], part, f"{place}[{shortened(repr(key))}]")
                    elif key == field:
                        raise Malformed(f"{place} lacks {key!r}")


def parse_json(text: str | bytes, place: str) -> Any:
    """JSON that is shallow enough to be walked by recursion."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise Malformed(f"{place} is not {SHALLOW.wanted}") from None
    except ValueError as error:
        raise Malformed(f"{place} is not JSON ({error})") from None
    check(value, SHALLOW, place)
    return value


def read_json(path: Location, place: str) -> Any:
    """The JSON in a file, unless parsing it could take all the memory."""
    if (size := path.stat().st_size) > MAX_JSON:
        raise Malformed(f"{place} has {size:,} bytes, and at most {MAX_JSON:,} of JSON are read")
    return parse_json(path.read_bytes(), place)


def _shape_within(bits: int) -> Predicate:
    """A shape of at most `2**bits` elements. An empty axis does not excuse the others."""

    def holds(shape: Any) -> bool:
        counts = type(shape) is list and len(shape) <= MAX_AXES and all(map(COUNT.holds, shape))
        return counts and math.prod(filter(None, shape)) <= 2**bits

    return Predicate(f"a shape of at most {MAX_AXES} axes and 2**{bits} elements", holds)


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        groups = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not groups:
            return True
        level = [item for group in groups for item in group]
    return False


def _is_dtype(name: Any) -> bool:
    # NumPy also reads records, sub-arrays and objects from a string, and evaluates parts of it.
    numbers, text = r"bool|(u?int|b?float|complex)\d\w*", r"(<U|\|S)\d+"
    time = r"(datetime|timedelta)64(\[([1-9]\d*)?[^\W\d]+\])?"
    try:
        return bool(re.fullmatch(f"{numbers}|{text}|{time}", name)) and str(jnp.dtype(name)) == name
    except (TypeError, ValueError):
        return False


def is_numeric(dtype: Any) -> bool:
    """Whether this is a dtype of numbers or booleans that its name brings back."""
    return dtype.kind == "b" or (dtype.kind not in "mM" and jnp.issubdtype(dtype, jnp.number))


def _name_like(pattern: str) -> Predicate:
    return Predicate("a name", lambda name: type(name) is str and bool(re.fullmatch(pattern, name)))


COUNT = Predicate("a count", lambda value: type(value) is int and 0 <= value < 2**63)
SHAPE = _shape_within(48)
DTYPE = Predicate("the name of a dtype", _is_dtype)
SHALLOW = Predicate(f"JSON of at most {MAX_DEPTH} levels", _is_shallow)
FROZEN_FILE = _name_like(r"[0-9a-f]{16}(\.safetensors)?")

_VERSION = Predicate("a version", lambda value: COUNT.holds(value) and value > 0)
_KEY = Predicate("a key", lambda key: isinstance(key, str | int))
_ENTRY: Schema = {
    "path": str,
    "shape": SHAPE,
    "dtype": str,
    "checksum": str,
    "key_impl?": str,
    "orbax?": _name_like(r"array\d+"),
}
_MANIFEST: Schema = {
    "arrays": [_ENTRY],
    "meta": {
        "omitted?": {"file": OrNull(FROZEN_FILE), "arrays": {"*": _ENTRY}},
        "shards?": {
            "files": [_name_like(r"[0-9a-f]{16}-\d+\.safetensors")],
            "shapes": {"*": SHAPE},
        },
    },
}
# A tree of `input_shapes`. No bytes in the file vouch for its shapes, so only the limit holds them.
_NODE: dict[str, Schema] = {"shape?": _shape_within(38), "dtype?": str, "other?": str}
_NODE |= {kind: [OrNull(_NODE)] for kind in ("tuple?", "list?", "children?")}
_NODE |= {kind: [(_KEY, OrNull(_NODE))] for kind in ("dict?", "fields?")}
MODEL_META: Schema = {
    "inputs": _NODE | {"tuple?": (OrNull(_NODE),) * 3},
    "loss_inputs?": OrNull(_NODE),
    "weights?": OrNull(_NODE),
    "columns": {"*": [str]},
    "use_ema": bool,
    "has_optimizer": bool,
    "frozen": [str],
    "accumulating": OrNull([str]),
    "preprocess?": OrNull([float]),
    "best?": {"monitor": str, "validation": [OrNull(int)], "value": float},
    "description?": {"step": COUNT, "options": dict, "versions": {"*": str}},
    "hyperparams?": {"initial": {"*": str}, "chosen": {"*": str}},
    "lora?": {"*": {"rank": int, "alpha": float}},
}
_CHECKPOINT_META: Schema = {"identity": {"seed": int, "loss": list}, "run": {"dict": dict}}


class Entry(NamedTuple):
    """One array in the manifest. Its `repr` is part of the saved format: see `archive.digest`."""

    path: str
    shape: list[int]
    dtype: str
    checksum: str
    key_impl: str | None = None
    orbax: str | None = None
    """Before version 3, the name of a split array in the Orbax checkpoint."""

    @classmethod
    def of(cls, name: str, array: Any) -> "Entry":
        """Without its checksum."""
        impl = jax.random.key_impl(array) if is_key(array) else None
        if not (is_numeric(array.dtype) if impl is None else isinstance(impl, str)):
            raise TypeError(
                f"Cannot save {name!r}, which has dtype {array.dtype}. "
                "Only numbers, booleans and JAX's built-in kinds of key can be saved."
            )
        return cls(name, list(array.shape), str(array.dtype), "", str(impl) if impl else None)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Entry":
        """Raises unless JAX can hold such an array."""
        with contextlib.suppress(ValueError, TypeError):
            entry = cls(**fields)
            if entry.key_impl or (DTYPE.holds(entry.dtype) and is_numeric(jnp.dtype(entry.dtype))):
                entry.data_struct()
                return entry
        raise Malformed(f"its manifest describes no known kind of array by {quoted(fields)}")

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value is not None}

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


def crc(data: Any) -> str:
    return f"crc32:{zlib.crc32(data):08x}"


TEXT_KEY, _CHECKSUM_KEY = "adapters.manifest", "adapters.checksum"


def encode(entries: Iterable[Entry], meta: Any) -> dict[str, str]:
    """The metadata of a safetensors file."""
    arrays = [entry.to_json() for entry in entries]
    text = json.dumps({"version": VERSION, "arrays": arrays, "meta": meta}, separators=(",", ":"))
    return {TEXT_KEY: text, _CHECKSUM_KEY: crc(text.encode())}


def is_in(metadata: Mapping[str, Any]) -> bool:
    """Whether this package wrote a file's metadata. One damaged key still leaves the other."""
    return TEXT_KEY in metadata or _CHECKSUM_KEY in metadata


def decode(
    metadata: dict[str, Any], path: Location
) -> tuple[int, dict[str, Entry], dict[str, Any]]:
    """The version, the entries and `meta`, if this release reads them and the checksum agrees."""
    check(metadata, {TEXT_KEY: str}, "its metadata")
    text, checksum = metadata[TEXT_KEY], metadata.get(_CHECKSUM_KEY)
    manifest = parse_json(text, "its manifest")
    check(manifest, {"version": _VERSION}, "its manifest")
    is_sound = checksum == crc(text.encode(errors="replace"))
    # The checksum covers the version, unless a newer format has its own layout or kind of checksum.
    is_familiar = "arrays" in manifest and str(checksum).startswith("crc32:")
    if (version := manifest["version"]) > VERSION and (is_sound or not is_familiar):
        raise ValueError(
            f"'{path}' has format version {version}, and this release reads up "
            f"to version {VERSION}. To open it, upgrade jax-adapters."
        )
    if not is_sound:
        raise Malformed("its manifest does not match its checksum")
    check(manifest, _MANIFEST, "its manifest")
    entries, meta = {e["path"]: Entry.from_json(e) for e in manifest["arrays"]}, manifest["meta"]
    if "rng" in entries or "has_optimizer" in meta:
        check(meta, MODEL_META, "its meta")
    if "run" in meta or "identity" in meta:
        check(meta, _CHECKPOINT_META, "its meta")
        unpack(
            meta["run"], dict.fromkeys([*entries, *meta.get("omitted", {}).get("arrays", ())], 0)
        )
    return version, entries, meta


_INLINE_BYTES = 256
_TEXT_AND_TIME = "SUMm"  # Kinds of dtype that a safetensors file cannot hold.


def pack(tree: Any, prefix: str) -> tuple[Any, dict[str, Any]]:
    """Split a tree into a JSON value and the arrays that it names, starting with `prefix`."""
    arrays: dict[str, Any] = {}
    return _packed(tree, prefix, arrays), arrays


def _packed(node: Any, place: str, arrays: dict[str, Any]) -> Any:
    # Types must match exactly: a subclass would come back without its behaviour.
    if node is None or type(node) in (bool, int, float, str):
        return node
    if type(node) is list and {*map(type, node)} <= {int, float}:  # Quick for a long history.
        return list(node)
    if type(node) in (list, tuple):
        items = [_packed(item, join(place, index), arrays) for index, item in enumerate(node)]
        return items if type(node) is list else {"tuple": items}
    if type(node) is dict:
        if odd := [key for key in node if not isinstance(key, str)]:
            raise TypeError(
                f"Cannot save the dict at {place!r}: its key {odd[0]!r} is not a string."
            )
        return {"dict": {k: _packed(item, join(place, k), arrays) for k, item in node.items()}}
    if isinstance(node, jax.Array):
        arrays[name := unused_name(place, arrays, "#")] = node
        return {"jax": name}
    if type(node) is np.ndarray or isinstance(node, np.generic):
        array = np.array(node, node.dtype.newbyteorder("="))
        if is_numeric(array.dtype) and array.nbytes > _INLINE_BYTES:
            arrays[name := unused_name(place, arrays, "#")] = array
            return {"numpy": name}
        if is_numeric(array.dtype) or array.dtype.kind in _TEXT_AND_TIME:
            kind = "scalar" if isinstance(node, np.generic) else "inline"
            data = base64.b64encode(array.tobytes()).decode()
            return {kind: [str(array.dtype), list(array.shape), data]}
    what = type(node).__name__ + (f" of {node.dtype}" if type(node) is np.ndarray else "")
    raise TypeError(
        f"Cannot save the {what} at {place!r}. Use plain dicts with string keys, lists, "
        "tuples, None, numbers, strings, and NumPy or JAX arrays."
    )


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
        raise Malformed(f"{quoted(node)} is not a packed value, or its array is missing")

    check(value, SHALLOW, "a packed value")
    return decode(value)


def _inline(dtype: Any, shape: Any, data: str) -> np.ndarray:
    check(dtype, DTYPE, "the dtype of a packed array")
    check(shape, SHAPE, "the shape of a packed array")
    try:
        array = np.frombuffer(base64.b64decode(data, validate=True), jnp.dtype(dtype))
        if array.dtype.kind == "U" and (array.view(np.uint32) > sys.maxunicode).any():
            raise ValueError("its text is not Unicode")
        return array.reshape(shape).copy()
    except ValueError as error:
        raise Malformed(f"a packed array of {dtype} cannot be read ({error})") from None
