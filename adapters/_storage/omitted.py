"""Frozen arrays that a save leaves out, and knows by their checksums."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import jax

from adapters._storage import manifest, shards
from adapters._storage.forms import Form, OrNull, Rule
from adapters._storage.manifest import Entry

FOLDER = "adapters.frozen"
NAME = re.compile(r"[0-9a-f]{16}(\.safetensors)?")
FORM: Form = {
    "file": OrNull(Rule("a name", lambda name: type(name) is str and bool(NAME.fullmatch(name)))),
    "arrays": {"*": manifest.ENTRY},
}


def describe(name: str, array: jax.Array) -> Entry:
    """An array's entry, with a checksum that is the same however it is split across devices."""
    entry, data = manifest.describe(name, array)
    return entry._replace(checksum=shards.checksum(shards.survey(data)))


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
