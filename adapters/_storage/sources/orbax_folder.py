"""A pytree that Orbax saved, read one array at a time.

Orbax keeps each array in TensorStore, which is asked directly. Orbax's own readers go through the
whole tree for each call, and make all processes meet at barriers.
"""

import contextlib
import errno
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from adapters._core.errors import import_extra
from adapters._core.paths import join
from adapters._core.text import quoted
from adapters._core.trees import Array
from adapters._storage import buffers, forms
from adapters._storage.buffers import Claim
from adapters._storage.sources.reader import Shardings

_METADATA = "_METADATA"
_LEAF: forms.Form = {
    "key_metadata": [{"key": forms.Rule("a key", lambda key: type(key) in (str, int))}],
    "value_metadata": {"value_type": str},
}


def is_orbax_tree(folder: Path) -> bool:
    return (folder / _METADATA).is_file()


class OrbaxFolder:
    """The folder of one pytree, as a `SplitReader`. It does not matter what devices wrote it."""

    def __init__(self, path: Path) -> None:
        self._ts = import_extra("tensorstore", "orbax", "Reading Orbax checkpoints")
        self._path, self.label = path.resolve(), f"'{path}'"
        with forms.blamed_on(path):
            meta = forms.read(path / _METADATA, f"its {_METADATA}")
            forms.check(meta, {"tree_metadata": {"*": _LEAF}}, f"its {_METADATA}")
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
        data = buffers.empty(part.shape, part.dtype.numpy_dtype)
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
            raise forms.damaged(self._path, reason) from error


def _is_array(leaf: dict[str, Any]) -> bool:
    """Orbax also lists text, None and empty containers."""
    value = leaf["value_metadata"]
    return value["value_type"] != "string" and not value.get("skip_deserialize")
